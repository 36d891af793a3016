"""The one base of the shipped replay learners: how a gradient step is taken, whatever its loss."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space, spaces
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray

from rollwright.errors import SpaceError
from rollwright.learners import step
from rollwright.learners.base import ReplayLearner, Round
from rollwright.learners.hooks import call_extra_loss
from rollwright.learners.optimizer import Metrics, Optimizer
from rollwright.maths.trees import Tree, polyak, where
from rollwright.networks.normalization import with_batch_statistics, with_dropout
from rollwright.settings.off_policy import OffPolicySettings
from rollwright.transition import Batch


class OptimizerStates(NamedTuple):
    """The state of a learner with an actor and critics."""

    actor: Any
    """Of the actor's optimiser."""
    critics: Any
    """Of the critics' optimiser."""
    temperature: Any = None
    """Of the temperature's optimiser, if there is one."""
    phase: Int[Array, ""] = np.zeros((), np.int32)  # type: ignore[assignment]
    """Gradient steps so far, modulo the period of whatever is delayed."""
    metrics: Metrics | None = None
    """Of the latest step of whatever is delayed, to report until its next."""


class OffPolicyLearner(OffPolicySettings, ReplayLearner):
    """A `ReplayLearner` whose networks learn by `descend`, and which declares `policy_kwargs`.

    That gives it the choice of optimiser, `extra_loss`, meta-experience replay, dropout and batch
    statistics.
    """

    stays_finite: ClassVar[bool] = True
    default_optimizer: ClassVar[Any] = ("adam", 1e-8)
    """Its name, and its epsilon or options, unless `policy_kwargs` give others."""

    @step.instance(Optimizer)
    def optimizer(self, networks: Any, part: str) -> Optimizer:
        """The optimiser of the attribute of the networks that is called `part`."""
        return Optimizer.chosen_by(self, getattr(networks, part), self.max_grad_norm)

    def descend(
        self,
        networks: Tree,
        part: str,
        loss: Callable[[Tree], tuple[Array, Metrics]],
        state: Any,
        batch: Batch,
        key: PRNGKeyArray,
        *,
        name: str,
    ) -> tuple[Tree, Any, Metrics]:
        """One step of a `part` down `loss(networks)`, which is logged as `name`, plus `extra_loss`.

        In the loss, dropout is on, with masks from `key`, and the part uses and updates its batch
        statistics. Returns the networks, the optimiser's `state` and the metrics.
        """

        def with_part(trained: Any) -> Tree:
            return eqx.tree_at(lambda whole: getattr(whole, part), networks, trained)

        def in_training(trained: Any) -> tuple[Array, Metrics]:
            return loss(with_dropout(with_part(trained), key))

        def total(trained: Any, batch: Batch) -> tuple[Array, Metrics, Any]:
            result, tracked = with_batch_statistics(in_training, trained)
            value, metrics = result
            metrics = {**metrics, name: value}
            if self.extra_loss is None:
                return value, metrics, tracked
            extra, reported = call_extra_loss(self.extra_loss, with_part(trained), batch)
            return value + extra, {**reported, **metrics}, tracked

        trained, state, metrics = self.optimizer(networks, part).once(total, state, batch)
        metrics[f"{part}_gradient_norm"] = metrics.pop("gradient_norm")
        metrics["learning_rate"] = jnp.asarray(self.learning_rate)
        return with_part(trained), state, metrics

    def update_targets(self, networks: Any, tau: ArrayLike) -> Any:
        """Move any target networks a share `tau` of the way to those that they follow."""
        return networks

    def sync_targets(self, networks: Any) -> Any:
        return self.update_targets(networks, 1.0)

    # Meta-experience replay (Riemer et al. 2019)

    def require_envs(self, n_envs: int) -> None:
        super().require_envs(n_envs)
        if self.mer is not None:
            self.require_room_for_newest(n_envs)

    def before_update(self, batch: Batch, round: Round) -> tuple[Self, Batch]:
        """With `mer`, one step of each round learns from the newest transitions, and faster."""
        if self.mer is None:
            return self, batch
        is_newest = round.step == jax.random.randint(round.key, (), 0, round.steps, jnp.int32)
        rate = self.learning_rate * jnp.where(is_newest, self.mer.newest_boost, 1.0)
        return self.with_traced(learning_rate=rate), where(is_newest, round.newest(), batch)

    def after_round(
        self, networks: Any, state: Any, progress: Array, start: Any
    ) -> tuple[Any, Any]:
        """With `mer`, keep only a share of the round's change."""
        if self.mer is None:
            return networks, state
        return polyak(start, networks, self.mer.meta_rate), state


def require_discrete(algorithm: str, action_space: Space[Any]) -> spaces.Discrete[Any]:
    """The space, if it is Discrete. The error names the algorithms that take the others."""
    if not isinstance(action_space, spaces.Discrete):
        others = "SAC, TD3, DDPG, " if isinstance(action_space, spaces.Box) else ""
        raise SpaceError(
            f"{algorithm} needs Discrete actions, not {action_space}. Use {others}PPO or A2C."
        )
    return action_space
