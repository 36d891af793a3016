"""Moved to `functions`."""

from rollwright.training.functions import divergence

__all__ = ["divergence"]
