"""`jax.jit` for code that may change: what runs is what the code says now.

A function's static arguments, its owner, hold any code of the user's. A trace is
used for as long as a survey of that code vouches for it.

Each `learn`, evaluation and `collect` begins a new round. Code that a survey cannot see through is
traced once a round, and again whenever that has come to cost little.
"""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import sys
import threading
import time
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from rollwright.compilation import cache, devices, graphs
from rollwright.compilation.graphs import Graph, Outline, Words
from rollwright.compilation.interpreter import on_roomy_stack, roomy, uncollected
from rollwright.compilation.programs import Key, MisfitError, Program, Size, kinds_of, program_for
from rollwright.compilation.survey import Survey, held_by, origin
from rollwright.compilation.watch import Watch
from rollwright.errors import SettingError
from rollwright.settings.hyperparameters import Static

T = TypeVar("T")

_PATIENCE = 50  # tracing again takes at most a fiftieth of the time

_round = object()
_version = jax.make_user_context()
"""Under another, JAX forgets its own traces."""


def renew() -> None:
    """Begin a round."""
    global _round  # noqa: PLW0603
    cache.enable()
    _round = object()


def current() -> object:
    """Something that is the same until the next round."""
    return _round


def configuration() -> Static[Any]:
    """JAX's settings, and any user's functions in place of ours, as this round found them."""
    return _configuration_in(_round)


@functools.lru_cache(maxsize=1)
def _configuration_in(round: object) -> Static[Any]:
    # Another thread may be importing, and only `copy` reads a dictionary in one piece.
    modules = [each for name, each in sys.modules.copy().items() if name.startswith("rollwright.")]
    scopes = [vars(module) for module in modules]
    members = [*itertools.chain.from_iterable(scope.copy().values() for scope in scopes)]
    # `isinstance` would load a lazy module.
    classes = dict.fromkeys([each for each in members if issubclass(type(each), type)])
    members += itertools.chain.from_iterable(vars(kind).values() for kind in classes)
    ours, function = {*map(id, scopes)}, types.FunctionType
    others = [
        each for each in members if type(each) is function and id(each.__globals__) not in ours
    ]
    patches = Survey(each for each in others if origin(each) == "user")
    return Static((repr(jax.config.values), patches.key))


class Warranty:
    """For how long a trace, which took these `seconds`, is known to be what its code would give."""

    def __init__(self, survey: Survey, seconds: float) -> None:
        self.survey, self._round = survey, _round
        self._expiry = time.monotonic() + _PATIENCE * seconds

    def covers(self, now: Survey) -> bool:
        """Whether it holds for code that has this survey."""
        if now is not self.survey and now.key != self.survey.key:
            return False
        return now.complete or (self._round is _round and time.monotonic() < self._expiry)


def warranted(
    name: str, survey: Callable[[], Survey], trace: Callable[[], T], numbers: Callable[[T], Any]
) -> tuple[T, Warranty]:
    """The result of tracing some code. Refuses code whose `numbers` differ from call to call."""
    before, began = survey(), time.monotonic()
    version = (hash(before.key), before.complete or began)
    afresh = _version(version) if before.cached_by_jax else contextlib.nullcontext()
    with afresh, devices.full_precision():
        result, after = trace(), survey()
        if not after.complete or after.key != before.key:
            if numbers(trace()) != numbers(result):
                raise SettingError(
                    f"{name} gives another result each time that it is called, but it is compiled, "
                    "so only one would count. Take random numbers from jax.random, keep counters "
                    "in arrays that are passed in, and change other values from a callback."
                )
            after = survey()
    return result, Warranty(after, time.monotonic() - began)


_MOST_OWNERS = 256
_MOST_WORDS = 2**12  # of all the hooks in one program
_SURVEYS_FOR_WATCH = 8  # a watch costs a few surveys to make, and then a small share of one

_lock = threading.RLock()
_NO_CODE = Survey(())


class _Hook(NamedTuple):
    """One call of a user's function within a program."""

    function: Any
    call: Callable[..., Any]
    arguments: Any
    graph: Graph


@dataclasses.dataclass
class _Hooks:
    """Those of a program that is being traced, and its input that holds all their numbers."""

    words: Any
    survey: Survey
    calls: list[_Hook] = dataclasses.field(default_factory=list)
    numbers: list[Words] = dataclasses.field(default_factory=list)


_hooks = contextvars.ContextVar[_Hooks | None]("hooks", default=None)


