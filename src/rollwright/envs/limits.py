"""Bounds on the sizes that environments allocate by, which a file or a slip may give as 1e9."""

from typing import Any

from rollwright.settings import checks
from rollwright.settings.declaration import Check, Expected


def _up_to(most: int, advice: str = "") -> Check:
    def check(value: Any) -> int:
        if (count := checks.count()(value)) > most:
            raise Expected(f"at most {most:,}{advice}")
        return int(count)

    return check


COMPILED_COPIES = _up_to(2**22)
HOST_COPIES = _up_to(2**14, " for environments that are not compiled")
PROCESSES = _up_to(2**10, " with a process for each")
FRAMES = _up_to(2**10)
SIDE = _up_to(2**12)
"""Of a picture, in pixels."""
OPTIONS = _up_to(2**16)
"""A task's bits or arms."""
