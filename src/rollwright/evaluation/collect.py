"""Gathering transitions with any policy, without learning."""

import contextlib
import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from rollwright.envs.base import EnvBatch
from rollwright.envs.values import Array, action_for_environment
from rollwright.errors import SettingError, spell_checked
from rollwright.evaluation.evaluate import Evaluation
from rollwright.evaluation.playing import (
    Played,
    Tally,
    behind_view,
    borrowed_envs,
    pictures,
    playing,
    quotas,
)
from rollwright.maths.randomness import Stream, derived_seed
from rollwright.replay.buffer import Buffer
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.training.concurrency import give_way
from rollwright.training.rollout import RolloutSpec


@dataclasses.dataclass(frozen=True, eq=False)
class Experience:
    """What `rw.collect` gives: NumPy arrays, with a row for each transition.

    One environment's rows follow another's, so episodes are contiguous.
    """

    observations: Any
    """Raw, and nested like their space."""
    actions: Any
    """As the environment got them."""
    rewards: Array
    """Raw."""
    next_observations: Any
    """The true ones, from before any reset."""
    terminations: Array
    """Where an episode reached a terminal state."""
    truncations: Array
    """Where an episode was cut short."""
    episode_starts: Array
    """Also marks where the next environment's rows begin, after an unfinished episode."""
    env_indices: Array
    """Which environment each row came from."""
    extras: dict[str, Array]
    """`record_info` values, and any `action_mask` and `next_action_mask`."""
    frames: Array | None
    """The picture that goes with each observation."""
    episodes: Evaluation
    """Of the episodes that finished."""

    def __len__(self) -> int:
        """How many transitions there are."""
        return len(self.rewards)


