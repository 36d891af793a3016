"""TEMPORARY."""

from rollwright import registry
from rollwright.agents.algorithms import agent_class, load

__all__ = ["MODELS", "load"]
MODELS = {name: agent_class(name) for name in registry.names()}
