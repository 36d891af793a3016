"""Candidate edges: what recorded play says about a parent's control of a target."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rollwright.envs.values import Array
from rollwright.errors import SettingError, spell_checked, unknown
from rollwright.settings import checks
from rollwright.skills.hypotheses.changes import Changes, Scale, changes_of
from rollwright.skills.hypotheses.modes import (
    Modes,
    aimed,
    behaviour,
    contacts,
    overlap,
    velocity_clusters,
)
from rollwright.skills.hypotheses.nearness import (
    Nearness,
    can_meet,
    contact_test,
    follows,
    proximity,
)
from rollwright.skills.hypotheses.presence import hiding_values, shown
from rollwright.skills.hypotheses.responses import Calls, Response, motion_p_value, response
from rollwright.skills.recordings import Recording
from rollwright.skills.scene import ROOT

_LEAST_FRAMES, _EXCERPT, _MOST_POINTS = 100, 300, 500
_SUSTAINED = 0.9  # the share of a sustained mode's segments that end near the parent
_LATE = 0.2  # the share of contacts within a step, from which their results are awaited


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
    response: Response
    approach: int | None
    """The axis along which the target must come to the parent, if the parent keeps to a line."""
    is_sustained: bool
    """Whether a mode lasts only while the parent is near, as a push does and a bounce does not."""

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
    actions, starts = recording.actions, recording.starts
    tracks = {
        name: np.asarray(track, float).reshape(len(recording), -1, 3)
        for name, track in recording.objects.items()
    }
    hidings = {name: hiding_values(members, starts) for name, members in tracks.items()}
    calls = Calls.of([*tracks.values()], [*hidings.values()], recording) if parent == ROOT else None
    for target in targets:
        changes, scale = changes_of(tracks[target], starts, hidings[target])
        members = shown(tracks[target], hidings[target])
        if not changes.is_changepoint.any():
            continue
        if parents_track is not None:
            changes = changes.only(changes.is_changepoint)
            each = [_by_contact(parent, target, determiner, changes, members, scale, parents_track)]
        else:
            assert calls is not None
            movers = np.unique(changes.member[changes.is_changepoint])
            parts = (changes.only(changes.member == index) for index in movers)
            given: dict[str, Any] = {"actions": actions, "calls": calls}
            each = [_by_action(determiner, target, own, members, scale, **given) for own in parts]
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
    *,
    actions: Array,
    calls: Calls,
) -> Hypothesis:
    labels, member = velocity_clusters(changes.velocity, scale), int(changes.member[0])
    p_value = motion_p_value(changes, labels, actions, calls)
    answer = response(changes, members[:, member], scale, actions, calls)
    if determiner == "behaviour":
        modes = behaviour(changes, labels, members, scale)
    else:
        modes = overlap(changes, members, scale, actions, answer.delay)
    in_mode = (np.abs(changes.velocity[:, None] - modes.steps) <= modes.tolerances).all(2).any(1)
    evidence = _evidence(changes, members, changes.velocity, np.zeros((0, 2)), in_mode, of=changes)
    found = modes, scale, evidence, answer
    return Hypothesis(ROOT, target, determiner, p_value, member, 0.0, *found, None, False)


def _by_contact(
    parent: str,
    target: str,
    determiner: str,
    changes: Changes,
    members: Array,
    scale: Scale,
    track: Array,
) -> Hypothesis:
    every = changes
    if (axis := _approach(changes, track)) is not None and determiner != "behaviour":
        # What only changes along the parent's line is a wall's doing, even just beside the parent.
        is_turned = (np.abs(changes.onward - changes.earlier) > scale.unit / 4)[:, [axis, 2]].any(1)
        changes = changes.only(is_turned) if is_turned.any() else changes
    offsets = proximity(changes.start, changes.member, members, track)
    around = changes.start[:, None] - np.arange(2)
    midway = (members[around, changes.member[:, None]] - track[around])[..., :2].mean(1)
    offsets = np.where(changes.is_late[:, None], midway, offsets)
    nearness = Nearness.of(changes, members, track, scale)
    p_value, reach = contact_test(changes, nearness, scale)
    if determiner == "behaviour":
        labels = velocity_clusters(changes.velocity, scale)
        modes, chosen = behaviour(changes, labels, members, scale), np.arange(len(labels))
    else:
        by_velocity = determiner == "proximity_velocity"
        modes, chosen = contacts(changes, offsets, nearness, reach, scale, by_velocity=by_velocity)
        if follows(members, track) or not can_meet(members, track):
            modes, chosen = Modes._make(column[:0] for column in modes), chosen[:0]
    in_mode = np.isin(np.arange(len(offsets)), chosen)
    answer = Response.after(int(changes.is_late[in_mode].sum() > _LATE * in_mode.sum()))
    if axis is not None and not answer.delay and determiner != "behaviour" and len(chosen):
        at_turns = (members[changes.start, changes.member] - track[changes.start])[chosen, :2]
        modes, offsets[chosen] = aimed(modes, changes.only(chosen), at_turns, along=1 - axis)
    evidence = _evidence(every, members, changes.onward, offsets, in_mode, of=changes)
    member = 0 if members.shape[1] == 1 else None
    ends = np.abs(proximity(changes.stop, changes.member, members, track)).sum(1)
    is_sustained = (ends[in_mode] <= reach).sum() > _SUSTAINED * in_mode.sum()
    found = modes, scale, evidence, answer, axis, bool(is_sustained)
    return Hypothesis(parent, target, determiner, p_value, member, reach, *found)


def _approach(changes: Changes, parent: Array) -> int | None:
    spans = parent[:, :2].std(0)
    axis = int(spans.argmin())
    return axis if spans[axis] < spans.max() / 10 and changes.velocity[:, axis].any() else None


def _evidence(
    every: Changes,
    members: Array,
    velocities: Array,
    offsets: Array,
    in_mode: Array,
    *,
    of: Changes,
) -> Evidence:
    """The last three arrays have a row for each change that they are `of`."""
    example = in_mode.argmax()
    first, member = max(of.start[example] - _EXCERPT // 4, 0), of.member[example]
    own = every.only((every.member == member) & every.is_changepoint)
    marks = own.start[(own.start > first) & (own.start < first + _EXCERPT)] - first
    points = (each[:_MOST_POINTS] for each in (velocities, offsets, in_mode))
    return Evidence(members[first : first + _EXCERPT, member], marks, *points)
