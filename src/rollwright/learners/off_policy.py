"""What the shipped replay learners share: optimisers, the user's loss, and lagging copies."""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from gymnasium import Space, spaces
from jaxtyping import Array, ArrayLike

from rollwright.errors import SpaceError
from rollwright.learners.base import ReplayLearner
from rollwright.learners.hooks import call_extra_loss
from rollwright.learners.optimizer import Metrics, Optimizer
from rollwright.maths.trees import Tree
from rollwright.settings.off_policy import OffPolicySettings
from rollwright.transition import Batch


def falling_rate(settings: Any, progress: Any) -> Any:
    """ε, which falls in a straight line. `progress` is an array of NumPy's or JAX's."""
    done = (progress / (settings.exploration_fraction + 1e-30)).clip(max=1.0)
    return (1 - done) * settings.exploration_initial_eps + done * settings.exploration_final_eps


class OffPolicyLearner(ReplayLearner, OffPolicySettings):
    """Subclasses declare `policy_kwargs`."""

    stays_finite: ClassVar[bool] = True
    usual_optimizer: ClassVar[tuple[str, float]] = ("adam", 1e-8)
    """With its epsilon."""

    def descent(self, part: Any, max_norm: ArrayLike | None = None) -> Optimizer:
        """Gradient steps on one part of the networks."""
        return Optimizer.chosen_by(self, part, max_norm)

    def descend(
        self,
        networks: Tree,
        name: str,
        loss: Callable[[Tree], tuple[Array, Metrics]],
        optimizer: Any,
        batch: Batch,
        max_norm: ArrayLike | None = None,
    ) -> tuple[Tree, Any, Metrics]:
        """One step on the part called `name`, down `loss(networks)` plus the user's."""

        def with_part(part: Any) -> Tree:
            return eqx.tree_at(lambda whole: getattr(whole, name), networks, part)

        def total(part: Any, batch: Batch) -> tuple[Array, Metrics]:
            value, metrics = loss(with_part(part))
            assert jnp.shape(value) == ()
            if self.extra_loss is None:
                return value, metrics
            extra, reported = call_extra_loss(self.extra_loss, with_part(part), batch)
            return value + extra, {**reported, **metrics}

        descent = self.descent(getattr(networks, name), max_norm)
        part, optimizer, metrics = descent.once(total, optimizer, batch)
        metrics[f"{name}_gradient_norm"] = metrics.pop("gradient_norm")
        return (
            with_part(part),
            optimizer,
            {**metrics, "learning_rate": jnp.asarray(self.learning_rate)},
        )


def require_discrete(algorithm: str, action_space: Space[Any]) -> spaces.Discrete[Any]:
    """The space, if it is Discrete. The error names the algorithms that take the others."""
    if not isinstance(action_space, spaces.Discrete):
        others = "SAC, TD3, DDPG, " if isinstance(action_space, spaces.Box) else ""
        raise SpaceError(
            f"{algorithm} needs Discrete actions, not {action_space}. Use {others}PPO or A2C."
        )
    return action_space
