"""What PPO and A2C share: acting, advantage estimates, and the terms beside the policy's loss."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jaxtyping import Array, Float, PRNGKeyArray

from rollwright.learners.base import Learner
from rollwright.learners.hooks import call_extra_loss
from rollwright.learners.optimizer import Metrics, Optimizer
from rollwright.maths.distributions import Joint
from rollwright.maths.layout import Layout
from rollwright.maths.returns import explained_variance, generalized_advantage, td_residuals
from rollwright.networks import ActorCritic
from rollwright.networks.numpy_policy import Sampling
from rollwright.settings.on_policy import ActorCriticSettings
from rollwright.transition import Decision, Situation, Transition


class Assessment(NamedTuple):
    """A rollout as the networks that collected it see it."""

    policy: Joint
    log_prob: Float[Array, "*batch"]
    value: Float[Array, "*batch"]
    advantage: Float[Array, "*batch"]
    target: Float[Array, "*batch"]
    """The λ-return."""


class ActorCriticLearner(ActorCriticSettings, Learner):
    """Subclasses write `update`."""

    def build(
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
    def usual_optimizer(self) -> tuple[str, float]:
        """With its epsilon."""
        return "adam", 1e-5

    def descent(self, networks: ActorCritic) -> Optimizer:
        """Gradient steps on the networks."""
        return Optimizer.chosen_by(self, networks, self.max_grad_norm)

    def batch_sizes(self, n_envs: int) -> dict[str, int]:
        """Beside the environments, what devices must share evenly, by its name in an error."""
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

    def _in_numpy(self, networks: ActorCritic, actions: Layout, progress: Any) -> Sampling | None:
        return Sampling.of(networks, actions)

    def assess(self, networks: ActorCritic, rollout: Transition) -> Assessment:
        """Evaluate a whole rollout at once, and estimate its advantages."""
        features, memory = networks.step(rollout.observation, rollout.extras.get("memory"))
        policy, value = networks.heads(features, rollout.extras.get("action_mask"))
        next_value = _next_values(networks, rollout, value, memory)
        residuals = td_residuals(
            rollout.reward, value, next_value, rollout.terminated, discount=self.gamma
        )
        advantage = generalized_advantage(
            residuals, rollout.ended, decay=self.gamma * self.gae_lambda
        )
        log_prob = networks.log_prob(policy, rollout.action)
        return Assessment(policy, log_prob, value, advantage, advantage + value)

    def total_loss(
        self,
        networks: ActorCritic,
        batch: Transition,
        old: Assessment,
        *,
        policy: Joint,
        policy_loss: Array,
        value_loss: Array,
    ) -> tuple[Array, Metrics]:
        """Add the value loss, the entropy bonus and the user's loss to the policy's."""
        entropy_loss = -policy.entropy().mean()
        loss = policy_loss + self.vf_coef * value_loss + self.ent_coef * entropy_loss
        metrics = {"value_loss": value_loss, "entropy_loss": entropy_loss}
        if self.extra_loss is not None:
            known = {"advantage": old.advantage, "return": old.target, "log_prob": old.log_prob}
            batch = batch._replace(extras={**known, **batch.extras})
            extra, reported = call_extra_loss(self.extra_loss, networks, batch)
            loss, metrics = loss + extra, {**reported, **metrics}
        return loss, {**metrics, "loss": loss}

    def diagnostics(self, old: Assessment) -> Metrics:
        """What both algorithms report of a rollout."""
        metrics = {
            "learning_rate": jnp.asarray(self.learning_rate),
            "explained_variance": explained_variance(old.value, old.target),
            "values": old.value,
            "log_probs": old.log_prob,
            "advantages": old.advantage,
            "returns": old.target,
        }
        if old.policy.continuous is not None:
            metrics["std"] = jnp.exp(old.policy.continuous.log_std).mean()
        return metrics


def _next_values(networks: ActorCritic, rollout: Transition, value: Array, memory: Any) -> Array:
    """The values of the true successors, judged with the memory from before any reset."""

    def judged(observation: Any, memory: Any) -> Array:
        return networks.heads(networks.step(observation, memory)[0], None)[1]

    if not any(leaf.is_image for leaf in networks.encoder.layout.leaves):
        return judged(rollout.next_observation, memory)
    # Images are costly, and a successor is the next observation but at a timeout or the end.
    is_new = rollout.truncated.any(-1).at[-1].set(True)
    return jax.lax.map(
        lambda row: jax.lax.cond(row[0], lambda: judged(*row[2:]), lambda: row[1]),
        (is_new, jnp.roll(value, -1, 0), rollout.next_observation, memory),
    )
