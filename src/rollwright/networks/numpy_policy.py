"""Small feed-forward policies in NumPy.

Beside a fast simulator, a call into JAX costs several times the arithmetic of a small network.
These cover the commonest cases, and draw the same actions as JAX does up to rounding.
"""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from numpy.typing import NDArray

from rollwright.maths.layout import Layout
from rollwright.networks.actor_critic import ActorCritic
from rollwright.networks.encoders import StandardEncoder
from rollwright.networks.heads import ActionHead, FixedNoise
from rollwright.networks.layers import Activation, Dense, HiddenLayers
from rollwright.networks.q_networks import QHead, QNetwork

_ZERO = np.zeros((), np.float32)
_ACTIVATIONS: dict[Any, Callable[[Any], Any]] = {
    "tanh": np.tanh,
    "relu": lambda features: np.maximum(features, _ZERO),
}
_TRANSLATED = {StandardEncoder, HiddenLayers, Dense, ActionHead, FixedNoise, QHead}
_MOST_PRODUCTS = 2**18  # in one call; beyond this JAX is as quick, and BLAS would start threads


@dataclasses.dataclass(frozen=True)
class Noise:
    """The draw that the policy in JAX makes from a key."""

    distribution: str
    size: int

    def __call__(self, key: PRNGKeyArray) -> Array:
        return getattr(jax.random, self.distribution)(key, (self.size,), np.float32)


class NumpyPolicy(abc.ABC):
    """From one Box of observations, through dense layers, to one Box or Discrete action.

    It is made from networks that hold, in place of each array, its index in a list. So taking
    on new weights walks no pytree.
    """

    noise: Noise

    def __init__(self, layers: Any, activation: Activation, actions: Layout) -> None:
        self._indices = [(layer.weight, layer.bias) for layer in layers]
        self._activate, self._leaf = _ACTIVATIONS[activation], actions.leaves[0]
        self._first = int(self._leaf.low.ravel()[0]) if self._leaf.discrete else 0

    def is_quick(self, arrays: Sequence[Any], n_envs: int) -> bool:
        """Whether it is small enough to beat JAX."""
        return n_envs * sum(arrays[weight].size for weight, _ in self._indices) <= _MOST_PRODUCTS

    def load(self, arrays: Sequence[Any], row: int) -> None:
        """Take on the weights in this list, for this row of hyperparameters."""
        # Biases have a batch axis: with one environment, NumPy then has nothing to broadcast.
        *self._hidden, self._output = (
            (np.asarray(arrays[weight]), np.asarray(arrays[bias])[None])
            for weight, bias in self._indices
        )

    def __call__(
        self,
        observation: NDArray[Any],
        mask: NDArray[Any] | None,
        noise: NDArray[Any] | None,
        warming_up: bool,
    ) -> NDArray[Any]:
        """A batch of actions: the modes, if there is no `noise`."""
        features = (
            observation if observation.ndim == 2 else observation.reshape(len(observation), -1)
        )
        for weight, bias in self._hidden:
            features = self._activate(features.dot(weight) + bias)
        output = features.dot(self._output[0]) + self._output[1]
        if noise is not None:
            output = self._explore(output, noise, warming_up)
        if self._leaf.discrete:
            legal = output if mask is None else np.where(mask, output, -np.inf)
            output = legal.argmax(-1).astype(np.int32)
            if self._first:
                output += self._first
        shape = self._leaf.shape
        return output if output.shape[1:] == shape else output.reshape(len(output), *shape)

    @abc.abstractmethod
    def _explore(self, output: Any, noise: Any, warming_up: bool) -> NDArray[Any]:
        """Noisy actions, or scores whose best is the action."""


class NumpySampler(NumpyPolicy):
    """Draws from a Gaussian or a categorical distribution."""

    @classmethod
    def of(cls, networks: ActorCritic, actions: Layout) -> "NumpySampler | None":
        """The twin of these networks, if they are that simple."""
        if type(networks) is not ActorCritic or networks.actor_core is not None:
            return None
        if not _is_simple(
            (networks.encoder, networks.shared, networks.actor, networks.head), actions
        ):
            return None
        return cls(networks, actions)

    def __init__(self, networks: ActorCritic, actions: Layout) -> None:
        head: Any = networks.head
        layers = (*networks.shared.layers, *networks.actor.layers, head.mean or head.logits)
        super().__init__(layers, networks.actor.activation, actions)
        self._log_std = head.noise and head.noise.log_std
        is_discrete, size = self._leaf.discrete, self._leaf.size
        self.noise = Noise("gumbel", *actions.options) if is_discrete else Noise("normal", size)

    def load(self, arrays: Sequence[Any], row: int) -> None:
        super().load(arrays, row)
        if self._log_std is not None:
            self._std = np.exp(np.asarray(arrays[self._log_std]))[None]

    def _explore(self, output: Any, noise: Any, warming_up: bool) -> NDArray[Any]:
        return output + (noise if self._log_std is None else self._std * noise)


class NumpyEpsilonGreedy(NumpyPolicy):
    """Takes the action of the best value, or at random. It has an ε for each row."""

    @classmethod
    def of(
        cls, q: QNetwork, actions: Layout, epsilons: NDArray[Any]
    ) -> "NumpyEpsilonGreedy | None":
        """The twin of this network, if it is that simple."""
        if type(q) is not QNetwork or not _is_simple((q.encoder, q.body, q.stream), actions):
            return None
        if q.n_outputs > 1 or q.stream.scales is not None:
            return None
        return cls(q, actions, epsilons)

    def __init__(self, q: QNetwork, actions: Layout, epsilons: NDArray[Any]) -> None:
        # A dueling network's best advantage is its best value.
        super().__init__((*q.body.layers, *q.stream.layers), q.body.activation, actions)
        self.noise, self._epsilons = Noise("uniform", 1 + actions.options[0]), epsilons

    def load(self, arrays: Sequence[Any], row: int) -> None:
        super().load(arrays, row)
        self._epsilon = self._epsilons[row]

    def _explore(self, output: Any, noise: Any, warming_up: bool) -> NDArray[Any]:
        return np.where(warming_up or noise[:, :1] < self._epsilon, noise[:, 1:], output)


def _is_simple(parts: tuple[Any, ...], actions: Layout) -> bool:
    """Whether an encoder and the layers after it hold nothing but what NumPy does here."""
    if not set(_types_in(parts)) <= _TRANSLATED:
        return False
    seen = parts[0].layout
    is_vector = not (seen.is_nested or seen.leaves[0].discrete or len(seen.leaves[0].shape) == 3)
    is_one_action = not actions.is_nested and len(actions.options) <= 1
    activation = parts[1].activation
    is_known = activation == parts[2].activation and activation in _ACTIVATIONS
    return is_vector and is_one_action and is_known


def _types_in(node: Any) -> Iterator[type]:
    """Of every module and function within it."""
    if isinstance(node, eqx.Module) or callable(node):
        yield type(node)
    if isinstance(node, eqx.Module | tuple):
        for child in jax.tree.leaves(node, is_leaf=lambda each: each is not node):
            yield from _types_in(child)
