"""What the task policy, on top of a chain, sees."""

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array

from rollwright.skills.options.aims import Aim, Features, Verdict
from rollwright.skills.options.subjects import Past, Subject, compressed, distances
from rollwright.skills.scene import Scene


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
