"""The one base of PPO, A2C and TRPO: acting, advantages, and the sum of their losses."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jaxtyping import Array, Float, PRNGKeyArray

from rollwright.learners import step
from rollwright.learners.base import Learner
from rollwright.learners.hooks import call_extra_loss
from rollwright.learners.optimizer import Metrics, Optimizer
from rollwright.learners.prediction import Prediction
from rollwright.maths.distributions import Joint
from rollwright.maths.returns import (
    explained_variance,
    generalized_advantage,
    mean_of,
    td_residuals,
)
from rollwright.networks import ActorCritic
from rollwright.networks.normalization import refuse_training_mode, with_batch_statistics
from rollwright.settings.on_policy import ActorCriticSettings
from rollwright.transition import Decision, Situation, Transition


class Estimates(NamedTuple):
    """A rollout, or a minibatch of it, as the networks that collected it see it."""

    policy: Joint
    """The distribution of actions at each step."""
    log_prob: Float[Array, "*batch"]
    """Of the action taken."""
    value: Float[Array, "*batch"]
    """Of the observation."""
    advantage: Float[Array, "*batch"]
    """From `compute_advantages`."""
    target: Float[Array, "*batch"]
    """The return that the value regresses on, also from `compute_advantages`."""


class ActorCriticLearner(ActorCriticSettings, Learner):
    """A `Learner` that acts with an `ActorCritic`. A subclass writes `init` and `update`."""

    @step.instance(ActorCritic)
    def build_networks(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> ActorCritic:
        """Fresh networks."""
        return ActorCritic(
            observation_space,
            action_space,
            key=key,
            policy=self.policy,
            policy_kwargs=self.policy_kwargs,
            use_sde=self.use_sde,
        )

    @property
    def default_optimizer(self) -> tuple[str, float]:
        """Its name and epsilon, unless `policy_kwargs` give others."""
        return "adam", 1e-5

    @step.instance(Optimizer)
    def optimizer(self, networks: ActorCritic) -> Optimizer:
        """The one optimiser of all the networks."""
        refuse_training_mode(networks, type(self).__name__, except_pytorch=True)
        return Optimizer.chosen_by(self, networks, self.max_grad_norm)

    def batch_sizes(self, n_envs: int) -> dict[str, int]:
        return {}

    def initial_memory(self, networks: ActorCritic) -> Any:
        return np.zeros(networks.memory_size, np.float32) if self.recurrent else None

    def act(self, networks: ActorCritic, situation: Situation, key: PRNGKeyArray) -> Decision:
        features, memory = networks.step(situation.observation, situation.memory)
        policy, _ = networks.heads(features, situation.action_mask)
        if situation.deterministic:
            action = policy.mode()
        elif self.use_sde:
            action = networks.explore(features, situation.lasting_key(self.sde_sample_freq))
        else:
            action = policy.sample(key)
        extras = {"memory": situation.memory} if self.recurrent else {}
        return Decision(networks.head.unflatten(action), memory, extras)

    def prediction(self, networks: ActorCritic, situation: Situation) -> Prediction:
        features, memory = networks.step(situation.observation, situation.memory)
        return Prediction(*networks.heads(features, situation.action_mask), memory=memory)

    @step.array(lambda values: (values.shape, values.shape))
    def compute_advantages(
        self,
        rollout: Transition,
        values: Float[Array, "time envs"],
        next_values: Float[Array, "time envs"],
    ) -> tuple[Float[Array, "time envs"], Float[Array, "time envs"]]:
        """Each step's advantage, and the return that its value regresses on: GAE's.

        `next_values` are of the true successors, from before any reset.
        """
        residuals = td_residuals(
            rollout.reward, values, next_values, rollout.terminated, discount=self.gamma
        )
        advantages = generalized_advantage(
            residuals, rollout.ended, decay=self.gamma * self.gae_lambda
        )
        return advantages, advantages + values

    def estimate(self, networks: ActorCritic, rollout: Transition) -> Estimates:
        """Evaluate a whole rollout at once, and compute its advantages."""
        features, memory = networks.step(rollout.observation, rollout.extras.get("memory"))
        policy, values = networks.heads(features, rollout.extras.get("action_mask"))
        next_values = _next_values(networks, rollout, values, memory)
        advantages, returns = self.compute_advantages(rollout, values, next_values)
        log_prob = networks.log_prob(policy, rollout.action)
        return Estimates(policy, log_prob, values, advantages, returns)

    def evaluate_for_loss(
        self, networks: ActorCritic, batch: Transition
    ) -> tuple[tuple[Joint, Array], ActorCritic]:
        """For a loss: the policy and the values; and the networks with any new batch statistics."""
        return with_batch_statistics(lambda training: training.evaluate(batch), networks)

    def total_loss(
        self,
        networks: ActorCritic,
        batch: Transition,
        old: Estimates,
        *,
        policy: Joint,
        policy_loss: Array,
        value_loss: Array,
    ) -> tuple[Array, Metrics]:
        """Add the value loss, the entropy bonus and the user's loss to the policy's."""
        entropy_loss = -mean_of(policy.entropy(), batch.is_present)
        loss = policy_loss + self.vf_coef * value_loss + self.ent_coef * entropy_loss
        metrics = {"value_loss": value_loss, "entropy_loss": entropy_loss}
        if self.extra_loss is not None:
            extra, reported = self.users_loss(networks, batch, old)
            loss, metrics = loss + extra, {**reported, **metrics}
        return loss, {**metrics, "loss": loss}

    def users_loss(
        self, networks: ActorCritic, batch: Transition, old: Estimates
    ) -> tuple[Array, Metrics]:
        """`extra_loss`, or 0 if there is none."""
        if self.extra_loss is None:
            return jnp.float32(0), {}
        known = {"advantage": old.advantage, "return": old.target, "log_prob": old.log_prob}
        batch = batch._replace(extras={**known, **batch.extras})
        return call_extra_loss(self.extra_loss, networks, batch)

    def diagnostics(self, old: Estimates, counted: Array | None = None) -> Metrics:
        """What they all report of a rollout, or of the rows that are `counted`."""
        metrics = {
            "learning_rate": jnp.asarray(self.learning_rate),
            "explained_variance": explained_variance(old.value, old.target, counted),
            "values": old.value,
            "log_probs": old.log_prob,
            "advantages": old.advantage,
            "returns": old.target,
        }
        if old.policy.continuous is not None:
            metrics["std"] = jnp.exp(old.policy.continuous.log_std).mean()
        return metrics


def _next_values(networks: ActorCritic, rollout: Transition, value: Array, memory: Any) -> Array:
    """The values of the true successors, taken with the memory from before any reset."""

    def value_of(observation: Any, memory: Any) -> Array:
        return networks.heads(networks.step(observation, memory)[0], None)[1]

    if not any(leaf.is_image for leaf in networks.encoder.layout.leaves):
        return value_of(rollout.next_observation, memory)
    # Images are costly, and a successor is the next observation except at a timeout or the end.
    is_new = rollout.truncated.any(-1).at[-1].set(True)
    return jax.lax.map(
        lambda row: jax.lax.cond(row[0], lambda: value_of(*row[2:]), lambda: row[1]),
        (is_new, jnp.roll(value, -1, 0), rollout.next_observation, memory),
    )
