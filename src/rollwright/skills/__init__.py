"""Skill discovery: from the tracks of objects to a chain of options."""

from typing import TYPE_CHECKING

from rollwright.lazy import lazy_names

if TYPE_CHECKING:
    from rollwright.skills.attention import ObjectAttention
    from rollwright.skills.chain import Chain, discover
    from rollwright.skills.evolution import CMAES
    from rollwright.skills.hypotheses import propose
    from rollwright.skills.recordings import Recording
    from rollwright.skills.reporting import report
    from rollwright.skills.segmentation import Segment, Segmentation, segment
    from rollwright.skills.tracks import read_track

__all__ = [
    "CMAES",
    "Chain",
    "ObjectAttention",
    "Recording",
    "Segment",
    "Segmentation",
    "discover",
    "propose",
    "read_track",
    "report",
    "segment",
]
__getattr__ = lazy_names(
    __name__,
    {
        "attention": ["ObjectAttention"],
        "chain": ["Chain", "discover"],
        "evolution": ["CMAES"],
        "hypotheses": ["propose"],
        "recordings": ["Recording"],
        "reporting": ["report"],
        "segmentation": ["Segment", "Segmentation", "segment"],
        "tracks": ["read_track"],
    },
)
