"""Just gathering data."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from rollwright.envs.values import Array, action_for_environment
from rollwright.errors import SettingError, spell_checked
from rollwright.experience.plan import Plan
from rollwright.experience.replay.buffer import Buffer
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.training.evaluation import Evaluation
from rollwright.training.playing import borrowed_envs, pictures, playing, quotas


@dataclasses.dataclass(frozen=True, eq=False)
class Experience:
    """Transitions as NumPy arrays, one environment after another, so episodes are contiguous."""

    observations: Any
    actions: Any
    """As the environment got them."""
    rewards: Array
    next_observations: Any
    terminations: Array
    truncations: Array
    episode_starts: Array
    """Also marks where the next environment's rows begin, after an unfinished episode."""
    env_indices: Array
    extras: dict[str, Array]
    """`record_info` values, and any `action_mask` and `next_action_mask`."""
    frames: Array | None
    """The picture that goes with each observation."""
    episodes: Evaluation
    """Of the episodes that finished."""

    def __len__(self) -> int:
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
) -> Experience:
    """Gather exactly `steps` transitions, or `episodes` whole episodes, from fresh resets.

    `policy` is an agent, anything with `predict`, a function of one observation, or "random".
    `render` shows each step in a window, and `frames` keeps pictures; for an id, either sets
    the render mode. The transitions are also offered to the buffer `into`. Nothing about the
    agent changes, not even its random state.
    """
    if (steps is None) == (episodes is None):
        raise SettingError("Give one of steps= and episodes=.")
    total = checked("steps" if episodes is None else "episodes", steps or episodes, checks.count())
    if into is not None and not isinstance(into, Buffer):
        raise SettingError(f"into must be a rw.replay.Buffer, got {into!r:.60}.")
    plan = Plan(record_info=checked("record_info", record_info, checks.names))
    seed = checked("seed", seed, checks.optional(checks.count(0)))
    mode = "rgb_array" if frames else "human" if render else None
    rows, finished = [], []
    with (
        borrowed_envs(
            policy, env, 1, n_envs=n_envs, backend=backend, env_kwargs=env_kwargs, render_mode=mode
        ) as envs,
        playing(
            policy, envs, plan, deterministic=deterministic, seed=seed, options=reset_options
        ) as (collector, actor),
    ):
        left, count = quotas(total, envs.n_envs), 0
        while left.any():
            drawn = pictures(envs) if frames else None
            if render and not frames:
                envs.render()
            starts, count = collector.episode_starts, count + envs.n_envs
            transition, stepped, ended = collector.step(actor, count)
            wanted = (left > 0) if stepped.idle is None else (left > 0) & ~stepped.idle
            if wanted.any():
                extras = {k: v for k, v in transition.extras.items() if k != "memory"}
                row = (transition._replace(extras=extras), starts, np.arange(envs.n_envs), drawn)
                rows.append(jax.tree.map(lambda array, wanted=wanted: array[wanted], row))
            finished += [episode for episode in ended if wanted[episode.env]]
            over = np.isin(np.arange(envs.n_envs), [episode.env for episode in ended])
            left -= wanted if episodes is None else wanted & over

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
        Evaluation.of(sorted(finished, key=lambda episode: episode.env)),
    )
    if into is not None:
        into.extend(experience)
    return experience
