"""Scripted and random opponents in a compiled game."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from rollwright.maths.bounds import is_bounded
from rollwright.maths.layout import Layout, Spaces
from rollwright.maths.randomness import branch
from rollwright.training.frozen import Player


class _Scripted(Player):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def act(self, observation: Any, mask: Any, memory: None, key: PRNGKeyArray) -> tuple[Any, None]:
        return self.function(observation), None


class _Random(Player):
    """Uniform over the legal actions; normal where a Box has no bounds."""

    def __init__(self, actions: Layout) -> None:
        self.actions = actions

    def act(self, observation: Any, mask: Any, memory: None, key: PRNGKeyArray) -> tuple[Any, None]:
        layout, arrays = self.actions, []
        scores = jax.random.uniform(key, (sum(layout.options),))
        scores = scores if mask is None else jnp.where(mask, scores, -1)
        each = iter(jnp.split(scores, np.cumsum(layout.options, dtype=int)[:-1]))
        for index, leaf in enumerate(layout.leaves):
            if leaf.discrete:
                choices = jnp.stack([next(each).argmax() for _ in range(leaf.size)])
                arrays.append(choices.reshape(leaf.shape) + leaf.low.astype(np.int32))
            elif is_bounded(leaf.low, leaf.high).all():
                share = jax.random.uniform(branch(key, index), leaf.shape)
                arrays.append(leaf.low + share * (leaf.high - leaf.low))
            else:
                arrays.append(jax.random.normal(branch(key, index), leaf.shape))
        return layout.join(arrays), None


def compiled_player(policy: Any, spaces: Spaces) -> Player | None:
    """The policy as a `Player`, or None if only Python can run it."""
    if isinstance(policy, Player):
        return policy
    if isinstance(policy, str):
        return _Random(spaces.action)
    is_script = not hasattr(policy, "predict") and _is_jax(policy, spaces.observation)
    return _Scripted(policy) if is_script else None


def _is_jax(function: Callable[[Any], Any], observations: Layout) -> bool:
    """Whether JAX computes its result from the observation.

    A function that draws from NumPy's generator would compile too, but to a constant.
    """
    found: list[bool] = []

    def probe(observation: Any) -> None:
        leaves = jax.tree.leaves(function(observation))
        found.extend(getattr(leaf, "batch_dim", None) is not None for leaf in leaves)

    shapes = (
        jax.ShapeDtypeStruct((1, *leaf.shape), leaf.stored_dtype) for leaf in observations.leaves
    )
    try:
        jax.eval_shape(jax.vmap(probe), observations.join(shapes))
    except Exception:  # noqa: BLE001 - if it is truly at fault, it will fail again in Python
        return False
    return bool(found) and all(found)
