"""Taking back a store's latest steps, from a copy of just the rows that they could overwrite."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from rollwright.compilation.sharing import shared
from rollwright.replay.allocation import size_of
from rollwright.replay.sampling import Parts
from rollwright.replay.store import Contents, Store

_MOST_SAMPLER_BYTES = 2**20  # its state is copied whole


def is_possible(store: Store, parts: Parts, contents: Contents) -> bool:
    """Whether it is known beforehand which rows the next steps will overwrite."""
    in_turn = parts.in_order and len(contents.lanes.step) <= store.capacity
    return in_turn and not any(store.framings) and size_of(contents.sampler) <= _MOST_SAMPLER_BYTES


@shared()
def before(count: int, contents: Contents) -> Contents:
    """A copy of all that the next `count` transitions, and the updates among them, could change."""
    slots, episodes = _places(count, contents, len(contents.places), len(contents.lengths))
    rows, places = jax.tree.map(lambda table: table[slots], (contents.rows, contents.places))
    small = contents._replace(rows=rows, places=places, lengths=contents.lengths[episodes])
    return jax.tree.map(jnp.copy, small)


@shared(donated=(0,))
def undone(count: int, contents: Contents, earlier: Contents) -> Contents:
    """The contents as they were when `before` gave `earlier`."""
    slots, episodes = _places(count, earlier, len(contents.places), len(contents.lengths))
    rows, places = jax.tree.map(
        lambda table, old: table.at[slots].set(old),
        (contents.rows, contents.places),
        (earlier.rows, earlier.places),
    )
    lengths = contents.lengths.at[episodes].set(earlier.lengths)
    return earlier._replace(rows=rows, places=places, lengths=lengths)


def _places(
    count: int, contents: Contents, capacity: int, lengths: int
) -> tuple[Int[Array, " slots"], Int[Array, " episodes"]]:
    ahead = jnp.arange(count, dtype=jnp.int32)
    slots = jnp.concatenate([contents.position + ahead, ahead])  # an emptied store starts from 0
    episodes = jnp.concatenate([contents.episodes + ahead, contents.lanes.episode])
    return slots % capacity, episodes & (lengths - 1)
