"""Candidate edges: what recorded play says about a parent's control of a target."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollwright.envs.values import Array
from rollwright.errors import SettingError, spell_checked, unknown
from rollwright.settings import checks
from rollwright.skills.hypotheses.changes import (
    Changes,
    Nearness,
    Scale,
    action_p_value,
    changes_of,
    proximity,
)
from rollwright.skills.hypotheses.modes import (
    Modes,
    behaviour,
    contacts,
    overlap,
    velocity_clusters,
)
from rollwright.skills.recordings import Recording
from rollwright.skills.scene import ROOT

_LEAST_FRAMES, _EXCERPT, _MOST_POINTS = 100, 300, 500


class Evidence(NamedTuple):
    """A sample of what was seen, for the report."""

    track: Array
    changepoints: Array
    """Of that track."""
    velocities: Array
    """Of segments; or for a contact, after changepoints."""
    offsets: Array
    """From the parent at those changepoints."""
    in_mode: Array


@dataclasses.dataclass(frozen=True, eq=False)
class Hypothesis:
    """That `parent` controls `target`, in these `modes`."""

    parent: str
    target: str
    determiner: str
    p_value: float
    """Corrected for the number of objects that were tested."""
    member: int | None
    """The one of a group that moves; or None for whichever is nearest to the parent."""
    reach: float
    """The furthest that a contact is from the parent."""
    modes: Modes
    scale: Scale
    evidence: Evidence

    @property
    def is_contact(self) -> bool:
        return self.determiner.startswith("proximity")

    @property
    def mode_count(self) -> int:
        return len(self.modes.sizes)

    def is_proposed(self, significance: float) -> bool:
        return self.p_value < significance and self.mode_count > 0


@dataclasses.dataclass(frozen=True, eq=False)
class Proposal:
    """What a recording says about whether `parent` controls `target`.

    `discover` tries an edge if its p-value is under `significance`, and it has modes.
    """

    parent: str
    """The name of an object, or `"Action"`."""
    target: str
    """The name of the object or group that was tested."""
    p_value: float
    """The chance of such evidence if the two were unrelated, corrected for the objects tested."""
    modes: Array
    """A row for each mode: the target's step in row, column and attribute."""
    offsets: Array
    """A row for each mode: the target's usual place from the parent at a contact, or else zeros."""


def determiner_for(parent: str, asked: str | None) -> str:
    """The usual one comes first. The root has no position to be near."""
    known = ("overlap",) if parent == ROOT else ("proximity_velocity", "proximity")
    return checks.choice(f"determiner from {parent}", (*known, "behaviour"))(asked or known[0])


@spell_checked
def propose(
    recording: Recording, parent: str = ROOT, *, determiner: str | None = None
) -> list[Proposal]:
    """Test what the actions, or one object, control in a recording of random play.

    Args:
        recording: At least 100 frames.
        parent: `"Action"`, or the name of one object.
        determiner: What turns clusters of velocities into modes: `"overlap"` (the default) or
            `"behaviour"` from the actions; `"proximity_velocity"` (the default), `"proximity"` or
            `"behaviour"` from an object.

    Returns:
        One for each other object that ever changes, the strongest first.
    """
    if not isinstance(recording, Recording):
        raise SettingError(f"recording must be a rw.skills.Recording, got {recording!r:.60}.")
    track = None
    if parent != ROOT:
        if parent not in recording.objects:
            raise SettingError(unknown("object", parent, [ROOT, *recording.objects]))
        if (track := np.asarray(recording.objects[parent], float)).ndim > 2:
            raise SettingError(f"{parent} is a group. A parent is one object.")
    if len(recording) < _LEAST_FRAMES:
        raise SettingError(f"Testing needs at least {_LEAST_FRAMES} frames, not {len(recording)}.")
    targets = [name for name in recording.objects if name != parent]
    return [
        Proposal(parent, each.target, each.p_value, each.modes.steps, each.modes.offsets[:, :2])
        for each in hypotheses(recording, parent, track, targets, determiner)
    ]


def hypotheses(
    recording: Recording,
    parent: str,
    parents_track: Array | None,
    targets: Sequence[str],
    determiner: str | None = None,
) -> list[Hypothesis]:
    """One for each target that ever changes, the strongest first."""
    found, tests, determiner = [], 0, determiner_for(parent, determiner)
    for target in targets:
        members = np.asarray(recording.objects[target], float).reshape(len(recording), -1, 3)
        changes, scale = changes_of(members, recording.starts)
        if not changes.is_changepoint.any():
            continue
        if parents_track is not None:
            changes = changes.only(changes.is_changepoint)
            each = [_by_contact(parent, target, determiner, changes, members, scale, parents_track)]
        else:
            each = [
                _by_action(
                    determiner,
                    target,
                    changes.only(changes.member == index),
                    members,
                    scale,
                    recording.actions,
                )
                for index in np.unique(changes.member[changes.is_changepoint])
            ]
        tests += len(each)
        found.append(min(each, key=lambda one: (not one.mode_count, one.p_value)))
    corrected = [dataclasses.replace(one, p_value=min(one.p_value * tests, 1.0)) for one in found]
    return sorted(corrected, key=lambda one: one.p_value)


def _by_action(
    determiner: str,
    target: str,
    changes: Changes,
    members: Array,
    scale: Scale,
    actions: Array,
) -> Hypothesis:
    labels = velocity_clusters(changes.velocity, scale)
    p_value = action_p_value(np.repeat(labels, changes.lengths), actions[changes.frames])
    if determiner == "behaviour":
        modes = behaviour(changes, labels, members, scale)
    else:
        modes = overlap(changes, labels, members, scale, actions)
    in_mode = (np.abs(changes.velocity[:, None] - modes.steps) <= modes.tolerances).all(2).any(1)
    evidence = _evidence(changes, members, changes.velocity, np.zeros((0, 2)), in_mode)
    member = int(changes.member[0])
    return Hypothesis(ROOT, target, determiner, p_value, member, 0.0, modes, scale, evidence)


def _by_contact(
    parent: str,
    target: str,
    determiner: str,
    changes: Changes,
    members: Array,
    scale: Scale,
    track: Array,
) -> Hypothesis:
    offsets, nearness = proximity(changes, members, track), Nearness.of(changes, members, track)
    reach = nearness.reach()
    if determiner == "behaviour":
        labels = velocity_clusters(changes.velocity, scale)
        modes, chosen = behaviour(changes, labels, members, scale), np.arange(len(labels))
    else:
        by_velocity = determiner == "proximity_velocity"
        modes, chosen = contacts(changes, offsets, nearness, reach, scale, by_velocity=by_velocity)
    in_mode = np.isin(np.arange(len(offsets)), chosen)
    evidence = _evidence(changes, members, changes.onward, offsets, in_mode)
    member = 0 if members.shape[1] == 1 else None
    p_value = nearness.p_value()
    return Hypothesis(parent, target, determiner, p_value, member, reach, modes, scale, evidence)


def _evidence(
    changes: Changes, members: Array, velocities: Array, offsets: Array, in_mode: Array
) -> Evidence:
    example = in_mode.argmax()
    first = max(changes.start[example] - _EXCERPT // 4, 0)
    own = changes.only((changes.member == changes.member[example]) & changes.is_changepoint)
    marks = own.start[(own.start > first) & (own.start < first + _EXCERPT)] - first
    points = (each[:_MOST_POINTS] for each in (velocities, offsets, in_mode))
    return Evidence(members[first : first + _EXCERPT, changes.member[example]], marks, *points)
