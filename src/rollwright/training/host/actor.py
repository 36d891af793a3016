"""A learner's policy as an actor for the host collector.

Beside a fast simulator, a call into JAX costs many times the arithmetic of a small network. So the
trace of `decide` is run as a tape where it can be, and as a compiled program where it cannot.
"""

import struct
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rollwright.compilation.programs import Program
from rollwright.compilation.sharing import Trace, shared
from rollwright.envs.base import Observed
from rollwright.envs.precision import narrowing
from rollwright.envs.values import Array
from rollwright.kernels import library
from rollwright.kernels.tape import Tape, TapeRunner, UntranslatableError
from rollwright.kernels.tape_rules import suits_settings, translate
from rollwright.maths.randomness import Stream, base_keys
from rollwright.maths.trees import where_rows
from rollwright.training.functions import ActingInput, AgentFunctions, Policy

_write_counters = struct.Struct("<QI").pack_into  # the step count, and the step of the rollout

_tapes = weakref.WeakKeyDictionary[Program, Tape | None]()


def acting_base_keys(seed: int, n_envs: int) -> Array:
    """Where each environment's keys for steps and for rollouts start."""
    return np.stack([base_keys(seed, stream, n_envs) for stream in (Stream.ACT, Stream.ROLLOUT)])


class LearnerActor:
    """Holds the memory and the counters between steps.

    Outside training no update starts a new rollout, so one starts every `period` steps.
    """

    def __init__(
        self,
        n_envs: int,
        seed: int,
        device: Any,
        *,
        deterministic: bool = False,
        period: int = 2**31,
    ) -> None:
        self.step_count = 0
        self.rollout_step = 0
        self.memory: Any = None
        self._n_envs, self._device = n_envs, device
        self._deterministic, self._period = deterministic, period
        self._base_keys = jax.device_put(acting_base_keys(seed, n_envs), device).block_until_ready()
        self._counters: Any = np.zeros(3, "<u4")
        self._functions: AgentFunctions | None = None
        self._policy_structure: object = None
        self._runner: TapeRunner | None = None
        self._is_unmasked: bool | None = None
        """Whether the trace is for steps without masks; None while there is no trace that holds."""

    def use(self, functions: AgentFunctions, policy: Policy, rows: Array) -> None:
        """Act with this policy, under the first of these rows of hyperparameters."""
        # Flattened once here: walking Equinox modules costs more than a small network's step.
        arrays, structure = jax.tree.flatten(policy)
        if functions is self._functions and structure == self._policy_structure:
            self.refresh()
        else:
            self._functions, self._policy_structure = functions, structure
            self._act = _act.of(functions.for_acting(), structure, self._deterministic)
            self._runner = self._is_unmasked = None
            is_exact = bool(policy.normalizer.low_bits)
            self._narrow = narrowing(functions.spaces.observation, keep_low_bits=is_exact)
            self._has_memory = True
        if self.memory is None and self._has_memory:
            blank = functions.blank_memory(rows[0], policy, self._n_envs)
            self.memory, self._has_memory = jax.device_put(blank, self._device), blank is not None
        self._rows, self._count = rows, len(arrays)
        self.move_on(jax.block_until_ready(arrays), 0)

    def move_on(self, arrays: Sequence[Any], row: int) -> None:
        """Act under another row, with the policy whose arrays begin these results of an update.

        They are read in place, so this must follow any update that donates them.
        """
        self._held = [*arrays[: self._count], self._rows[row], self._base_keys]
        if self._runner is not None:
            self._runner.hold(self._held + self._words)

    def refresh(self) -> None:
        """Take up any change in the user's code. Each rollout begins with this."""
        self._act.refresh()
        if self._is_unmasked is not None and not (
            self._act.holds(self._trace) and self._trace.words is self._words
        ):
            self._runner = self._is_unmasked = None

    def __call__(self, seen: Observed, starts: Array) -> tuple[Any, dict[str, Any]]:
        if not self.rollout_step:
            self.refresh()
        _write_counters(self._counters, 0, self.step_count, self.rollout_step)
        observation, mask = seen
        given = (self._counters, self._narrow(observation), mask, self.memory, starts)
        if self._is_unmasked is not (mask is None):
            self._prepare(given)
            self._is_unmasked = mask is None
        if self._runner is not None:
            results = self._runner(self._given.flatten_up_to(given))
            action, self.memory, extras = self._trace.results.unflatten(results)
        else:
            action, self.memory, extras = self._act(self._held, *given)
            action, extras = jax.tree.map(np.array, (action, extras))
        self.step_count += 1
        self.rollout_step = (self.rollout_step + 1) % self._period
        return action, extras

    def _prepare(self, given: tuple[Any, ...]) -> None:
        self._trace = trace = self._act.trace_for(self._held, *given)
        self._runner, self._words = None, trace.words
        self._given: Any = jax.tree.structure(given)
        is_on_cpu = all(each.platform == "cpu" for each in self._base_keys.devices())
        if is_on_cpu and (tape := _tape_of(trace, len(self._held))) is not None:
            self._runner = TapeRunner(tape)
            self._runner.hold(self._held + self._words)


def _tape_of(trace: Trace, held: int) -> Tape | None:
    """Of a trace of `_act`, whose first arrays and whose hooks' numbers last for many steps."""
    program, native = trace.program, library.load()
    if native is None or not suits_settings() or (jaxpr := program.jaxpr) is None:
        return None
    if program not in _tapes:
        given = trace.arguments.num_leaves
        are_held = [not held <= index < given for index in range(len(jaxpr.in_avals))]
        try:
            _tapes[program] = translate(native, jaxpr, are_held)
        except UntranslatableError:
            _tapes[program] = None
    return _tapes[program]


@shared(3)
def _act(
    functions: AgentFunctions,
    structure: Any,
    deterministic: bool,
    held: Any,
    counters: Any,
    *situation: Any,
) -> Any:
    (*leaves, row, keys), (observation, mask, memory, starts) = held, situation
    policy = structure.unflatten(leaves)
    memory = where_rows(starts, functions.blank_memory(row, policy, len(starts)), memory)
    step_count = jnp.stack([counters[1], counters[0]])
    inputs = ActingInput(observation, mask, memory, step_count, counters[2].astype(jnp.int32))
    return tuple(functions.decide(row, policy, inputs, keys, deterministic=deterministic))
