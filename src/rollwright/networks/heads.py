"""Action heads: from features to a distribution over any action space."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from rollwright.errors import SettingError
from rollwright.maths.distributions import Categorical, FlatAction, Gaussian, Joint
from rollwright.maths.layout import Layout
from rollwright.networks.layers import Dense, Initializer
from rollwright.settings.networks import NetworkSettings


class FixedNoise(eqx.Module):
    """A learned deviation for each action, the same in every state."""

    log_std: Float[Array, " actions"]

    def __call__(self, features: Array) -> Float[Array, " actions"]:
        return self.log_std


class StateDependentNoise(eqx.Module):
    """gSDE (Raffin et al. 2021): the noise is a random linear map of the policy's features."""

    log_std: Float[Array, "features #actions"]
    expln: bool = eqx.field(static=True)

    def __call__(self, features: Array) -> Float[Array, "*batch #actions"]:
        """The noise's log deviation."""
        variance = features**2 @ self._std() ** 2
        return 0.5 * jnp.log(variance + 1e-6)

    def draw(self, features: Array, key: PRNGKeyArray, size: int) -> Float[Array, " actions"]:
        """The noise under the map that `key` picks."""
        normal = jax.random.normal(key, (len(self.log_std), size), jnp.float32)
        return features @ (self._std() * normal)

    def _std(self) -> Array:
        if not self.expln:
            return jnp.exp(self.log_std)
        below, above = jnp.minimum(self.log_std, 0.0), jnp.maximum(self.log_std, 0.0)
        return jnp.exp(below) + jnp.log1p(above)


class ActionHead(eqx.Module):
    """One Gaussian for all Box leaves, and one categorical for each discrete element."""

    mean: Dense | None
    noise: FixedNoise | StateDependentNoise | None
    logits: Dense | None
    layout: Layout = eqx.field(static=True)

    def __init__(
        self,
        inputs: int,
        layout: Layout,
        settings: NetworkSettings,
        initializer: Initializer,
        *,
        use_sde: bool,
    ) -> None:
        size, options = layout.continuous_size, sum(layout.options)
        if use_sde and options:
            raise SettingError(f"use_sde=True needs Box actions, but they are {layout.space}.")
        if settings.log_std_init and not size:
            raise SettingError(f"log_std_init needs Box actions, but they are {layout.space}.")
        self.layout = layout
        self.mean = initializer.dense(inputs, size, gain=0.01) if size else None
        self.logits = initializer.dense(inputs, options, gain=0.01) if options else None
        shape = (inputs, size if settings.full_std else 1) if use_sde else (size,)
        log_std: Any = np.full(shape, settings.log_std_init, np.float32)
        if use_sde:
            self.noise = StateDependentNoise(log_std, settings.use_expln)
        else:
            self.noise = FixedNoise(log_std) if size else None

    def __call__(self, features: Array, mask: Bool[Array, "*batch options"] | None) -> Joint:
        gaussian = categorical = None
        if self.mean is not None and self.noise is not None:
            mean = self.mean(features)
            log_std = self.noise(jax.lax.stop_gradient(features))  # as in SB3's PPO
            gaussian = Gaussian(mean, jnp.broadcast_to(log_std, mean.shape))
        if self.logits is not None:
            categorical = self._categorical(self.logits(features), mask)
        return Joint(gaussian, categorical)

    def _categorical(self, logits: Array, mask: Array | None) -> Categorical:
        options = np.array(self.layout.options)
        if (options == options[0]).all():
            shape = (*logits.shape[:-1], len(options), options[0])
            return Categorical.of(
                logits.reshape(shape), None if mask is None else mask.reshape(shape)
            )
        columns = np.arange(options.max())
        exists = columns < options[:, None]
        index = np.where(exists, (options.cumsum() - options)[:, None] + columns, 0)
        legal = jnp.asarray(exists) if mask is None else mask[..., index] & exists
        return Categorical.of(logits[..., index], legal)

    def flatten(self, action: Any) -> FlatAction:
        """An action of the space, as the distribution sees it."""
        return FlatAction.of(self.layout, action)

    def unflatten(self, action: FlatAction) -> Any:
        """Undo `flatten`. Real numbers are not clipped: that is for the environment alone."""
        return action.nested(self.layout)
