"""The gradient's norm, Adam's step, and the shuffle of minibatches."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from rollwright.kernels.primitives import Kernel, are_floats, is_on, on_cpu


class AdamState(NamedTuple):
    """With Optax's names. Each moment is shaped like the parameters, or is one flat vector."""

    count: Int[Array, ""]  # type: ignore[assignment]
    mu: PyTree
    nu: PyTree


class AdamStep(NamedTuple):
    """The numbers of one step (Kingma and Ba 2015)."""

    is_taken: ArrayLike
    scale: ArrayLike
    """Of the gradient."""
    rate: ArrayLike
    beta1: ArrayLike
    beta2: ArrayLike
    eps: ArrayLike
    penalty: ArrayLike
    """Weight decay that is added to the gradient."""
    decay: ArrayLike
    """Weight decay that bypasses the moments, as in AdamW."""


class _Adam(Kernel):
    """(an `AdamStep`, gradients, count, parameters, both moments) → all from the count on."""

    name = "adam"

    def reference(self, *operands: Any, arrays: int = 0, **_: Any) -> Sequence[Array]:
        step, rest = AdamStep(*operands[:_NUMBERS]), operands[_NUMBERS:]
        gradients, (count, *before) = rest[:arrays], rest[arrays:]
        parameters, moments = before[:arrays], before[arrays:]
        means, squares = moments[: len(moments) // 2], moments[len(moments) // 2 :]
        is_flat, steps = (
            means[0].shape != parameters[0].shape or len(means) != arrays,
            count + (count < 2**31 - 1),
        )

        def stepped(gradient: Array, parameter: Array, mean: Array, square: Array) -> Any:
            gradient = step.scale * gradient + step.penalty * parameter
            mean = step.beta1 * mean + (1 - step.beta1) * gradient
            square = step.beta2 * square + (1 - step.beta2) * gradient**2
            deviation = jnp.sqrt(square / (1 - step.beta2**steps))
            change = mean / (1 - step.beta1**steps) / (deviation + step.eps)
            return parameter - step.rate * (change + step.decay * parameter), mean, square

        if is_flat:
            flat, *moments = stepped(_joined(gradients), _joined(parameters), *means, *squares)
            parts = jnp.split(flat, np.cumsum([each.size for each in parameters[:-1]], dtype=int))
            after = [
                *(new.reshape(old.shape) for new, old in zip(parts, parameters, strict=True)),
                *moments,
            ]
        else:
            columns = zip(*map(stepped, gradients, parameters, means, squares), strict=True)
            after = [array for column in columns for array in column]
        pairs = zip([steps, *after], [count, *before], strict=True)
        return [jnp.where(step.is_taken, new.astype(old.dtype), old) for new, old in pairs]

    def shapes(self, *operands: Any, arrays: int = 0, **_: Any) -> Sequence[Any]:
        return operands[_NUMBERS + arrays :]

    def options(self, arrays: int = 0, **_: Any) -> Sequence[int]:
        return [arrays]

    def in_place(self, operands: int, results: int) -> Mapping[int, int]:
        return {operands - results + index: index for index in range(results)}


class _GlobalNorm(Kernel):
    name = "global_norm"

    def reference(self, *operands: Any, **_: Any) -> Sequence[Array]:
        return [jnp.sqrt(sum(jnp.vdot(each, each) for each in operands))]

    def shapes(self, *operands: Any, **_: Any) -> Sequence[Any]:
        return [jax.ShapeDtypeStruct((), np.float32)]


class _Sort(Kernel):
    name = "sort"

    def reference(self, *operands: Any, **_: Any) -> Sequence[Array]:
        return [jnp.sort(operands[0], stable=False)]

    def shapes(self, *operands: Any, **_: Any) -> Sequence[Any]:
        return operands


_NUMBERS = len(AdamStep._fields)
_adam, _global_norm, _sort = _Adam(), _GlobalNorm(), _Sort()


def _joined(arrays: Sequence[Array]) -> Array:
    return jnp.concatenate([each.ravel() for each in arrays])


def _run(kernel: Kernel, fits: bool, *operands: Any, **parameters: Any) -> list[Array]:
    def reference(*operands: Any) -> list[Array]:
        return list(kernel.reference(*operands, **parameters))

    if not (fits and is_on()):
        return reference(*operands)
    return on_cpu(functools.partial(kernel.bind, **parameters), reference, *operands)


def adam(
    step: AdamStep, gradient: PyTree, parameters: PyTree, state: AdamState
) -> tuple[PyTree, AdamState]:
    """The parameters and the state after the step."""
    gradients, (changed, structure) = (
        jax.tree.leaves(gradient),
        jax.tree.flatten((state.count, parameters, state.mu, state.nu)),
    )
    shapes = [each.shape for each in gradients]
    if not shapes:
        return parameters, state
    layouts = (shapes * 3, shapes + [(sum(each.size for each in gradients),)] * 2)
    if [each.shape for each in changed[1:]] not in layouts:
        raise TypeError("Adam's state was made for other parameters than these.")
    numbers = [
        jnp.asarray(step.is_taken, bool),
        *(jnp.asarray(each, jnp.float32) for each in step[1:]),
    ]
    fits = are_floats(*gradients, *changed[1:]) and state.count.dtype == np.int32
    fits &= not any(each.shape for each in numbers)
    results = _run(_adam, fits, *numbers, *gradients, *changed, arrays=len(gradients))
    count, parameters, *moments = jax.tree.unflatten(structure, results)
    return parameters, AdamState(count, *moments)


def global_norm(tree: PyTree) -> Float[Array, ""]:
    """The length of all its arrays as one vector."""
    arrays = jax.tree.leaves(tree)
    return _run(_global_norm, bool(arrays) and are_floats(*arrays), *arrays)[0]


def permutation(key: PRNGKeyArray, size: int) -> Int[Array, " size"]:
    """A random order of `range(size)`.

    Indices ride in the low bits of one sorted array, which is far faster on a CPU than JAX's own
    shuffle. Beyond 2²⁰ too few random bits remain, and JAX's own takes over.
    """
    if size > 2**20:
        return jax.random.permutation(key, size)
    low_bits = np.uint32(2 ** (size - 1).bit_length() - 1)
    noise = jax.random.bits(key, (size,), jnp.uint32) & ~low_bits
    (order,) = _run(_sort, True, noise | jnp.arange(size, dtype=jnp.uint32))
    return (order & low_bits).astype(jnp.int32)
