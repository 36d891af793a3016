"""A figure that is written to a file once it is drawn."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollwright.errors import SettingError, unknown
from rollwright.storage.atomic import PathLike, replacing

_FORMATS = ("png", "pdf", "svg", "jpg")


@contextlib.contextmanager
def canvas(path: PathLike, width: float = 7, height: float = 4, dpi: int = 110) -> Iterator[Any]:
    """A matplotlib figure of this many inches. The path's suffix chooses the format."""
    from matplotlib.figure import Figure  # noqa: PLC0415

    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in _FORMATS:
        raise SettingError(f"Cannot draw {path}. {unknown('picture format', kind, _FORMATS)}")
    figure = Figure(figsize=(width, height), layout="constrained")
    yield figure
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    with replacing(Path(path)) as file:
        figure.savefig(file, format=kind, dpi=dpi)
