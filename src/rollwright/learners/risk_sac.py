"""SAC with a categorical critic, a CVaR actor, and the chaotic mean-variance penalty.

The penalty (Vadori et al. 2020) is the variance of the return's unpredictable part: the
discounted sum of squared differences between rewards and their expectations.
"""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from gymnasium import Space
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from rollwright.learners.continuous import Optimizers
from rollwright.learners.optimizer import Metrics
from rollwright.learners.sac import SAC
from rollwright.maths.projections import Support, cross_entropy
from rollwright.maths.randomness import branch, numpy_generator
from rollwright.maths.risk import cvar
from rollwright.maths.trees import polyak
from rollwright.networks.continuous import ActorCritics, Critics, UnitAction
from rollwright.networks.layers import Initializer
from rollwright.settings.risk_sac import RiskSACSettings
from rollwright.transition import Batch


class RiskNetworks(ActorCritics):
    """The critics give logits over the support."""

    model: Critics
    """Predicts the reward, and perhaps the next observation's features after it."""
    variance: Critics
    target_variance: Critics
    support: Support
    target_support: Support

    def q(self, observation: Any, action: UnitAction) -> Float[Array, "critics *batch"]:
        return self.support.mean(jax.nn.softmax(self.critics(observation, action, self.actor)))

    def target_q(self, observation: Any, action: UnitAction) -> Float[Array, "critics *batch"]:
        logits = self.target_critics(observation, action, self.lagging_actor)
        return self.target_support.mean(jax.nn.softmax(logits))

    def returns(self, observation: Any, action: UnitAction) -> Float[Array, "*batch atoms"]:
        """The probability of each atom."""
        return self.lower(self.critics(observation, action, self.actor))

    def chaos(self, observation: Any, action: UnitAction) -> Float[Array, "*batch"]:
        """U, the chaotic variance."""
        return _highest_variance(self.variance(observation, action, self.actor))

    def lower(self, logits: Float[Array, "critics *batch atoms"]) -> Float[Array, "*batch atoms"]:
        """For each row, the distribution of the critic whose mean is lowest."""
        probs = jax.nn.softmax(logits)
        return jnp.take_along_axis(probs, self.support.mean(probs).argmin(0)[None, ..., None], 0)[0]


def _highest_variance(outputs: Float[Array, "critics *batch 1"]) -> Float[Array, "*batch"]:
    """Never negative, since the actor would seek out such errors."""
    return jax.nn.softplus(outputs[..., 0].max(0))


class RiskSAC(RiskSACSettings, SAC):
    """The actor maximises CVaR(s, a) − β·U(s, a), and its entropy."""

    usual_critics: ClassVar[int] = 1

    def init(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> tuple[RiskNetworks, Optimizers]:
        plain, optimizers = self.with_temperature(
            *self.build(observation_space, action_space, key, outputs=self.support_dim)
        )
        initializer = Initializer(numpy_generator(branch(key, 0)), orthogonal=False)
        like = (plain.actor.encoder, plain.scale, initializer)
        model = self.build_critics(*like, 1, 1 + self.next_state_cost * plain.actor.encoder.size)
        variance = self.build_critics(*like, len(plain.critics.heads), 1)
        support = Support.between(self.min_v, self.max_v, self.support_dim)
        networks = RiskNetworks(
            **vars(plain),
            model=model,
            variance=variance,
            target_variance=variance,
            support=support,
            target_support=support,
        )
        others = [self.descent(part).initial_state() for part in (model, variance)]
        return networks, optimizers._replace(critics=(optimizers.critics, *others))

    def worth(self, networks: Any, observation: Any, action: UnitAction) -> tuple[Array, Metrics]:
        probs = networks.returns(observation, action)
        tail = cvar(networks.support.atoms, probs, self.cvar_alpha)
        variance = networks.chaos(observation, action)
        mean = networks.support.mean(probs)
        metrics = {"cvar": tail.mean(), "mean_value": mean.mean(), "variance": variance.mean()}
        return tail - self.cmv_beta * variance, metrics

    def improve_critics(
        self, networks: Any, optimizer: Any, batch: Batch, key: PRNGKeyArray
    ) -> tuple[RiskNetworks, Any, Metrics]:
        action = networks.scale.to_unit(batch.action)
        next_action, log_prob = networks.actor(batch.next_observation).sample(key)
        ahead = (batch.next_observation, next_action, networks.lagging_actor)

        soft = networks.target_support.atoms - (self.temperature(networks) * log_prob)[:, None]
        returns = batch.reward[:, None] + batch.discount[:, None] * soft
        probs = networks.lower(networks.target_critics(*ahead))
        support = networks.support.covering(returns, probs)
        networks = dataclasses.replace(networks, support=support)
        target = support.project(returns, probs)

        def critic_loss(networks: RiskNetworks) -> tuple[Array, Metrics]:
            logits = networks.critics(batch.observation, action, networks.actor)
            losses, divergences = cross_entropy(target, logits)
            loss = (batch.weight * losses).mean(-1).sum()
            return loss, {"critic_loss": loss, "errors": divergences.mean(0)}

        def model_loss(networks: RiskNetworks) -> tuple[Array, Metrics]:
            predicted = networks.model(batch.observation, action, networks.actor)[0]
            squares = (predicted - self._outcome(networks, batch)) ** 2
            metrics = {"reward_model_loss": squares[:, 0].mean(), "costs": squares.sum(-1)}
            if self.next_state_cost:
                metrics["next_state_model_loss"] = squares[:, 1:].sum(-1).mean()
            return (batch.weight * squares.sum(-1)).mean(), metrics

        networks, critics, of_critics = self.descend(
            networks, "critics", critic_loss, optimizer[0], batch
        )
        networks, model, of_model = self.descend(networks, "model", model_loss, optimizer[1], batch)
        wanted = of_model["costs"] + batch.discount**2 * _highest_variance(
            networks.target_variance(*ahead)
        )

        def variance_loss(networks: RiskNetworks) -> tuple[Array, Metrics]:
            # The gradient passes straight through the softplus, or a U near 0 could never rise.
            raw = networks.variance(batch.observation, action, networks.actor)[..., 0]
            variance = raw + jax.lax.stop_gradient(jax.nn.softplus(raw) - raw)
            assert variance.shape[1:] == wanted.shape
            loss = (batch.weight * (variance - wanted) ** 2).mean()
            return loss, {"variance_loss": loss}

        networks, variance, of_variance = self.descend(
            networks, "variance", variance_loss, optimizer[2], batch
        )
        ends = {"mass_at_min_v": target[:, 0].mean(), "mass_at_max_v": target[:, -1].mean()}
        ends |= {"min_v": support.low, "max_v": support.high}
        return networks, (critics, model, variance), of_critics | of_model | of_variance | ends

    def _outcome(self, networks: RiskNetworks, batch: Batch) -> Float[Array, "batch outputs"]:
        """What the model should have predicted."""
        if not self.next_state_cost:
            return batch.reward[:, None]
        encoder = networks.target_critics.encoder or networks.lagging_actor.encoder
        return jnp.column_stack([batch.reward, encoder(batch.next_observation)])

    def follow(self, networks: Any, share: ArrayLike) -> Any:
        lagging = {
            "target_variance": polyak(networks.target_variance, networks.variance, share),
            "target_support": polyak(networks.target_support, networks.support, share),
        }
        return dataclasses.replace(super().follow(networks, share), **lagging)
