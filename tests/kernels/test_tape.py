"""Tapes give what JAX's own compiled code gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from rollwright.kernels import library
from rollwright.kernels.layers import dense_stack
from rollwright.kernels.tape import TapeRunner, UntranslatableError
from rollwright.kernels.tape_rules import translate

pytestmark = pytest.mark.skipif(library.load() is None, reason="needs the native library")

RANDOM = np.random.default_rng(0)
EDGES = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 0.5, -2.5, 0.999, 1e-4, 30, -200, 3e9, 5e9]
WHOLE = np.int32([0, 1, -1, 2, -7, 31, 32, 2**24 + 1, 2**31 - 1, -(2**31)])
NUMBERS = {
    "float": np.float32([*EDGES, *RANDOM.normal(size=4)]),
    "int": WHOLE,
    "unsigned": WHOLE.view(np.uint32),
    "flag": np.array([False, True]),
}


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def runner_of(function, held, given):
    closed = jax.make_jaxpr(function)(*held, *given)
    runner = TapeRunner(
        translate(library.load(), closed, [True] * len(held) + [False] * len(given))
    )
    runner.hold(held)
    return runner


def check(function, *arguments):
    """`function` gives a dictionary. Its first arguments are held, from none of them to all."""
    expected = jax.jit(function)(*arguments)
    for count in range(len(arguments) + 1):
        held, given = jax.block_until_ready(jax.device_put(arguments[:count])), arguments[count:]
        results = runner_of(function, held, given)(given)
        for (name, wanted), found in zip(sorted(expected.items()), results, strict=True):
            if wanted.dtype == np.float32:
                np.testing.assert_allclose(found, wanted, 1e-5, 2e-6, err_msg=name, strict=True)
            else:
                np.testing.assert_array_equal(found, wanted, name, strict=True)


ORDER = "eq ne lt le gt ge max min"
BITS = "bitwise_and bitwise_or bitwise_xor"
OF_WHOLE = f"{ORDER} {BITS} add sub mul div rem shift_left shift_right_logical"
BINARY = {
    "float": f"{ORDER} add sub mul div rem pow atan2 nextafter",
    "int": OF_WHOLE,
    "unsigned": OF_WHOLE,
    "flag": f"{ORDER} {BITS}",
}
UNARY = {
    "float": "neg abs sign floor ceil round sqrt rsqrt exp expm1 log log1p logistic tanh atanh sin "
    "cos tan erf erfc erf_inv is_finite square stop_gradient",
    "int": "neg abs sign bitwise_not square",
    "unsigned": "neg bitwise_not",
    "flag": "bitwise_not",
}


@pytest.mark.parametrize("kind", NUMBERS)
def test_each_operation_on_every_pair_of_awkward_numbers(kind):
    def function(x, y):
        pairs = jnp.stack([x, y, x], -1)
        reductions = ["max", "min", "argmax", "argmin", "all", "any", "sum", "prod"]
        return {
            **{name: getattr(lax, name)(x, y) for name in BINARY[kind].split()},
            **{name: getattr(lax, name)(x) for name in UNARY[kind].split()},
            **{f"{name} of": getattr(pairs[..., 1:], name)(-1) for name in reductions},
            **{name: x.astype(name) for name in ("float32", "int32", "uint32", "bool")},
            "first best": pairs.argmax(-1),
            "where": jnp.where(x < y, x, y),
            "clamp": x if kind == "flag" else lax.clamp(y, x, y.T),
            "cube": x**3,
            "rint": jnp.round(x) if kind == "float" else x,
        }

    check(function, *np.meshgrid(NUMBERS[kind], NUMBERS[kind]))


def test_elements_move_as_in_jax():
    def function(x, pixels):
        return {
            "turned": x.transpose(2, 0, 1).reshape(6, 4),
            "reordered": lax.reshape(x, (24,), (1, 2, 0)),
            "sliced": x[1, ::-1, 1::2],
            "spread": jnp.broadcast_to(x[:, :1], (5, 2, 3, 4)),
            "joined": jnp.concatenate(jnp.split(x, [1, 3], -1)[::-1], -1),
            "stacked": jnp.stack(jnp.unstack(x, axis=1), -1),
            "tiled": jnp.tile(x, (1, 2, 1)),
            "padded": jnp.pad(x, ((0, 1), (2, 0), (1, 1)), constant_values=7),
            "summed": x.sum((0, 2)),
            "running": x.cumsum(1) + 2 * lax.cumsum(x, 2, reverse=True),
            "bits needed": jnp.log2(x * x),
            "counted": jnp.eye(3, 4) * x,
            "powers": x**-2 + x**0,
            "bits": lax.bitcast_convert_type(x, jnp.int32),
            "pixels": pixels.T.ravel() / 255,
            "bytes": pixels.T,
            "empty": x[:, :0] + 1,
            "chosen": lax.switch(x.argmax() % 3, [jnp.sin, jnp.cos, jnp.abs], x),
        }

    check(function, normal(2, 3, 4), np.uint8([[0, 255, 7], [128, 1, 2]]))


def test_indices_beyond_a_table_stay_within_it():
    def function(table, rows):
        return {
            "rows": table[rows],
            "columns": table[:, rows],
            "pairs": table[rows, :, rows[::-1]],
            "fixed": table[..., np.array([2, 0, 0])],
            "filled": jnp.take(table, rows, 1),
            "along": jnp.take_along_axis(table[0], rows[:, :2], 1),
            "window": lax.dynamic_slice(table, (rows[0, 0], rows[1, 1], rows[3, 0]), (2, 2, 2)),
            "windows": jax.vmap(lambda row, at: lax.dynamic_slice(row, (at,), (2,)))(
                table[0], rows[:, 0]
            ),
        }

    rows = np.int32([[0, 3], [-1, 2], [-9, 1], [2**31 - 1, -(2**31)]])
    check(function, normal(5, 4, 3), rows)


@pytest.mark.parametrize("rows", [1, 7])
def test_products_and_dense_layers(rows):
    def function(weight, bias, last, x):
        layers = (weight, bias, last, bias[:2])
        return {
            "plain": x @ weight,
            "weight first": jax.vmap(lambda row: last.T @ row)(x @ weight),
            "weight by rows": jax.vmap(lambda row: weight @ row)(x @ weight),
            "vectors": bias @ bias,
            "batched": jnp.einsum("bi,bio->bo", x, x[:, :, None] * weight),
            **{
                f"stack of {name}": dense_stack(x, *layers, activations=(name, None))
                for name in ("tanh", "relu")
            },
        }

    x = normal(rows, 5) / 3
    x[3:4, 2] = np.nan
    check(function, normal(5, 19) / 3, normal(19), normal(19, 2) / 3, x)


def test_random_draws_are_those_of_jax():
    def draws(words):
        key = jax.random.wrap_key_data(words)
        first, second, third = jax.random.split(jax.random.fold_in(key, words[0]), 3)
        return {
            "key": jax.random.key_data(third),
            "bits": jax.random.bits(key, (2, 3)),
            "uniform": jax.random.uniform(first, (3,)),
            "normal": jax.random.normal(second, (50,)),
            "truncated": jax.random.truncated_normal(second, -1, 2, (3,)),
            "whole": jax.random.randint(third, (3,), -5, 90),
            "choice": jax.random.categorical(key, jnp.zeros((4, 5))),
        }

    check(jax.vmap(draws), RANDOM.integers(2**32, size=(6, 2), dtype=np.uint32))


def test_a_runner_follows_what_it_holds_and_gives_fresh_arrays():
    x, old, new = normal(1, 3), normal(3, 3), normal(3, 3)
    runner = runner_of(lambda weight, x: x @ weight + weight.sum(), [old], [x])
    (before,) = runner([x])
    runner.hold([jnp.asarray(new)])
    np.testing.assert_allclose(runner([2 * x])[0], 2 * x @ new + new.sum(), atol=1e-5)
    np.testing.assert_allclose(before, x @ old + old.sum(), atol=1e-5)
    with pytest.raises(TypeError, match="changed its shape"):
        runner.hold([new[:2]])


def test_weights_that_were_donated_are_not_read():
    weight, x = jnp.asarray(normal(3, 3)), normal(1, 3)
    runner = runner_of(lambda weight, x: x @ weight, [weight], [x])
    weight.delete()
    with pytest.raises(RuntimeError, match="donated"):
        runner([x])


@pytest.mark.parametrize(
    "function",
    [
        jnp.sort,
        lambda x: x.astype(jnp.float16) * 2,
        lambda x: x.astype(jnp.uint8) + 1,
        lambda x: lax.pow(x, x.astype(jnp.int32)),
        lambda x: jax.debug.print("{}", x) or x,
        lambda x: jnp.exp(jnp.tile(x, 2**17)),
        lambda x: jax.random.normal(jax.random.key(x.argmax(), impl="rbg")),
    ],
)
def test_what_a_tape_cannot_do_is_refused_unless_nothing_needs_it(function):
    x = normal(3)
    with pytest.raises(UntranslatableError):
        runner_of(function, [], [x])
    if not jax.make_jaxpr(function)(x).effects:
        assert (runner_of(lambda x: (function(x), -x)[1], [], [x])([x])[0] == -x).all()
