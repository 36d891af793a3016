"""Random keys from a seed and a counter, so that no draw depends on where a chunk ends."""

import enum

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray, UInt32
from numpy.typing import NDArray


class Stream(enum.IntEnum):
    """What a sequence of keys is for. The numbers are part of what a seed means."""

    INITIALISE = 0
    UPDATE = 1
    ACT = 2
    ROLLOUT = 3
    STEP = 4
    RESET = 5
    PREDICT = 6
    EVALUATE = 7
    KEEP = 8
    SAMPLE = 9
    PRETRAIN = 10
    REGIME = 11


def base_keys(seed: int, stream: Stream, count: int = 1) -> NDArray[np.uint32]:
    """Where `count` independent sequences of keys start."""
    words = np.random.SeedSequence([stream, seed]).generate_state(2 * count)
    return words.astype(np.uint32).reshape(count, 2)


def derived_seed(seed: int, stream: Stream, index: int = 0) -> int:
    """A seed for a separate purpose. It leaves room to add an offset within 31 bits."""
    return int(np.random.SeedSequence([stream, seed, index]).generate_state(1)[0] >> 2)


def step_count_at(count: int) -> NDArray[np.uint32]:
    """A 64-bit count as two words, since JAX has no 64-bit integers by default."""
    return np.array(divmod(count, 2**32), np.uint32)


def tick(step_count: UInt32[Array, "2"], steps: Int[Array, ""]) -> UInt32[Array, "2"]:
    """Add `steps`, which may be negative, to a step count."""
    low = step_count[1] + steps.astype(jnp.uint32)
    carry = (low < step_count[1]).astype(jnp.uint32) - (steps < 0).astype(jnp.uint32)
    return jnp.stack([step_count[0] + carry, low])


def random_words(generator: np.random.Generator) -> NDArray[np.uint32]:
    """What `as_key` takes, drawn with no call into JAX."""
    return generator.integers(2**32, size=2, dtype=np.uint32)


def as_key(words: Array) -> PRNGKeyArray:
    """The key of each pair of 32-bit words."""
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def keys_at(
    base_keys: UInt32[ArrayLike, "*batch 2"], step_count: UInt32[ArrayLike, "2"]
) -> PRNGKeyArray:
    """The keys of these sequences at this count.

    Threefry is a block cipher: distinct keys give independent draws, even neighbouring ones.
    So an addition does the work of a `fold_in`, which costs as much as a small network's step.
    """
    return as_key(base_keys + step_count)  # type: ignore[arg-type]


def branch(key: PRNGKeyArray, index: ArrayLike) -> PRNGKeyArray:
    """`fold_in` by an addition, for a key from `keys_at` and an index below 2²⁴.

    It moves the high word by more than any run's step count will.
    """
    shift = (jnp.asarray(index, jnp.uint32) + 1) * np.array([256, 0], np.uint32)
    return keys_at(jax.random.key_data(key), shift)


def numpy_generator(key: PRNGKeyArray) -> np.random.Generator:
    """A NumPy generator for a concrete key. Initialising with it compiles nothing."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))
