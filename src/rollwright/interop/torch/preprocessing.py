"""What SB3's extractors ask about a space. None of it needs PyTorch."""

from typing import Any

from gymnasium import spaces

from rollwright.maths.layout import Layout

__all__ = ["get_flattened_obs_dim", "is_image_space", "is_image_space_channels_first"]


def get_flattened_obs_dim(observation_space: spaces.Space[Any]) -> int:
    """How many numbers an observation has, once every choice in it is one-hot."""
    return int(spaces.flatdim(observation_space))


def is_image_space_channels_first(observation_space: spaces.Box) -> bool:
    """Whether the first axis is the shortest."""
    return observation_space.shape[0] == min(observation_space.shape)


def is_image_space(
    observation_space: spaces.Space[Any],
    check_channels: bool = False,
    normalized_image: bool = False,
) -> bool:
    """Whether this is a Box with three axes, of bytes from 0 to 255.

    With `normalized_image` any numbers will do. With `check_channels` there must be 1, 3 or 4.
    """
    if not (isinstance(observation_space, spaces.Box) and len(observation_space.shape) == 3):
        return False
    channels = observation_space.shape[0 if is_image_space_channels_first(observation_space) else 2]
    has_pixels = normalized_image or Layout(observation_space, "observation").leaves[0].is_image
    return has_pixels and (not check_channels or channels in (1, 3, 4))
