"""Two reservoirs as one uniform sample of all that either was offered."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rollwright.compilation.sharing import shared
from rollwright.errors import SettingError
from rollwright.experience.replay.assembly import Parts
from rollwright.experience.replay.shelf import Shelf, extras_of
from rollwright.experience.replay.store import Contents, Store
from rollwright.maths.randomness import Stream, clock_at
from rollwright.settings.hyperparameters import with_numbers
from rollwright.settings.static import Static

_MOST_EXACT = 10**9  # NumPy's limit; beyond it, drawing with replacement hardly differs


def merge_reservoirs(shelf: Shelf, other: Shelf) -> None:
    """Take in rows of a reservoir that has overflowed, in proportion to how many it stands for."""
    store, extras = shelf.store, extras_of(other.filled.rows, axes=1)
    if store != other.store:
        raise SettingError(
            "Reservoirs merge only if they have the same spaces, capacity and n_steps. "
            "To offer the other's rows one by one, use extend."
        )
    shelf.hand_over(extras, 1 if shelf.contents is None else len(shelf.filled.lanes.step))
    ours, theirs, capacity = shelf.offered, other.offered, store.capacity
    random = np.random.default_rng([Stream.KEEP, shelf.seed, ours, theirs])
    if max(ours, theirs) < _MOST_EXACT:
        kept = random.hypergeometric(ours, theirs, capacity)
    else:
        kept = min(random.binomial(capacity, ours / (ours + theirs)), len(shelf))
    given_up = np.ones(capacity, bool)
    given_up[random.permutation(len(shelf))[:kept]] = False
    sources = random.permutation(capacity).astype(np.int32)
    arguments = (other.filled, given_up, sources, clock_at(ours + theirs))
    shelf.contents = _merged(store, *shelf.numbers_at(0.0), shelf.filled, *arguments)


@shared(2, donated=(1,))
def _merged(
    store: Store,
    parts: Static[Parts],
    numbers: Any,
    contents: Contents,
    other: Contents,
    given_up: Any,
    sources: Any,
    offered: Any,
) -> Contents:
    planes = np.arange(store.planes)[:, None] * store.capacity
    targets = jnp.where(given_up, planes + jnp.arange(store.capacity), len(contents.places)).ravel()
    renumbered = other.places.at[:, 0].add(contents.episodes)
    rows, places = jax.tree.map(
        lambda ours, theirs: ours.at[targets].set(theirs[(planes + sources).ravel()], mode="drop"),
        (contents.rows, contents.places),
        (other.rows, renumbered),
    )
    slots = jnp.where(given_up, jnp.arange(store.capacity), -1)
    sampler = with_numbers(parts, numbers).sampler
    return contents._replace(
        rows=rows,
        places=places,
        sampler=sampler.added(contents.sampler, slots, store.read(other, sources)),
        lanes=contents.lanes._replace(slots=jnp.full_like(contents.lanes.slots, -1)),
        size=jnp.int32(store.capacity),
        episodes=contents.episodes + other.episodes,
        offered=offered,
    )
