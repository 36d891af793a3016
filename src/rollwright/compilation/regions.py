"""Runs of small operations, compiled as one function each.

On a CPU, XLA makes a function of every few operations, and calls each through a scheduler. For the
small arrays of a step or a loss, those calls cost more than the arithmetic, and compiling them is
most of a start. But XLA can compile a marked call in one piece, as it does for small loops. So here
the small operations between two others become such a call: a region. Their order stays as it was.
"""

import functools
import itertools
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir, partial_eval

_TESTED = ((0, 10, 2), (0, 13, 0))  # versions of JAX; the mark is XLA's own affair, and may change
_MOST_ELEMENTS = 2**17  # beyond which XLA would share an operation among cores
_LEAST_OPERATIONS = 4

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"}
_CONTROL = {"while", "scan", "cond"}
_FREE = {"broadcast_in_dim", "reshape", "squeeze", "stop_gradient", "transpose"}
_READS = {"dynamic_slice", "gather", "slice"}
_SIMPLE = {
    *_FREE,
    *_READS,
    *("abs", "add", "add_any", "atan2", "ceil", "clamp", "cos", "div", "erf", "erf_inv", "exp"),
    *("expm1", "floor", "integer_pow", "log", "log1p", "logistic", "max", "min", "mul", "neg"),
    *("pow", "rem", "round", "rsqrt", "sign", "sin", "sqrt", "square", "sub", "tan", "tanh"),
    *("and", "or", "xor", "not", "shift_left", "shift_right_arithmetic", "shift_right_logical"),
    *("eq", "ne", "ge", "gt", "le", "lt", "is_finite", "select_n", "argmax", "argmin"),
    *("reduce_and", "reduce_or", "reduce_max", "reduce_min", "reduce_prod", "reduce_sum"),
    *("bitcast_convert_type", "convert_element_type", "copy", "iota", "pad", "rev"),
    *("concatenate", "split", "stack", "unstack", "dynamic_update_slice"),
    *("random_bits", "random_fold_in", "random_split", "random_unwrap", "random_wrap"),
}
"""Whatever needs a library, such as a product, a sort or a scatter, cannot be in a region."""
_GATHERED = _SIMPLE | _CALLS | _CONTROL
_TYPES = {
    "bool",
    "uint8",
    "int8",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float32",
    "float64",
    "key<fry>",
}


def with_regions(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """The same computation, in regions if it is for one CPU."""
    is_known = _TESTED[0] <= jax.__version_info__[:3] < _TESTED[1]
    is_alone = jax.default_backend() == "cpu" and jax.sharding.get_abstract_mesh().empty
    is_wanted = os.environ.get("ROLLWRIGHT_KERNELS") != "off"
    return _gathered(closed) if is_known and is_alone and is_wanted else closed


def _gathered(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    # A region hides from XLA that a loop never reads an array, so such inputs go first.
    jaxpr, _ = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), True)
    equations = list[core.JaxprEqn]()
    results = _inlined(jaxpr, [*jaxpr.constvars, *jaxpr.invars], equations)
    needed, backwards = set(_variables(results)), []
    for equation in reversed(equations):  # dead ones would divide the runs
        if equation.effects or needed.intersection(equation.outvars):
            backwards.append(equation)
            needed.update(_variables(equation.invars))

    needed, gathered = set(_variables(results)), []
    for is_small, members in itertools.groupby(backwards, _is_small):
        run = list(members)
        if not is_small:
            run = [_with_gathered_bodies(each) for each in run]
        elif sum(map(_weight, run)) >= _LEAST_OPERATIONS:
            run = [_as_region(run[::-1], needed, jaxpr)]
        gathered += run
        needed.update(each for equation in run for each in _variables(equation.invars))
    return core.ClosedJaxpr(jaxpr.replace(eqns=gathered[::-1], outvars=results), closed.consts)


