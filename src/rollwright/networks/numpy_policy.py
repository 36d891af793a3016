"""A small feed-forward policy in NumPy.

Beside a fast simulator, a call into JAX costs several times the arithmetic of a small network.
This covers the commonest cases, and draws the same actions as JAX does up to rounding.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from numpy.typing import NDArray

from rollwright.maths.layout import Layout, Leaf
from rollwright.networks.actor_critic import ActorCritic
from rollwright.networks.encoders import Encoder, StandardEncoder
from rollwright.networks.heads import StateDependentNoise
from rollwright.networks.layers import Activation
from rollwright.networks.q_network import QNetwork

_ZERO = np.zeros((), np.float32)
_ACTIVATIONS: dict[Any, Callable[[Any], Any]] = {
    "tanh": np.tanh,
    "relu": lambda features: np.maximum(features, _ZERO),
}
_MOST_PRODUCTS = 2**18  # in one call; beyond this JAX is as quick, and BLAS would start threads


@dataclasses.dataclass(frozen=True)
class Noise:
    """The draw that the policy in JAX makes from a key."""

    distribution: str
    size: int

    def __call__(self, key: PRNGKeyArray) -> Array:
        return getattr(jax.random, self.distribution)(key, (self.size,))


class NumpyPolicy:
    """From one Box of observations, through dense layers, to one Box or Discrete action.

    It is made from networks that hold, in place of each array, its index in a list. So taking
    on new weights walks no pytree.
    """

    @classmethod
    def of(cls, networks: ActorCritic | QNetwork, actions: Layout) -> "NumpyPolicy | None":
        """The twin of these networks, if they are that simple."""
        if not _is_flat(networks.encoder) or actions.is_nested or len(actions.options) > 1:
            return None
        leaf = actions.leaves[0]
        if isinstance(networks, QNetwork):  # a dueling network's best advantage is its best value
            if networks.support is not None or networks.stream.scales is not None:
                return None
            layers = (*networks.body.layers, *networks.stream.layers)
            noise = Noise("uniform", 1 + actions.options[0])
            return cls._if_known(layers, networks.body.activation, leaf, noise, None)
        head = networks.head
        if networks.actor_core is not None or isinstance(head.noise, StateDependentNoise):
            return None
        path = (*networks.shared.layers, *networks.actor.layers, head.mean or head.logits)
        noise = Noise("gumbel", *actions.options) if leaf.discrete else Noise("normal", leaf.size)
        log_std = head.noise and head.noise.log_std
        return cls._if_known(path, networks.actor.activation, leaf, noise, log_std)

    @classmethod
    def _if_known(cls, layers: Any, activation: Activation, *rest: Any) -> "NumpyPolicy | None":
        return cls(layers, _ACTIVATIONS[activation], *rest) if activation in _ACTIVATIONS else None

    def __init__(
        self, layers: Any, activate: Callable[[Any], Any], leaf: Leaf, noise: Noise, log_std: Any
    ) -> None:
        self._indices = [(layer.weight, layer.bias) for layer in layers]
        self._first = int(leaf.low.ravel()[0]) if leaf.discrete else 0
        self._activate, self._leaf, self.noise, self._log_std = activate, leaf, noise, log_std

    def is_quick(self, arrays: Sequence[Any], n_envs: int) -> bool:
        """Whether it is small enough to beat JAX."""
        return n_envs * sum(arrays[weight].size for weight, _ in self._indices) <= _MOST_PRODUCTS

    def load(self, arrays: Sequence[Any]) -> None:
        """Take on the weights in this list."""
        # Biases have a batch axis: with one environment, NumPy then has nothing to broadcast.
        *self._hidden, self._output = (
            (np.asarray(arrays[weight]), np.asarray(arrays[bias])[None])
            for weight, bias in self._indices
        )
        if self._log_std is not None:
            self._std = np.exp(np.asarray(arrays[self._log_std]))[None]

    def __call__(
        self,
        observation: NDArray[Any],
        mask: NDArray[Any] | None,
        noise: NDArray[Any] | None,
        epsilon: float,
    ) -> NDArray[Any]:
        """A batch of actions: the modes, if there is no `noise`. `epsilon` is DQN's."""
        features = (
            observation if observation.ndim == 2 else observation.reshape(len(observation), -1)
        )
        for weight, bias in self._hidden:
            features = self._activate(features.dot(weight) + bias)
        output = features.dot(self._output[0]) + self._output[1]
        if noise is not None and self.noise.distribution == "uniform":
            output = np.where(noise[:, :1] < epsilon, noise[:, 1:], output)
        elif noise is not None:
            output += noise if self._leaf.discrete else self._std * noise
        if self._leaf.discrete:
            legal = output if mask is None else np.where(mask, output, -np.inf)
            output = legal.argmax(-1).astype(np.int32)
            if self._first:
                output += self._first
        return output.reshape(len(output), *self._leaf.shape)


def _is_flat(encoder: Encoder) -> bool:
    layout = encoder.layout
    is_vector = not (
        layout.is_nested or layout.leaves[0].discrete or len(layout.leaves[0].shape) == 3
    )
    return isinstance(encoder, StandardEncoder) and is_vector
