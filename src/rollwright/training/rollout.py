"""What to collect, and what both halves of the collector check and keep."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from rollwright.envs.base import LOGGED
from rollwright.errors import EnvError, SettingError, unknown

SUCCESS = "is_success"
CLIPPED = "is_clipped"
"""In the info of an episode whose return is a sum of clipped rewards, not the score."""


@dataclasses.dataclass(frozen=True)
class RolloutSpec:
    """The shape of a rollout and the info that goes with it."""

    n_steps: int = 1
    horizon: int | None = None
    record_info: tuple[str, ...] = ()
    log_info: tuple[str, ...] = ()
    masks: bool = True
    """Whether the environment's action masks reach the policy and the transitions."""

    def recorded(self, info: Mapping[str, Any], env: int | None = None) -> dict[str, Any]:
        """The entries of a step's info that travel with its transition."""
        return _pick(info, self.record_info, "record_info", env)

    def joined(self, own: Mapping[str, Any], recorded: Mapping[str, Any]) -> dict[str, Any]:
        """A transition's extras: the policy's own and the masks, with the recorded info."""
        if (name := min(own.keys() & recorded.keys(), default=None)) is not None:
            raise SettingError(
                f"record_info cannot take {name!r}: the agent keeps its own data under that name."
            )
        return {**own, **recorded}

    def logged(self, info: Mapping[str, Any], env: int | None = None) -> dict[str, Any]:
        """The entries of an episode's last info that are logged."""
        success = {SUCCESS: info[SUCCESS]} if info.get(SUCCESS) is not None else {}
        marked = {
            name.removeprefix(LOGGED): info[name]
            for name in info
            if isinstance(name, str) and name.startswith(LOGGED)
        }
        return success | marked | _pick(info, self.log_info, "log_info", env)


def _pick(
    info: Mapping[str, Any], names: tuple[str, ...], setting: str, env: int | None
) -> dict[str, Any]:
    for name in names:
        if name not in info:
            problem = f"{setting} asks for {name!r}, which the info lacks"
            raise EnvError(problem, env, unknown("info key", name, map(str, info)))
    return {name: info[name] for name in names}
