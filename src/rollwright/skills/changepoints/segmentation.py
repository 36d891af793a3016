"""Cutting a track into stretches of simple motion."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rollwright.envs.values import Array, read_any
from rollwright.errors import SettingError, SpaceError, spell_checked
from rollwright.plots import canvas
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.skills.changepoints import champ
from rollwright.skills.changepoints.models import (
    MODELS,
    Noise,
    fitted,
    refined_noise,
    regressors,
    rough_noise,
)
from rollwright.storage.atomic import PathLike

_SAMPLE = 5000  # points that the noise is estimated from
_NOISE_ON = {"auto": None, "steps": 0.0, "positions": 1.0}
_MOST_UNPRUNED = 5000


class Segment(NamedTuple):
    """A stretch of a track that one model explains."""

    start: int
    """The index of its first point."""
    stop: int
    """The index of its last point, which starts the next segment."""
    model: str
    """The name of that model."""
    parameters: Array
    """The step d of the constant model, or else the matrix A."""


@dataclasses.dataclass(frozen=True, eq=False)
class Segmentation:
    """What `segment` finds."""

    track: Array
    """The points, as `(steps, dimensions)`."""
    segments: list[Segment]
    """The segments, in order."""
    step_noise: Array
    """For each dimension, the standard deviation of the noise on steps."""
    position_noise: Array
    """For each dimension, the standard deviation of the noise on positions."""

    @property
    def changepoints(self) -> Array:
        """The first index of every segment but the first."""
        return np.array([each.start for each in self.segments[1:]], int)

    def plot(self, path: PathLike, names: Sequence[str] = ()) -> None:
        """Draw up to eight dimensions against time, with a line at each changepoint.

        Args:
            path: A .png, .pdf, .svg or .jpg file.
            names: A label for each dimension. By default they are numbered.
        """
        if len(names) not in (0, dimensions := self.track.shape[1]):
            raise SettingError(f"names has {len(names)} entries, for {dimensions} dimensions.")
        columns = self.track.T[:8]
        with canvas(path, 10, 1 + 1.6 * len(columns)) as figure:
            panels = figure.subplots(len(columns), sharex=True, squeeze=False)[:, 0]
            for index, (axes, column) in enumerate(zip(panels, columns, strict=True)):
                whole_height = {"transform": axes.get_xaxis_transform(), "linewidth": 0.7}
                axes.vlines(self.changepoints, 0, 1, "C1", **whole_height)
                axes.plot(column, linewidth=1.2)
                label = names[index] if len(names) else f"dimension {index}"
                axes.set_ylabel(label, parse_math=False)
            panels[0].set_title(f"{len(self.segments):,} segments")
            panels[-1].set_xlabel("step")


@spell_checked
def segment(
    track: Any,
    noise: float | Sequence[float] | None = None,
    *,
    noise_on: str = "auto",
    models: str | Sequence[str] = MODELS,
    min_length: int = 1,
    mean_length: float | None = None,
    length_std: float | None = None,
    max_particles: int | None = 100,
    seed: int = 0,
) -> Segmentation:
    """Find where a track's motion changes, by CHAMP (Niekum et al. 2015).

    Args:
        track: An array of `(steps, dimensions)`, or of `(steps,)`.
        noise: A standard deviation, or one for each dimension. By default it is estimated.
        noise_on: `"steps"`, `"positions"`, or `"auto"` to estimate the mix.
        models: Any of `"constant"`, `"velocity"`, `"position"` and `"displacement"`. Each segment
            takes the best of them.
        min_length: The fewest steps in a segment.
        mean_length: The mean of a Gaussian prior on a segment's steps. By default the prior is so
            wide that it favours no length.
        length_std: That prior's standard deviation; by default, its mean.
        max_particles: How many starts and models each pruning leaves. With None the search is
            exact, and takes quadratic time.
        seed: Seeds the pruning.
    """
    points = _read(track)
    names = [
        checks.choice("model", MODELS)(name) for name in checked("models", models, checks.names)
    ]
    if not names:
        raise SettingError(f"models must name at least one of {', '.join(MODELS)}.")
    positive = checks.optional(checks.number(0, above=True))
    mean = checked("mean_length", mean_length, positive)
    lengths = champ.Lengths(
        mean or 0.0,
        checked("length_std", length_std, positive) or mean or max(len(points), champ.WIDE_PRIOR),
        min(checked("min_length", min_length, checks.count()), len(points) - 1),
    )
    particles = checked("max_particles", max_particles, checks.optional(checks.count(2)))
    if particles is None and len(points) > _MOST_UNPRUNED:
        raise SettingError(f"max_particles=None is for tracks of up to {_MOST_UNPRUNED:,} points.")
    correlation = _NOISE_ON[checks.choice("noise_on", list(_NOISE_ON))(noise_on)]
    seed = checked("seed", seed, checks.count(0))

    def search(part: Array, under: Noise) -> list[tuple[int, str]]:
        return champ.changepoints(part, names, under, lengths, particles, seed, len(points) - 1)

    given = None if noise is None else _deviations(noise, points.shape[1])
    if given is None or correlation is None:
        sample = _liveliest(points, max(_SAMPLE, lengths.least + 1))
        found = refined_noise(sample, search(sample, rough_noise(sample)), correlation)
        correlation = found.correlation
    if given is not None:  # noise on the positions counts twice in a step
        found = Noise(given / np.sqrt(1 - correlation / 2), correlation)

    starts, steps = search(points, found), np.diff(points, axis=0)
    inputs = {name: regressors(points, name) for name in names}
    stops = [*(start for start, _ in starts[1:]), len(steps)]
    segments = [
        Segment(start, stop, name, fitted(name, inputs[name][start:stop], steps[start:stop]))
        for (start, name), stop in zip(starts, stops, strict=True)
    ]
    shares = np.sqrt([1 - correlation, correlation / 2])
    return Segmentation(points, segments, *np.outer(shares, found.deviation))


def _read(track: Any) -> Array:
    try:
        points = read_any("track", track).astype(float)
    except SpaceError as error:
        raise SpaceError(f"The {error}.") from None
    points = points[:, None] if points.ndim == 1 else points
    if points.ndim != 2 or len(points) < 2 or not 1 <= points.shape[1] <= 32:
        raise SpaceError(
            "A track has shape (steps, dimensions), with at least 2 steps and at most 32 "
            f"dimensions, but this has shape {points.shape}."
        )
    if not (usable := (np.abs(points) < 1e100).all(1)).all():
        raise SpaceError(f"Row {usable.argmin()} of the track is {points[usable.argmin()]}.")
    return points


def _deviations(noise: Any, dimensions: int) -> Array:
    values = [checked("noise", each, checks.number(1e-50)) for each in np.ravel(noise).tolist()]
    if len(values) not in (1, dimensions):
        raise SettingError(f"noise has {len(values)} entries, for {dimensions} dimensions.")
    return np.array(values) * np.ones(dimensions)


def _liveliest(points: Array, size: int) -> Array:
    """The stretch with the most steps that move: a long rest says nothing of the noise."""
    if len(points) <= size:
        return points
    moves = np.r_[0, np.cumsum(np.diff(points, axis=0).any(1))]
    start = int((moves[size - 1 :] - moves[: 1 - size]).argmax())
    return points[start : start + size]
