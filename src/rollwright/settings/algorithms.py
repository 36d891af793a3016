"""TEMPORARY."""

from rollwright import registry
from rollwright.registry import canonical

__all__ = ["ALGORITHMS", "canonical"]
ALGORITHMS = {name: registry.settings_class(name) for name in registry.algorithms()}
