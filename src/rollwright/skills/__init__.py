"""Skill discovery: from the tracks of objects to a chain of options."""

from typing import TYPE_CHECKING

from rollwright.lazy import lazy_names

if TYPE_CHECKING:
    from rollwright.skills.chain import Chain, discover
    from rollwright.skills.changepoints.segmentation import Segment, Segmentation, segment
    from rollwright.skills.hypotheses.proposing import Proposal, propose
    from rollwright.skills.learning.attention import ObjectAttention
    from rollwright.skills.learning.evolution import CMAES
    from rollwright.skills.recordings import Recording
    from rollwright.skills.reporting.page import report
    from rollwright.skills.stages import Skill
    from rollwright.skills.tracks import read_track

__all__ = [
    "CMAES",
    "Chain",
    "ObjectAttention",
    "Proposal",
    "Recording",
    "Segment",
    "Segmentation",
    "Skill",
    "discover",
    "propose",
    "read_track",
    "report",
    "segment",
]
__getattr__ = lazy_names(
    __name__,
    {
        "chain": ["Chain", "discover"],
        "changepoints.segmentation": ["Segment", "Segmentation", "segment"],
        "hypotheses.proposing": ["Proposal", "propose"],
        "learning.attention": ["ObjectAttention"],
        "learning.evolution": ["CMAES"],
        "recordings": ["Recording"],
        "reporting.page": ["report"],
        "stages": ["Skill"],
        "tracks": ["read_track"],
    },
)
