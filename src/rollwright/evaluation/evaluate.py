"""Scoring a policy on whole episodes."""

import dataclasses
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rollwright.envs.base import EnvBatch
from rollwright.envs.values import Array
from rollwright.errors import RollwrightError, spell_checked
from rollwright.evaluation.playing import (
    Tally,
    behind_view,
    borrowed_envs,
    has_own_seed,
    is_agent,
    playing,
    unmasked,
)
from rollwright.evaluation.step_callback import Caller, StepCallback
from rollwright.maths.randomness import Stream, derived_seed
from rollwright.maths.risk import cvar
from rollwright.plots import plot_returns
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage.atomic import PathLike
from rollwright.training.concurrency import give_way
from rollwright.training.rollout import CLIPPED, SUCCESS, RolloutSpec
from rollwright.transition import Episode

_EVALUATIONS = weakref.WeakKeyDictionary[Any, int]()
"""How often `evaluate_policy` has been given each model."""


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """What `rw.evaluate` gives."""

    returns: Array
    """Each episode's raw return."""
    lengths: Array
    """Each episode's steps."""
    info: dict[str, Array]
    """The logged info numbers of the episodes' last steps."""
    cut: Array = dataclasses.field(default_factory=lambda: np.zeros(0, bool))
    """Whether each episode was cut short: at the `horizon`, or because it seemed endless."""

    @classmethod
    def of(cls, marked: Iterable[tuple[Episode, bool]]) -> "Evaluation":
        """Gather episodes, each with whether it was cut, in the order of their environments.

        Each info number comes from those that reported it, but one that was cut was no success.
        """
        marked = sorted(marked, key=lambda pair: pair[0].env)
        names = dict.fromkeys(name for episode, _ in marked for name in episode.info)
        infos = [{SUCCESS: 0.0, **each.info} if is_cut else each.info for each, is_cut in marked]
        return cls(
            np.array([episode.reward for episode, _ in marked]),
            np.array([episode.length for episode, _ in marked], int),
            {name: np.array([info[name] for info in infos if name in info]) for name in names},
            np.array([is_cut for _, is_cut in marked], bool),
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
        cut = f" ({self.cut.sum()} cut short)" if self.cut.any() else ""
        episodes = f"{len(self.returns)} episodes{cut}{success}"
        kind = "clipped return" if CLIPPED in self.info else "return"
        return f"{kind} {self.mean:.2f} ± {self.std:.2f} over {episodes}"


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
        env: An object plays as it is. By default, new copies of the agent's own, with any
            attributes that you have changed. An id is played in Gymnasium's environment, not in
            its compiled twin; the agent's own id keeps its `env_kwargs`, unless others are given.
        episodes: How many to play. Each environment's share is fixed beforehand.
        deterministic: Take the likeliest actions.
        seed: Of the environments, and of sampled actions; None for a random one.
        n_envs: Copies of an id or a factory to play in at once.
        backend: What runs those copies, as for an agent.
        env_kwargs: For an id or a factory.
        log_info: Info keys to keep from each episode's last step.
        horizon: Cut episodes after this many steps. By default, only where there is no time limit:
            after 10,000 if the observations keep repeating, and else after 100,000.
        render: Call the environments' `render` after each step.
    """
    policy, episodes = behind_view(policy), checked("episodes", episodes, checks.count())
    seed = checked("seed", seed, checks.optional(checks.count(0)))
    with borrowed_envs(
        policy, env, episodes, seed=seed, n_envs=n_envs, backend=backend, env_kwargs=env_kwargs
    ) as envs:
        return evaluate_in(
            policy,
            envs,
            episodes,
            deterministic=deterministic,
            seed=seed,
            log_info=checked("log_info", log_info, checks.names),
            horizon=horizon,
            render=render,
        )


def evaluate_in(
    policy: Any,
    envs: EnvBatch,
    episodes: int,
    *,
    deterministic: bool,
    seed: int | None,
    reseed: bool = True,
    log_info: tuple[str, ...] = (),
    horizon: int | None = None,
    render: bool = False,
    use_masking: bool = True,
    callback: StepCallback | None = None,
) -> Evaluation:
    """`evaluate`, in environments that are already open."""
    with playing(
        policy,
        envs,
        RolloutSpec(log_info=log_info),
        deterministic=deterministic,
        seed=seed,
        reseed=reseed,
    ) as (collector, acting, _):
        tally, count = Tally(collector, episodes, horizon), 0
        actor = acting if use_masking else unmasked(policy, acting, envs)
        caller = None if callback is None else Caller(callback, policy, envs, tally)
        while tally.wanted.any():
            give_way()
            count += envs.n_envs
            transition, step = collector.step(actor, count)
            if caller is not None:
                caller.show(transition, step)
            if render:
                envs.render()
            tally.add(step, count)
    return Evaluation.of(tally.episodes)


@spell_checked
def evaluate_policy(
    model: Any,
    env: Any,
    n_eval_episodes: int = 10,
    deterministic: bool = True,
    render: bool = False,
    callback: StepCallback | None = None,
    reward_threshold: float | None = None,
    return_episode_rewards: bool = False,
    warn: bool = True,
    use_masking: bool = True,
) -> tuple[float, float] | tuple[list[float], list[int]]:
    """SB3's form of `evaluate`. There is never a `Monitor` to `warn` about: none is needed.

    Each call plays new episodes. They follow from the environment's seed, or else the model's.

    `callback(locals, globals)` is called for each step of each episode that counts, with SB3's
    names: `reward`, `done`, `info`, `i`, `actions`, `observations` and so on. Any action masks are
    obeyed, unless `use_masking` is False.
    """
    model = behind_view(model)
    callback = checked("callback", callback, checks.optional(checks.function))
    episodes, seed = checked("n_eval_episodes", n_eval_episodes, checks.count()), _next_seed(model)
    with borrowed_envs(model, env, episodes, seed=seed) as envs:
        result = evaluate_in(
            model,
            envs,
            episodes,
            deterministic=deterministic,
            seed=seed,
            reseed=not has_own_seed(envs),
            render=render,
            use_masking=checked("use_masking", use_masking, checks.flag),
            callback=callback,
        )
    if result.cut.any():  # SB3's results have no room for the mark
        warnings.warn(
            f"{result.cut.sum()} of {episodes} episodes were cut, since they seemed endless. To "
            "choose where, give the environment a time limit, or use rw.evaluate(horizon=).",
            stacklevel=3,
        )
    if reward_threshold is not None and result.mean <= reward_threshold:
        raise RollwrightError(
            f"The mean reward, {result.mean:.2f}, is not above {reward_threshold}."
        )
    if return_episode_rewards:
        return result.returns.tolist(), result.lengths.tolist()
    return result.mean, result.std


def _next_seed(model: Any) -> int | None:
    """Another at each call, if the model has a seed: ours do, and SB3's may."""
    seed = model.base_seed if is_agent(model) else getattr(model, "seed", None)
    if not (isinstance(seed, int) and _can_be_counted(model)):
        return None
    _EVALUATIONS[model] = count = _EVALUATIONS.get(model, 0) + 1
    return derived_seed(seed, Stream.EVALUATE, -count % 2**64)  # apart from the callbacks' seeds


def _can_be_counted(model: Any) -> bool:
    """A dataclass, say, may be no key of a dictionary."""
    try:
        _EVALUATIONS.setdefault(model, 0)
    except TypeError:
        return False
    return True