def hook(function: Any, call: Callable[..., Any], *arguments: Any) -> Any:
    """`call(function, *arguments)`, where the user's `function` closes over nothing traced; or
    is the class of an argument.

    Its numbers become inputs of the program, and a change to it needs only it to be traced again.
    """
    hooks = _hooks.get()
    if hooks is None or graphs.is_inside.get() or hooks.survey.has_derivatives:
        return call(function, *arguments)
    graph, words = graphs.trace(functools.partial(call, function), *arguments)
    start = sum(map(len, hooks.numbers))
    hooks.calls.append(_Hook(function, call, graphs.shapes_of(arguments), graph))
    hooks.numbers.append(words)
    fits = start + len(words) <= _MOST_WORDS
    return graph(hooks.words[start : start + len(words)] if fits else words, *arguments)


def _packed(numbers: Sequence[Words]) -> Words:
    return np.concatenate([*numbers, np.zeros(_MOST_WORDS, np.uint32)])[:_MOST_WORDS]


@dataclasses.dataclass
class Trace:
    """Of one function and owner, on arguments of one kind."""

    arguments: Any
    kinds: list[Any]
    results: Any
    program: Program
    has_effects: bool
    hooks: list[_Hook]
    words: list[Words]
    """The numbers of the hooks, if there are any."""
    warranty: Warranty
    unhooked: Survey
    """Of the user's code that is not a hook."""
    configuration: Static[Any]
    round: object


@dataclasses.dataclass(frozen=True)
class Shared:
    """A compiled function. Its first `static` arguments, together, are its owner."""

    function: Callable[..., Any]
    static: int = 1
    donated: tuple[int, ...] = ()
    """Counted from after the owner."""
    size: Size = "large"
    """Decides the compiler's options."""

    def __call__(self, *arguments: Any) -> Any:
        return Bound(self, arguments[: self.static])(*arguments[self.static :])

    def __get__(self, instance: Any, kind: type) -> Callable[..., Any]:
        return self if instance is None else functools.partial(self, instance)

    def of(self, *owner: Hashable) -> "Bound":
        """For many calls with one owner."""
        return Bound(self, owner)


def shared(
    static: int = 1, donated: tuple[int, ...] = ()
) -> Callable[[Callable[..., Any]], Shared]:
    """A decorator for `Shared`."""
    return functools.partial(Shared, static=static, donated=donated)


@functools.lru_cache(maxsize=_MOST_OWNERS)
def _traces_of(shared: Shared, owner: Hashable) -> tuple[list[Trace], bool]:
    """The latest first; and whether such an owner holds any code of the user's."""
    return [], bool(_foreign_in(owner))


