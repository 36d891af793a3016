"""From a jaxpr to a tape, one primitive at a time."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from rollwright.kernels.tape import MOST_CELLS, WORDS, Cells, Held, Tape, UntranslatableError, Value

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
_SAME = ("stop_gradient", "copy", "name", "optimization_barrier", "bitcast_convert_type")
_KEY = "key<fry>"  # Threefry's type. Such a value gives the first of each key's two cells
_ALL = 2**32 - 1


def suits_settings() -> bool:
    """Whether JAX draws as tapes do, and is not searching for values that are not finite."""
    settings: Any = jax.config
    is_debugging = settings.jax_debug_nans or settings.jax_debug_infs
    return settings.jax_threefry_partitionable and not is_debugging


def translate(library: ctypes.CDLL, closed: core.ClosedJaxpr, held: Sequence[bool]) -> Tape:
    """The tape of a trace, given which of its arguments are held. Raises `UntranslatableError`."""
    if closed.effects:
        raise UntranslatableError("a side effect")
    tape, (_, needed) = Tape(library), _live(closed.jaxpr)
    arguments: list[Any] = []
    for index, variable in enumerate(closed.jaxpr.invars):
        kind, place = variable.aval, held[:index].count(held[index])
        if variable not in needed:
            arguments.append(None)
        elif held[index]:
            arguments.append(Held(place, kind.shape, _dtype(variable)))
        else:
            arguments.append(tape.input(place, kind.shape, _dtype(variable)))
    try:
        results = _inline(tape, closed, arguments)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        # Primitives change with JAX's versions, and the compiled program serves for any.
        raise UntranslatableError("a form of some primitive that no rule knows") from error
    for value, variable in zip(results, closed.jaxpr.outvars, strict=True):
        tape.output(value, _dtype(variable))
    tape.finish()
    return tape


def _live(jaxpr: core.Jaxpr) -> tuple[list[core.JaxprEqn], set[core.Var]]:
    """The equations and variables that the results depend on."""
    equations, needed = [], {each for each in jaxpr.outvars if isinstance(each, core.Var)}
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(equation.outvars):
            equations.append(equation)
            needed.update(each for each in equation.invars if isinstance(each, core.Var))
    return equations[::-1], needed


def _inline(tape: Tape, program: Any, arguments: Sequence[Value]) -> list[Value]:
    jaxpr = getattr(program, "jaxpr", program)
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    constants = dict(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))

    def read(atom: Any) -> Value:
        if isinstance(atom, core.Literal):
            return tape.constant(atom.val, _dtype(atom))
        if atom not in values:
            values[atom] = tape.constant(constants[atom], _dtype(atom))
        return values[atom]

    for equation in _live(jaxpr)[0]:
        results = _apply(tape, equation, list(map(read, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(tape: Tape, equation: Any, operands: list[Value]) -> list[Value]:
    name, parameters = equation.primitive.name, equation.params
    if name in _CALLS:
        return _inline(tape, parameters.get("jaxpr") or parameters["call_jaxpr"], operands)
    for result in (variable.aval for variable in equation.outvars):
        if result.size > MOST_CELLS:
            raise UntranslatableError("so large an array")
        is_word = result.dtype in (np.float32, np.int32, np.uint32, bool)
        is_drawn = name.startswith("random_") and str(result.dtype) == _KEY
        if not (is_word or is_drawn or name in _MOVES):
            raise UntranslatableError(f"{name} to {result.dtype}")
    if name in _SAME and [*map(_shape, equation.outvars)] == [*map(_shape, equation.invars)]:
        return operands
    if name in _MOVES:
        results = _MOVES[name](parameters, *map(tape.cells, operands))
    else:
        rule: Callable[..., Any] = _RULES.get(name, _elementwise)
        results = rule(tape, equation, *operands)
    results = results if isinstance(results, list) else [results]
    return [
        tape.cells(value).reshape(_shape(variable))
        for value, variable in zip(results, equation.outvars, strict=True)
    ]


def _shape(variable: Any) -> tuple[int, ...]:
    return variable.aval.shape


def _dtype(variable: Any) -> Any:
    if (dtype := variable.aval.dtype) not in WORDS:
        raise UntranslatableError(f"an array of {dtype}")
    return dtype


def _kind(equation: Any) -> str:
    """Of the first operand."""
    return _dtype(equation.invars[0]).kind


# Moving elements. Each result is then given its shape.


def _broadcast(parameters: Any, cells: Cells) -> Cells:
    shape, kept = parameters["shape"], parameters["broadcast_dimensions"]
    return np.broadcast_to(np.expand_dims(cells, _others(len(shape), kept)), shape)


def _slice(parameters: Any, cells: Cells) -> Cells:
    strides = parameters["strides"] or [1] * cells.ndim
    return cells[*map(slice, parameters["start_indices"], parameters["limit_indices"], strides)]


def _pad(parameters: Any, cells: Cells, filling: Cells) -> Cells:
    padding = parameters["padding_config"]
    if any(min(before, after) < 0 or between for before, after, between in padding):
        raise UntranslatableError("padding that crops, or lies between elements")
    return np.pad(cells, [each[:2] for each in padding], constant_values=filling)


def _others(count: int, *axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis for axis in range(count) if not any(axis in each for each in axes))


_MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "pad": _pad,
    "squeeze": lambda _, x: x,
    "reshape": lambda given, x: x.transpose(given["dimensions"] or range(x.ndim)),
    "transpose": lambda given, x: x.transpose(given["permutation"]),
    "rev": lambda given, x: np.flip(x, given["dimensions"]),
    "tile": lambda given, x: np.tile(x, given["reps"]),
    "concatenate": lambda given, *parts: np.concatenate(parts, given["dimension"]),
    "stack": lambda given, *parts: np.stack(parts, given["axis"]),
    "split": lambda given, x: np.split(x, np.cumsum(given["sizes"])[:-1], given["axis"]),
    "unstack": lambda given, x: list(np.moveaxis(x, given["axis"], 0)),
}


# Arithmetic


def _elementwise(tape: Tape, equation: Any, *operands: Value, name: str = "") -> Cells:
    name = name or equation.primitive.name
    if name != "select_n" and len(set(map(_dtype, equation.invars))) != 1:
        raise UntranslatableError(f"{name} of mixed types")
    return tape.map(name, _kind(equation), *operands)


def _convert(tape: Tape, equation: Any, value: Value) -> Value:
    old, new = _dtype(equation.invars[0]), _dtype(equation.outvars[0])
    is_same = old == new or (old.kind in "iub" and new.kind in "iu")
    return value if is_same else tape.map(new.name, old.kind, value)


def _clamp(tape: Tape, kind: str, low: Value, value: Value, high: Value) -> Cells:
    return tape.map("min", kind, tape.map("max", kind, value, low), high)


def _power(tape: Tape, equation: Any, base: Value) -> Cells:
    exponent, kind = equation.params.get("y", 2), _kind(equation)
    one = tape.constant(1, _dtype(equation.invars[0]))
    product = tape.map("mul", kind, *[base] * abs(exponent) or [np.broadcast_to(one, base.shape)])
    return product if exponent >= 0 else tape.map("div", kind, one, product)


def _reduce(tape: Tape, equation: Any, value: Value, *, name: str) -> Cells:
    axes = equation.params["axes"]
    rows = _grouped(tape.cells(value), _others(len(value.shape), axes), axes)
    return tape.reduce(name, _kind(equation), rows)


def _cumsum(tape: Tape, equation: Any, value: Value) -> Cells:
    axis, zero = equation.params["axis"], tape.constant(0, _dtype(equation.invars[0]))
    rows = np.moveaxis(tape.cells(value), axis, -1)
    if rows.size * rows.shape[-1] > MOST_CELLS:
        raise UntranslatableError("so long a running sum")
    is_term = np.tri(rows.shape[-1], dtype=bool)
    terms = np.where(is_term.T if equation.params["reverse"] else is_term, rows[..., None, :], zero)
    return np.moveaxis(tape.reduce("add", _kind(equation), terms), -1, axis)


def _grouped(cells: Cells, *groups: Sequence[int]) -> Cells:
    """With one axis for each group of axes."""
    sizes = [math.prod(cells.shape[axis] for axis in group) for group in groups]
    return cells.transpose([axis for group in groups for axis in group]).reshape(sizes)


def _iota(tape: Tape, equation: Any) -> Cells:
    shape, axis = equation.params["shape"], equation.params["dimension"]
    return tape.constant(np.indices(shape)[axis], equation.params["dtype"])


def _cond(tape: Tape, equation: Any, index: Value, *operands: Value) -> list[Value]:
    branches = [_inline(tape, branch, operands) for branch in equation.params["branches"]]
    return [tape.map("select_n", "i", index, *cases) for cases in zip(*branches, strict=True)]


# Products


def _dot(tape: Tape, equation: Any, *operands: Value) -> Cells:
    if any(_dtype(variable) != np.float32 for variable in (*equation.invars, *equation.outvars)):
        raise UntranslatableError("a product of other numbers than float32")
    if not all(math.prod(value.shape) for value in operands):
        raise UntranslatableError("a product of nothing")
    summed, paired = equation.params["dimension_numbers"]

    free = [_others(len(operands[side].shape), summed[side], paired[side]) for side in (0, 1)]
    # A held matrix serves as the weight, on whichever side it stands, and is read in place.
    first, second = (1, 0) if isinstance(operands[0], Held) else (0, 1)
    inputs = _grouped(tape.cells(operands[first]), paired[first], free[first], summed[first])
    weight, is_transposed = operands[second], False
    weights: Sequence[Value] = [weight]
    if len(weight.shape) == 2 and len(free[second]) == len(summed[second]) == 1:
        is_transposed = free[second] == (0,)
    else:
        weights = list(_grouped(tape.cells(weight), paired[second], summed[second], free[second]))
    bias = tape.constant(np.zeros(weights[0].shape[0 if is_transposed else 1]), np.float32)
    layer = functools.partial(tape.dense, bias=bias, is_transposed=is_transposed)
    products = np.stack(list(map(layer, inputs, weights)))
    return products.swapaxes(1, 2) if first else products


def _dense_stack(tape: Tape, equation: Any, features: Value, *arrays: Value) -> list[Value]:
    if equation.params["copies"] or equation.params["saving"]:
        raise UntranslatableError("dense layers that are mapped, or differentiated")
    for layer in zip(arrays[::2], arrays[1::2], equation.params["activations"], strict=True):
        features = tape.dense(features, *layer)
    return [features]


# Indexing by values


def _windows(
    tape: Tape, table: Value, offsets: Any, starts: dict[int, Value], sizes: Sequence[int]
) -> tuple[Cells, list[Cells]]:
    """The elements at these `offsets` along each axis, from `starts` that are first moved so that
    windows of these `sizes` fit. Also gives the moved starts."""
    whole = functools.partial(tape.constant, dtype=np.int32)
    cells, shifts, moved = tape.packed(table), [whole(0)], []
    for axis, start in starts.items():
        moved.append(_clamp(tape, "i", whole(0), start, whole(cells.shape[axis] - sizes[axis])))
        shifts.append(tape.map("mul", "i", moved[-1], whole(math.prod(cells.shape[axis + 1 :]))))
    return tape.map("take", "u", cells[tuple(offsets)], tape.map("add", "i", *shifts)), moved


def _dynamic_slice(tape: Tape, equation: Any, table: Value, *starts: Value) -> Cells:
    _require_signed(equation.invars[1:])
    sizes = equation.params["slice_sizes"]
    return _windows(tape, table, np.indices(sizes), dict(enumerate(starts)), sizes)[0]


def _gather(tape: Tape, equation: Any, table: Value, indices: Value) -> Cells:
    _require_signed(equation.invars[1:])
    given, numbers = equation.params, equation.params["dimension_numbers"]
    grid, paired = np.indices(_shape(equation.outvars[0])), numbers.operand_batching_dims
    of_indices = _others(len(grid), numbers.offset_dims)
    spanned = _others(len(table.shape), numbers.collapsed_slice_dims, paired)
    offsets = np.zeros((len(table.shape), *grid.shape[1:]), int)
    offsets[list(spanned)] = grid[list(numbers.offset_dims)]
    offsets[list(paired)] = grid[[of_indices[axis] for axis in numbers.start_indices_batching_dims]]
    columns = np.moveaxis(np.expand_dims(tape.cells(indices), numbers.offset_dims), -1, 0)
    starts = dict(zip(numbers.start_index_map, columns, strict=True))
    taken, moved = _windows(tape, table, offsets, starts, given["slice_sizes"])
    if given["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP:
        filling = tape.constant(given["fill_value"], _dtype(equation.invars[0]))
        for pair in zip(columns, moved, strict=True):
            taken = tape.map("select_n", "b", tape.map("eq", "i", *pair), filling, taken)
    return taken


def _require_signed(indices: Sequence[Any]) -> None:
    if any(_dtype(variable) == np.uint32 for variable in indices):
        raise UntranslatableError("an unsigned index")


# Random numbers


def _threefry(tape: Tape, keys: Value, counters: Cells, masks: Sequence[Any]) -> Cells:
    """For each key and counter, a last axis with a word for each pair of masks."""
    first = tape.cells(keys)[..., None]
    words = (first, first + 1, counters[..., None], *tape.constant(masks, np.uint32).T)
    return tape.map("threefry", "u", *words)


def _new_keys(tape: Tape, keys: Value, counters: Cells) -> Cells:
    return _threefry(tape, keys, counters, [(_ALL, 0), (0, _ALL)])[..., 0]


def _counted(tape: Tape, equation: Any, keys: Value) -> tuple[Cells, Cells]:
    is_usual = getattr(equation.ctx, "threefry_partitionable", True)  # some versions keep it here
    if not is_usual or equation.params.get("order") is not None:
        raise UntranslatableError("draws in another order")
    counters = tape.constant(np.arange(math.prod(equation.params["shape"])), np.uint32)
    return tape.cells(keys)[..., None], counters


_REDUCTIONS = {"sum": "add", "prod": "mul"} | {name: name for name in ("max", "min", "and", "or")}

_RULES: dict[str, Callable[..., Any]] = {
    **{f"reduce_{n}": functools.partial(_reduce, name=name) for n, name in _REDUCTIONS.items()},
    **{name: functools.partial(_reduce, name=name) for name in ("argmax", "argmin")},
    "add_any": functools.partial(_elementwise, name="add"),
    "round": lambda tape, equation, x: tape.map(equation.params["rounding_method"].name, "f", x),
    "clamp": lambda tape, equation, *operands: _clamp(tape, _kind(equation), *operands),
    "convert_element_type": _convert,
    "square": _power,
    "integer_pow": _power,
    "cumsum": _cumsum,
    "iota": _iota,
    "cond": _cond,
    "dot_general": _dot,
    "dense_stack": _dense_stack,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "random_wrap": lambda tape, _, words: tape.packed(words)[..., 0],
    "random_unwrap": lambda tape, _, keys: np.stack([keys, keys + 1], -1),
    "random_fold_in": lambda tape, _, keys, data: _new_keys(tape, keys, tape.cells(data)),
    "random_split": lambda tape, *given: _new_keys(tape, *_counted(tape, *given)),
    "random_bits": lambda tape, *given: _threefry(tape, *_counted(tape, *given), [(_ALL, _ALL)]),
}
