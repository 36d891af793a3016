"""What a level sees of the objects, and what its options are rewarded for."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from rollwright.envs.traceable import Traceable
from rollwright.skills.changepoints.champ import WINDOW
from rollwright.skills.hypotheses.proposing import Hypothesis
from rollwright.skills.scene import Scene

_FASTEST = 4.0  # usual steps; a respawn's jump is no velocity to learn from


class Past(NamedTuple):
    """The latest frames of an episode, and the game's actions between them, oldest first."""

    frames: Float[Array, "time members 3"]
    actions: Int[Array, " steps"]
    age: Int[Array, ""]

    @classmethod
    def begun(cls, frame: Array) -> "Past":
        frames = jnp.broadcast_to(frame, (WINDOW + 1, *frame.shape))
        return cls(frames, jnp.full(WINDOW, np.iinfo(np.int32).min, jnp.int32), jnp.int32(0))

    def taking(self, action: Array) -> "Past":
        return self._replace(actions=jnp.append(self.actions[1:], action).astype(jnp.int32))

    def then(self, frame: Array) -> "Past":
        return Past(jnp.concatenate([self.frames[1:], frame[None]]), self.actions, self.age + 1)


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
        self.can_hide = bool(np.isfinite(hypothesis.scale.hiding).any())
        response = hypothesis.response
        self.delay = response.delay if parent is None else 0
        self.actions = jax.device_put(response.actions.astype(np.int32))
        self.effects = on_device(response.effects)
        self.triggers: tuple[int, ...] = (
            tuple(response.triggers.tolist()) if parent is None else parent.triggers
        )

    def track(self, frames: Float[Array, "time members 3"], lag: int = 0) -> Float[Array, "time 3"]:
        """Of the member that was nearest to the parent `lag` steps ago, or that then changed.

        One that is absent is in the middle, with 0 as its attribute.
        """
        members = frames[:, self.rows.start : self.rows.stop]
        if self.can_hide:
            is_absent = (members == self.scale.hiding).any(-1, keepdims=True)
            members = jnp.where(is_absent, self.scale.centre * np.array([1, 1, 0]), members)
        if len(self.rows) == 1:
            return members[:, 0]
        assert self.parent is not None
        then = members[-1 - lag]
        ranks = distances(then, self.parent.track(frames)[-1 - lag])
        if lag:
            ranks -= 2e6 * (members[-lag, :, 2] != then[:, 2])
        return members[:, ranks.argmin()]

    def is_present(self, track: Float[Array, "time 3"]) -> Bool[Array, " time"]:
        return (track[:, 2] != 0) | (not self.can_hide)

    def steps(self, track: Float[Array, "time 3"]) -> Float[Array, "steps 3"]:
        """To vanish or to appear is not to move."""
        is_present = self.is_present(track)
        is_motion = (is_present[1:] & is_present[:-1])[:, None] | np.array([False, False, True])
        return jnp.diff(track, axis=0) * is_motion

    def motion(self, past: Past) -> tuple[Array, Array]:
        """Its position, from −1 to 1, and its velocity in usual steps."""
        track, scale = self.track(past.frames), self.scale
        position = (track[-1] - scale.centre) / jnp.maximum(scale.spread, scale.unit)
        return position, (self.steps(track)[-1] / scale.unit).clip(-_FASTEST, _FASTEST)

    def pending(self, past: Past) -> dict[str, Array]:
        """Where the actions that have yet to show in full are taking it, in usual steps."""
        return {
            f"pending {ago}": (past.actions[-ago] == self.actions) @ self.effects / self.scale.unit
            for ago in range(1, self.delay + 1)
        }

    def features(self, past: Past, wanted_offset: Array) -> dict[str, Array]:
        """Its motion; and any parent's, with how far their offset is from the wanted one."""
        features = dict(zip(("position", "velocity"), self.motion(past), strict=True))
        if (parent := self.parent) is None:
            return features | self.pending(past)
        offset = (self.track(past.frames) - parent.track(past.frames))[-1] - wanted_offset
        features["parent_position"], features["parent_velocity"] = parent.motion(past)
        features["offset"] = compressed(offset * np.array([1, 1, 0]), parent.scale.unit)
        return features | parent.pending(past)


Features = dict[str, Array]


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
    discount: float
    """The usual γ of its learner."""
    ends_when_met: ClassVar[bool] = False

    def option(self, goal: Array) -> Int[Array, ""]:
        return jnp.int32(0) if isinstance(self.space, spaces.Box) else goal

    @abc.abstractmethod
    def observe(self, past: Past, goal: Array) -> Features:
        """Groups of three features."""

    @abc.abstractmethod
    def judge(self, past: Past, goal: Array) -> Verdict: ...


class OfModes(Aim):
    """An option for each of a hypothesis's modes."""

    def __init__(self, hypothesis: Hypothesis, subject: Subject) -> None:
        self.subject, self.modes = subject, on_device(hypothesis.modes)
        self.space = spaces.Discrete(hypothesis.mode_count)

    def observe(self, past: Past, goal: Array) -> Features:
        wanted = self.modes.steps[goal] / self.subject.scale.unit
        return {**self.subject.features(past, self.modes.offsets[goal]), "goal": wanted}


class Motion(OfModes):
    """The learned Markov reward: +2 for each step that the mode's model predicts, or about −1."""

    patience = 6

    def __init__(self, hypothesis: Hypothesis, subject: Subject) -> None:
        super().__init__(hypothesis, subject)
        # Looking further ahead than the delay only teaches it to back off from walls.
        self.discount = 0.5 if subject.delay else 0.1
        _, actions, effects, _ = hypothesis.response
        are_alike = (np.abs(effects - effects[:, None]) <= hypothesis.scale.unit / 4).all(2)
        self.twins = tuple(actions[np.tril(are_alike, -1).any(1)].tolist())
        """Actions that move it as an earlier one does, and so probably do something else too."""

    def judge(self, past: Past, goal: Array) -> Verdict:
        track, modes, scale = self.subject.track(past.frames), self.modes, self.subject.scale
        expected = modes.steps + modes.slopes @ (track[-2] - scale.centre)
        errors = jnp.abs(self.subject.steps(track)[-1] - expected)
        misses = (errors / scale.unit).sum(1)
        met = (errors <= modes.tolerances).all(1) & (misses == misses.min())
        # A near miss costs less, or an option at a wall would back off in order to move again.
        reward = jnp.where(met[goal], 2.0, -jnp.minimum(misses[goal], 2))
        if pending := self.subject.pending(past):  # or it would rest by going to and fro
            reward -= 3 * jnp.abs(pending["pending 1"] - modes.steps[goal] / scale.unit).sum()
        is_twin = (past.actions[-1] == np.array(self.twins, np.int32)).any()
        return Verdict(reward - 0.5 * is_twin, met, met)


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
            features |= subject.pending(past)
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
