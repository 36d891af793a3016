"""Tapes: small functions of arrays as instructions for `csrc/tape.cpp`, which one call runs.

Shapes are static, so a value is a NumPy array that gives each element's cell in one arena. To
reshape, slice or broadcast it is to rearrange those indices, which costs nothing at run time.

Some arguments are *held* for many calls, as weights are. Whatever follows from them alone
is computed once, in cells from zero up. Whatever varies with each call has negative cells.
"""

import ctypes
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from rollwright.kernels.layers import ACTIVATIONS

Cells = NDArray[np.int32]

WORDS: dict[Any, Any] = {
    np.dtype(name): np.dtype(name if name.endswith("32") else "uint32")
    for name in ("float32", "int32", "uint32", "uint8", "bool")
}
"""How a cell holds a number of each type."""

_MOST_OPERANDS = 2**16  # besides those of products. Beyond this, XLA's vectors are quicker
MOST_CELLS = 2**20
"""Of one value."""


class UntranslatableError(Exception):
    """A tape cannot compute this, or would be slow at it."""


class Held(NamedTuple):
    """An argument that is read where it lies."""

    argument: int
    """Its place among the held ones."""
    shape: tuple[int, ...]
    dtype: Any


Value = Cells | Held


class Span(NamedTuple):
    """An array in consecutive cells."""

    start: int
    shape: tuple[int, ...]
    dtype: Any


