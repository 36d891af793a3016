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

from rollwright import Batch, Update
from rollwright.learners import SAC, Metrics, OptimizerStates, step
from rollwright.maths import Support, branch, cross_entropy, cvar, polyak
from rollwright.networks import ActorAndCritics, Critics, NetworkBuilder, with_dropout
from rollwright.settings.risk_sac import RiskSACSettings


class RiskNetworks(ActorAndCritics):
    """The critics give logits over the support."""

    model: Critics
    """Predicts the reward, and perhaps the next observation's features after it."""
    variance: Critics
    target_variance: Critics
    support: Support
    target_support: Support

    def q(self, observation: Any, action: Array) -> Float[Array, "critics *batch"]:
        return self.support.mean(jax.nn.softmax(self.critics(observation, action, self.actor)))

    def target_q(self, observation: Any, action: Array) -> Float[Array, "critics *batch"]:
        logits = self.target_critics(observation, action, self.lagging_actor)
        return self.target_support.mean(jax.nn.softmax(logits))

    def chaos(self, observation: Any, action: Array) -> Float[Array, "*batch"]:
        """U, the chaotic variance."""
        return _highest_variance(self.variance(observation, action, self.actor))


def _highest_variance(outputs: Float[Array, "critics *batch 1"]) -> Float[Array, "*batch"]:
    """Never negative, since the actor would seek out such errors."""
    return jax.nn.softplus(outputs[..., 0].max(0))


