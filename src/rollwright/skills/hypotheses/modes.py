"""Determiners: which clusters of a target's motion become modes, each the aim of one option."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollwright.envs.values import Array
from rollwright.errors import import_extra
from rollwright.skills.hypotheses.changes import Changes, Scale
from rollwright.skills.hypotheses.nearness import Nearness
from rollwright.skills.hypotheses.responses import held, is_at_wall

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
_OBEDIENCE = 0.3  # the share of an action's first steps that a mode needs; obstacles take some
_PREFERENCE = 0.2  # by which that share must pass some other action's
_SCATTERED = 1.15  # times as many contacts as velocities explain, that directions must
_SLACK = 0.25  # of a unit, however exact the motion is
_MODE_LEVEL, _LEAST_EXCESS = 0.01, 2.3  # deviations, for the same level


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


def overlap(changes: Changes, members: Array, scale: Scale, actions: Array, delay: int) -> Modes:
    """The same, of the velocities that some action settles into, if there are at least two.

    Only an action's first settled step counts, and only if it does not end at a wall.
    """
    frames = np.intersect1d(held(actions, delay), changes.frames)
    frames = frames[~is_at_wall(members[frames + 1, changes.member[0]], scale).any(1)]
    owners = changes.start.searchsorted(frames, "right") - 1
    settled, rows = np.unique(owners, return_inverse=True)
    if not len(settled):
        return _table([])
    changes = changes.only(settled)
    labels = velocity_clusters(changes.velocity, scale)
    _, kinds = np.unique(actions[frames], return_inverse=True)
    counts = np.zeros((labels.max() + 1, kinds.max() + 1))
    np.add.at(counts, (labels[rows], kinds), 1)
    shares = counts / counts.sum(0)
    is_kept = ((shares.max(1) >= _OBEDIENCE) & (np.ptp(shares, axis=1) >= _PREFERENCE))[labels]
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
    bounces off a wall that the parent happened to be beside. Where speeds vary so much that few
    velocities recur, a mode is a direction.
    """
    near, onward = np.flatnonzero(nearness.observed <= reach), changes.onward

    def telling(labels: Array, alike: Callable[[Array], Array]) -> list[tuple[Array, Array, Array]]:
        groups = []
        for label in np.flatnonzero(np.bincount(labels) >= _LEAST_MEMBERS):
            own = near[labels == label]
            test = nearness.only(alike(own))
            is_caused = test.following_p_value(reach) < _MODE_LEVEL
            if is_caused and test.excess(reach)[0] >= _LEAST_EXCESS:
                groups.append((own, *_bounds(onward[own], scale)))
        # Coming to rest only ends another mode, unless it is all that the parent does.
        return [each for each in groups if (np.abs(each[1]) > _SLACK * scale.unit).any()] or groups

    def with_velocity_of(own: Array) -> Array:
        step, tolerance = _bounds(onward[own], scale)
        return (np.abs(onward - step) <= tolerance).all(1)

    groups = telling(velocity_clusters(onward[near], scale), with_velocity_of)
    sectors = _sectors(onward, scale)
    by_sector = telling(sectors[near], lambda own: sectors == sectors[own[0]])
    if sum(len(each[0]) for each in by_sector) > _SCATTERED * sum(len(each[0]) for each in groups):
        groups = [(own, step, _SLACK * scale.unit) for own, step, _ in by_sector]
    if groups and not by_velocity:
        found, steps, tolerances = map(list, zip(*groups, strict=True))
        low, high = np.subtract(steps, tolerances).min(0), np.add(steps, tolerances).max(0)
        groups = [(np.concatenate(found), (low + high) / 2, (high - low) / 2)]
    rows = [
        (step, tolerance, np.zeros((3, 3)), np.r_[np.median(offsets[each], 0), 0], len(each))
        for each, step, tolerance in groups
    ]
    return _table(rows), np.concatenate([near[:0], *(each for each, _, _ in groups)])


def aimed(modes: Modes, contacts: Changes, offsets: Array, *, along: int) -> tuple[Modes, Array]:
    """The modes with the offsets that decide a bounce, and that offset for each contact.

    `offsets` are those at which the target turned, on a whole step. A game may test for a contact
    there, or where the target was heading. The right place is the one that does not depend on
    which way `along` the parent's line the target came. With nothing to tell by, it is halfway.
    """
    owners = np.abs(contacts.onward[:, None] - modes.steps).sum(2).argmin(1)
    step = np.median(np.abs(contacts.earlier[:, :2]), 0)

    def middles(places: Array) -> Array:
        """Of each mode's range, less strays such as a bounce off a wall at the same moment."""
        found = modes.offsets.copy()
        for mode in np.unique(owners):
            own = places[owners == mode]
            usual = np.quantile(own, 0.5, 0, method="lower")
            own = np.where(np.abs(own - usual) <= step, own, usual)
            found[mode, :2] = (own.min(0) + own.max(0)) / 2
        return found

    def scatter(places: Array) -> float:
        gaps = np.abs(places - middles(places)[owners, :2])[:, along]
        return round(float((np.minimum(gaps, 2 * step[along]) ** 2).mean()), 6)

    places = min((offsets + lead * contacts.earlier[:, :2] for lead in (0.5, 0, 1)), key=scatter)
    return modes._replace(offsets=middles(places)), places


def _sectors(velocities: Array, scale: Scale) -> Array:
    """One of eight directions; or for what does not move, one of three changes of attribute."""
    eighths = np.rint(np.arctan2(velocities[:, 0], velocities[:, 1]) * 4 / np.pi) % 8
    moves = (np.abs(velocities) > _SLACK * scale.unit)[:, :2].any(1)
    return np.where(moves, eighths, 9 + np.sign(velocities[:, 2])).astype(int)


def _bounds(velocities: Array, scale: Scale) -> tuple[Array, Array]:
    centre, spread = centre_and_spread(velocities)
    return centre, _SLACK * scale.unit + 2 * spread
