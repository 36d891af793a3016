"""Gathering transitions with any policy, without learning."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from rollwright.envs.values import Array, action_for_environment
from rollwright.errors import SettingError, spell_checked
from rollwright.evaluation.evaluate import Evaluation
from rollwright.evaluation.playing import (
    Tally,
    behind_view,
    borrowed_envs,
    pictures,
    playing,
    quotas,
)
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
) -> Experience:
    """Gather exactly `steps` transitions, or `episodes` whole episodes, from fresh resets.

    Nothing about the agent changes, not even its random state.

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
    """
    if (steps is None) == (episodes is None):
        raise SettingError("Give one of steps= and episodes=.")
    if horizon is not None and episodes is None:
        raise SettingError("horizon needs episodes=.")
    unit, wanted_total = ("steps", steps) if episodes is None else ("episodes", episodes)
    total = checked(unit, wanted_total, checks.count())
    if into is not None and not isinstance(into, Buffer):
        raise SettingError(f"into must be a rw.replay.Buffer, got {into!r:.60}.")
    spec = RolloutSpec(record_info=checked("record_info", record_info, checks.names))
    seed = checked("seed", seed, checks.optional(checks.count(0)))
    mode = "rgb_array" if frames else "human" if render else None
    policy, rows, finished = behind_view(policy), [], []
    making: dict[str, Any] = {"n_envs": n_envs, "backend": backend, "env_kwargs": env_kwargs}
    with (
        borrowed_envs(policy, env, 1, seed=seed, render_mode=mode, **making) as envs,
        playing(
            policy, envs, spec, deterministic=deterministic, seed=seed, options=reset_options
        ) as (collector, actor),
    ):
        tally = None if episodes is None else Tally(collector, total, horizon, reset_options)
        steps_left, count = quotas(total, envs.n_envs), 0
        while (wanted := steps_left > 0 if tally is None else tally.wanted.copy()).any():
            give_way()
            drawn = pictures(envs) if frames else None
            if render and not frames:
                envs.render()
            starts, count = collector.episode_starts, count + envs.n_envs
            transition, result = collector.step(actor, count)
            if result.idle is not None:
                wanted &= ~result.idle
            if tally is None:
                steps_left -= wanted
                finished += [(each, False) for each in result.episodes if wanted[each.env]]
            elif cut := tally.add(result, count):
                truncated: Any = np.isin(np.arange(envs.n_envs), cut) | transition.truncated
                transition = transition._replace(truncated=truncated)
            if wanted.any():
                extras = {k: v for k, v in transition.extras.items() if k != "memory"}
                row = (transition._replace(extras=extras), starts, np.arange(envs.n_envs), drawn)
                rows.append(jax.tree.map(lambda array, wanted=wanted: array[wanted], row))

    joined = jax.tree.map(lambda *parts: np.concatenate(parts), *rows)
    order = np.argsort(joined[2], kind="stable")
    data, starts, indices, drawn = jax.tree.map(lambda array: array[order], joined)
    experience = Experience(
        data.observation,
        action_for_environment(envs.spaces.action, data.action),
        data.reward,
        data.next_observation,
        data.terminated,
        data.truncated,
        starts,
        indices,
        data.extras,
        drawn,
        Evaluation.of(finished if tally is None else tally.episodes),
    )
    if into is not None:
        into.extend(experience)
    return experience
