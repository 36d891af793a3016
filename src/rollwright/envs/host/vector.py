"""Other libraries' vectors, which give whole batches: EnvPool's, and Gymnasium's in any mode."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from rollwright.envs.base import (
    RAW_REWARD,
    BatchedInfos,
    EnvBatch,
    Info,
    Observed,
    Options,
    StepResult,
    blaming,
    refuse_options,
    stacked_masks,
)
from rollwright.envs.host.scoring import RewardTap, add_reporters, has_autoreset
from rollwright.envs.host.wrappers import (
    Stacking,
    batch_within,
    innermost,
    is_a,
    layers_of,
    local_envs,
    stacking_of,
    visit_workers,
)
from rollwright.envs.values import Array, read_mask, read_numbers, read_observation, take
from rollwright.errors import EnvError, SettingError, import_extra, unknown
from rollwright.maths.layout import Spaces


class BatchedEnvs(EnvBatch):
    """Environments that arrive as one object, which returns whole batches."""

    @property
    def metadata(self) -> Mapping[str, Any]:
        return getattr(self.given, "metadata", {})

    def sources(self) -> Sequence[Any]:
        return [layer for env in (self.given, *local_envs(self.given)) for layer in innermost(env)]

    def members(self) -> Sequence[Any]:
        return local_envs(self.given)

    def _observation(self, batch: Any) -> Any:
        return read_observation(self.spaces.observation, batch, (self.n_envs,))

    def _column(self, label: str, batch: Any, dtype: Any) -> Array:
        return read_numbers(label, batch, (self.n_envs,), (self.n_envs,)).astype(dtype)

    def _replacing(self, batch: Any, rows: Mapping[int, Any]) -> Any:
        """A copy of a batched observation, with other observations in some rows."""
        layout = self.spaces.observation
        arrays = [array.copy() for array in layout.split(batch)]
        for index, observation in rows.items():
            leaves = layout.split(read_observation(layout, observation))
            for array, leaf in zip(arrays, leaves, strict=True):
                array[index] = leaf
        return layout.join(arrays)

    def _masks(self, masks: Sequence[Any]) -> Array | None:
        action = self.spaces.action
        return stacked_masks([None if mask is None else read_mask(action, mask) for mask in masks])


class WrappedBatch(BatchedEnvs):
    """A vector that may lie in wrappers, and may hold environments that lie in theirs."""

    def __init__(self, vector: Any, spaces: Spaces) -> None:
        self.given, self.n_envs, self.spaces = vector, vector.num_envs, spaces
        self.stacking = stacking_of(vector)
        self._tap = RewardTap.beneath(vector)
        self._are_rewards_reported = batch_within(vector) is None and add_reporters(vector)

    def _step(self, actions: Any) -> Any:
        step = self.given.step
        return step(actions) if self._tap is None else self._tap.call(step, actions)

    def _raw_reward(self, reward: Array, infos: Sequence[Info]) -> Array:
        """Of the latest step, from beneath all wrappers."""
        raw = reward if self._tap is None else self._tap.take(reward)
        if not self._are_rewards_reported:
            return raw
        return np.array([info.get(RAW_REWARD, own) for info, own in zip(infos, raw, strict=True)])

    def _successors(
        self, observation: Any, ended: Array, truncated: Array, infos: Sequence[Info], key: str
    ) -> tuple[Any, Array]:
        """For a vector that has already reset: the true successors, and which were truncated.

        An ending whose observation is not in the info has nothing to bootstrap from.
        """
        finals = {i: infos[i].get(key) for i in np.flatnonzero(ended).tolist()}
        known = {i: final for i, final in finals.items() if final is not None}
        are_known = [i in known for i in range(self.n_envs)]
        return self._replacing(observation, known), truncated & are_known


def is_envpool(env: Any) -> bool:
    """Whether this is one of EnvPool's pools."""
    return hasattr(type(env), "all_env_ids")


def tells_scores(env: Any) -> bool:
    """Whether this is a pool of Atari games, whose infos hold the game's own reward and ending."""
    return is_envpool(env) and "reward_clip" in env.config


