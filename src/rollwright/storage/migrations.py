"""Bringing a checkpoint of an older format up to date, as it is opened.

Nothing else in the library knows that there were older formats. To change what is stored, append
a function to `STEPS`, which raises the version. docs/files.md has an example.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rollwright.storage.checkpoint import Checkpoint

STEPS: list[Callable[["Checkpoint"], "Checkpoint"]] = []
"""The first takes version 1 to 2, and so on. Each is given checkpoints of every `kind`."""


def current_version() -> int:
    """The version of the format that is written."""
    return len(STEPS) + 1


def upgraded(saved: "Checkpoint", version: int) -> "Checkpoint":
    """A checkpoint of this version, in the current format."""
    for step in STEPS[version - 1 :]:
        saved = _throughout(step, saved)
    return saved


def _throughout(step: Callable[["Checkpoint"], "Checkpoint"], saved: "Checkpoint") -> "Checkpoint":
    """The step sees each inner checkpoint by itself, and then the one that holds them."""
    for name in list(saved.manifest.get("inner", ())):
        saved.include(name, _throughout(step, saved.inner(name)))
    return step(saved)
