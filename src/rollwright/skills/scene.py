"""The objects of an environment, and all of them as the rows of one array."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from rollwright.errors import SettingError, SpaceError, unknown
from rollwright.skills.vision.screen import is_image

ROOT = "Action"

_WANTED = (
    "Skill discovery needs an object environment or one of images: Discrete actions, and as "
    "observations either frames, or a Dict of name → (row, column, attribute), or name → an (n, 3) "
    "array for a group."
)


def require_playable(observations: Any, actions: Any) -> None:
    """Refuse spaces in which no chain could be found."""
    if not (is_image(observations) and isinstance(actions, spaces.Discrete)):
        Scene.of(observations, actions)


@dataclasses.dataclass(frozen=True)
class Scene:
    """Each object's name, and how many members it has."""

    names: tuple[str, ...]
    counts: tuple[int, ...]

    @classmethod
    def of(cls, observations: Any, actions: Any) -> "Scene":
        """Of an environment with these spaces. An entry named as the root is not an object."""
        if not isinstance(actions, spaces.Discrete):
            raise SpaceError(f"{_WANTED} These actions are {actions}.")
        if not isinstance(observations, spaces.Dict) or not observations.keys() - {ROOT}:
            raise SpaceError(f"{_WANTED} These observations are {observations!s:.200}.")
        shapes = {name: space.shape or () for name, space in observations.items() if name != ROOT}
        for name, shape in shapes.items():
            if not (shape and len(shape) <= 2 and shape[-1] == 3 and all(shape)):
                raise SpaceError(f"{_WANTED} But {name!r} is {observations[name]!s:.200}.")
        return cls(tuple(shapes), tuple(int(np.prod(shape[:-1])) for shape in shapes.values()))

    def rows(self, name: str) -> range:
        """Where an object's members are in a frame."""
        if name not in self.names:
            raise SettingError(unknown("object", name, self.names))
        index = self.names.index(name)
        return range(sum(self.counts[:index]), sum(self.counts[: index + 1]))

    def frame(self, observation: Any, batch: tuple[int, ...] = ()) -> Any:
        """An observation as `(*batch, members, 3)`: in JAX if it is traced, or else in NumPy."""
        parts = [observation[name] for name in self.names]
        numbers: Any = jnp if any(isinstance(part, jax.Array) for part in parts) else np
        rows = [numbers.asarray(part, np.float32).reshape(*batch, -1, 3) for part in parts]
        return numbers.concatenate(rows, -2)
