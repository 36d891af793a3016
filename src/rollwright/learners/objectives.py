"""TEMPORARY."""

from rollwright.objectives import check

__all__ = ["check"]
