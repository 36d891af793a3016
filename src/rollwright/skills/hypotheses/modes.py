"""Determiners: which clusters of a target's motion become modes, each the aim of one option."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rollwright.envs.values import Array
from rollwright.errors import import_extra
from rollwright.skills.hypotheses.changes import Changes, Nearness, Scale, action_counts

_COMPONENTS, _MOST_POINTS = 10, 1000
_ALIKE = 0.15  # of a unit: centres that are this close are one


def clusters(points: Array, noise: Array) -> Array:
    """Each point's label, by a variational Dirichlet-process mixture. Points are in usual steps."""
    sample = points[:: 1 + len(points) // _MOST_POINTS]
    components = min(len(np.unique(sample, axis=0)), _COMPONENTS)
    if components < 2:
        return np.zeros(len(points), int)
    mixture = import_extra("sklearn.mixture", "Skill discovery", "skills").BayesianGaussianMixture(
        n_components=components,
        covariance_type="diag",
        weight_concentration_prior=100,
        mean_prior=np.zeros(points.shape[1]),
        mean_precision_prior=1e-4,  # at 1, a small cluster far from zero swallows its neighbours
        covariance_prior=noise**2 + 1e-10,
        random_state=0,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="sklearn")  # overlapping components are merged
        return _merged(points, mixture.fit(sample).predict(points))


def _merged(points: Array, labels: Array) -> Array:
    """The mixture may cover one blob with several components. Each joins a larger one near it."""
    found, sizes = np.unique(labels, return_counts=True)
    merged, kept = np.zeros_like(labels), list[tuple[Array, Array]]()
    for label in found[np.argsort(-sizes, kind="stable")]:
        centre, spread = centre_and_spread(points[labels == label])
        is_near = [(np.abs(centre - c) <= _ALIKE + 2 * (spread + s)).all() for c, s in kept]
        merged[labels == label] = is_near.index(True) if any(is_near) else len(kept)
        if not any(is_near):
            kept.append((centre, spread))
    return merged


def centre_and_spread(points: Array) -> tuple[Array, Array]:
    """A mean and a standard deviation that a few strays do not move."""
    centre = np.median(points, 0)
    return centre, np.median(np.abs(points - centre), 0) / 0.6745


_LEAST_MEMBERS = 5
_OBEDIENCE = 0.3  # the share of an action's first frames that a mode needs; walls take some
_SLACK = 0.25  # of a unit, however exact the motion is
_MODE_LEVEL = 0.01


class Modes(NamedTuple):
    """A row for each mode, over row, column and attribute."""

    steps: Array
    tolerances: Array
    slopes: Array
    """A Markov model expects `steps + slopes @ (position − centre)`."""
    offsets: Array
    """Of the target from the parent, at a contact."""
    sizes: Array
    """How many segments showed it."""


def _table(rows: Sequence[tuple[Any, ...]]) -> Modes:
    shapes = ((3,), (3,), (3, 3), (3,), ())
    ordered = sorted(rows, key=lambda row: row[0].round(2).tolist())
    columns = ([row[index] for row in ordered] for index in range(len(shapes)))
    return Modes._make(
        np.reshape(column, (len(rows), *shape))
        for column, shape in zip(columns, shapes, strict=True)
    )


def velocity_clusters(velocities: Array, scale: Scale) -> Array:
    return clusters(velocities / scale.unit, scale.noise / scale.unit)


def behaviour(changes: Changes, labels: Array, members: Array, scale: Scale) -> Modes:
    """One mode for each velocity cluster, with a linear model of its steps."""
    rows = []
    for label in np.flatnonzero(np.bincount(labels) >= _LEAST_MEMBERS):
        own = changes.only(labels == label)
        frames, member = own.frames, np.repeat(own.member, own.lengths)
        here, there = members[frames, member], members[frames + 1, member]
        usual, places = np.median(there - here, 0), here - scale.centre
        # The ridge keeps the slopes at zero along any direction that the mode never explores.
        inputs = np.c_[np.ones(len(frames)), places]
        ridge = np.diag(np.r_[1e-9, len(frames) * scale.unit**2])
        fit = np.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ (there - here - usual))
        errors = there - here - usual - inputs @ fit
        tolerance = _SLACK * scale.unit + 3 * centre_and_spread(errors)[1]
        rows.append((usual + fit[0], tolerance, fit[1:].T, np.zeros(3), len(own.start)))
    return _table(rows)


def overlap(changes: Changes, labels: Array, members: Array, scale: Scale, actions: Array) -> Modes:
    """The same, of the clusters that some action brings about, if there are at least two."""
    counts = np.zeros((labels.max(initial=0) + 1, len(np.unique(actions))))
    np.add.at(counts, labels, action_counts(changes, actions))
    is_kept = ((counts / counts.sum(0).clip(min=1)).max(1) >= _OBEDIENCE)[labels]
    modes = behaviour(changes.only(is_kept), labels[is_kept], members, scale)
    return modes if len(modes.sizes) > 1 else _table([])


def contacts(
    changes: Changes,
    offsets: Array,
    nearness: Nearness,
    reach: float,
    scale: Scale,
    *,
    by_velocity: bool,
) -> tuple[Modes, Array]:
    """The modes of changepoints within `reach` of the parent, and which changepoints belong to one.

    Each outgoing velocity must be near the parent more often than chance has it. That leaves out
    bounces off a wall that the parent happened to be beside.
    """
    near = np.flatnonzero(nearness.observed <= reach)
    labels, groups = velocity_clusters(changes.onward[near], scale), []
    for label in np.flatnonzero(np.bincount(labels) >= _LEAST_MEMBERS):
        step, tolerance = _bounds(changes.onward[near[labels == label]], scale)
        is_alike = (np.abs(changes.onward - step) <= tolerance).all(1)
        if nearness.only(is_alike).p_value(reach) < _MODE_LEVEL:
            groups.append((near[labels == label], step, tolerance))
    # Coming to rest only ends another mode, unless it is all that the parent does.
    groups = [each for each in groups if (np.abs(each[1]) > each[2]).any()] or groups
    if groups and not by_velocity:
        own, steps, tolerances = map(list, zip(*groups, strict=True))
        low, high = np.subtract(steps, tolerances).min(0), np.add(steps, tolerances).max(0)
        groups = [(np.concatenate(own), (low + high) / 2, (high - low) / 2)]
    rows = [
        (step, tolerance, np.zeros((3, 3)), np.r_[np.median(offsets[own], 0), 0], len(own))
        for own, step, tolerance in groups
    ]
    return _table(rows), np.concatenate([near[:0], *(own for own, _, _ in groups)])


def _bounds(velocities: Array, scale: Scale) -> tuple[Array, Array]:
    centre, spread = centre_and_spread(velocities)
    return centre, _SLACK * scale.unit + 2 * spread
