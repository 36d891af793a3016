"""How any policy fares when the physics changes, and under attack."""

import contextlib
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollwright.agents.on_policy import PPO
from rollwright.envs import physics
from rollwright.envs.compiled import CompiledEnv
from rollwright.envs.host.base import Recipe
from rollwright.envs.host.separate import SerialEnvs
from rollwright.envs.opening import is_recipe, single_maker
from rollwright.envs.values import Array
from rollwright.errors import SettingError, spell_checked, unknown
from rollwright.regimes.rarl import RARL, disturbed
from rollwright.regimes.seats.seating import Seating, as_other
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage.atomic import PathLike
from rollwright.training.evaluation import evaluate
from rollwright.training.playing import engine_of, lend_training_envs
from rollwright.training.plots.robustness import plot_robustness

_FACTORS = (0.5, 0.65, 0.8, 1.0, 1.2, 1.4)
_ATTACKER = {"n_steps": 256, "batch_size": 256, "learning_rate": "lin_1e-3", "normalize": True}


@dataclasses.dataclass(frozen=True, eq=False)
class Robustness:
    """What `rw.robustness` gives. Every number is a mean return."""

    nominal: float
    """With the physics unchanged, and no attack."""
    factors: dict[str, tuple[float, ...]]
    """What each quantity was multiplied by."""
    scores: Array
    """With an axis for each of those quantities."""
    attacked: float | None
    """Against the adversary; None if there was no attack."""
    adversary: PPO | None
    """The agent that was trained to attack."""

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
    episodes: int = 10,
    *,
    factors: Mapping[str, Sequence[float]] | None = None,
    disturbance: Any = "auto",
    attack_steps: int = 100_000,
    adversary_kwargs: Mapping[str, Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Robustness:
    """Score deterministic actions over a grid of physics, and against a newly trained adversary.

    Args:
        policy: Anything that `rw.evaluate` takes.
        env: An id, a factory or one environment. By default, the agent's own.
        episodes: How many to play in each setting.
        factors: Lists under one or two of "mass", "friction" and "length". By default, those that
            the environment has run from 0.5 to 1.4.
        disturbance: As for `RARL`. By default, the policy's own if it is one.
        attack_steps: Steps to train the adversary for; 0 for no attack.
        adversary_kwargs: Settings of the adversary's `PPO`.
        env_kwargs: For an id or a factory.
        seed: Of the environments and the adversary.
    """
    episodes = checked("episodes", episodes, checks.count())
    seed = checked("seed", seed, checks.count(0))
    attack_steps = checked("attack_steps", attack_steps, checks.count(0))
    source = _source(policy, env, dict(env_kwargs or {}))
    if isinstance(policy, RARL) and disturbance == "auto":
        disturbance = policy.disturbance or "auto"
    joint = disturbed(source, disturbance) if attack_steps else None

    make = single_maker(*source, compiled=True)
    copies = [make()]
    grid = _grid(copies[0], factors)
    is_compiled = isinstance(copies[0], CompiledEnv)
    if is_recipe(source.env) and not is_compiled:
        copies += [make() for _ in range(min(episodes, 10) - 1)]

    def score(chosen: Mapping[str, float]) -> float:
        with contextlib.ExitStack() as stack:
            for copy in copies:
                stack.enter_context(physics.scaled(copy, chosen))
            stage = copies[0] if is_compiled else SerialEnvs(copies)
            return evaluate(policy, stage, episodes, seed=seed).mean

    points = itertools.product(*grid.values())
    scores = np.array([score(dict(zip(grid, point, strict=True))) for point in points])
    nominal, attacked, adversary = score(dict.fromkeys(grid, 1.0)), None, None
    for copy in copies if is_recipe(source.env) else ():
        copy.close()
    if joint is not None:
        victim = Seating(joint, 1, [as_other(policy, deterministic=True)])
        settings = {"seed": seed, **_ATTACKER, **(adversary_kwargs or {})}
        settings.setdefault("n_envs", 8 if is_recipe(source.env) else None)
        adversary = PPO("MultiInputPolicy", victim, **settings).learn(attack_steps)
        n_envs = None if is_recipe(source.env) else 1
        attacked = -evaluate(adversary, victim, episodes, seed=seed, n_envs=n_envs).mean
    shape = [len(values) for values in grid.values()]
    return Robustness(nominal, grid, scores.reshape(shape), attacked, adversary)


def _source(policy: Any, env: Any, env_kwargs: dict[str, Any]) -> Recipe:
    if engine_of(policy) is not None and not env_kwargs:
        env = policy._unless_own(env)
    if isinstance(policy, RARL):
        return policy._stage(env, env_kwargs, None)
    if env is not None:
        return Recipe(env, env_kwargs)
    if (engine := engine_of(policy)) is None:
        raise SettingError("env is needed, unless the policy is an agent with one of its own.")
    policy._require_env()
    envs = engine.attached.envs
    if envs.recipe is None:
        lend_training_envs(engine)
        return Recipe(envs.given, env_kwargs)
    return Recipe(envs.recipe.env, {**envs.recipe.env_kwargs, **env_kwargs})


def _grid(env: Any, factors: Any) -> dict[str, tuple[float, ...]]:
    known = physics.quantities(env)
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
