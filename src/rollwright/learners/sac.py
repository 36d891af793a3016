"""Soft actor-critic (Haarnoja et al. 2018)."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from rollwright.errors import SettingError
from rollwright.learners.base import Update, refuse_restart
from rollwright.learners.continuous import ContinuousLearner, Optimizers
from rollwright.learners.optimizer import Metrics, Optimizer
from rollwright.maths.randomness import branch
from rollwright.networks.continuous import ActorCritics, SquashedActor, UnitAction
from rollwright.networks.encoders import Encoder
from rollwright.networks.layers import Initializer
from rollwright.settings.sac import SACSettings
from rollwright.transition import Batch, Situation


class SAC(SACSettings, ContinuousLearner):
    """Maximise the return plus η times the policy's entropy. η is the temperature, `ent_coef`."""

    def init(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> tuple[ActorCritics, Optimizers]:
        return self.with_temperature(*self.build(observation_space, action_space, key))

    def with_temperature(
        self, networks: ActorCritics, optimizers: Optimizers
    ) -> tuple[ActorCritics, Optimizers]:
        """Add log η and its optimiser, if it is learned."""
        if not self.learns_temperature:
            return networks, optimizers
        start = float(str(self.ent_coef).partition("_")[2] or 1)
        log_ent_coef: Any = np.array(np.log(start), np.float32)
        return (
            dataclasses.replace(networks, log_ent_coef=log_ent_coef),
            optimizers._replace(temperature=self._tuner(log_ent_coef).initial_state()),
        )

    @classmethod
    def overridden(cls, saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        values = super().overridden(saved, given)
        if str(values["ent_coef"]).startswith("auto_"):
            refuse_restart(saved, values, "ent_coef")
        return values

    def adjusted(self, name: str, value: Any) -> Self:
        if name == "ent_coef" and (self.learns_temperature or isinstance(value, str)):
            raise SettingError("Whether ent_coef is learned is fixed when the agent is made.")
        return super().adjusted(name, value)

    def build_actor(
        self, encoder: Encoder, widths: tuple[int, ...], actions: int, initializer: Initializer
    ) -> SquashedActor:
        return SquashedActor(
            encoder, widths, actions, self.policy_kwargs, initializer, use_sde=self.use_sde
        )

    @property
    def warms_up_uniformly(self) -> bool:
        return not self.use_sde_at_warmup

    def propose(
        self, networks: ActorCritics, situation: Situation, key: PRNGKeyArray
    ) -> UnitAction:
        if situation.deterministic:
            return networks.actor(situation.observation).mode()
        if self.use_sde:
            lasting = situation.lasting_key(self.sde_sample_freq)
            return networks.actor.explore(situation.observation, lasting)
        return networks.actor(situation.observation).sample(key)[0]

    def temperature(self, networks: ActorCritics) -> ArrayLike:
        """η."""
        return self.ent_coef if networks.log_ent_coef is None else jnp.exp(networks.log_ent_coef)

    def update(
        self, networks: ActorCritics, state: Optimizers, batch: Batch, key: Array, progress: Array
    ) -> Update:
        temperature = self.temperature(networks)
        networks, critics, of_critics = self.improve_critics(networks, state.critics, batch, key)

        def actor_loss(networks: ActorCritics) -> tuple[Array, Metrics]:
            action, log_prob = networks.actor(batch.observation).sample(branch(key, 0))
            worth, metrics = self.worth(networks, batch.observation, action)
            loss = (temperature * log_prob - worth).mean()
            return loss, {**metrics, "actor_loss": loss, "entropy": -log_prob.mean()}

        networks, actor, of_actor = self.descend(networks, "actor", actor_loss, state.actor, batch)
        networks, tuner, of_tuning = self._tune(networks, state.temperature, of_actor["entropy"])
        networks = self.follow(networks, jnp.where(state.phase == 0, self.tau, 0.0))
        state = Optimizers(actor, critics, tuner, (state.phase + 1) % self.target_update_interval)
        metrics = {**of_critics, **of_actor, **of_tuning, "ent_coef": temperature}
        return Update(networks, state, metrics)

    def improve_critics(
        self, networks: ActorCritics, optimizer: Any, batch: Batch, key: PRNGKeyArray
    ) -> tuple[ActorCritics, Any, Metrics]:
        """One step towards r + γ(min Q̄(s′, a′) − η log π(a′|s′)), with a′ drawn from π."""
        action, log_prob = networks.actor(batch.next_observation).sample(key)
        value = networks.target_q(batch.next_observation, action).min(0)
        soft_value = value - self.temperature(networks) * log_prob
        return self.regress_critics(networks, optimizer, batch, soft_value, weight=0.5)

    def worth(
        self, networks: ActorCritics, observation: Any, action: UnitAction
    ) -> tuple[Float[Array, " batch"], Metrics]:
        """What the actor maximises besides its entropy."""
        return networks.q(observation, action).min(0), {}

    def _tuner(self, log_ent_coef: Array) -> Optimizer:
        """Plain Adam, as in SB3: the networks' weight decay would pull η towards 1."""
        return Optimizer(log_ent_coef, "adam", {"eps": 1e-8}, self.learning_rate, None)

    def _tune(
        self, networks: ActorCritics, optimizer: Any, entropy: Array
    ) -> tuple[ActorCritics, Any, Metrics]:
        """Raise the temperature while the entropy is below its target."""
        if networks.log_ent_coef is None:
            return networks, optimizer, {}
        is_auto = isinstance(self.target_entropy, str)
        excess = entropy - (-networks.scale.size if is_auto else self.target_entropy)

        def loss(log_ent_coef: Array, excess: Array) -> tuple[Array, Metrics]:
            return log_ent_coef * excess, {"ent_coef_loss": log_ent_coef * excess}

        tuned, optimizer, metrics = self._tuner(networks.log_ent_coef).once(loss, optimizer, excess)
        del metrics["gradient_norm"]  # it is the entropy's excess
        return dataclasses.replace(networks, log_ent_coef=tuned), optimizer, metrics
