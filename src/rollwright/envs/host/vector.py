"""Gymnasium vector environments, in all three autoreset modes."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from rollwright.envs.host.base import Info, Observed, Options, StepResult, blaming, refuse_options
from rollwright.envs.host.batched import BatchedInfos, WrappedBatch
from rollwright.envs.host.envpool import tells_scores, with_scores
from rollwright.envs.host.scoring import has_autoreset
from rollwright.envs.host.wrappers import is_a, layers_of, visit_workers
from rollwright.envs.values import Array, take
from rollwright.maths.layout import Spaces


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

    def follow(self, stepped: StepResult, infos: Info) -> StepResult:
        """The step, given that `life_loss_info` reports a termination and then plays on."""
        assert stepped.raw_reward is not None
        self.clips_rewards &= bool(np.abs(stepped.raw_reward).max() <= 1)
        lives = np.array(infos["lives"])
        played_on = self._has_lost & (lives <= self._lives)
        self._plays_on |= bool(played_on.any())
        self._has_lost = stepped.terminated & (lives > 0) & (lives < self._lives)
        self._lives = lives
        idle = None if stepped.idle is None else stepped.idle & ~played_on
        return stepped._replace(idle=idle, life_lost=self._has_lost & self._plays_on)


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
            seen = Observed(observation, self._mask(current_infos))
            raw = self._raw_reward(reward, infos)
        stepped = StepResult(
            next_observation, reward, terminated, truncated, infos, seen, raw, idle
        )
        if self._arcade is not None:
            stepped = self._arcade.follow(stepped, _columns(batched_infos))
            self.clips_rewards = self._arcade.clips_rewards
        return with_scores(stepped, _columns(batched_infos)) if self._tells_scores else stepped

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
