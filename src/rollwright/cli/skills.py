"""The commands of skill discovery. The docstrings are the help."""

import csv
import io
from pathlib import Path

from rollwright.storage.atomic import replacing


def segment(
    file: Path,
    /,
    out: Path | None = None,
    plot: Path | None = None,
    columns: tuple[str, ...] = (),
    noise: float | None = None,
    noise_on: str = "auto",
    models: tuple[str, ...] = ("constant", "velocity", "position", "displacement"),
    min_length: int = 1,
    mean_length: float | None = None,
    length_std: float | None = None,
    max_particles: int = 100,
    separator: str | None = None,
    decimal: str | None = None,
) -> None:
    """Cut a track into segments of simple motion.

    Args:
        file: A table with a row for each step, and a column for each dimension.
        out: Write the segments to this CSV file, rather than print them.
        plot: Draw the track and its changepoints into this picture.
        columns: Names, or numbers from 1. Default: all, but for a leading time or index.
        noise: Its standard deviation. Default: estimated.
        noise_on: steps, positions, or auto to estimate that.
        models: Those that a segment may follow.
        min_length: The fewest steps in a segment.
        mean_length: Of the prior on segments' steps. Default: no length is favoured.
        length_std: That prior's standard deviation. Default: its mean.
        max_particles: How many possible starts are followed at once.
        separator: Between columns. Default: found from the file.
        decimal: The decimal mark, a point or a comma. Default: found from the file.
    """
    from rollwright import skills
    from rollwright.errors import SettingError

    for path in (path for path in (out, plot) if path and path.resolve() == file.resolve()):
        raise SettingError(f"{path} is the track itself. Choose another name.")
    track = skills.read_track(file, columns, separator=separator, decimal=decimal)
    result = skills.segment(
        track.points,
        noise,
        noise_on=noise_on,
        models=models,
        min_length=min_length,
        mean_length=mean_length,
        length_std=length_std,
        max_particles=max_particles,
    )
    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    writer.writerow(["start", "stop", "model", "parameters"])
    for *place, parameters in result.segments:
        writer.writerow(
            [*place, " ".join(f"{round(value, 12) + 0:.5g}" for value in parameters.flat)]
        )
    if out is None:
        print(table.getvalue(), end="")
    else:
        with replacing(out) as target:
            target.write(table.getvalue().encode())
        print(f"Wrote {len(result.segments):,} segments to {out}")
    if plot is not None:
        result.plot(plot, track.names)
