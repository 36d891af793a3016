"""Objects whose methods are compiled: what about them is constant, and what may vary."""

import copy
from typing import Any, Self

import gymnasium
import jax
import numpy as np

from rollwright.maths.layout import Layout
from rollwright.settings.static import Static

Variables = dict[str, Any]

_NOT_DYNAMICS = {"_episode", "_np_random", "_np_random_seed", "spec", "render_mode"}


class Rules:
    """Attributes that hold JAX arrays are inputs of the compiled code. The rest are constants."""

    def _variables(self) -> Variables:
        """Those arrays by attribute, with those of any rules within."""
        return {
            name: value._variables() if isinstance(value, Rules) else value
            for name, value in self._dynamics().items()
            if isinstance(value, Rules) or _is_arrays(value)
        }

    def _given(self, variables: Variables) -> Self:
        """A copy with other arrays, which may be traced."""
        other = copy.copy(self)
        for name, value in variables.items():
            held = getattr(self, name)
            vars(other)[name] = held._given(value) if isinstance(held, Rules) else value
        return other

    def _frozen(self, *, whole: bool = False) -> Static[Self]:
        """A copy to compile, equal to any other with equal constants; or `whole`, equal arrays."""
        variables = self._variables()
        arrays = [np.asarray(array) for array in jax.tree.leaves(variables)] if whole else None
        return Static(self._given(variables), (self._constants(), arrays))

    def _nested_classes(self) -> str:
        """Its class's name, and those of environments within. Saved episodes need the same."""
        held = (each for each in self._dynamics().values() if hasattr(each, "action_space"))
        inner = (e._nested_classes() if isinstance(e, Rules) else type(e).__name__ for e in held)
        return "/".join([type(self).__name__, *inner])

    def _dynamics(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _NOT_DYNAMICS}

    def _constants(self) -> Any:
        def constant(name: str, value: Any) -> Any:
            if isinstance(value, Rules):
                return value._constants()
            if isinstance(value, gymnasium.Space):
                return Layout(value, name.removesuffix("_space"))
            return jax.Array if _is_arrays(value) else value

        return type(self), {name: constant(name, item) for name, item in self._dynamics().items()}


def _is_arrays(value: Any) -> bool:
    leaves = jax.tree.leaves(value)
    return bool(leaves) and all(isinstance(leaf, jax.Array) for leaf in leaves)
