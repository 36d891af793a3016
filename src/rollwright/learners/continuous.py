"""What SAC, TD3 and AWAC share: their networks, exploration, and the critics' regression."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from rollwright.errors import SpaceError
from rollwright.learners.off_policy import OffPolicyLearner
from rollwright.learners.optimizer import Metrics
from rollwright.maths.layout import Layout, Spaces, is_bounded
from rollwright.maths.randomness import branch, numpy_generator
from rollwright.maths.trees import polyak
from rollwright.networks.continuous import MLP, ActionScale, ActorCritics, Critics, UnitAction
from rollwright.networks.encoders import Encoder, build_encoder
from rollwright.networks.layers import Initializer
from rollwright.settings.networks import POLICIES
from rollwright.settings.noise import ActionNoise
from rollwright.settings.off_policy import ContinuousSettings
from rollwright.transition import Batch, Decision, Situation


class Optimizers(NamedTuple):
    actor: Any
    critics: Any
    temperature: Any
    phase: Int[Array, ""]
    """Gradient steps so far, modulo the period of whatever is delayed."""


class ContinuousLearner(OffPolicyLearner, ContinuousSettings):
    """Subclasses write `build_actor`, `propose` and `update`."""

    usual_critics: ClassVar[int] = 2
    usual_widths: ClassVar[tuple[int, ...]] = (256, 256)

    @abc.abstractmethod
    def build_actor(
        self, encoder: Encoder, widths: tuple[int, ...], actions: int, initializer: Initializer
    ) -> Any:
        """A fresh actor."""

    @abc.abstractmethod
    def propose(
        self, networks: ActorCritics, situation: Situation, key: PRNGKeyArray
    ) -> UnitAction:
        """The policy's action, before any `action_noise`."""

    def build(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        key: PRNGKeyArray,
        *,
        outputs: int = 1,
        target_actor: bool = False,
    ) -> tuple[ActorCritics, Optimizers]:
        """Fresh networks, whose critics have this many outputs, and their optimisers."""
        spaces, settings = Spaces.of(observation_space, action_space), self.policy_kwargs
        _refuse_unbounded(spaces.action, type(self).__name__.removesuffix("Learner"))
        scale, initializer = ActionScale(spaces.action), Initializer(numpy_generator(key), False)
        if isinstance(self.action_noise, ActionNoise):
            self.action_noise.refuse_unfit(scale.size)
        encoder = self._encoder(spaces.observation, initializer)
        actor = self.build_actor(encoder, self._widths("pi"), scale.size, initializer)
        count = settings.n_critics or self.usual_critics
        critics = self.build_critics(encoder, scale, initializer, count, outputs)
        lagging = actor if target_actor or settings.share_features_extractor else None
        optimizers = (self.descent(part).initial_state() for part in (actor, critics))
        return (
            ActorCritics(actor, critics, lagging, critics, None, scale),
            Optimizers._make((*optimizers, None, np.zeros((), np.int32))),
        )

    def build_critics(
        self, like: Encoder, scale: ActionScale, initializer: Initializer, count: int, outputs: int
    ) -> Critics:
        """Fresh networks of an observation and an action, with an encoder like the actor's."""
        settings = self.policy_kwargs
        shape = (like.size + scale.size, self._widths("qf"), outputs, settings.activation_fn)
        return Critics(
            None if settings.share_features_extractor else self._encoder(like.layout, initializer),
            tuple(MLP(*shape, initializer) for _ in range(count)),
        )

    def _encoder(self, observations: Layout, initializer: Initializer) -> Encoder:
        kind = POLICIES[self.policy].encoder
        return build_encoder(observations, kind, self.policy_kwargs, initializer)

    def _widths(self, part: str) -> tuple[int, ...]:
        if self.policy_kwargs.net_arch:
            return self.policy_kwargs.net_arch[part]
        return (256, 256) if self.policy_kwargs.uses_nature_cnn(self.policy) else self.usual_widths

    def outside_training(self) -> Self:
        return self.replace(action_noise=None)

    def initial_memory(self, networks: ActorCritics) -> Any:
        if self.action_noise is None:
            return None
        return jnp.full(networks.scale.size, self.action_noise.initial(), jnp.float32)

    @property
    def warms_up_uniformly(self) -> bool:
        """Whether the first steps ignore the policy."""
        return True

    def act(self, networks: ActorCritics, situation: Situation, key: PRNGKeyArray) -> Decision:
        action, noise = self.propose(networks, situation, key), None
        if self.action_noise is not None:
            normal = jax.random.normal(branch(key, 0), action.shape, jnp.float32)
            noise = self.action_noise.draw(situation.memory, normal)
            action = jnp.clip(action + noise, -1, 1)
        if self.warms_up_uniformly and not situation.deterministic:
            uniform = jax.random.uniform(key, action.shape, jnp.float32, minval=-1, maxval=1)
            action = jnp.where(situation.warming_up, uniform, action)
        return Decision(networks.scale.from_unit(action), noise)

    def regress_critics(
        self,
        networks: ActorCritics,
        optimizer: Any,
        batch: Batch,
        next_value: Float[Array, " batch"],
        *,
        weight: float = 1.0,
    ) -> tuple[ActorCritics, Any, Metrics]:
        """One step of every critic towards r + γ(1 − d)·`next_value`."""
        assert next_value.shape == batch.reward.shape
        target = batch.reward + batch.discount * next_value
        action = networks.scale.to_unit(batch.action)

        def loss(networks: ActorCritics) -> tuple[Array, Metrics]:
            errors = networks.q(batch.observation, action) - target
            total = weight * (batch.weight * errors**2).mean(-1).sum()
            return total, {"critic_loss": total, "errors": jnp.abs(errors).mean(0)}

        return self.descend(networks, "critics", loss, optimizer, batch)

    def follow(self, networks: ActorCritics, share: ArrayLike) -> ActorCritics:
        """Move the targets."""
        return dataclasses.replace(
            networks,
            target_actor=networks.target_actor
            and polyak(networks.target_actor, networks.actor, share),
            target_critics=polyak(networks.target_critics, networks.critics, share),
        )


def _refuse_unbounded(actions: Layout, agent: str) -> None:
    if actions.options:
        others = (
            "PPO or A2C"
            if len(actions.options) > 1 or actions.is_nested
            else "DQN, Rainbow, PPO or A2C"
        )
        raise SpaceError(f"{agent} needs Box actions, not {actions.space}. Use {others}.")
    for leaf in actions.leaves:
        if not is_bounded(leaf.low, leaf.high).all():
            raise SpaceError(
                f"{agent} squashes actions into their bounds, but {leaf.label} is unbounded. Give "
                "the Box finite bounds (gymnasium.wrappers.TransformAction), or use PPO or A2C."
            )
