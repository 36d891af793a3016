"""One fused program, mapped over the chunks of several runs.

Seeds and the numbers among the hyperparameters are arguments of that program, so runs that differ
in nothing else share it.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rollwright.training.compiling import sized
from rollwright.training.fused import Call, Collected, Fused, Updated

Result = tuple[Collected, Updated]

_RUNS = "runs"


def signature(fused: Fused, call: Call, *, vectorised: bool) -> Hashable:
    """Equal for chunks that can go through one call."""
    leaves, structure = jax.tree.flatten(call)
    counters = (int(call.collector.cursor), bool(call.hold_last_update)) if vectorised else None
    return fused, structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves), counters


def in_turn(fused: Fused, calls: Sequence[Call], width: int) -> list[Result]:
    """With `lax.map`, which gives each run the bits that it would have alone.

    Chunks of no steps fill the `width`, so that one compilation serves any number up to it.
    """
    idle = calls[0]._replace(steps=np.int32(0), hold_last_update=np.True_)
    compiled = sized(_in_turn, fused.program.size)
    return compiled(fused, [*calls, *[idle] * (width - len(calls))])[: len(calls)]


def at_once(fused: Fused, calls: Sequence[Call], width: int) -> list[Result]:
    """With `vmap`, which fills an accelerator. All take the steps of the shortest chunk."""
    steps = min(call.steps for call in calls)
    padded = [call._replace(steps=steps) for call in (*calls, *[calls[0]] * (width - len(calls)))]
    results = sized(_at_once)(fused, padded)[: len(calls)]
    if all(part.sound for part in results[0]):
        return results
    return in_turn(fused, calls, width)  # one run's fault has stopped all, and only it should stop


def _in_turn(fused: Fused, calls: list[Call]) -> list[Result]:
    return _apart(jax.lax.map(lambda call: fused.advance(*call), _stacked(calls)), len(calls))


def _at_once(fused: Fused, calls: list[Call]) -> list[Result]:
    fused = dataclasses.replace(fused, collecting=dataclasses.replace(fused.collecting, axis=_RUNS))
    first = calls[0]

    # A loop whose length may differ by run would copy all that it carries, at every step.
    def advance(call: Call) -> Result:
        collector = call.collector._replace(cursor=first.collector.cursor)
        shared = {"steps": first.steps, "hold_last_update": first.hold_last_update}
        return fused.advance(*call._replace(collector=collector, **shared))

    return _apart(jax.vmap(advance, axis_name=_RUNS)(_stacked(calls)), len(calls))


def _stacked(calls: list[Call]) -> Call:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *calls)


def _apart(results: Any, count: int) -> list[Result]:
    return [jax.tree.map(itemgetter(index), results) for index in range(count)]
