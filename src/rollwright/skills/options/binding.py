"""Compiled functions of some rules, for Python to call at every frame."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from rollwright.compilation.sharing import shared
from rollwright.envs.rules import Rules
from rollwright.settings.static import Static


def bound(function: Callable[..., Any], rules: Rules) -> Callable[..., Any]:
    """`function`, with these rules as its first argument. Equal rules share its compiled code."""
    # Flattened once here: walking the options' networks would cost more than running them.
    arrays, structure = jax.tree.flatten(rules._variables())
    return functools.partial(_call.of(function, rules._frozen(), structure), arrays)


@shared(3)
def _call(
    function: Callable[..., Any], rules: Static[Rules], structure: Any, arrays: Any, *arguments: Any
) -> Any:
    return function(rules.value._given(structure.unflatten(arrays)), *arguments)
