"""EnvPool's thread pools of C++ environments."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollwright.envs.host.base import Info, Observed, Options, StepResult, blaming, refuse_options
from rollwright.envs.host.batched import BatchedEnvs, BatchedInfos
from rollwright.envs.stacking import Stacking
from rollwright.envs.values import take
from rollwright.errors import EnvError, SettingError, import_extra, unknown
from rollwright.maths.layout import Spaces


def is_envpool(env: Any) -> bool:
    """Whether this is one of EnvPool's pools."""
    return hasattr(type(env), "all_env_ids")


def tells_scores(env: Any) -> bool:
    """Whether this is a pool of Atari games, whose infos hold the game's own reward and ending."""
    return is_envpool(env) and "reward_clip" in env.config


def with_scores(stepped: StepResult, infos: Info) -> StepResult:
    """Such a pool's step, with the unclipped rewards, and with where only a life has ended."""
    life_lost = stepped.terminated & ~stepped.truncated & (infos["terminated"] == 0)
    return stepped._replace(raw_reward=infos["reward"].astype(float), life_lost=life_lost)


class EnvPool(BatchedEnvs):
    """A pool resets on the step after an ending, so those environments take that step at once."""

    backend = "envpool"

    def __init__(self, pool: Any, remake: Callable[[int], Any] | None = None) -> None:
        if not hasattr(pool, "observation_space"):
            raise SettingError("Make the pool with envpool.make_gymnasium.")
        if pool.is_async:
            raise SettingError("The pool is asynchronous. Leave batch_size out of envpool.make.")
        self._pool, self._remake, self.n_envs = pool, remake, len(pool)
        self.spaces = Spaces.of(pool.observation_space, pool.action_space)
        self._tells_scores = tells_scores(pool)
        self.stacking = Stacking(pool.config.get("stack_num", 1), last=False)

    @classmethod
    def make(cls, env_id: str, n_envs: int, env_kwargs: dict[str, Any]) -> "EnvPool":
        """A pool of our own. Pools take their seed when made, so a seeded reset remakes it."""
        envpool = import_extra("envpool", 'backend="envpool"', "envpool")
        if env_id not in envpool.list_all_envs():
            raise EnvError(unknown("EnvPool environment", env_id, envpool.list_all_envs())[:-1])

        def remake(seed: int) -> Any:
            with blaming():
                return envpool.make_gymnasium(
                    env_id, num_envs=n_envs, **{"seed": seed} | env_kwargs
                )

        return cls(remake(int(np.random.default_rng().integers(2**30))), remake)

    def reset(self, seed: int | None, options: Options = None) -> Observed:
        refuse_options(options, "EnvPool")
        if seed is not None and self._remake is not None:
            self._pool.close()
            self._pool = self._remake(seed % 2**30)
        with blaming():
            return Observed(self._observation(self._pool.reset()[0]), None)

    def step(self, actions: Any) -> StepResult:
        with blaming():
            batch, reward, terminated, truncated, infos = self._pool.step(actions)
            observation = next_observation = self._observation(batch)
            ended = np.flatnonzero(terminated | truncated).astype(np.int32)
            if len(ended):
                # `reset` would start a new game, where only a life was lost.
                ignored = take(self.spaces.action, actions, ended)
                fresh, *_, fresh_infos = self._pool.step(ignored, ended)
                rows = {
                    index: take(self.spaces.observation, fresh, row)
                    for row, index in enumerate(fresh_infos["env_id"].tolist())
                }
                observation = self._replacing(observation, rows)
            stepped = StepResult(
                next_observation,
                self._column("reward", reward, float),
                self._column("terminated", terminated, bool),
                self._column("truncated", truncated, bool),
                BatchedInfos(infos, self.n_envs),
                Observed(observation, None),
            )
            return with_scores(stepped, infos) if self._tells_scores else stepped

    def sources(self) -> Sequence[Any]:
        return [] if self.given is None else [self.given]

    def render(self) -> Sequence[Any]:
        with blaming():
            return list(self._pool.render(env_ids=list(range(self.n_envs))))

    def close(self) -> None:
        self._pool.close()