def with_scores(result: StepResult, infos: Info) -> StepResult:
    """Such a pool's step, with the unclipped rewards, and with where only a life has ended."""
    life_lost = result.terminated & ~result.truncated & (infos["terminated"] == 0)
    return result._replace(raw_reward=infos["reward"].astype(float), life_lost=life_lost)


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
            result = StepResult(
                next_observation,
                self._column("reward", reward, float),
                self._column("terminated", terminated, bool),
                self._column("truncated", truncated, bool),
                BatchedInfos(infos, self.n_envs),
                Observed(observation, None),
            )
            return with_scores(result, infos) if self._tells_scores else result

    def sources(self) -> Sequence[Any]:
        return [] if self.given is None else [self.given]

    def render(self) -> Sequence[Any]:
        with blaming():
            return list(self._pool.render(env_ids=list(range(self.n_envs))))

    def close(self) -> None:
        self._pool.close()


class Arcade:
    """The vector shows its settings only if `make_vec` made it, so its steps are watched too."""

    def __init__(self, vector: Any) -> None:
        given = {} if vector.spec is None else vector.spec.kwargs
        self.clips_rewards = bool(given.get("reward_clipping", True))
        self._plays_on = bool(given.get("life_loss_info") and not given.get("episodic_life"))

    def start(self, infos: Info) -> None:
        """Note a reset."""
        self._lives = np.array(infos["lives"])
        self._has_lost = np.zeros(len(self._lives), bool)

    def follow(self, result: StepResult, infos: Info) -> StepResult:
        """The step, given that `life_loss_info` reports a termination and then plays on."""
        assert result.raw_reward is not None
        self.clips_rewards &= bool(np.abs(result.raw_reward).max() <= 1)
        lives = np.array(infos["lives"])
        played_on = self._has_lost & (lives <= self._lives)
        self._plays_on |= bool(played_on.any())
        self._has_lost = result.terminated & (lives > 0) & (lives < self._lives)
        self._lives = lives
        idle = None if result.idle is None else result.idle & ~played_on
        return result._replace(idle=idle, life_lost=self._has_lost & self._plays_on)


