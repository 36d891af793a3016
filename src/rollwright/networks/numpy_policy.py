"""A small feed-forward policy in NumPy.

Beside a fast simulator, a call into JAX costs several times the arithmetic of a small network.
This covers the commonest case, and draws the same actions as `ActorCritic` up to rounding.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from numpy.typing import NDArray

from rollwright.networks.actor_critic import ActorCritic
from rollwright.networks.encoders import StandardEncoder
from rollwright.networks.heads import StateDependentNoise

_ACTIVATIONS: dict[Any, Callable[[Any], Any]] = {
    "tanh": np.tanh,
    "relu": lambda features: np.maximum(features, 0),
}
_MOST_PRODUCTS = 2**18  # in one call; beyond this JAX is as quick, and BLAS would start threads


@dataclasses.dataclass(frozen=True)
class Noise:
    """The draw that `Gaussian.sample` or `Categorical.sample` makes from a key."""

    size: int
    discrete: bool

    def __call__(self, key: PRNGKeyArray) -> Array:
        return (jax.random.gumbel if self.discrete else jax.random.normal)(key, (self.size,))


class NumpyPolicy:
    """From one Box of observations, through dense layers, to one Box or Discrete action."""

    @classmethod
    def of(cls, networks: ActorCritic, n_envs: int) -> "NumpyPolicy | None":
        """The twin of these networks, if they are that simple."""
        seen, done = networks.encoder.layout, networks.head.layout
        products = n_envs * sum(array.size for array in jax.tree.leaves(networks.actor))
        is_simple = (
            isinstance(networks.encoder, StandardEncoder)
            and networks.actor_core is None
            and not isinstance(networks.head.noise, StateDependentNoise)
            and networks.actor.activation in _ACTIVATIONS
            and not (seen.is_nested or seen.leaves[0].discrete or len(seen.leaves[0].shape) == 3)
            and not (done.is_nested or len(done.options) > 1)
            and products <= _MOST_PRODUCTS
        )
        return cls(networks) if is_simple else None

    def __init__(self, networks: ActorCritic) -> None:
        head = networks.head
        layers: Any = (*networks.shared.layers, *networks.actor.layers, head.mean or head.logits)
        # Biases have a batch axis: with one environment, NumPy then has nothing to broadcast.
        *self._hidden, self._output = (
            (np.asarray(layer.weight), np.asarray(layer.bias)[None]) for layer in layers
        )
        self._activate = _ACTIVATIONS[networks.actor.activation]
        self._std = None if head.noise is None else np.exp(np.asarray(head.noise.log_std))[None]
        self._leaf = head.layout.leaves[0]
        self.noise = Noise(self._output[1].size, self._leaf.discrete)

    def __call__(
        self, observation: NDArray[Any], mask: NDArray[Any] | None, noise: NDArray[Any] | None
    ) -> NDArray[Any]:
        """A batch of actions: the modes, if there is no `noise`."""
        features = (
            observation if observation.ndim == 2 else observation.reshape(len(observation), -1)
        )
        for weight, bias in self._hidden:
            features = self._activate(features.dot(weight) + bias)
        output = features.dot(self._output[0]) + self._output[1]
        if noise is not None:
            output += noise if self._std is None else self._std * noise
        if self._std is None:
            legal = output if mask is None else np.where(mask, output, -np.inf)
            output = (legal.argmax(-1) + self._leaf.low).astype(np.int32)
        return output.reshape(len(output), *self._leaf.shape)
