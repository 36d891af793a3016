"""AWAC, and the way its demonstrations reach the replay."""

import os
from typing import Any

from rollwright.agents.off_policy import OffPolicyAgent
from rollwright.errors import SettingError
from rollwright.learners.awac import AWACLearner
from rollwright.storage.checkpoint import Checkpoint, Target
from rollwright.training import pretraining
from rollwright.training.engine import Engine


class AWAC(OffPolicyAgent):
    """Advantage-weighted actor-critic (Nair et al. 2020): cloning, offline, then online learning.

    `demonstrations` is anything that `rw.replay.Buffer.extend` takes. The first two phases run
    once, at the start of the first `learn`; `learn(0)` runs them alone.
    """

    algorithm = "awac"
    _learner_class = AWACLearner

    def __init__(self, policy: str, env: Any, demonstrations: Any = None, **settings: Any) -> None:
        if demonstrations is None:
            raise SettingError(
                "AWAC needs demonstrations: a Minari dataset or its id, the result of rw.collect, "
                "a replay or its file, an .npz, or a dictionary of arrays."
            )
        super().__init__(policy, env, demonstrations=_name_of(demonstrations), **settings)
        pretraining.take_in(self._engine, demonstrations)

    def _load(self, saved: Checkpoint, path: Target, env: Any, settings: dict[str, Any]) -> None:
        if (given := settings.get("demonstrations")) is not None:
            settings = {**settings, "demonstrations": _name_of(given)}
        super()._load(saved, path, env, settings)
        if given is not None and self._has_replay:
            raise SettingError(
                f"{path} holds its replay, so it needs no demonstrations. To replace the replay, "
                "pass with_replay=False too; to add to it, use replay_buffer.extend."
            )
        if given is not None:
            pretraining.take_in(self._engine, given)

    @property
    def _has_replay(self) -> bool:
        """Whether it holds more than the steps since the last update."""
        assert self._engine.feed is not None
        return self._engine.feed.buffer.offered > self._engine.feed.stored * self.n_envs

    def _ready(self) -> Engine:
        engine = super()._ready()
        if (engine.run.replay_is_lost or engine.phase) and not self._has_replay:
            name = "..." if self.demonstrations is None else repr(self.demonstrations)
            raise SettingError(
                f"AWAC learns from its demonstrations, but its replay is empty. Pass "
                f"demonstrations={name} to load(), or save with replay=True."
            )
        return engine


def _name_of(source: Any) -> str | None:
    """A checkpoint names a file or a dataset, so as to ask for it if saved without its replay."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None
