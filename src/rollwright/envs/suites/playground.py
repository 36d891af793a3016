"""MuJoCo Playground's environments as compiled environments. They are stepped as Brax's are."""

from typing import Any

from rollwright.envs.suites.brax import Brax
from rollwright.envs.suites.common import Importer
from rollwright.envs.suites.dm_control import choose_renderer
from rollwright.errors import SpaceError


class Playground(Brax):
    """The time limit is the configuration's `episode_length`."""

    def __init__(self, env: Any, *, privileged: bool = True) -> None:
        config = env.unwrapped._config
        if config.get("impl", "jax") != "jax":
            raise SpaceError(
                f"This environment's impl is {config.impl!r}, whose state cannot be reset copy by "
                'copy. Load it with config_overrides={"impl": "jax"}, or pass its id.'
            )
        self._time_by(config.get("episode_length"), config.get("action_repeat", 1))
        super().__init__(env, privileged=privileged)


adapt = Playground


def load(importer: Importer) -> None:
    choose_renderer()
    importer("mujoco_playground")


def names() -> list[str]:
    from mujoco_playground import registry

    return list(registry.ALL_ENVS)


def make(name: str, *, privileged: bool = True, **overrides: Any) -> Playground:
    from mujoco_playground import registry

    env = registry.load(name, config_overrides={"impl": "jax", **overrides})
    return Playground(env, privileged=privileged)
