"""gymnax environments as compiled environments."""

from typing import Any

import numpy as np
from gymnasium import spaces
from jaxtyping import PRNGKeyArray

from rollwright.envs.compiled import CompiledEnv, Outcome
from rollwright.errors import SpaceError


def is_gymnax(env: Any) -> bool:
    """Whether this is a gymnax environment, or the pair that `gymnax.make` returns."""
    if isinstance(env, tuple) and len(env) == 2:
        env = env[0]
    return hasattr(env, "step_env") and hasattr(env, "default_params")


class Gymnax(CompiledEnv):
    """A gymnax environment with its parameters.

    It calls `step_env`, which never resets, so the final observation survives in every
    version of gymnax. The state is gymnax's own, with the latest observation. An
    `is_truncated` of the environment's own takes the place of its time limit.
    """

    def __init__(self, env: Any, params: Any = None) -> None:
        if hasattr(env, "_env"):
            raise SpaceError(
                f"gymnax wrappers ({type(env).__name__}) cannot be used, since they wrap the step "
                "that resets. Pass the bare environment: agents flatten and log by themselves."
            )
        self.env, self.params = env, env.default_params if params is None else params
        self.observation_space = _to_gymnasium(env.observation_space(self.params))
        self.action_space = _to_gymnasium(env.action_space(self.params))
        rule = getattr(env, "is_truncated", None)
        if rule is None or getattr(rule, "__module__", None) == "gymnax.environments.environment":
            self.max_episode_steps = int(self.params.max_steps_in_episode)

    def initial(self, key: PRNGKeyArray) -> Any:
        return self.env.reset_env(key, self.params)

    def advance(self, state: Any, action: Any, key: PRNGKeyArray) -> Outcome:
        def step(params: Any) -> Any:
            return self.env.step_env(key, state[1], action, params)

        observation, inner, reward, done, info = step(self.params)
        truncated = False
        if hasattr(self.env, "is_truncated"):
            truncated = self.env.is_truncated(inner, self.params)
        else:
            # Before gymnax 1, `done` includes timeouts: ask again without a limit. Only that
            # flag is used, since some environments also observe the time that is left.
            done = step(self.params.replace(max_steps_in_episode=2**31 - 1))[3]
        return Outcome((observation, inner), reward, done, truncated, info)

    def observe(self, state: Any) -> Any:
        return state[0]


def _to_gymnasium(space: Any) -> spaces.Space[Any]:
    kind = type(space).__name__
    if kind == "Discrete":
        return spaces.Discrete(int(space.n))
    if kind == "Box":
        shape = tuple(np.atleast_1d(space.shape).astype(int).tolist())
        low, high = (np.broadcast_to(np.float32(end), shape) for end in (space.low, space.high))
        return spaces.Box(low, high, shape, np.float32)
    if kind == "Dict":
        return spaces.Dict({name: _to_gymnasium(part) for name, part in space.spaces.items()})
    if kind == "Tuple":
        return spaces.Tuple(map(_to_gymnasium, space.spaces))
    raise SpaceError(f"gymnax's {kind} space is not supported.")
