"""Schedules that are stored as their parameters. Any function of remaining progress works too."""

from rollwright.settings.schedules import Linear

__all__ = ["Linear"]
