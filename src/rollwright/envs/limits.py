"""Bounds on the sizes that environments allocate by, which a file or a slip may give as 1e9."""

from typing import Any

from rollwright.settings import checks
from rollwright.settings.declaration import Check, Expected, checked


def _up_to(most: int, advice: str = "") -> Check:
    def check(value: Any) -> int:
        if (count := checks.count()(value)) > most:
            raise Expected(f"at most {most:,}{advice}")
        return int(count)

    return check


def episode_steps(value: Any) -> int | None:
    """A checked `max_episode_steps`. As in Gymnasium, −1 is no limit."""
    if value is None or value == -1:
        return None
    return int(checked("max_episode_steps", value, checks.count()))


COMPILED_COPIES = _up_to(2**22)
HOST_COPIES = _up_to(2**14, " for environments that are not compiled")
PROCESSES = _up_to(2**10, " with a process for each")
FRAMES = _up_to(2**10)
SIDE = _up_to(2**12)
"""Of a picture, in pixels."""
OPTIONS = _up_to(2**16)
"""A task's bits or arms."""
