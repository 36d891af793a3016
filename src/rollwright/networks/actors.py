"""Policies that have no critic beside them."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space, spaces
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray

from rollwright.errors import SpaceError
from rollwright.maths.distributions import Gaussian, Joint
from rollwright.maths.layout import Layout, is_bounded
from rollwright.networks.action_scale import ActionScale
from rollwright.networks.encoders import Encoder, build_encoder
from rollwright.networks.heads import ActionHead
from rollwright.networks.layers import MLP, Dense, HiddenLayers, Initializer
from rollwright.networks.normalization import map_layers
from rollwright.settings.ars import SearchNetworkSettings
from rollwright.settings.bc import CloneNetworkSettings
from rollwright.settings.networks import NetworkSettings


class StochasticActor(eqx.Module):
    """encoder → hidden layers → a distribution over any action space.

    Its layers work from −1 to 1 wherever a Box is bounded, so the actions' units do not matter.
    """

    encoder: Encoder
    layers: HiddenLayers
    head: ActionHead

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        key: PRNGKeyArray,
        policy: str = "MlpPolicy",
        policy_kwargs: Any = None,
    ) -> None:
        settings, initializer = (
            CloneNetworkSettings.coerce(policy_kwargs),
            Initializer.from_key(key),
        )
        widths = settings.net_arch
        if widths is None:
            widths = () if settings.uses_nature_cnn(policy) else (256, 256)
        settings.require_hidden_layers(widths)
        self.encoder = build_encoder(observation_space, initializer, policy, settings)
        self.layers = HiddenLayers(
            self.encoder.size,
            widths,
            settings.activation_fn,
            initializer,
            layer_norm=settings.layer_norm,
            dropout_rate=settings.dropout_rate,
        )
        actions = Layout(action_space, "action")
        self.head = ActionHead(
            self.layers.size, actions, NetworkSettings(), initializer, use_sde=False
        )

    def __call__(self, observation: Any, action_mask: Array | None = None) -> Joint:
        policy = self.head(self.layers(self.encoder(observation)), action_mask)
        if (unit := policy.continuous) is None:
            return policy
        middle, half = _middles_and_halves(self.head.layout)
        return policy._replace(
            continuous=Gaussian(middle + half * unit.mean, unit.log_std + jnp.log(half))
        )


class SearchActor(eqx.Module):
    """A deterministic policy for a Box or one Discrete, whose weights are one vector θ."""

    encoder: Encoder
    layers: MLP
    scale: ActionScale = eqx.field(static=True)
    squashes: bool = eqx.field(static=True)
    has_biases: bool = eqx.field(static=True)
    """If not, they stay at zero, and are no part of θ."""

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        key: PRNGKeyArray,
        policy: str = "MlpPolicy",
        policy_kwargs: Any = None,
        is_zero: bool = False,
    ) -> None:
        settings, is_mlp = SearchNetworkSettings.coerce(policy_kwargs), policy == "MlpPolicy"
        widths = (64, 64) * is_mlp if settings.net_arch is None else settings.net_arch
        settings.require_hidden_layers(widths)
        self.squashes = is_mlp if settings.squash_output is None else settings.squash_output
        self.has_biases = is_mlp if settings.with_bias is None else settings.with_bias
        self.scale = ActionScale(_searchable(action_space, squashes=self.squashes))
        initializer = Initializer.from_key(key)
        self.encoder = build_encoder(observation_space, initializer, "MlpPolicy", settings)
        shape = (self.encoder.size, widths, self.scale.size, settings.activation_fn)
        keeps = np.float32(not is_zero), np.float32(self.has_biases and not is_zero)
        self.layers = map_layers(
            Dense,
            lambda layer: Dense(keeps[0] * layer.weight + 0, keeps[1] * layer.bias + 0),
            MLP(*shape, initializer, layer_norm=settings.layer_norm),
        )

    def __call__(self, observation: Any, action_mask: Array | None = None) -> Any:
        """An action of the space, for one observation."""
        outputs = self.layers(self.encoder(observation))
        if self.scale.layout.options:
            legal = outputs if action_mask is None else jnp.where(action_mask, outputs, -jnp.inf)
            return self.scale.from_unit(legal)
        if self.squashes:
            return self.scale.from_unit(jnp.tanh(outputs))
        return outputs.reshape(self.scale.layout.leaves[0].shape)

    @property
    def size(self) -> int:
        """The length of θ."""
        return sum(array.size for array in jax.tree.leaves(self._halves()[0]))

    def moved(self, change: Float[Array, " size"]) -> Self:
        """With θ + change."""
        searched, rest = self._halves()
        parts = ravel_pytree(searched)[1](change)
        return eqx.combine(jax.tree.map(jnp.add, searched, parts), rest)

    def _halves(self) -> tuple[Any, Any]:
        flags: Any = True, self.has_biases
        is_searched = jax.tree.map(eqx.is_inexact_array, self)
        return eqx.partition(self, map_layers(Dense, lambda _: Dense(*flags), is_searched))


def _searchable(space: Space[Any], *, squashes: bool) -> Layout:
    if not isinstance(space, spaces.Box | spaces.Discrete):
        raise SpaceError(f"ARS needs Box actions or one Discrete, not {space}. Use PPO or TRPO.")
    if squashes and isinstance(space, spaces.Box) and not is_bounded(space.low, space.high).all():
        raise SpaceError(
            "ARS squashes actions into their bounds, but the action is unbounded. Use "
            "LinearPolicy, or policy_kwargs=dict(squash_output=False)."
        )
    return Layout(space, "action")


def _middles_and_halves(actions: Layout) -> tuple[Any, Any]:
    boxes = [leaf for leaf in actions.leaves if not leaf.discrete]
    low, high = np.concatenate([[leaf.low.ravel(), leaf.high.ravel()] for leaf in boxes], 1)
    has_range = is_bounded(low, high) & (high > low)
    low, high = np.where(has_range, low, -1.0), np.where(has_range, high, 1.0)
    return np.float32(low / 2 + high / 2), np.float32(high / 2 - low / 2)
