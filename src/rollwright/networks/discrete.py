"""An actor and critics for one Discrete action, behind the methods of the continuous ones.

A unit action is one-hot. The policy's probabilities can take its place, and then a value is the
exact mean over the actions.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from rollwright.maths.distributions import OneHot
from rollwright.networks.action_scale import UnitAction
from rollwright.networks.continuous import ActorAndCritics
from rollwright.networks.layers import MLP
from rollwright.networks.memory import AnyEncoder
from rollwright.transition import Decision, Situation


class CategoricalActor(eqx.Module):
    """A policy with a logit for each action."""

    encoder: AnyEncoder
    layers: MLP

    def __call__(self, observation: Any) -> OneHot:
        return OneHot(jax.nn.log_softmax(self.layers(self.encoder(observation))))


class DiscreteActorAndCritics(ActorAndCritics):
    """Each critic has an output for each action, and gives them all if the action is None."""

    def policy(self, observation: Any, mask: Array | None = None) -> OneHot:
        return self.actor(observation).masked(mask)

    def draw(
        self, observation: Any, mask: Array | None, key: PRNGKeyArray
    ) -> tuple[UnitAction, Array]:
        policy = self.policy(observation, mask)
        return policy.probs, (policy.probs * policy.log_probs).sum(-1)

    def q(self, observation: Any, action: UnitAction | None) -> Array:
        return _of(self.critics(observation, None, self.actor), action)

    def target_q(self, observation: Any, action: UnitAction | None) -> Array:
        return _of(self.target_critics(observation, None, self.lagging_actor), action)

    def combined(
        self,
        q: Callable[..., Array],
        combine: Callable[[Array], Array],
        observation: Any,
        action: UnitAction,
    ) -> Float[Array, " batch"]:
        return _of(jax.vmap(combine, -1, -1)(q(observation, None)), action)

    def decide(
        self, action: Array, situation: Situation, key: PRNGKeyArray, *_: Any, **__: Any
    ) -> Decision:
        """The policy's action, or during the warm-up any legal one."""
        if not situation.deterministic:
            anything = OneHot(jnp.zeros_like(action)).masked(situation.action_mask)
            action = jnp.where(situation.warming_up, anything.sample(key)[0], action)
        return Decision(self.scale.from_unit(action))


def _of(values: Float[Array, "*batch actions"], action: UnitAction | None) -> Array:
    return values if action is None else (values * action).sum(-1)
