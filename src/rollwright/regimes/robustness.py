"""How any policy fares when the physics changes, and under attack."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rollwright import disturbances
from rollwright.agents.agent import Agent
from rollwright.agents.algorithms import make_agent
from rollwright.disturbances import DisturbedCompiledEnv, DisturbedEnv, disturbance_for
from rollwright.envs import assignments
from rollwright.envs.base import EnvBatch
from rollwright.envs.compiled import CompiledEnv
from rollwright.envs.compiled_vec_env import CompiledVecEnv
from rollwright.envs.host.separate import SerialEnvs
from rollwright.envs.opening import EnvSpec, can_copy, single_maker
from rollwright.envs.values import Array
from rollwright.errors import SettingError, spell_checked, unknown
from rollwright.evaluation.evaluate import evaluate
from rollwright.plots import plot_robustness
from rollwright.regimes.rarl import RARL, disturbed, usual_for
from rollwright.regimes.seats import HostSeats, Seating, as_other, seat
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.settings.regimes import RARLSettings
from rollwright.storage.atomic import PathLike

_FACTORS = (0.5, 0.65, 0.8, 1.0, 1.2, 1.4)
_MOST_COPIES = 10  # of an environment that Python steps
_ATTACKER = {"n_steps": 256, "batch_size": 256, "learning_rate": "lin_1e-3"}  # for PPO


@dataclasses.dataclass(frozen=True, eq=False)
class Robustness:
    """What `rw.robustness` gives. Every number is a mean return."""

    nominal: float
    """With the physics unchanged, and no attack."""
    factors: dict[str, tuple[float, ...]]
    """What each quantity was multiplied by."""
    scores: Array
    """With an axis for each of those quantities."""
    adversary: Agent | None = None
    """The agent that was trained to attack."""
    learned_attack: float | None = None
    """Against that adversary."""
    constant_attack: float | None = None
    """Under the worst of the constant pushes."""
    constant_push: tuple[float, ...] | None = None
    """That push, with each part from −1 to 1."""

    @property
    def attacked(self) -> float | None:
        """Under the worse of the two attacks; None if there was no attack."""
        attacks = (self.learned_attack, self.constant_attack)
        return min((each for each in attacks if each is not None), default=None)

    @property
    def mean(self) -> float:
        """Over the whole sweep."""
        return float(self.scores.mean())

    def plot(self, path: PathLike) -> None:
        """Draw the sweep, and beside it the nominal, swept and attacked returns."""
        plot_robustness(path, self.factors, self.scores, self._summary())

    def _summary(self) -> dict[str, float]:
        summary = {"nominal": self.nominal, "over the sweep": self.mean}
        return summary if self.attacked is None else {**summary, "under attack": self.attacked}

    def __str__(self) -> str:
        return ", ".join(f"{value:.1f} {name}" for name, value in self._summary().items())


@spell_checked
def robustness(
    policy: Any,
    env: Any = None,
    episodes: int = 30,
    *,
    factors: Mapping[str, Sequence[float]] | None = None,
    disturbance: Any = "auto",
    attack_steps: int = 100_000,
    adversary_learner: Any = "ppo",
    adversary_kwargs: Mapping[str, Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Robustness:
    """Score deterministic actions over a grid of physics, and under attack.

    The attacks are a newly trained adversary and constant pushes. Every score has the same starts.

    Args:
        policy: Anything that `rw.evaluate` takes.
        env: An id, a factory or one environment. By default, the agent's own.
        episodes: How many to play in each setting.
        factors: Lists under one or two of "mass", "friction" and "length". By default, those that
            the environment has run from 0.5 to 1.4.
        disturbance: As for `RARL`. By default, the policy's own if it is one.
        attack_steps: Steps to train the adversary for; 0 for no attack.
        adversary_learner: What it learns with: a name, or a learner's class or an instance.
        adversary_kwargs: Its settings.
        env_kwargs: For an id or a factory.
        seed: Of the environments and the adversary.
    """
    episodes = checked("episodes", episodes, checks.count())
    seed = checked("seed", seed, checks.count(0))
    attack_steps = checked("attack_steps", attack_steps, checks.count(0))
    learner = RARLSettings.check_field("adversary_learner", adversary_learner)
    if not attack_steps and (disturbance != "auto" or adversary_kwargs or learner != "ppo"):
        raise SettingError(
            "adversary_learner, disturbance and adversary_kwargs need an attack: raise "
            "attack_steps."
        )
    if isinstance(policy, RARL) and disturbance == "auto":
        disturbance = policy.disturbance or "auto"
    source = _source(policy, env, dict(env_kwargs or {}))
    joint = disturbed(source, disturbance) if attack_steps else None

    with contextlib.closing(_Episodes(policy, source, episodes, seed)) as played:
        grid = _grid(played.copies[0], factors)
        points = (dict(zip(grid, each, strict=True)) for each in itertools.product(*grid.values()))
        scores = np.reshape(list(map(played.scaled, points)), list(map(len, grid.values())))
        result = Robustness(played.scaled(dict.fromkeys(grid, 1.0)), grid, scores)
        if joint is None:
            return result
        victim = Seating(joint, 1, [as_other(policy, deterministic=True)])
        settings = {
            "seed": seed,
            "normalize": True,
            **usual_for(learner, {}, _ATTACKER),
            **(adversary_kwargs or {}),
        }
        settings.setdefault("n_envs", 8 if can_copy(source.env) else None)
        adversary = make_agent(learner, victim, **settings).learn(attack_steps)
        learned = played.attacked(disturbance, as_other(adversary, deterministic=True))
        constant, push = min(
            (played.attacked(disturbance, _constantly(push)), push)
            for push in _pushes(adversary.action_space.shape[0])
        )
    return Robustness(result.nominal, grid, scores, adversary, learned, constant, push)


class _Episodes:
    """A policy's episodes, from the same starts whatever is done to the environment.

    Each is the first after a seed of its own, so none depends on how an earlier one went.
    """

    def __init__(self, policy: Any, source: EnvSpec, count: int, seed: int) -> None:
        self._policy, self._count, self._seed = policy, count, seed
        make, self._are_ours = single_maker(*source, compiled=True), can_copy(source.env)
        self.copies = [make()]
        if self._are_ours and not isinstance(self.copies[0], CompiledEnv):
            self.copies += [make() for _ in range(min(count, _MOST_COPIES) - 1)]

    def scaled(self, factors: Mapping[str, float]) -> float:
        """The mean return under other physics."""
        with contextlib.ExitStack() as stack:
            for copy in self.copies:
                stack.enter_context(disturbances.scaled(copy, factors))
            return self._mean(self._batch(self.copies))

    def attacked(self, disturbance: Any, attacker: Any) -> float:
        """The mean return while a policy pushes."""
        chosen = disturbance_for(disturbance, self.copies[0])
        kind: Any = (
            DisturbedCompiledEnv if isinstance(self.copies[0], CompiledEnv) else DisturbedEnv
        )
        seats = HostSeats(self._batch([kind(copy, chosen) for copy in self.copies]), 0)
        seat(seats, [attacker])
        return self._mean(seats)

    def _batch(self, copies: Sequence[Any]) -> EnvBatch:
        if isinstance(copies[0], CompiledEnv):
            return CompiledVecEnv(copies[0], self._count)
        return SerialEnvs(copies)

    def _mean(self, envs: EnvBatch) -> float:
        returns = [
            evaluate(self._policy, envs, envs.n_envs, seed=self._seed + first).returns
            for first in range(0, self._count, envs.n_envs)
        ]
        return float(np.concatenate(returns)[: self._count].mean())

    def close(self) -> None:
        for copy in self.copies if self._are_ours else ():
            copy.close()


def _pushes(size: int) -> list[tuple[float, ...]]:
    """Full force along each axis, either way; and along the diagonals, or if they are many, one."""
    axes = [sign * axis for axis in np.eye(size) for sign in (1, -1)]
    diagonals = itertools.product((1, -1), repeat=size) if size <= 3 else ([1] * size, [-1] * size)
    return sorted({tuple((0.0 + np.array(push)).tolist()) for push in (*axes, *diagonals)})


def _constantly(push: tuple[float, ...]) -> Callable[[Any], Array]:
    return lambda _: np.array(push)


def _source(policy: Any, env: Any, env_kwargs: dict[str, Any]) -> EnvSpec:
    is_agent = isinstance(policy, Agent)
    if env is not None and (env_kwargs or not (is_agent and policy.is_own_id(env))):
        return EnvSpec(env, env_kwargs)
    if not is_agent:
        raise SettingError("env is needed, unless the policy is an agent with one of its own.")
    envs = policy.require_envs()
    if isinstance(policy, RARL):
        source = policy.evaluation_env(None, env_kwargs, None)
    elif envs.spec is None:
        envs.driven_by = None  # that very object is played in, so its episode is over
        source = EnvSpec(envs.given, env_kwargs)
    else:
        source = EnvSpec(envs.spec.env, {**envs.spec.env_kwargs, **env_kwargs})
    if env_kwargs or not (can_copy(source.env) and assignments.of(envs)):
        return source
    return EnvSpec(assignments.maker(envs, single_maker(*source, compiled=True)), {})


def _grid(env: Any, factors: Any) -> dict[str, tuple[float, ...]]:
    known = disturbances.quantities(env)
    factors = dict.fromkeys(list(known)[:2], _FACTORS) if factors is None else factors
    if not (isinstance(factors, Mapping) and 1 <= len(factors) <= 2):
        raise SettingError('factors must name one or two quantities, as in {"mass": [0.5, 1, 2]}.')
    grid, positive = {}, checks.number(0, above=True)
    for name, values in factors.items():
        if name not in known:
            raise SettingError(unknown("quantity of this environment", name, known))
        grid[name] = tuple(checked(name, value, positive) for value in np.ravel(values).tolist())
        if not grid[name]:
            raise SettingError(f"factors has no values for {name}.")
    return grid
