"""The replay store, and the parts that `replay=` takes."""

from rollwright.experience.replay.buffer import Buffer
from rollwright.experience.replay.hindsight import Hindsight
from rollwright.experience.replay.parts import (
    Keeper,
    Offer,
    OldestFirst,
    Prioritized,
    Reservoir,
    Sampler,
    Uniform,
)

__all__ = [
    "Buffer",
    "Hindsight",
    "Keeper",
    "Offer",
    "OldestFirst",
    "Prioritized",
    "Reservoir",
    "Sampler",
    "Uniform",
]
