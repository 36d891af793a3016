"""What a level sees of the objects, and what its options are rewarded for."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from rollwright.envs.traceable import Traceable
from rollwright.skills.changepoints.champ import WINDOW, Detector
from rollwright.skills.changepoints.models import Noise
from rollwright.skills.hypotheses.changes import BEFORE
from rollwright.skills.hypotheses.proposing import Hypothesis
from rollwright.skills.scene import Scene

_FASTEST = 4.0  # usual steps; a respawn's jump is no velocity to learn from


class Past(NamedTuple):
    """The latest frames of an episode, oldest first."""

    frames: Float[Array, "time members 3"]
    age: Int[Array, ""]

    @classmethod
    def begun(cls, frame: Array) -> "Past":
        return cls(jnp.broadcast_to(frame, (WINDOW + 1, *frame.shape)), jnp.int32(0))

    def then(self, frame: Array) -> "Past":
        return Past(jnp.concatenate([self.frames[1:], frame[None]]), self.age + 1)


def on_device(tree: Any) -> Any:
    """As JAX arrays, which change without compiling again."""
    return jax.device_put(jax.tree.map(lambda array: np.asarray(array, np.float32), tree))


def compressed(offset: Array, unit: Array) -> Array:
    """Fine near zero, where a contact is decided, and coarse far away."""
    return jnp.arcsinh(offset / unit) / 2


def distances(members: Float[Array, "members 3"], place: Array) -> Array:
    """Each member's distance from a place. Those whose attribute is 0 are absent: furthest."""
    return jnp.abs(members - place)[:, :2].sum(1) + 1e6 * (members[:, 2] == 0)


class Subject(Traceable):
    """The target of an edge. Of a group, it is one member at a time."""

    def __init__(self, hypothesis: Hypothesis, scene: Scene, parent: "Subject | None") -> None:
        rows, member, modes = scene.rows(hypothesis.target), hypothesis.member, hypothesis.modes
        self.rows = rows if member is None else rows[member : member + 1]
        self.parent, self.scale = parent, on_device(hypothesis.scale)
        is_pooled = modes.tolerances > hypothesis.scale.unit
        self.is_mobile = on_device(((np.abs(modes.steps) > modes.tolerances) | is_pooled).any(0))

    def track(self, frames: Float[Array, "time members 3"], lag: int = 0) -> Float[Array, "time 3"]:
        """Of the member that was nearest to the parent `lag` steps ago, or that then changed."""
        members = frames[:, self.rows.start : self.rows.stop]
        if len(self.rows) == 1:
            return members[:, 0]
        assert self.parent is not None
        then = members[-1 - lag]
        ranks = distances(then, self.parent.track(frames)[-1 - lag])
        if lag:
            ranks -= 2e6 * (members[-lag, :, 2] != then[:, 2])
        return members[:, ranks.argmin()]

    def motion(self, past: Past) -> tuple[Array, Array]:
        """Its position, from −1 to 1, and its velocity in usual steps."""
        before, now = self.track(past.frames)[-2:]
        position = (now - self.scale.centre) / jnp.maximum(self.scale.spread, self.scale.unit)
        return position, ((now - before) / self.scale.unit).clip(-_FASTEST, _FASTEST)

    def features(self, past: Past, wanted_offset: Array) -> dict[str, Array]:
        """Its motion; and any parent's, with how far their offset is from the wanted one."""
        features = dict(zip(("position", "velocity"), self.motion(past), strict=True))
        if (parent := self.parent) is None:
            return features
        offset = (self.track(past.frames) - parent.track(past.frames))[-1] - wanted_offset
        features["parent_position"], features["parent_velocity"] = parent.motion(past)
        return {**features, "offset": compressed(offset * np.array([1, 1, 0]), parent.scale.unit)}


Features = dict[str, Array]

_PULL = 0.05


class Verdict(NamedTuple):
    """Of the latest step."""

    reward: ArrayLike
    met: Bool[Array, " options"]
    """Whether it would have rewarded each option."""
    occurred: Bool[Array, " options"]
    """Whether the target did what each is after, however far away the parent was."""


def at_random(space: Any, key: PRNGKeyArray) -> Array:
    """One of a level's actions."""
    if isinstance(space, spaces.Box):
        return jax.random.uniform(key, space.shape, minval=-1)
    return jax.random.randint(key, (), 0, space.n)


class Aim(Traceable, abc.ABC):
    """A *goal* says which option runs. It is an action of the level above."""

    space: Any
    patience: ClassVar[int]
    """Frames that a goal lasts: on average in training, and at most when it is held."""
    discount: ClassVar[float]
    """The usual γ of its learner."""
    ends_when_met: ClassVar[bool] = False

    def option(self, goal: Array) -> Int[Array, ""]:
        return jnp.int32(0) if isinstance(self.space, spaces.Box) else goal

    @abc.abstractmethod
    def observe(self, past: Past, goal: Array) -> Features:
        """Groups of three features."""

    @abc.abstractmethod
    def judge(self, past: Past, goal: Array) -> Verdict: ...


class _OfModes(Aim):
    def __init__(self, hypothesis: Hypothesis, subject: Subject) -> None:
        self.subject, self.modes = subject, on_device(hypothesis.modes)
        self.space = spaces.Discrete(hypothesis.mode_count)

    def observe(self, past: Past, goal: Array) -> Features:
        wanted = self.modes.steps[goal] / self.subject.scale.unit
        return {**self.subject.features(past, self.modes.offsets[goal]), "goal": wanted}


