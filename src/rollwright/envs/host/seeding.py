"""Seeding the sources of randomness that `reset(seed=)` does not reach."""

import copy
import random
from typing import Any

import gymnasium
import numpy as np

from rollwright.envs.host.wrappers import is_compiled, layers_of

_SPACES = ("observation_space", "action_space")
_later_seeds: list[np.random.Generator] = []
"""Empty, unless the program has asked for seeds that repeat."""


def seed_later_seeds(seed: int) -> None:
    """Have the seeds that nobody chooses follow from this one."""
    _later_seeds[:] = [np.random.default_rng(seed)]


def later_seed() -> int | None:
    """The next of those; None if they are left to chance."""
    return int(_later_seeds[0].integers(2**32)) if _later_seeds else None


def seed_globals(*entropy: int) -> None:
    """Seed `np.random` and `random`."""
    words = np.random.SeedSequence(entropy).generate_state(2).tolist()
    np.random.seed(words[0])
    random.seed(words[1])


class GlobalGenerators:
    """Within `with`, `np.random` and `random` are seeded, and go on from the last such block.

    Outside it they are the program's own, undisturbed. Without a seed, they always are.
    """

    def __init__(self, seed: int | None, *purpose: int) -> None:
        self._entropy = None if seed is None else (seed, *purpose)
        self._own: tuple[Any, Any] | None = None
        self._outer: tuple[Any, Any]
        self._depth = 0

    def __enter__(self) -> None:
        self._depth += 1
        if self._entropy is not None and self._depth == 1:
            self._outer = _state()
            if self._own is None:
                seed_globals(*self._entropy)
            else:
                _restore(*self._own)

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if self._entropy is not None and not self._depth:
            self._own = _state()
            _restore(*self._outer)


def _state() -> tuple[Any, Any]:
    return np.random.get_state(legacy=False), random.getstate()


def _restore(numpys: Any, pythons: Any) -> None:
    np.random.set_state(numpys)
    random.setstate(pythons)


def seed_sources(env: Any, seed: int, *, in_worker: bool) -> None:
    """Seed the `sample` of an environment's spaces; and a worker's global generators."""
    if in_worker:
        seed_globals(seed, 1)
    layers = [layer for layer in layers_of(env) if not is_compiled(layer)]
    for layer in layers:
        for name in _SPACES:
            shared = getattr(type(layer), name, None)
            if isinstance(shared, gymnasium.Space) and getattr(layer, name) is shared:
                setattr(layer, name, copy.deepcopy(shared))  # or all copies draw from one stream
    found = (getattr(layer, name, None) for layer in layers for name in _SPACES)
    spaces = {id(space): space for space in found if isinstance(space, gymnasium.Space)}
    seeds = np.random.SeedSequence(seed).generate_state(len(spaces)).tolist()
    for space, own_seed in zip(spaces.values(), seeds, strict=True):
        space.seed(own_seed)
