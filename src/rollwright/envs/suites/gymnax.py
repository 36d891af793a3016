"""gymnax environments as compiled environments."""

from typing import Any

from jaxtyping import PRNGKeyArray

from rollwright.envs.compiled import CompiledEnv, Outcome
from rollwright.envs.suites.catalogue import suite_of
from rollwright.envs.suites.common import NO_LIMIT, to_gymnasium
from rollwright.errors import SpaceError


def is_gymnax(env: Any) -> bool:
    """Whether this is a gymnax environment, or the pair that `gymnax.make` returns."""
    if isinstance(env, tuple) and len(env) == 2:
        env = env[0]
    return hasattr(env, "step_env") and hasattr(env, "default_params") and not suite_of(env)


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
        self.observation_space = to_gymnasium(env.observation_space(self.params))
        self.action_space = to_gymnasium(env.action_space(self.params))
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
            done = step(self.params.replace(max_steps_in_episode=NO_LIMIT))[3]
        return Outcome((observation, inner), reward, done, truncated, info)

    def observe(self, state: Any) -> Any:
        return state[0]