def _inlined(
    jaxpr: core.Jaxpr, operands: Sequence[Any], equations: list[core.JaxprEqn]
) -> list[Any]:
    """Add its equations, with those of its calls in their place; and give its results."""
    names = dict(zip([*jaxpr.constvars, *jaxpr.invars], operands, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom if isinstance(atom, core.Literal) else names[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        if equation.primitive.name in _CALLS and not (body := _bodies(equation)[0]).consts:
            results = _inlined(body.jaxpr, read(equation.invars), equations)
        else:
            results = _like(equation.outvars)
            equations.append(equation.replace(invars=read(equation.invars), outvars=results))
        names.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _variables(atoms: Sequence[Any]) -> list[core.Var]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _bodies(equation: core.JaxprEqn) -> list[core.ClosedJaxpr]:
    values = (each if type(each) is tuple else [each] for each in equation.params.values())
    return [each for each in itertools.chain(*values) if isinstance(each, core.ClosedJaxpr)]


def _weight(equation: core.JaxprEqn) -> int:
    return _LEAST_OPERATIONS if _bodies(equation) else equation.primitive.name not in _FREE


def _is_small(equation: core.JaxprEqn) -> bool:
    name = equation.primitive.name
    if equation.effects or name not in _GATHERED:
        return False
    arrays: list[Any] = [each.aval for each in (*equation.outvars, *equation.invars)]
    if name not in _SIMPLE:
        inner = (each for body in _bodies(equation) for each in body.jaxpr.eqns)
        return all(map(_is_small, inner))
    # Reading or writing a row of a large table costs only that row.
    touched = (
        arrays[:1] if name in _READS else arrays[2:] if name == "dynamic_update_slice" else arrays
    )
    is_usual = all(each.size and each.dtype.name in _TYPES for each in arrays)
    return is_usual and all(each.size <= _MOST_ELEMENTS for each in touched)


def _with_gathered_bodies(equation: core.JaxprEqn) -> core.JaxprEqn:
    def changed(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(changed, value))
        return _gathered(value) if isinstance(value, core.ClosedJaxpr) else value

    if equation.primitive.name not in {"jit", *_CONTROL}:
        return equation
    return equation.replace(params={name: changed(each) for name, each in equation.params.items()})


def _as_region(
    run: list[core.JaxprEqn], needed: set[core.Var], parent: core.Jaxpr
) -> core.JaxprEqn:
    names = parent.debug_info._replace(arg_names=None, result_paths=None)

    def call(operands: list[Any], results: list[Any], *body: Any) -> core.JaxprEqn:
        inputs, outputs, equations = body
        closed = core.ClosedJaxpr(core.Jaxpr([], inputs, outputs, equations, debug_info=names), [])
        return run[0].replace(
            primitive=_region, invars=operands, outvars=results, params={"body": closed}
        )

    made = dict.fromkeys(each for equation in run for each in equation.outvars)
    used = dict.fromkeys(each for equation in run for each in _variables(equation.invars))
    operands, results = (
        [each for each in used if each not in made],
        [each for each in made if each in needed],
    )
    # XLA aborts on an operand that it has simplified away. So all pass through an empty inner call
    # first, which one more result keeps alive.
    flag = core.Literal(np.False_, jax.typeof(np.False_))
    given, (passed, unread) = _like(operands), _like([flag, flag])
    same = _like([*operands, flag])
    entry = call([*given, flag], [*operands, passed], same, same, [])
    return call(operands, [*results, unread], given, [*results, passed], [entry, *run])


def _like(atoms: Sequence[Any]) -> list[core.Var]:
    return [core.Var(each.aval) for each in atoms]


def _plainly(*operands: Any, body: core.ClosedJaxpr) -> Any:
    return core.jaxpr_as_fun(body)(*operands)


def _lower(context: Any, *operands: Any, body: core.ClosedJaxpr) -> Any:
    if operands:  # or XLA would move constants in, and abort on the operands that they replace
        operands = tuple(stablehlo.OptimizationBarrierOp(operands).results)
    results = mlir.core_call_lowering(context, *operands, name="region", call_jaxpr=body)
    marks = {"xla_cpu_small_call": "true", "inlineable": "false"}
    results[0].owner.attributes["mhlo.frontend_attributes"] = mlir.ir_attribute(marks)
    return results


def _jvp(operands: Any, tangents: Any, *, body: core.ClosedJaxpr) -> Any:
    function = functools.partial(_plainly, body=body)
    return jax.jvp(function, tuple(operands), tuple(map(ad.instantiate_zeros, tangents)))


def _batch(operands: Any, axes: Any, *, body: core.ClosedJaxpr) -> Any:
    results = jax.vmap(functools.partial(_plainly, body=body), tuple(axes))(*operands)
    return results, [0] * len(results)


_region = core.Primitive("region")
_region.multiple_results = True
_region.def_impl(_plainly)
_region.def_abstract_eval(lambda *operands, body: body.out_avals)
ad.primitive_jvps[_region], batching.primitive_batchers[_region] = _jvp, _batch
mlir.register_lowering(_region, mlir.lower_fun(_plainly, multiple_results=True))
mlir.register_lowering(_region, _lower, platform="cpu")