class GymnasiumVector(WrappedBatch):
    """Gives the same transitions whichever way the environments reset.

    In next-step mode, an environment that has ended spends a step on its reset. Where it is safe
    to reset it at once, we do. Wrappers and native vector environments may refuse a partial
    reset, or silently reset everything, so for them that step is reported as idle.
    """

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        super().__init__(env, Spaces.of(env.single_observation_space, env.single_action_space))
        base: Any = env.unwrapped
        # The attribute comes first: some versions share one metadata dictionary among instances.
        mode = getattr(base, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        is_async = isinstance(env.unwrapped, AsyncVectorEnv)
        # Without shared memory, an asynchronous worker still resets after we have reset it.
        self._reset_settles = not is_async or base.shared_memory
        self._we_reset = self._mode is AutoresetMode.DISABLED or (
            self._mode is AutoresetMode.NEXT_STEP
            and is_async
            and env is env.unwrapped
            and self._reset_settles
        )
        self._resetting = np.zeros(self.n_envs, bool)
        self._is_unsettled = False
        self._mask_method = _mask_method_of(env)
        self._tells_scores = tells_scores(base)
        self._arcade = Arcade(base) if is_a(base, "AtariVectorEnv") else None

    def reset(self, seed: int | None, options: Options = None) -> Observed:
        refuse_options(options, "a vector environment")
        with blaming():
            observation, infos = self.given.reset(seed=seed)
            self._resetting = np.zeros(self.n_envs, bool)
            self._is_unsettled = not self._reset_settles
            if self._arcade is not None:
                self._arcade.start(_columns(infos))
            return Observed(self._observation(observation), self._mask(self._rows(infos)))

    def step(self, actions: Any) -> StepResult:
        with blaming():
            batch, reward, terminated, truncated, batched_infos = self._step(actions)
            observation = next_observation = self._observation(batch)
            reward = self._column("reward", reward, float)
            terminated = self._column("terminated", terminated, bool)
            truncated = self._column("truncated", truncated, bool)
            infos = current_infos = self._rows(batched_infos)
            ended, idle = terminated | truncated, None
            if self._mode is AutoresetMode.SAME_STEP and ended.any():
                next_observation, truncated = self._successors(
                    observation, ended, truncated, infos, "final_obs"
                )
                terminated |= ended & ~truncated
                infos = [info.get("final_info", info) for info in infos]
            elif self._we_reset and ended.any():
                infos = self._with_masks(infos, truncated)
                observation, current_infos = self._reset_some(ended, observation, infos)
            elif self._mode is AutoresetMode.NEXT_STEP and not self._we_reset:
                infos = self._with_masks(infos, truncated)
                idle, self._resetting = self._resetting, ended
                if self._is_unsettled:
                    idle = np.array(visit_workers(self.given, has_autoreset))
                    self._is_unsettled = False
            observed = Observed(observation, self._mask(current_infos))
            raw = self._raw_reward(reward, infos)
        result = StepResult(
            next_observation, reward, terminated, truncated, infos, observed, raw, idle
        )
        if self._arcade is not None:
            result = self._arcade.follow(result, _columns(batched_infos))
            self.clips_rewards = self._arcade.clips_rewards
        return with_scores(result, _columns(batched_infos)) if self._tells_scores else result

    def _reset_some(
        self, ended: Array, observation: Any, infos: Sequence[Info]
    ) -> tuple[Any, Sequence[Info]]:
        batch, batched_infos = self.given.reset(options={"reset_mask": ended.copy()})
        fresh, fresh_infos = self._observation(batch), self._rows(batched_infos)
        rows = {i: take(self.spaces.observation, fresh, i) for i in np.flatnonzero(ended).tolist()}
        merged = [(fresh_infos if ended[i] else infos)[i] for i in range(self.n_envs)]
        return self._replacing(observation, rows), merged

    def _with_masks(self, infos: Sequence[Info], truncated: Array) -> Sequence[Info]:
        """A timeout's target needs the mask of the state that it ended in."""
        if self._mask_method is None or not truncated.any():
            return infos
        masks = copy.deepcopy(self._mask_method())
        return [{**info, "action_mask": mask} for info, mask in zip(infos, masks, strict=True)]

    def _rows(self, infos: Any) -> Sequence[Info]:
        return infos if isinstance(infos, list) else BatchedInfos(infos, self.n_envs)

    def _mask(self, infos: Sequence[Info]) -> Array | None:
        if self._mask_method is not None:
            masks = self._masks(self._mask_method())
        elif "action_mask" in infos[0]:
            masks = self._masks([info.get("action_mask") for info in infos])
        else:
            return None
        # A final state may have no legal action, and the action of an idle step is ignored.
        return None if masks is None else masks | self._resetting[:, None]

    def render(self) -> Sequence[Any]:
        return self.given.render() or [None] * self.n_envs

    def ask(self, name: str, *args: Any) -> Any:
        return self.call(name, range(self.n_envs), *args)[0]

    def call(self, name: str, indices: Sequence[int], *args: Any, **kwargs: Any) -> list[Any]:
        if not hasattr(self.given.unwrapped, "call") or len(indices) != self.n_envs:
            return super().call(name, indices)
        return list(self.given.unwrapped.call(name, *args, **kwargs))


def _mask_method_of(vector: Any) -> Callable[[], Any] | None:
    """What gives every environment's mask: a method of the vector's own, or one of theirs."""
    for layer in layers_of(vector):
        if callable(own := getattr(layer, "action_masks", None)):
            return own
    base = vector.unwrapped
    if hasattr(base, "call") and all(base.call("has_wrapper_attr", "action_masks")):
        return functools.partial(base.call, "action_masks")
    return None


def _columns(infos: Any) -> Info:
    """Undo `DictInfoToList`, for the entries that tell of a game."""
    if not isinstance(infos, list):
        return infos
    shared = infos[0].keys() & {"lives", "reward", "terminated"}
    return {name: np.array([info[name] for info in infos]) for name in shared}
