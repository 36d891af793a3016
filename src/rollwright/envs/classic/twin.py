"""What the twins have in common."""

import functools
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Array

from rollwright.envs.compiled import CompiledEnv
from rollwright.errors import import_extra


class Twin(CompiledEnv):
    """A Gymnasium task in float32, whose state is the same vector as the original's."""

    original: ClassVar[str]
    """The id."""
    original_class: ClassVar[Any]
    constants: ClassVar[tuple[str, ...]]
    """The original's attributes that `advance` reads, under the same names. Those that a twin
    does not define are copied from the original."""

    def __init__(self, *, render_mode: str | None = None) -> None:
        super().__init__(render_mode=render_mode)
        env = self.original_class()
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.metadata = {**self.metadata, "render_fps": env.metadata["render_fps"]}
        for name in self.constants:
            if not hasattr(self, name):
                setattr(self, name, as_constant(getattr(env, name)))

    def observe(self, state: Array) -> Array:
        return state

    def draw(self, state: Any) -> Any:
        painter = _painter(self.original_class)
        vars(painter).update(self._physics(), state=np.asarray(state, np.float64))
        return paint(painter)

    def _physics(self) -> dict[str, Any]:
        return {name: as_constant(getattr(self, name)) for name in self.constants}

    def _show(self, original: Any, state: Any, action: Any) -> None:
        """Leave the original as this action would have. At an episode's start there is none."""
        original.state = np.array(state, np.float64)


def as_constant(value: Any) -> float | str | tuple[float, ...] | None:
    """An attribute in the form that twins keep it in, or None if it has none."""
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1:
        items: Any = tuple(map(as_constant, value))
        return items if all(isinstance(item, float) for item in items) else None
    if isinstance(value, int | float) or (
        getattr(value, "ndim", None) == 0 and np.asarray(value).dtype.kind in "biuf"
    ):
        return float(value)
    return value if isinstance(value, str) else None


def paint(original: Any) -> Any:
    """A frame of an original, whatever its render mode."""
    import_extra("pygame", f"Rendering {type(original).__name__}", "video")
    mode, original.render_mode = original.render_mode, original.render_mode or "rgb_array"
    try:
        return original.render()
    finally:
        original.render_mode = mode


@functools.cache
def _painter(original_class: Any) -> Any:
    env = original_class()
    env.reset()
    return env
