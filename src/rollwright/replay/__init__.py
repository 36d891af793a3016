"""The replay store, and the parts that `replay=` takes."""

from rollwright.replay.buffer import Buffer
from rollwright.replay.hindsight import Hindsight
from rollwright.replay.parts import (
    Decisions,
    Keeper,
    Offer,
    OldestFirst,
    Prioritized,
    Reservoir,
    Sampler,
    Uniform,
)
from rollwright.replay.sampling import parts_by_job

__all__ = [
    "Buffer",
    "Decisions",
    "Hindsight",
    "Keeper",
    "Offer",
    "OldestFirst",
    "Prioritized",
    "Reservoir",
    "Sampler",
    "Uniform",
    "parts_by_job",
]
