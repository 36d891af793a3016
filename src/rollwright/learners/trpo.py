"""Trust region policy optimisation (Schulman et al. 2015)."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from gymnasium import Space
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray

from rollwright import Transition, Update
from rollwright.learners import ActorCriticLearner, Estimates, Metrics, Optimizer, step
from rollwright.maths import (
    Joint,
    branch,
    conjugate_gradient,
    fisher_product,
    line_search,
    replicated,
    sharded,
    standardize,
)
from rollwright.networks import ActorCritic, refuse_training_mode
from rollwright.settings.trpo import TRPOSettings

Rows = tuple[Transition, Estimates]


class TRPO(TRPOSettings, ActorCriticLearner):
    """The longest step along the natural gradient whose KL stays below `target_kl`."""

    def init(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> tuple[ActorCritic, Any]:
        networks = self.build_networks(observation_space, action_space, key)
        refuse_training_mode(networks, type(self).__name__)
        return networks, self.optimizer(networks).initial_state()

    def optimizer(self, networks: ActorCritic) -> Optimizer:
        """That of the critic's own layers. An encoder that it shares is the policy's."""
        return Optimizer.chosen_by(self, networks.halves()[1], self.max_grad_norm)

    def batch_sizes(self, n_envs: int) -> dict[str, int]:
        return {"batch_size": min(self.batch_size, n_envs * self.n_steps)}

    @step.array(lambda: ())
    def policy_objective(
        self, ratio: Float[Array, " batch"], advantage: Float[Array, " batch"]
    ) -> Float[Array, ""]:
        """J, the mean of A·π(a|s)/π_old(a|s)."""
        return (advantage * ratio).mean()

    @step.loss()
    def value_loss(self, values: Float[Array, " batch"], old: Estimates) -> tuple[Array, Metrics]:
        """(V(s) − R)²."""
        return ((values - old.target) ** 2).mean(), {}

    def update(
        self, networks: ActorCritic, state: Any, rollout: Transition, key: Array, progress: Array
    ) -> Update:
        old = self.estimate(networks, rollout)
        rows: Rows = jax.tree.map(
            lambda array: array.swapaxes(0, 1).reshape(-1, *array.shape[2:]), (rollout, old)
        )
        networks, of_actor = self.update_actor(networks, self._sample(rows, branch(key, 0)))
        networks, state, of_critic = self.update_critic(networks, state, replicated(rows), key)
        metrics = {**of_critic, **of_actor, **self.diagnostics(old), "n_updates": 1}
        return Update(networks, state, metrics)

    def _sample(self, rows: Rows, key: PRNGKeyArray) -> Rows:
        if self.sub_sampling_factor == 1:
            return rows
        chosen = jax.random.permutation(key, len(rows[0].reward))[:: self.sub_sampling_factor]
        return jax.tree.map(lambda array: array[chosen], rows)

    def update_actor(self, networks: ActorCritic, rows: Rows) -> tuple[ActorCritic, Metrics]:
        """One step of the policy; or none, if no step that is tried is both near and better."""
        (batch, old), (actor, critic) = rows, networks.halves()
        advantage = standardize(old.advantage) if self.normalize_advantage else old.advantage
        start, unravel = ravel_pytree(actor)

        def policy_at(weights: Array) -> Joint:
            return eqx.combine(unravel(weights), critic).evaluate(batch)[0]

        def measured(weights: Array) -> tuple[Array, Array]:
            """J, and KL(π ‖ π_old)."""
            moved, policy = eqx.combine(unravel(weights), critic), policy_at(weights)
            ratio = jnp.exp(moved.log_prob(policy, batch.action) - old.log_prob)
            extra, _ = self.users_loss(moved, batch, old)
            return self.policy_objective(ratio, advantage) - extra, policy.kl(old.policy).mean()

        before, gradient = jax.value_and_grad(lambda weights: measured(weights)[0])(start)
        fisher = fisher_product(policy_at, start)

        def curvature(vector: Array) -> Array:
            return fisher(vector) + self.cg_damping * vector

        def is_good(weights: Array) -> Array:
            objective, kl = measured(weights)
            return (kl < self.target_kl) & (objective > before)  # and so neither is NaN

        direction = conjugate_gradient(curvature, gradient, self.cg_max_steps)
        longest = direction * jnp.sqrt(2 * self.target_kl / (direction @ curvature(direction)))
        search = self.line_search_shrinking_factor, self.line_search_max_iter
        weights, is_found = line_search(is_good, start, longest, *search)
        objective, kl = measured(weights)
        return eqx.combine(unravel(weights), critic), {
            "policy_objective": objective,
            "kl_divergence_loss": kl,
            "is_line_search_success": is_found,
            "actor_gradient_norm": jnp.linalg.norm(gradient),
        }

    def update_critic(
        self, networks: ActorCritic, state: Any, rows: Rows, key: PRNGKeyArray
    ) -> Update:
        """Epochs of minibatch steps on the value loss."""
        actor, _ = networks.halves()

        def loss(critic: Any, rows: Rows) -> tuple[Array, Metrics]:
            whole, (batch, old) = eqx.combine(actor, critic), sharded(rows)
            value, metrics = self.value_loss(whole.evaluate(batch)[1], old)
            extra, reported = self.users_loss(whole, batch, old)
            return value + extra, {**reported, **metrics, "value_loss": value}

        critic, state, metrics = self.optimizer(networks).epochs(
            loss, state, rows, key, n_epochs=self.n_critic_updates, batch_size=self.batch_size
        )
        return Update(eqx.combine(actor, critic), state, metrics)
