"""Regions change no result, whatever XLA simplifies within them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import core

from rollwright.compilation.regions import with_regions
from rollwright.compilation.sharing import shared
from rollwright.maths.randomness import as_key, branch


def in_regions(function, *arguments):
    closed = with_regions(jax.make_jaxpr(function)(*arguments))
    return jax.jit(core.jaxpr_as_fun(closed))


def awkward(x, count, dropped, key):
    """Each of `count` and `dropped` is used only in ways that fold away."""
    y = jnp.where(True, jnp.tanh(x) + 1, dropped) + (count * 0 + (count - count)) * 2.0
    y = jnp.concatenate([y, dropped * 2])[: len(x)] + jax.random.normal(key, x.shape)
    y = jax.lax.dynamic_update_slice(dropped + 1, y, (count,))
    y = jnp.sort(y) @ jnp.outer(x, x)
    y = jax.lax.cond(y[0] > 0, jnp.sin, jnp.cos, y)
    total, rows = jax.lax.scan(lambda total, row: (total + row, total * row), 0.0, y)
    return total, jax.nn.log_softmax(rows).at[count].add(1.0), rows.argmax(), x


ARGUMENTS = np.linspace(-1, 1, 5, dtype=np.float32), np.int32(2), np.ones(5, np.float32)


def test_operands_that_fold_away_and_operations_that_need_libraries():
    arguments = *ARGUMENTS, jax.random.key(0)
    compiled = in_regions(awkward, *arguments).lower(*arguments).compile()
    assert len(re.findall(r"call\(.*to_apply=%region.*xla_cpu_small_call", compiled.as_text())) >= 2
    for found, wanted in zip(compiled(*arguments), jax.jit(awkward)(*arguments), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6)


def test_operands_that_are_constants_or_that_all_fold_away():
    def function(count):
        table = jnp.sort(np.float32([3, 1, 2]))
        folded = jnp.cumsum(jnp.arange(3) + (count * 0 + 1) * 2 - 1)
        scale, shift = jnp.array(np.float32([1, 2, 3])), jnp.ones(3)
        return jnp.sort(jnp.exp(table * 0.0 - 1) * 2) @ shift, jnp.abs(
            scale * shift - 2
        ) * 3 + 1 + folded

    total, found = in_regions(function, 5)(5)
    assert (total, found.tolist()) == (pytest.approx(6 / np.e), [5, 4, 10])


def test_a_constant_among_other_operands():
    def function(words, x):
        keys = jax.vmap(lambda each: branch(as_key(each), 3))(words)
        return jax.vmap(jax.random.uniform)(keys) * np.float32([1, 2]) + x * np.float32([3, 4])

    arguments = np.ones((2, 2), np.uint32), np.float32(2)
    found = in_regions(function, *arguments)(*arguments)[0]
    np.testing.assert_allclose(found, jax.jit(function)(*arguments), rtol=1e-6)


def test_a_table_is_written_in_place_and_effects_keep_their_order():
    seen = []

    def fill(table, x):
        def step(index, table):
            row = jnp.sin(table[index - 1] * x + index) + 1
            jax.debug.callback(lambda *each: seen.append(each[0].item()), index, ordered=True)
            return jax.lax.dynamic_update_index_in_dim(table, jnp.sqrt(row) * 2 - x, index, 0)

        return jax.lax.fori_loop(1, 4, step, table)

    arguments = np.zeros((300_000, 5), np.float32), ARGUMENTS[0]
    compiled = in_regions(fill, *arguments).lower(*arguments).compile()
    assert len(re.findall(r"f32\[300000,5\]\S* copy\(", compiled.as_text())) == 1  # the argument's
    np.testing.assert_allclose(compiled(*arguments)[0], jax.jit(fill)(*arguments), atol=1e-6)
    jax.effects_barrier()
    assert seen == [1, 2, 3] * 2


def test_a_program_can_still_be_mapped_and_differentiated():
    def function(x, count):
        return (jnp.exp(x * count) - jnp.sin(x) + 1).sum()

    x, count, _ = ARGUMENTS
    gathered = in_regions(function, x, count)
    found = jax.vmap(jax.grad(lambda x: gathered(x, count)[0]))(np.stack([x, -x]))
    assert found[1] == pytest.approx(2 * np.exp(-2 * x) - np.cos(x), 1e-5)


def test_the_largest_operations_that_a_region_takes():
    """XLA hands large sums to a library, which a region could not call."""

    @shared(0)
    def statistics(x):
        shown = jnp.tanh(x.T * 2 + 1)
        return (
            (x * x).sum(),
            shown.mean(0),
            shown.max(1),
            jnp.concatenate([x[:9], x[99:]]).argmin(0),
        )

    x = np.random.default_rng(0).standard_normal((2**15, 4))
    shown = np.tanh(x.T * 2 + 1)
    wanted = (x * x).sum(), shown.mean(0), shown.max(1), np.concatenate([x[:9], x[99:]]).argmin(0)
    for ours, theirs in zip(statistics(x.astype(np.float32)), wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)
    within_another = jax.jit(lambda x: statistics(x)[1])(x.astype(np.float32))
    np.testing.assert_allclose(within_another, wanted[1], rtol=1e-5, atol=1e-6)


def test_an_array_that_a_loop_never_reads_is_not_prepared():
    def summed(read, unread):
        rows = read, jnp.arctan(unread)
        return jax.lax.scan(lambda total, row: (jnp.tanh(total + row[0]) * 2, None), 0.0, rows)[0]

    closed = jax.make_jaxpr(summed)(np.ones(5, np.float32), np.ones(5, np.float32))
    assert "atan" in str(closed)
    assert "atan" not in str(with_regions(closed))
