"""Scoring a policy on whole episodes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollwright.envs.host.base import HostEnvs
from rollwright.envs.values import Array
from rollwright.errors import RollwrightError, spell_checked
from rollwright.experience.plan import SUCCESS, Plan
from rollwright.experience.transition import Episode
from rollwright.maths.risk import cvar
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage.atomic import PathLike
from rollwright.training.playing import borrowed_envs, playing, quotas
from rollwright.training.plots.scores import plot_returns


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """What `rw.evaluate` gives."""

    returns: Array
    """Each episode's raw return."""
    lengths: Array
    """Each episode's steps."""
    info: dict[str, Array]
    """The logged info numbers of the episodes' last steps."""

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> "Evaluation":
        """Gather episodes. Each info number comes from those that reported it."""
        names = dict.fromkeys(name for episode in episodes for name in episode.info)
        return cls(
            np.array([episode.reward for episode in episodes]),
            np.array([episode.length for episode in episodes], int),
            {
                name: np.array([each.info[name] for each in episodes if name in each.info])
                for name in names
            },
        )

    @property
    def mean(self) -> float:
        """Of the returns."""
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        """The standard deviation of the returns."""
        return float(self.returns.std())

    @property
    def success_rate(self) -> float | None:
        """The mean of `info["is_success"]`, if the environment reports it."""
        return float(self.info[SUCCESS].mean()) if SUCCESS in self.info else None

    def cvar(self, alpha: float = 0.3) -> float:
        """The mean of the worst `alpha` of the returns."""
        alpha = checked("alpha", alpha, checks.number(0, 1, above=True))
        count = len(self.returns)
        return float(cvar(np.sort(self.returns), np.full(count, 1 / count), alpha))

    def plot(self, path: PathLike, alpha: float = 0.3) -> None:
        """Draw the distribution of the returns, with their mean and their CVaR."""
        marks = {"mean": self.mean, f"CVaR at {alpha:g}": self.cvar(alpha)}
        plot_returns(path, self.returns, marks, f"{len(self.returns):,} episodes")

    def __str__(self) -> str:
        success = "" if self.success_rate is None else f", {self.success_rate:.0%} successful"
        return f"return {self.mean:.2f} ± {self.std:.2f} over {len(self.returns)} episodes{success}"


@spell_checked
def evaluate(
    policy: Any,
    env: Any = None,
    episodes: int = 10,
    *,
    deterministic: bool = True,
    seed: int | None = 0,
    n_envs: int | None = None,
    backend: str = "auto",
    env_kwargs: Mapping[str, Any] | None = None,
    log_info: Sequence[str] = (),
    horizon: int | None = None,
    render: bool = False,
) -> Evaluation:
    """Play whole episodes with frozen statistics, and report raw returns.

    Args:
        policy: An agent, anything with SB3's `predict`, a function of one observation, or "random".
        env: By default, new copies of the agent's own. An id is played in Gymnasium's
            environment, not in its compiled twin.
        episodes: How many to play. Each environment's share is fixed beforehand.
        deterministic: Take the likeliest actions.
        seed: Of the environments, and of sampled actions; None for a random one.
        n_envs: Copies of an id or a factory to play in at once.
        backend: What runs those copies, as for an agent.
        env_kwargs: For an id or a factory.
        log_info: Info keys to keep from each episode's last step.
        horizon: Cut episodes after this many steps, if they would not end by themselves.
        render: Call the environments' `render` after each step.
    """
    episodes = checked("episodes", episodes, checks.count())
    with borrowed_envs(
        policy, env, episodes, n_envs=n_envs, backend=backend, env_kwargs=env_kwargs
    ) as envs:
        return evaluate_in(
            policy,
            envs,
            episodes,
            deterministic=deterministic,
            seed=checked("seed", seed, checks.optional(checks.count(0))),
            log_info=checked("log_info", log_info, checks.names),
            horizon=horizon,
            render=render,
        )


def evaluate_in(
    policy: Any,
    envs: HostEnvs,
    episodes: int,
    *,
    deterministic: bool,
    seed: int | None,
    log_info: tuple[str, ...] = (),
    horizon: int | None = None,
    render: bool = False,
) -> Evaluation:
    """`evaluate`, in environments that are already open."""
    horizon = checked("horizon", horizon, checks.optional(checks.count()))
    left, finished, steps = quotas(episodes, envs.n_envs), [], 0
    counted: set[int] = set()
    with playing(policy, envs, Plan(log_info=log_info), deterministic=deterministic, seed=seed) as (
        collector,
        actor,
    ):
        while left.any():
            steps += 1
            step = collector.step(actor, steps * envs.n_envs)
            if render:
                envs.render()
            is_cut = horizon is not None and steps % horizon == 0
            for episode in (collector.cut(step, steps * envs.n_envs) if is_cut else step).episodes:
                # Within a segment, only the first episode had the whole horizon before it.
                if left[episode.env] and episode.env not in counted:
                    left[episode.env] -= 1
                    finished.append(episode)
                    if horizon is not None:
                        counted.add(episode.env)
            if is_cut:
                counted.clear()
    return Evaluation.of(sorted(finished, key=lambda episode: episode.env))


@spell_checked
def evaluate_policy(
    model: Any,
    env: Any,
    n_eval_episodes: int = 10,
    deterministic: bool = True,
    render: bool = False,
    *,
    reward_threshold: float | None = None,
    return_episode_rewards: bool = False,
    warn: bool = True,
) -> tuple[float, float] | tuple[list[float], list[int]]:
    """SB3's form of `evaluate`. There is never a `Monitor` to `warn` about: none is needed."""
    seed = getattr(env, "_next_seed", None)
    result = evaluate(
        model, env, n_eval_episodes, deterministic=deterministic, seed=seed, render=render
    )
    if reward_threshold is not None and result.mean <= reward_threshold:
        raise RollwrightError(
            f"The mean reward, {result.mean:.2f}, is not above {reward_threshold}."
        )
    if return_episode_rewards:
        return result.returns.tolist(), result.lengths.tolist()
    return result.mean, result.std
