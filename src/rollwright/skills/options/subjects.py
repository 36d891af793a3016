"""A controlled object as the levels see it: where it is in a frame, and its features."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from rollwright.envs.rules import Rules
from rollwright.skills.changepoints.champ import WINDOW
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


class Subject(Rules):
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