class Tape:
    """Instructions and their cells. It is written once, and then any `TapeRunner`s share it."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library
        self.sources: list[Held] = []
        self.inputs: dict[int, Span] = {}
        """By their place among the arguments that are not held."""
        self.outputs: list[Span] = []
        self.constants: dict[int, NDArray[np.uint32]] = {}
        self.first = self.end = 0
        """Of the arena."""
        self._once: list[ArrayLike] = []
        self._each_call: list[ArrayLike] = []
        self._loaded: dict[Held, Cells] = {}
        self._work = 0

    def input(self, place: int, shape: tuple[int, ...], dtype: Any) -> Cells:
        """An argument that comes with each call."""
        cells = self._allocate(shape, varies=True)
        self.inputs[place] = Span(self.first, shape, dtype)
        return cells

    def output(self, value: Value, dtype: Any) -> None:
        """Add a result."""
        self.outputs.append(Span(_start(self.packed(value)), value.shape, dtype))

    def constant(self, value: ArrayLike, dtype: Any) -> Cells:
        """Cells that hold these numbers."""
        words = np.asarray(value, dtype).astype(WORDS[np.dtype(dtype)])
        self.constants[self.end] = words.ravel().view(np.uint32)
        return self._allocate(words.shape, varies=False)

    def cells(self, value: Value) -> Cells:
        """A value within the arena."""
        if not isinstance(value, Held):
            return np.asarray(value)
        if value not in self._loaded:
            operands = np.array([[self._source(value), math.prod(value.shape)]])
            self._loaded[value] = self._write("fetch", "u", operands, value.shape, varies=False)
        return self._loaded[value]

    def packed(self, value: Value) -> Cells:
        """A value in consecutive cells."""
        cells = self.cells(value)
        return cells if (np.diff(cells.ravel()) == 1).all() else self.map("copy", "u", cells)

    def map(self, name: str, kind: str, *operands: Value) -> Cells:
        """An operation on each element of these values, which are broadcast together."""
        columns = np.broadcast_arrays(*map(self.cells, operands))
        return self.reduce(name, kind, np.stack(columns, -1))

    def reduce(self, name: str, kind: str, operands: Cells) -> Cells:
        """An operation on each row of cells along the last axis."""
        if not operands.shape[-1]:
            raise UntranslatableError(f"{name} of nothing")
        rows, varies = operands.reshape(-1, operands.shape[-1]), _varies(operands)
        return self._write(name, kind, rows, operands.shape[:-1], varies=varies)

    def dense(
        self,
        inputs: Value,
        weight: Value,
        bias: Value,
        activation: str | None = None,
        *,
        is_transposed: bool = False,
    ) -> Cells:
        """A layer, for a matrix of inputs. A weight that `is_transposed` has a row an output."""
        arrays, (rows, features), (width,) = (inputs, weight, bias), inputs.shape, bias.shape
        places = [number for array in arrays for number in self._place(array)]
        options = (rows, features, width, ACTIVATIONS.index(activation), is_transposed)
        operands, varies = np.array([[*places, *options]]), any(map(_varies, arrays))
        return self._write("dense", "f", operands, (rows, width), varies=varies)

    def finish(self) -> None:
        """Make it ready to run."""
        self.code = [
            np.concatenate([*parts, [-1, 0, 0, 0]], axis=None, dtype=np.int32)
            for parts in (self._once, self._each_call)
        ]
        del self._once, self._each_call, self._loaded

    def _place(self, value: Value) -> tuple[int, int]:
        if isinstance(value, Held):
            return self._source(value), 0
        return 0, _start(self.packed(value))

    def _source(self, held: Held) -> int:
        if held not in self.sources:
            self.sources.append(held)
        return 1 + self.sources.index(held)  # after the arena

    def _write(
        self, name: str, kind: str, operands: Cells, shape: tuple[int, ...], *, varies: bool
    ) -> Cells:
        if (operation := self.library.rw_tape_operation(name.encode(), ord(kind))) < 0:
            raise UntranslatableError(name)
        self._work += operands.size
        if self._work > _MOST_OPERANDS:
            raise UntranslatableError("so much work")
        cells = self._allocate(shape, varies=varies)
        code = self._each_call if varies else self._once
        code += (operation, _start(cells), *operands.shape), operands
        return cells

    def _allocate(self, shape: tuple[int, ...], *, varies: bool) -> Cells:
        if (size := math.prod(shape)) > MOST_CELLS:
            raise UntranslatableError("so large an array")
        if varies:
            start = self.first = self.first - size
        else:
            start, self.end = self.end, self.end + size
        return np.arange(start, start + size, dtype=np.int32).reshape(shape)


def _start(cells: Cells) -> int:
    return int(cells.flat[0]) if cells.size else 0


def _varies(value: Value) -> bool:
    return not isinstance(value, Held) and bool((value < 0).any())


class TapeRunner:
    """A tape with an arena of its own, for one thread at a time."""

    def __init__(self, tape: Tape) -> None:
        self._tape, arena = tape, np.zeros(tape.end - tape.first, np.uint32)

        def view(span: Span) -> NDArray[Any]:
            cells = arena[span.start - tape.first :][: math.prod(span.shape)]
            return cells.view(WORDS[span.dtype]).reshape(span.shape)

        for start, words in tape.constants.items():
            arena[start - tape.first :][: len(words)] = words
        self._arena = arena
        self._inputs = [(place, view(span)) for place, span in tape.inputs.items()]
        self._outputs = [_reader(view(span), span.dtype) for span in tape.outputs]
        self._sources = [(source, *held) for source, held in enumerate(tape.sources, 1)]
        self._held: list[Any] = [None] * (1 + len(tape.sources))
        self._copies: dict[int, tuple[NDArray[Any], int]] = {}
        self._is_donated: Callable[[], bool] = bool
        self._addresses = (ctypes.c_void_p * len(self._held))()
        self._addresses[0] = arena.ctypes.data - tape.first * arena.itemsize
        self._prepare, self._run = (
            functools.partial(
                tape.library.rw_run_tape, ctypes.c_void_p(code.ctypes.data), self._addresses
            )
            for code in tape.code
        )

    def hold(self, arguments: Sequence[Any]) -> None:
        """Take the held arguments, and read them in place from now on.

        The first speaks for all, as if they came from one call and went to another: none may be
        ready later than it is, or be donated without it.
        """
        held, addresses = self._held, self._addresses
        first: Any = next(iter(arguments), None)
        self._is_donated = first.block_until_ready().is_deleted if hasattr(first, "aval") else bool
        for source, argument, shape, dtype in self._sources:
            if (array := arguments[argument]) is held[source]:
                continue
            is_alike = getattr(array, "aval", True) is getattr(held[source], "aval", False)
            if not is_alike and (array.shape != shape or array.dtype != dtype):
                raise TypeError(f"An array of {dtype}{list(shape)} changed its shape or type.")
            # A NumPy view of a JAX array takes longer to make, and stops XLA reusing its memory.
            if type(array) is np.ndarray or dtype.itemsize != 4:
                addresses[source] = self._copied(source, array)
            else:
                try:
                    addresses[source] = array.unsafe_buffer_pointer()
                except (AttributeError, ValueError, jax.errors.JaxRuntimeError):
                    addresses[source] = self._copied(source, array)  # as from several devices
            held[source] = array
        self._prepare()

    def __call__(self, arguments: Sequence[Any]) -> list[NDArray[Any]]:
        """Fresh arrays of the results, given the other arguments."""
        if self._is_donated():
            raise RuntimeError("The arrays that this tape reads have been donated.")
        for place, cells in self._inputs:
            cells[...] = arguments[place]
        self._run()
        return [*map(operator.call, self._outputs)]

    def _copied(self, source: int, array: Any) -> int:
        """The address of a copy."""
        if source not in self._copies:
            cells = np.empty(array.shape, WORDS[array.dtype])
            self._copies[source] = cells, cells.ctypes.data
        cells, address = self._copies[source]
        cells[...] = array
        return address


def _reader(cells: NDArray[Any], dtype: Any) -> Callable[[], NDArray[Any]]:
    return cells.copy if cells.dtype == dtype else functools.partial(cells.astype, dtype)
