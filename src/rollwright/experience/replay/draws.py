"""Random draws that stay fair among more rows than 32-bit arithmetic tells apart."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, UInt32

from rollwright.maths import sum_tree

_FINE_LEVELS = 4  # of a sum tree: float32 leaves each of their 2²⁰ leaves at least 8 points


def words(key: PRNGKeyArray, *shape: int) -> UInt32[Array, "*shape"]:
    """Random bits. Each call costs a loop on a CPU, whatever its size, so draw all at once."""
    return jax.random.bits(key, shape, jnp.uint32)


def below(bound: ArrayLike, random: UInt32[Array, "2 n"]) -> Int[Array, " n"]:
    """Whole numbers from 0 up to a bound.

    A word from the last, partial run of `bound` numbers gives way to the second. Without that,
    as in `jax.random.randint`, some of 10⁸ slots would be 2% likelier than others.
    """
    span = jnp.maximum(jnp.asarray(bound, jnp.uint32), 1)
    first, second = random % span
    return jnp.where(random[0] - first <= -span, first, second).astype(jnp.int32)


def fraction(random: UInt32[Array, "2 n"]) -> Float[Array, " n"]:
    """Numbers from 0 to 1, as fine near 0 as floats are, to compare with tiny chances."""
    return (random[0] + random[1] / 2.0**32) / 2.0**32


def stratified(
    tree: sum_tree.Tree, count: int, key: PRNGKeyArray
) -> tuple[Int[Array, " count"], Float[Array, " count"]]:
    """One leaf from each equal share of the total priority, and its priority."""
    is_fine = len(tree) <= _FINE_LEVELS
    shares = jax.random.uniform(key, (count,) if is_fine else (2 * count,), jnp.float32)
    mass = (jnp.arange(count) + shares[:count]) / count * sum_tree.total(tree)
    if is_fine:
        return sum_tree.find(tree, mass)

    def within(children: Array, share: Array) -> tuple[Array, Array]:
        return sum_tree.find((children[None],), share[None] * children.sum())

    rows, _ = sum_tree.find(tree[1:], mass)
    columns, priority = jax.vmap(within)(tree[0][rows], shares[count:])
    return rows * tree[0].shape[1] + columns[:, 0], priority[:, 0]