class Collector:
    """Gathers transitions a few at a time. Each `collect` goes on from the last observation.

    The policy keeps its memory, and acts as it is at each call. The arguments are those of
    `rw.collect`. Use it in a `with` block, or `close` it, to close the environments that it made.
    """

    @spell_checked
    def __init__(
        self,
        policy: Any,
        env: Any = None,
        *,
        deterministic: bool = False,
        seed: int | None = None,
        n_envs: int | None = None,
        backend: str = "auto",
        env_kwargs: Mapping[str, Any] | None = None,
        reset_options: Mapping[str, Any] | None = None,
        record_info: Sequence[str] = (),
        render: bool = False,
        frames: bool = False,
        fps: float | None = None,
    ) -> None:
        self._spec = RolloutSpec(record_info=checked("record_info", record_info, checks.names))
        self._seed = checked("seed", seed, checks.optional(checks.count(0)))
        self._fps = checked("fps", fps, checks.optional(checks.number(0, above=True)))
        if fps is not None and (frames or not render):
            raise SettingError("fps paces a window, so it needs render=True, without frames.")
        self._policy, self._deterministic = behind_view(policy), deterministic
        self._options, self._renders, self._films = reset_options, render, frames
        self._earlier: Played | None = None
        self._steps, self._next_frame = 0, 0.0
        mode = "rgb_array" if frames else "human" if render else None
        making: dict[str, Any] = {"n_envs": n_envs, "backend": backend, "env_kwargs": env_kwargs}
        self._opened = contextlib.ExitStack()
        self._envs: EnvBatch | None = self._opened.enter_context(
            borrowed_envs(self._policy, env, 1, seed=self._seed, render_mode=mode, **making)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the environments, unless they were given as objects."""
        if self._envs and self._earlier and self._earlier.collector.running:
            self._envs.driven_by = None
        self._envs = None
        self._opened.close()

    @spell_checked
    def collect(self, steps: int | None = None, *, episodes: int | None = None) -> Experience:
        """The next `steps` transitions; or in one environment, those up to `episodes` more ends.

        Several environments step together, and no step is dropped, so they may give a few more.
        If anything else has reset or stepped the environments through this library since the last
        call, new episodes start.
        """
        _, n_envs = _amount(steps, episodes), self._require_envs().n_envs
        if n_envs > 1 and steps is None:
            raise SettingError(f"{n_envs} environments end their episodes apart: ask for steps=.")
        return self._gather(steps, episodes, keeps_all=True)

    def _require_envs(self) -> EnvBatch:
        if self._envs is None:
            raise SettingError("This Collector is closed.")
        return self._envs

    def _gather(
        self,
        steps: int | None,
        episodes: int | None,
        horizon: int | None = None,
        *,
        keeps_all: bool,
    ) -> Experience:
        total, envs, options = _amount(steps, episodes), self._require_envs(), self._options
        rows, finished, seed = [], [], self._seed
        if seed is not None and self._steps:
            seed = derived_seed(seed, Stream.EVALUATE, self._steps)
        how: dict[str, Any] = {
            "deterministic": self._deterministic,
            "seed": seed,
            "options": options,
        }
        earlier, self._earlier = self._earlier, None
        with playing(self._policy, envs, self._spec, earlier=earlier, **how) as played:
            collector, actor, _ = played
            tally = None if episodes is None else Tally(collector, total, horizon, options)
            steps_left = np.full(envs.n_envs, total) if keeps_all else quotas(total, envs.n_envs)
            while (wanted := steps_left > 0 if tally is None else tally.wanted.copy()).any():
                give_way()
                drawn, starts = self._show(envs), collector.episode_starts
                self._steps += envs.n_envs
                transition, result = collector.step(actor, self._steps)
                if result.idle is not None:
                    wanted &= ~result.idle
                if tally is None:
                    steps_left -= wanted.sum() if keeps_all else wanted
                    finished += [(each, False) for each in result.episodes if wanted[each.env]]
                elif cut := tally.add(result, self._steps):
                    truncated: Any = np.isin(np.arange(envs.n_envs), cut) | transition.truncated
                    transition = transition._replace(truncated=truncated)
                if wanted.any():
                    extras = {k: v for k, v in transition.extras.items() if k != "memory"}
                    row = transition._replace(extras=extras), starts, np.arange(envs.n_envs), drawn
                    rows.append(jax.tree.map(lambda array, wanted=wanted: array[wanted], row))
        if tally is None or not tally.episodes[-1][1]:  # an episode that was cut does not go on
            self._earlier, envs.driven_by = played, collector
        return _joined(envs, rows, Evaluation.of(tally.episodes if tally else finished))

    def _show(self, envs: EnvBatch) -> Array | None:
        """Draw the window, when its time has come; or give the pictures to keep."""
        if self._films:
            return pictures(envs)
        if self._fps is not None:
            time.sleep(max(self._next_frame - time.monotonic(), 0))
            self._next_frame = time.monotonic() + 1 / self._fps
        if self._renders:
            envs.render()
        return None


def _amount(steps: int | None, episodes: int | None) -> int:
    if (steps is None) == (episodes is None):
        raise SettingError("Give one of steps= and episodes=.")
    unit, total = ("steps", steps) if episodes is None else ("episodes", episodes)
    return int(checked(unit, total, checks.count()))


def _joined(envs: EnvBatch, rows: list[Any], episodes: Evaluation) -> Experience:
    joined = jax.tree.map(lambda *parts: np.concatenate(parts), *rows)
    order = np.argsort(joined[2], kind="stable")
    data, starts, indices, drawn = jax.tree.map(lambda array: array[order], joined)
    return Experience(
        data.observation,
        action_for_environment(envs.spaces.action, data.action),
        data.reward,
        data.next_observation,
        data.terminated,
        data.truncated,
        starts | (np.diff(indices, prepend=indices[0]) != 0),
        indices,
        data.extras,
        drawn,
        episodes,
    )


@spell_checked
def collect(
    policy: Any,
    env: Any = None,
    *,
    steps: int | None = None,
    episodes: int | None = None,
    deterministic: bool = False,
    seed: int | None = None,
    n_envs: int | None = None,
    backend: str = "auto",
    env_kwargs: Mapping[str, Any] | None = None,
    reset_options: Mapping[str, Any] | None = None,
    record_info: Sequence[str] = (),
    render: bool = False,
    frames: bool = False,
    into: Buffer | None = None,
    horizon: int | None = None,
    fps: float | None = None,
) -> Experience:
    """Gather exactly `steps` transitions, or `episodes` whole episodes, from fresh resets.

    Nothing about the agent changes, not even its random state. To go on from the last observation
    instead, use a `rw.Collector`.

    Args:
        policy: An agent, anything with SB3's `predict`, a function of one observation, or "random".
        env: As for `rw.evaluate`.
        steps: How many transitions to gather.
        episodes: How many episodes to gather, in place of `steps`.
        deterministic: Take the likeliest actions.
        seed: Of the environments, and of sampled actions; None for a random one.
        n_envs: Copies of an id or a factory to play in at once.
        backend: What runs those copies, as for an agent.
        env_kwargs: For an id or a factory.
        reset_options: The `options` of every reset.
        record_info: Info keys to keep with every transition, in `extras`.
        render: Show each step in a window. For an id, this sets the render mode.
        frames: Keep a picture of each step. For an id, this sets the render mode.
        into: A buffer to offer the transitions to, as well.
        horizon: Truncate `episodes` after this many steps. By default, as `rw.evaluate` does.
        fps: With `render`, show at most this many steps a second.
    """
    _amount(steps, episodes)
    if horizon is not None and episodes is None:
        raise SettingError("horizon needs episodes=.")
    if into is not None and not isinstance(into, Buffer):
        raise SettingError(f"into must be a rw.replay.Buffer, got {into!r:.60}.")
    with Collector(
        policy,
        env,
        deterministic=deterministic,
        seed=seed,
        n_envs=n_envs,
        backend=backend,
        env_kwargs=env_kwargs,
        reset_options=reset_options,
        record_info=record_info,
        render=render,
        frames=frames,
        fps=fps,
    ) as collector:
        experience = collector._gather(steps, episodes, horizon, keeps_all=False)
    if into is not None:
        into.extend(experience)
    return experience
