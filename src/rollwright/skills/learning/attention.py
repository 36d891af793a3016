"""An encoder that relates objects, or groups of features, to one another."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from rollwright.errors import SettingError, SpaceError
from rollwright.maths.layout import Layout, is_bounded
from rollwright.maths.randomness import numpy_generator
from rollwright.networks.layers import Dense, Initializer
from rollwright.settings import checks
from rollwright.settings.declaration import checked


class ObjectAttention(eqx.Module):
    """Self-attention over each entry's rows, and then the mean of each entry.

    It is a `features_extractor_class` for any agent. The members of a group share an embedding, so
    their order does not matter.

    Args:
        observation_space: Its entries are vectors, or `(n, features)` arrays for groups.
        key: Seeds the weights.
        width: The size of an embedding, and of the features that each entry gives.
        heads: How many attention heads share that width.
    """

    embeddings: tuple[Dense, ...]
    queries_keys_values: Dense
    mix: Dense
    layout: Layout = eqx.field(static=True)
    heads: int = eqx.field(static=True)

    def __init__(
        self, observation_space: Any, key: PRNGKeyArray, width: int = 16, heads: int = 2
    ) -> None:
        self.layout = Layout(observation_space, "observation")
        self.heads = checked("heads", heads, checks.count())
        if checked("width", width, checks.count()) % self.heads:
            raise SettingError(f"width ({width}) must be a multiple of heads ({heads}).")
        if leaf := next((e for e in self.layout.leaves if len(e.shape) not in (1, 2)), None):
            raise SpaceError(f"Attention needs vectors or rows, but {leaf.label} is {leaf.shape}.")
        dense = Initializer(numpy_generator(key), orthogonal=False).dense
        self.embeddings = tuple(dense(leaf.shape[-1], width) for leaf in self.layout.leaves)
        self.queries_keys_values, self.mix = dense(width, 3 * width), dense(width, width)

    def __call__(self, observation: Any) -> Float[Array, " features"]:
        entries = []
        for embed, (leaf, array) in zip(
            self.embeddings, self.layout.pairs(observation), strict=True
        ):
            low, high = float(leaf.low.min()), float(leaf.high.max())
            is_scaled = low < high and is_bounded(low, high)
            scaled = (2 * array - low - high) / (high - low) if is_scaled else array
            entries.append(embed(jnp.atleast_2d(scaled)))
        tokens = jnp.concatenate(entries)
        parts = self.queries_keys_values(tokens).reshape(len(tokens), 3, self.heads, -1)
        attended = jax.nn.dot_product_attention(parts[:, 0], parts[:, 1], parts[:, 2])
        tokens += self.mix(jax.nn.relu(attended.reshape(tokens.shape)))
        ends = np.cumsum([len(entry) for entry in entries])[:-1]
        return jnp.concatenate([entry.mean(0) for entry in jnp.split(tokens, ends)])
