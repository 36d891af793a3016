"""Moved to the engine."""

from rollwright.training.engine import Engine

require_room = Engine._require_memory
