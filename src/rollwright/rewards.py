"""Rewards with trained state, for `reward_fn=`."""

from typing import Any

from rollwright.learners.base import Reward

__all__ = ["Reward"]


def coerce(value: Any) -> Any:
    """The same."""
    return value
