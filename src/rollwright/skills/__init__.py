"""Skill discovery, which starts from changepoints in the tracks of objects."""

from typing import TYPE_CHECKING

from rollwright.lazy import lazy_names

if TYPE_CHECKING:
    from rollwright.skills.segmentation import Segment, Segmentation, segment
    from rollwright.skills.tracks import read_track

__all__ = ["Segment", "Segmentation", "read_track", "segment"]
__getattr__ = lazy_names(
    __name__, {"segmentation": ["Segment", "Segmentation", "segment"], "tracks": ["read_track"]}
)
