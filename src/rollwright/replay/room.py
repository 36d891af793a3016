"""Moved to `allocation`."""

from rollwright.replay.allocation import size_of

__all__ = ["size_of"]