class Bound:
    """A shared function with its owner, as the owner's code stood at the latest `refresh`."""

    def __init__(self, shared: Shared, owner: tuple[Hashable, ...]) -> None:
        self._shared, self._owner = shared, owner
        self._traces, has_code = _traces_of(shared, owner)
        self._foreign = _foreign_in(owner) if has_code else []
        self._watch: Watch | None = None
        self._surveys = 0
        self.refresh()

    def refresh(self) -> None:
        """Take up any change in the code, or in what it reads."""
        if self._watch is None or self._watch.has_changed:
            self._surveys += 1
            is_due = self._foreign and self._surveys % _SURVEYS_FOR_WATCH == 0
            self._watch = Watch(self._foreign) if is_due else None
            self._now = self._survey()
        latest = next(iter(self._traces), None)
        self._trace = latest if latest is not None and self.holds(latest) else None

    @property
    def is_pure(self) -> bool:
        """Whether a call is known to do nothing but give its results, so it may be repeated."""
        return self._trace is not None and not self._trace.has_effects

    def __call__(self, *arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        trace = self._trace
        if trace is not None and trace.arguments == structure and (run := trace.program.run):
            try:
                return trace.results.unflatten(_call(run, *leaves, *trace.words))
            except MisfitError:
                pass
        with _lock:
            trace = self._trace = self._find(structure, leaves)
            run = trace.program.run
        return trace.results.unflatten(on_roomy_stack(_call, run, *leaves, *trace.words))

    def trace_for(self, *arguments: Any) -> Trace:
        """The trace that a call with such arguments would run. Nothing is compiled."""
        leaves, structure = jax.tree.flatten(arguments)
        with _lock:
            trace = self._trace = self._find(structure, leaves)
        return trace

    def holds(self, trace: Trace) -> bool:
        """Whether a trace is what the code gave at the latest `refresh`."""
        if trace.round is not current():
            if trace.configuration != configuration():
                return False
            trace.round = current()
            trace.program.touch()
        return trace.warranty.covers(self._now)

    def _survey(self) -> Survey:
        return Survey(self._foreign) if self._foreign else _NO_CODE

    def _find(self, structure: Any, leaves: list[Any]) -> Trace:
        kinds = kinds_of(leaves)
        alike = (
            each for each in self._traces if (each.arguments, each.kinds) == (structure, kinds)
        )
        if (trace := next(alike, None)) is not None:
            self._traces[:] = [each for each in self._traces if each is not trace]
        if not (trace and trace.program.run and (self.holds(trace) or self._mended(trace))):
            with uncollected():
                trace = self._traced(structure, leaves)
        self._traces[:] = [trace, *self._traces[:7]]
        self._now = trace.warranty.survey
        return trace

    def _mended(self, trace: Trace) -> bool:
        """Give it the hooks' numbers of now, if nothing else can have changed."""
        rest = self._unhooked(trace.hooks)
        is_rest_same = rest.complete and rest.key == trace.unhooked.key
        if not (is_rest_same and trace.round is current()) or self._now.has_derivatives:
            return False

        def attempt() -> list[graphs.Traced]:
            return [
                graphs.trace(functools.partial(each.call, each.function), *each.arguments)
                for each in trace.hooks
            ]

        def numbers(hooks: list[graphs.Traced]) -> Any:
            return [each.numbers() for each in hooks]

        hooks, warranty = warranted(self._name(), self._survey, attempt, numbers)
        fits = sum(len(each.words) for each in hooks) <= _MOST_WORDS
        if not fits or [each.graph for each in hooks] != [each.graph for each in trace.hooks]:
            return False
        trace.words, trace.warranty = [_packed([each.words for each in hooks])], warranty
        return True

    @roomy
    def _traced(self, structure: Any, leaves: list[Any]) -> Trace:
        shared = self._shared
        words = [_packed([])] if self._foreign else []

        def attempt() -> tuple[Any, Any, Outline, _Hooks]:
            hooks = _Hooks(None, self._now)

            def on_arrays(*arrays: Any) -> Any:
                hooks.words = arrays[-1] if words else None
                outside = _hooks.set(hooks if words else None)
                try:
                    return shared.function(
                        *self._owner, *structure.unflatten(arrays[: len(leaves)])
                    )
                finally:
                    _hooks.reset(outside)
                    hooks.words = None

            closed, results = jax.make_jaxpr(on_arrays, return_shape=True)(*leaves, *words)
            return closed, jax.tree.structure(results), Outline(closed), hooks

        def numbers(result: tuple[Any, Any, Outline, _Hooks]) -> Any:
            return result[2].constants, _packed(result[3].numbers).tobytes()

        traced, warranty = warranted(self._name(), self._survey, attempt, numbers)
        closed, results, outline, hooks = traced
        parts = enumerate(structure.children())
        holders = [index for index, part in parts for _ in range(part.num_leaves)]
        donated = tuple(leaf for leaf, index in enumerate(holders) if index in shared.donated)
        program = program_for(shared.function.__name__, closed, Key(outline, donated, shared.size))
        words = [_packed(hooks.numbers)] if words else []
        return Trace(
            structure,
            kinds_of(leaves),
            results,
            program,
            bool(closed.effects) or outline.has_callbacks,
            hooks.calls,
            words,
            warranty,
            self._unhooked(hooks.calls),
            configuration(),
            current(),
        )

    def _unhooked(self, hooks: Sequence[_Hook]) -> Survey:
        hooked = {id(each.function) for each in hooks}
        return Survey(each for each in self._foreign if not {id(each), id(type(each))} & hooked)

    def _name(self) -> str:
        names = (getattr(each, "__qualname__", type(each).__name__) for each in self._foreign)
        return " or ".join(dict.fromkeys(names))


def _call(run: Any, *arrays: Any) -> Any:
    try:
        return run(*arrays)
    except ValueError as error:
        if "compiler_options" not in str(error):
            raise
    return run.__wrapped__(*arrays, is_nested=True)  # there, JAX refuses a program's options


def _foreign_in(owner: Any) -> list[Any]:
    if isinstance(owner, Static):
        return held_by(owner).foreign
    if hasattr(owner, "__dataclass_fields__"):
        owner = tuple(vars(owner).values())
    return [each for part in owner for each in _foreign_in(part)] if type(owner) is tuple else []