class Motion(_OfModes):
    """The learned Markov reward: +2 for each step that the mode's model predicts, or about −1."""

    patience = 6
    discount = 0.1  # looking further ahead only teaches it to back off from walls

    def judge(self, past: Past, goal: Array) -> Verdict:
        before, now = self.subject.track(past.frames)[-2:]
        modes, scale = self.modes, self.subject.scale
        errors = jnp.abs(now - before - modes.steps - modes.slopes @ (before - scale.centre))
        misses = (errors / scale.unit).sum(1)
        met = (errors <= modes.tolerances).all(1) & (misses == misses.min())
        # A near miss costs less, or an option at a wall would back off in order to move again.
        return Verdict(jnp.where(met[goal], 2.0, -jnp.minimum(misses[goal], 2)), met, met)


class Contact(_OfModes):
    """The changepoint reward: +1 at a changepoint of the mode, near the parent; or else −0.01.

    Contacts are rare, so each step also costs a little for the parent's distance from where it
    has caused that mode, along the axes that it can move on.
    """

    patience, discount, ends_when_met = 100, 0.85, True

    def __init__(self, hypothesis: Hypothesis, subject: Subject) -> None:
        super().__init__(hypothesis, subject)
        scale = hypothesis.scale
        self.detector = Detector.of(Noise(scale.noise[:2], float(scale.correlation)))
        self.reach = on_device(hypothesis.reach + scale.unit[0] / 100)
        # Noise hides a new velocity until it has lasted for a few steps.
        self.lag = int(np.clip(np.ceil((6 * scale.noise / scale.unit).max()), 1, WINDOW - BEFORE))

    def judge(self, past: Past, goal: Array) -> Verdict:
        parent = self.subject.parent
        assert parent is not None
        track, at = self.subject.track(past.frames, self.lag), WINDOW - self.lag
        steps, offsets = jnp.diff(track, axis=0), (track - parent.track(past.frames))[:, :2]
        flip = steps[at, 2] * self.modes.steps[:, 2].any()
        changed = self.detector.changed(steps[:, :2], self.lag) | (flip != 0)
        onward = jnp.append(steps[at:, :2].mean(0), flip)
        is_alike = jnp.abs(onward - self.modes.steps) <= self.modes.tolerances
        occurred = changed & is_alike.all(1) & (past.age >= self.lag + BEFORE)
        met = occurred & (jnp.abs(offsets[at - BEFORE : at + 1]).sum(1).min() <= self.reach)
        gap = jnp.abs(offsets[-1] - self.modes.offsets[goal, :2]) / parent.scale.unit[:2]
        pull = _PULL * (jnp.arcsinh(gap) * parent.is_mobile[:2]).sum()
        return Verdict(jnp.where(met[goal], 1.0, -0.01) - pull, met, occurred)


class Place(Aim):
    """One option with a parameter: a position, from −1 to 1 across those seen so far."""

    patience, discount = 60, 0.9

    def __init__(self, subject: Subject) -> None:
        self.subject, self.space = subject, spaces.Box(-1, 1, (2,))

    def observe(self, past: Past, goal: Array) -> Features:
        features = self.subject.features(past, jnp.zeros(3))
        is_free = self.subject.is_mobile * np.array([1, 1, 0])
        return {
            "achieved_goal": features.pop("position") * is_free,
            "desired_goal": jnp.append(goal.clip(-1, 1), 0) * is_free,
            **features,
        }

    def compute_reward(self, achieved: Any, desired: Any) -> Any:
        """0 within a usual step of the goal, and −1 elsewhere."""
        scale = self.subject.scale
        return (abs(achieved - desired) * scale.spread <= scale.unit).all(-1) - 1.0

    def judge(self, past: Past, goal: Array) -> Verdict:
        seen = self.observe(past, goal)
        reward = self.compute_reward(seen["achieved_goal"], seen["desired_goal"])
        return Verdict(reward, reward[None] == 0, reward[None] == 0)


def aim_of(hypothesis: Hypothesis, subject: Subject, parameter: str | None) -> Aim:
    if parameter is not None:
        return Place(subject)
    return (Contact if hypothesis.is_contact else Motion)(hypothesis, subject)


class Task(Aim):
    """The motion of the chain's objects, and where every other is from the one on top.

    Unless `whole_groups`, a group is its nearest member and the mean of those that are present.
    This is the one aim whose level pays the game's reward.
    """

    patience, discount = 1, 0.99

    def __init__(self, scene: Scene, subject: Subject | None, *, whole_groups: bool) -> None:
        self.scene, self.subject, self.whole_groups = scene, subject, whole_groups
        self.space = spaces.Discrete(1)

    def observe(self, past: Past, goal: Array) -> Features:
        features: Features = {}
        if (top := self.subject) is None:
            return features
        subject: Subject | None = top
        while subject is not None:
            depth = len(features) // 2
            features[f"position {depth}"], features[f"velocity {depth}"] = subject.motion(past)
            subject = subject.parent
        origin = top.track(past.frames)[-1] * np.array([1, 1, 0])
        for index, name in enumerate(self.scene.names):
            rows = self.scene.rows(name)
            members = past.frames[-1, rows.start : rows.stop]
            if len(rows) > 1 and not self.whole_groups:
                is_present = members[:, 2:] != 0
                middle = (members * is_present).sum(0) / jnp.maximum(is_present.sum(), 1)
                features[f"middle {index}"] = compressed(middle - origin, top.scale.unit)
                members = members[distances(members, origin).argmin()][None]
            features[f"offset {index}"] = compressed(members - origin, top.scale.unit)
        return features

    def judge(self, past: Past, goal: Array) -> Verdict:
        return Verdict(0.0, jnp.zeros(1, bool), jnp.zeros(1, bool))