class RiskSAC(RiskSACSettings, SAC):
    """The actor maximises CVaR(s, a) − β·U(s, a), and its entropy."""

    takes_discrete: ClassVar[bool] = False

    def init(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> tuple[RiskNetworks, OptimizerStates]:
        plain, state = super().init(observation_space, action_space, key)
        builder = NetworkBuilder(self, observation_space, action_space, branch(key, 0))
        outputs = 1 + self.next_state_cost * (plain.critics.encoder or plain.actor.encoder).size
        model = builder.critics(plain.actor, 1, outputs=outputs)
        variance = builder.critics(plain.actor, len(plain.critics.heads))
        support = Support.between(self.min_v, self.max_v, self.support_dim)
        networks = RiskNetworks(
            **vars(plain),
            model=model,
            variance=variance,
            target_variance=variance,
            support=support,
            target_support=support,
        )
        others = [self.optimizer(networks, part).initial_state() for part in ("model", "variance")]
        return networks, state._replace(critics=(state.critics, *others))

    def build_critics(self, builder: NetworkBuilder, actor: Any) -> Critics:
        return builder.critics(actor, self.policy_kwargs.n_critics or 1, outputs=self.support_dim)

    # The target and the losses

    def _chosen(self, logits: Float[Array, "critics batch atoms"], support: Support) -> Array:
        """For each row, the distribution whose mean is nearest to what `combine_critics` gives."""
        probs = jax.nn.softmax(logits)
        means = support.mean(probs)
        nearest = jnp.abs(means - self.combine_critics(means)).argmin(0)
        return jnp.take_along_axis(probs, nearest[None, :, None], 0)[0]

    @step.array(lambda self, batch: ((len(batch.reward), self.support_dim),) * 2)
    def critic_target(self, networks: Any, batch: Batch, key: PRNGKeyArray) -> tuple[Array, Array]:
        """The returns r + γ(z − η log π(a′|s′)) for each atom z, and their probabilities."""
        action, log_prob = networks.actor(batch.next_observation).sample(key)
        soft = networks.target_support.atoms - (self.temperature(networks) * log_prob)[:, None]
        logits = networks.target_critics(batch.next_observation, action, networks.lagging_actor)
        returns = batch.reward[:, None] + batch.discount[:, None] * soft
        return returns, self._chosen(logits, networks.support)

    def critic_loss(
        self, networks: Any, batch: Batch, target: Float[Array, "batch atoms"], key: PRNGKeyArray
    ) -> tuple[Array, Metrics]:
        """The cross-entropy from the target, as projected onto the atoms; summed over critics."""
        action = networks.scale.to_unit(batch.action)
        logits = networks.critics(batch.observation, action, networks.actor)
        losses, divergences = cross_entropy(target, logits)
        q = networks.support.mean(jax.nn.softmax(logits))
        metrics = {"errors": divergences.mean(0), "mean_q": q.mean()}
        return (batch.weight * losses).mean(-1).sum(), metrics

    @step.loss(costs=lambda batch: batch.reward.shape)
    def model_loss(self, networks: RiskNetworks, batch: Batch) -> tuple[Array, Metrics]:
        """The model's squared error. The metric `costs`, that of each row, is what U sums."""
        outcome = batch.reward[:, None]
        if self.next_state_cost:
            encoder = networks.target_critics.encoder or networks.lagging_actor.encoder
            outcome = jnp.column_stack([outcome, encoder(batch.next_observation)])
        action = networks.scale.to_unit(batch.action)
        squares = (networks.model(batch.observation, action, networks.actor)[0] - outcome) ** 2
        metrics = {"reward_model_loss": squares[:, 0].mean(), "costs": squares.sum(-1)}
        if self.next_state_cost:
            metrics["next_state_model_loss"] = squares[:, 1:].sum(-1).mean()
        return (batch.weight * squares.sum(-1)).mean(), metrics

    @step.loss()
    def variance_loss(
        self, networks: RiskNetworks, batch: Batch, target: Float[Array, " batch"]
    ) -> tuple[Array, Metrics]:
        """The squared error of U(s, a) from the target, which is the cost plus γ²Ū(s′, a′)."""
        action = networks.scale.to_unit(batch.action)
        raw = networks.variance(batch.observation, action, networks.actor)[..., 0]
        # The gradient passes straight through the softplus, or a U near 0 could never rise.
        variance = raw + jax.lax.stop_gradient(jax.nn.softplus(raw) - raw)
        return (batch.weight * (variance - target) ** 2).mean(), {}

    def actor_objective(self, networks: Any, batch: Batch, action: Array) -> Array:
        """CVaR(s, a) − β·U(s, a)."""
        risks = self._risks(networks, batch, action)
        return risks["cvar"] - self.cmv_beta * risks["variance"]

    def actor_loss(self, networks: Any, batch: Batch, key: PRNGKeyArray) -> tuple[Array, Metrics]:
        loss, metrics = super().actor_loss(networks, batch, key)
        risks = self._risks(networks, batch, networks.actor(batch.observation).sample(key)[0])
        return loss, metrics | jax.tree.map(jnp.mean, risks)

    def _risks(self, networks: RiskNetworks, batch: Batch, action: Array) -> Metrics:
        logits = networks.critics(batch.observation, action, networks.actor)
        probs = self._chosen(logits, networks.support)
        return {
            "cvar": cvar(networks.support.atoms, probs, self.cvar_alpha),
            "mean_value": networks.support.mean(probs),
            "variance": networks.chaos(batch.observation, action),
        }

    def update_targets(self, networks: Any, tau: ArrayLike) -> Any:
        moved: Any = super().update_targets(networks, tau)
        return dataclasses.replace(
            moved,
            target_variance=polyak(networks.target_variance, networks.variance, tau),
            target_support=polyak(networks.target_support, networks.support, tau),
        )

    # The update

    def update_critics(
        self, networks: Any, state: OptimizerStates, batch: Batch, key: PRNGKeyArray
    ) -> Update:
        """One gradient step each of the critics, the model and U."""
        ahead, later = with_dropout(networks, key), branch(key, 1)
        returns, probs = self.critic_target(ahead, batch, key)
        support = networks.support.covering(returns, probs)
        networks = dataclasses.replace(networks, support=support)
        target = support.project(returns, probs)
        next_action, _ = ahead.actor(batch.next_observation).sample(key)
        next_variance = _highest_variance(
            ahead.target_variance(batch.next_observation, next_action, ahead.lagging_actor)
        )

        def critic_loss(networks: RiskNetworks) -> tuple[Array, Metrics]:
            return self.critic_loss(networks, batch, target, later)

        def model_loss(networks: RiskNetworks) -> tuple[Array, Metrics]:
            return self.model_loss(networks, batch)

        def variance_loss(networks: RiskNetworks) -> tuple[Array, Metrics]:
            wanted = metrics["costs"] + batch.discount**2 * next_variance
            return self.variance_loss(networks, batch, wanted)

        metrics = {"mass_at_min_v": target[:, 0].mean(), "mass_at_max_v": target[:, -1].mean()}
        metrics |= {"min_v": support.low, "max_v": support.high}
        losses, states = (
            {"critics": critic_loss, "model": model_loss, "variance": variance_loss},
            [],
        )
        for (part, loss), before in zip(losses.items(), state.critics, strict=True):
            networks, after, reported = self.descend(
                networks, part, loss, before, batch, later, name=loss.__name__
            )
            metrics |= reported
            states.append(after)
        return Update(networks, state._replace(critics=tuple(states)), metrics)
