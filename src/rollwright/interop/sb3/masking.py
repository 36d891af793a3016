"""sb3-contrib's helpers for action masks. Worker processes import this without JAX."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from rollwright.envs.host.sb3 import is_vec_env
from rollwright.envs.host.wrappers import attribute, batch_within, is_compiled
from rollwright.errors import SettingError

_METHOD = "action_masks"


class ActionMasker(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Gives an environment `action_masks`: a function of it, or the method with this name."""

    def __init__(
        self, env: gymnasium.Env[Any, Any], action_mask_fn: str | Callable[[Any], Any]
    ) -> None:
        super().__init__(env)
        is_named = isinstance(action_mask_fn, str)
        if not callable(attribute(env, str(action_mask_fn), None) if is_named else action_mask_fn):
            raise SettingError(
                "action_mask_fn must be a function of the environment, or the name of one of its "
                f"methods, got {action_mask_fn!r:.60}."
            )
        self._action_mask_fn = action_mask_fn

    def action_masks(self) -> Any:
        """A flag for each option: whether it is legal now."""
        if isinstance(self._action_mask_fn, str):
            return attribute(self.env, self._action_mask_fn)()
        return self._action_mask_fn(self.env)


def is_masking_supported(env: Any) -> bool:
    """Whether `get_action_masks` works on this environment or `VecEnv`."""
    has_method = env.has_attr(_METHOD) if is_vec_env(env) else attribute(env, _METHOD, None)
    return bool(has_method) or _without_method(env) is not None


def get_action_masks(env: Any) -> Any:
    """The mask of an environment's current state; for a `VecEnv`, one row for each."""
    if is_vec_env(env) and env.has_attr(_METHOD):
        return np.stack(env.env_method(_METHOD))
    if not is_vec_env(env) and (method := attribute(env, _METHOD, None)) is not None:
        return method()
    if (masks := _without_method(env)) is None:
        raise SettingError(
            "This environment shows no action masks. Give it an action_masks method, or wrap it "
            "in ActionMasker. One that puts them in its info must be in a VecEnv, and reset."
        )
    return masks


def _without_method(env: Any) -> Any:
    """Masks that came in the infos, or from a compiled environment's `legal_actions`."""
    if is_vec_env(env):
        return None if batch_within(env) is None else env.unwrapped.action_masks()
    core = env.unwrapped
    if not is_compiled(core) or core._episode is None:
        return None
    mask = core.legal_actions(core._episode.state)
    return None if mask is None else np.asarray(mask, bool)
