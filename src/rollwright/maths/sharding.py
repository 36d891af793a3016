"""Where a batch's rows are, when a run spans several devices. On one, these do nothing.

They only place arrays. XLA adds the communication, so the mathematics is that of one device.
"""

from typing import TypeVar

import jax
from jax.sharding import PartitionSpec

DEVICES = "devices"
"""The name of the mesh's one axis."""

Tree = TypeVar("Tree")


def sharded(rows: Tree) -> Tree:
    """Each device has its share of the first axis."""
    return _placed(rows, PartitionSpec(DEVICES))


def replicated(rows: Tree) -> Tree:
    """Each device has all of it."""
    return _placed(rows, PartitionSpec())


def _placed(rows: Tree, spec: PartitionSpec) -> Tree:
    if DEVICES not in jax.sharding.get_abstract_mesh().axis_names:
        return rows
    return jax.lax.with_sharding_constraint(rows, spec)
