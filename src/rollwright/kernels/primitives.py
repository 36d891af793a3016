"""A native kernel as a JAX primitive, under which every transformation works.

The kernel computes a value, and perhaps its gradient. All else is derived from the plain function:
forward mode, higher derivatives, and the code for accelerators.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from rollwright.compilation import devices
from rollwright.kernels import library

Shape = tuple[int, ...]

_is_plain = jax.make_user_context(False)


@contextlib.contextmanager
def plain() -> Iterator[None]:
    """Whatever is traced within this takes the plain path."""
    with _is_plain(True):
        yield


def is_on() -> bool:
    """Whether kernels may be traced here. XLA could not split one among devices."""
    is_alone = jax.sharding.get_abstract_mesh().empty
    return is_alone and not _is_plain.value and library.load() is not None


def are_floats(*arrays: Any) -> bool:
    """Whether these are float32, and none is empty."""
    return all(getattr(each, "dtype", None) == np.float32 and each.size for each in arrays)


def on_cpu(native: Callable[..., Any], otherwise: Callable[..., Any], *operands: Any) -> Any:
    """One function if the program turns out to run on a CPU, and the other if not."""
    if not devices.has_accelerator():
        return native(*operands)
    return jax.lax.platform_dependent(*operands, cpu=native, default=otherwise)


class Operation:
    """A primitive with several results, all of whose rules follow from `reference`.

    Besides a subclass's own parameters it has `copies`: the leading axes that `vmap` has added to
    every operand and result.
    """

    name: str

    def __init__(self) -> None:
        self._primitive = primitive = core.Primitive(self.name)
        primitive.multiple_results = True
        primitive.def_impl(lambda *operands, **given: self._eager(**given)(*operands))
        primitive.def_abstract_eval(self._abstract)
        ad.primitive_jvps[primitive] = self._jvp
        batching.primitive_batchers[primitive] = self._batch
        mlir.register_lowering(primitive, mlir.lower_fun(self._mapped, multiple_results=True))

    def reference(self, *operands: Any, **parameters: Any) -> Sequence[Array]:
        """The results, in plain JAX."""
        raise NotImplementedError

    def shapes(self, *operands: Any, **parameters: Any) -> Sequence[Any]:
        """The shape and type of each result."""
        raise NotImplementedError

    def bind(self, *operands: Any, copies: Shape = (), **parameters: Any) -> list[Array]:
        return self._primitive.bind(*operands, copies=copies, **parameters)

    @functools.lru_cache(maxsize=64)  # noqa: B019 - operations live as long as the process
    def _eager(self, **parameters: Any) -> Callable[..., Any]:
        compiled = jax.jit(functools.partial(self.bind, **parameters))
        return jax.disable_jit(False)(compiled)

    def _abstract(self, *operands: Any, copies: Shape, **parameters: Any) -> list[Any]:
        single = (jax.ShapeDtypeStruct(each.shape[len(copies) :], each.dtype) for each in operands)
        results = self.shapes(*single, **parameters)
        return [jax.core.ShapedArray((*copies, *each.shape), each.dtype) for each in results]

    def _mapped(self, *operands: Any, copies: Shape, **parameters: Any) -> list[Array]:
        function: Callable[..., Any] = functools.partial(self.reference, **parameters)
        for _ in copies:
            function = jax.vmap(function)
        return list(function(*operands))

    def _jvp(self, operands: Any, tangents: Any, **parameters: Any) -> tuple[Any, Any]:
        return _jvp_of(functools.partial(self._mapped, **parameters), operands, tangents)

    def _batch(self, operands: Any, axes: Any, *, copies: Shape, **parameters: Any) -> Any:
        pairs = list(zip(operands, axes, strict=True))
        size = next(each.shape[axis] for each, axis in pairs if axis is not None)
        fronted = (
            jnp.broadcast_to(each, (size, *jnp.shape(each)))
            if axis is None
            else jnp.moveaxis(each, axis, 0)
            for each, axis in pairs
        )
        results = self.bind(*fronted, copies=(size, *copies), **parameters)
        return results, [0] * len(results)


class Kernel(Operation):
    """An operation that a CPU leaves to the C++ function of its name."""

    def __init__(self) -> None:
        super().__init__()
        mlir.register_lowering(self._primitive, self._lower, platform="cpu")

    def options(self, **parameters: Any) -> Sequence[int]:
        """The parameters as the C++ reads them."""
        return ()

    def in_place(self, operands: int, results: int) -> Mapping[int, int]:
        """Which operands become which results."""
        return {}

    def _lower(self, context: Any, *operands: Any, copies: Shape, **parameters: Any) -> Any:
        aliases = self.in_place(len(operands), len(context.avals_out))
        call = jax.ffi.ffi_lowering(f"rw_{self.name}", operand_output_aliases=aliases)
        options = np.array([len(copies), *self.options(**parameters)], np.int32)
        return call(context, *operands, options=options)


class Differentiable(Kernel):
    """A kernel with one result, and a second kernel for its gradient.

    With `saving`, further results hold what that one needs. Its operands are the first's operands,
    results and cotangent; its options flag the gradients that are wanted, before the first's own.
    """

    takes_rows = False
    """Whether the first operand and all results have a first axis of independent rows."""

    def __init__(self) -> None:
        super().__init__()
        self._tangent = _Tangent(self)

    def function(self, *operands: Any, **parameters: Any) -> Array:
        """The result, in plain JAX."""
        raise NotImplementedError

    def layout(self, *operands: Any, **parameters: Any) -> Sequence[Shape]:
        """The shape of the result, and of each array that is saved."""
        raise NotImplementedError

    def __call__(self, *operands: Any, **parameters: Any) -> Array:
        def native(*operands: Any) -> Array:
            return self.bind(*operands, saving=False, **parameters)[0]

        return on_cpu(native, functools.partial(self.function, **parameters), *operands)

    def shapes(self, *operands: Any, saving: bool = False, **parameters: Any) -> Sequence[Any]:
        shapes = self.layout(*operands, **parameters)[: None if saving else 1]
        return [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]

    def reference(self, *operands: Any, saving: bool = False, **parameters: Any) -> Sequence[Array]:
        _, *saved = self.shapes(*operands, saving=saving, **parameters)  # only the C++ reads them
        unread = (jnp.full(each.shape, np.nan, each.dtype) for each in saved)
        return [self.function(*operands, **parameters), *unread]

    def _jvp(self, operands: Any, tangents: Any, **parameters: Any) -> tuple[Any, Any]:
        saving = parameters.pop("saving")
        results = self.bind(*operands, saving=True, **parameters)
        wanted = tuple(map(_is_moving, tangents))
        moving = filter(_is_moving, tangents)
        (tangent,) = self._tangent.bind(*operands, *results, *moving, wanted=wanted, **parameters)
        saved = results[1:] if saving else []
        still = (ad.Zero(jax.typeof(each).to_tangent_aval()) for each in saved)
        return [results[0], *saved], [tangent, *still]

    def _batch(self, operands: Any, axes: Any, *, copies: Shape, **parameters: Any) -> Any:
        if not self.takes_rows or any(axis is not None for axis in axes[1:]):
            return super()._batch(operands, axes, copies=copies, **parameters)
        at = len(copies)
        rows = jnp.moveaxis(operands[0], axes[0], at)
        if not rows.size:
            return super()._batch(operands, axes, copies=copies, **parameters)
        merged = rows.reshape(*copies, -1, *rows.shape[at + 2 :])
        results = self.bind(merged, *operands[1:], copies=copies, **parameters)
        apart = [each.reshape(*rows.shape[: at + 2], *each.shape[at + 1 :]) for each in results]
        return apart, [at] * len(apart)


class _Tangent(Operation):
    """Linear in its last operands. Reverse mode transposes it, and so reaches `_Backward`."""

    def __init__(self, forward: Differentiable) -> None:
        self.name, self._forward, self._backward = (
            f"{forward.name}_tangent",
            forward,
            _Backward(forward),
        )
        super().__init__()
        ad.primitive_transposes[self._primitive] = self._transpose

    def shapes(self, *operands: Any, wanted: Sequence[bool] = (), **_: Any) -> Sequence[Any]:
        return [operands[len(wanted)]]

    def reference(self, *operands: Any, wanted: Sequence[bool] = (), **parameters: Any) -> Any:
        function = functools.partial(self._forward.function, **parameters)
        partial, points = _in_some(function, operands, wanted)
        return [jax.jvp(partial, points, operands[-len(points) :])[1]]

    def _transpose(self, cotangents: Any, *operands: Any, wanted: Any, **parameters: Any) -> Any:
        fixed, linear = operands[: -sum(wanted)], operands[-sum(wanted) :]
        if not _is_moving(cotangents[0]):
            return [None] * len(operands)
        gradients = self._backward.bind(*fixed, *cotangents, wanted=wanted, **parameters)
        pairs = zip(linear, gradients, strict=True)
        return [None] * len(fixed) + [g if ad.is_undefined_primal(x) else None for x, g in pairs]


class _Backward(Kernel):
    def __init__(self, forward: Differentiable) -> None:
        self.name, self._forward = f"{forward.name}_backward", forward
        super().__init__()

    def options(self, wanted: Sequence[bool] = (), **parameters: Any) -> Sequence[int]:
        return [*wanted, *self._forward.options(**parameters)]

    def shapes(self, *operands: Any, wanted: Sequence[bool] = (), **_: Any) -> Sequence[Any]:
        return [each for each, is_wanted in zip(operands, wanted, strict=False) if is_wanted]

    def reference(self, *operands: Any, wanted: Sequence[bool] = (), **parameters: Any) -> Any:
        function = functools.partial(self._forward.function, **parameters)
        partial, points = _in_some(function, operands, wanted)
        return jax.vjp(partial, *points)[1](operands[-1])


def _is_moving(tangent: Any) -> bool:
    return not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0


def _in_some(
    function: Callable[..., Any], operands: Sequence[Any], chosen: Sequence[bool]
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """As a function of the chosen operands alone; and those. Any beyond `chosen` are dropped."""
    pairs = list(zip(operands, chosen, strict=False))

    def partial(*points: Any) -> Any:
        given = iter(points)
        return function(*(next(given) if is_chosen else each for each, is_chosen in pairs))

    return partial, tuple(each for each, is_chosen in pairs if is_chosen)


def _jvp_of(function: Callable[..., Any], operands: Any, tangents: Any) -> tuple[Any, Any]:
    partial, points = _in_some(function, operands, list(map(_is_moving, tangents)))
    results, moved = jax.jvp(partial, points, tuple(filter(_is_moving, tangents)))
    return results, [each if _is_moving(each) else ad.Zero(jax.typeof(each)) for each in moved]
