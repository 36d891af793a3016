"""Making actors and critics from a learner's settings."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces
from jaxtyping import PRNGKeyArray

from rollwright.errors import SpaceError
from rollwright.maths.layout import Layout, is_bounded
from rollwright.networks.action_scale import ActionScale
from rollwright.networks.continuous import (
    ActorAndCritics,
    Critics,
    DeterministicActor,
    SquashedGaussianActor,
)
from rollwright.networks.discrete import CategoricalActor, DiscreteActorAndCritics
from rollwright.networks.encoders import build_encoder
from rollwright.networks.heads import StateDependentNoise
from rollwright.networks.layers import MLP, Initializer
from rollwright.networks.memory import AnyEncoder, RecurrentEncoder
from rollwright.settings.networks import POLICIES, SquashedNetworkSettings
from rollwright.settings.noise import ActionNoise
from rollwright.settings.off_policy import ContinuousSettings


class NetworkBuilder:
    """Makes actors and critics as a learner's `policy` and `policy_kwargs` describe them.

    `widths`, or any `critic_widths`, are the hidden layers' where `net_arch` gives none. The
    methods' `options` go to `HiddenLayers`. The actions must be bounded Boxes; or one Discrete, if
    it `takes_discrete`.
    """

    def __init__(
        self,
        learner: ContinuousSettings,
        observation_space: Space[Any],
        action_space: Space[Any],
        key: PRNGKeyArray,
        widths: tuple[int, ...] = (256, 256),
        *,
        critic_widths: tuple[int, ...] | None = None,
        takes_discrete: bool = False,
    ) -> None:
        self.scale = ActionScale(Layout(action_space, "action"))
        self.is_discrete = takes_discrete and isinstance(action_space, spaces.Discrete)
        if not self.is_discrete:
            _refuse_unbounded(self.scale.layout, type(learner).__name__, takes_discrete)
        if isinstance(learner.action_noise, ActionNoise):
            learner.action_noise.refuse_unfit(self.scale.size)
        self.observation_space, self.initializer = observation_space, Initializer.from_key(key)
        self._policy, self._settings = learner.policy, learner.policy_kwargs
        usual = (256, 256) if self._settings.uses_nature_cnn(learner.policy) else widths
        self._widths = self._settings.net_arch or {"pi": usual, "qf": critic_widths or usual}
        self._memory_size = self.scale.size

    def encoder(self, *, for_critic: bool = False) -> AnyEncoder:
        """A fresh encoder, with any memory of its own. An actor's lacks `critic_only` keys."""
        hidden, chosen = self._settings.critic_only, (self._policy, self._settings)
        seen = Layout(self.observation_space, "observation").without(() if for_critic else hidden)
        encoder = build_encoder(seen.space, self.initializer, *chosen)
        if POLICIES[self._policy].core is None:
            return encoder
        whole = RecurrentEncoder(encoder, self.scale, self._memory_size, *chosen, self.initializer)
        self._memory_size = whole.stop
        return whole

    def categorical_actor(self, **options: Any) -> CategoricalActor:
        """SAC's actor for Discrete actions."""
        encoder = self.encoder()
        return CategoricalActor(encoder, self._mlp(encoder.size, "pi", self.scale.size, options))

    def deterministic_actor(self, **options: Any) -> DeterministicActor:
        """TD3's actor."""
        encoder = self.encoder()
        return DeterministicActor(encoder, self._mlp(encoder.size, "pi", self.scale.size, options))

    def gaussian_actor(self, *, use_sde: bool = False, **options: Any) -> SquashedGaussianActor:
        """SAC's actor."""
        encoder, actions = self.encoder(), self.scale.size
        layers = self._mlp(encoder.size, "pi", actions if use_sde else 2 * actions, options)
        if not use_sde:
            return SquashedGaussianActor(encoder, layers)
        settings = self._settings
        assert isinstance(settings, SquashedNetworkSettings)
        log_std: Any = np.full((layers.hidden.size, actions), settings.log_std_init, np.float32)
        noise = StateDependentNoise(log_std, settings.use_expln)
        return SquashedGaussianActor(encoder, layers, noise, settings.clip_mean)

    def critics(
        self, actor: Any, count: int, *, outputs: int = 1, of_state: bool = False, **options: Any
    ) -> Critics:
        """`count` critics with `outputs` each, which may share the `actor`'s encoder.

        Those `of_state` read no action. Nor do those of Discrete actions, which have outputs for
        each action instead.
        """
        settings = self._settings
        settings.require_hidden_layers(self._widths["qf"])
        options = {
            "layer_norm": settings.layer_norm,
            "dropout_rate": settings.dropout_rate,
        } | options
        encoder = None if settings.share_features_extractor else self.encoder(for_critic=True)
        inputs = (encoder or actor.encoder).size
        if not of_state:
            inputs += 0 if self.is_discrete else self.scale.size
            outputs *= self.scale.size if self.is_discrete else 1
        return Critics(
            encoder, tuple(self._mlp(inputs, "qf", outputs, options) for _ in range(count))
        )

    def assemble(
        self, actor: Any, critics: Critics, *, target_actor: bool = False
    ) -> ActorAndCritics:
        """Add the lagging copies. The actor has one if asked, or if critics read its encoder."""
        lagging = actor if target_actor or critics.encoder is None else None
        kind = DiscreteActorAndCritics if self.is_discrete else ActorAndCritics
        return kind(actor, critics, lagging, critics, None, self.scale)

    def _mlp(self, inputs: int, part: str, outputs: int, options: dict[str, Any]) -> MLP:
        shape = (inputs, self._widths[part], outputs, self._settings.activation_fn)
        return MLP(*shape, self.initializer, **options)


def _refuse_unbounded(actions: Layout, agent: str, takes_discrete: bool) -> None:
    if actions.options:
        others = (
            "PPO or A2C"
            if len(actions.options) > 1 or actions.is_nested
            else "SAC, DQN, Rainbow, PPO or A2C"
        )
        wanted = "Box actions or one Discrete" if takes_discrete else "Box actions"
        raise SpaceError(f"{agent} needs {wanted}, not {actions.space}. Use {others}.")
    for leaf in actions.leaves:
        if not is_bounded(leaf.low, leaf.high).all():
            raise SpaceError(
                f"{agent} squashes actions into their bounds, but {leaf.label} is unbounded. Give "
                "the Box finite bounds (gymnasium.wrappers.TransformAction), or use PPO or A2C."
            )
