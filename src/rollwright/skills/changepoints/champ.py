"""CHAMP (Niekum et al. 2015): the likeliest segmentation, by a filter over where segments start.

A particle is a start and a model. It updates its least-squares fit by Givens rotations, so a step
costs the same however long the segment is. Everything is in double precision and in logarithms.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from rollwright.envs.values import Array as NumpyArray
from rollwright.skills.changepoints.models import Noise, parameter_count, regressors

WIDE_PRIOR = 100.0
"""The least deviation of a prior on lengths that is meant to favour none."""
_SLACK = 3  # steps between prunings, whose sort costs more than all else
_RIDGE = 1e-9  # keeps rounding from passing for a new direction in collinear regressors


class Lengths(NamedTuple):
    """The prior on a segment's steps: a Gaussian, truncated below at `least`."""

    mean: float
    deviation: float
    least: int


class _Particles(NamedTuple):
    alive: Bool[Array, " slots"]
    start: Int[Array, " slots"]
    model: Int[Array, " slots"]
    score: Float[Array, " slots"]
    """V(start), plus the log-likelihood of its steps so far."""
    triangle: Float[Array, "inputs columns slots"]
    """The QR factor of its whitened regressors, with their steps to the right."""
    last_row: Float[Array, "columns slots"]
    last_variance: Float[Array, " slots"]


def changepoints(
    track: NumpyArray,
    models: Sequence[str],
    noise: Noise,
    lengths: Lengths,
    particles: int | None,
    seed: int,
    room: int = 0,
) -> list[tuple[int, str]]:
    """Each segment's first index and model. With no limit on the `particles`, this is exact.

    With `room` for a longer track's steps, it shares that track's compiled program.
    """
    steps, dimensions = np.diff(track, axis=0) / noise.deviation, track.shape[1]
    count, size = len(steps), 2 ** max(len(steps), room, 256).bit_length()  # few compilations
    width = 1 if set(models) == {"constant"} else dimensions
    rows = np.zeros((size, width + dimensions, len(models)))
    for index, model in enumerate(models):
        inputs = regressors(track, model)
        rows[:count, : inputs.shape[1], index] = inputs / np.abs(inputs).max(0).clip(min=1e-300)
        rows[:count, width:, index] = steps
    parameters = np.array([parameter_count(model, dimensions) for model in models], float)
    limit = particles or len(models) * 2 ** count.bit_length()
    luck = np.random.default_rng(seed).random(size)
    with jax.enable_x64(True):
        arrays = (rows, count, parameters, noise.correlation, lengths[:2], luck)
        starts, chosen = jax.device_get(_filter(width, lengths.least, limit, *arrays))
    found, end = [], count
    while end > 0:
        found.append((int(starts[end - 1]), models[chosen[end - 1]]))
        end = found[-1][0]
    return found[::-1]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _filter(
    width: int,
    least: int,
    limit: int,
    rows: Float[Array, "time columns models"],
    count: Int[Array, ""],
    parameters: Float[Array, " models"],
    correlation: Float[Array, ""],
    prior: tuple[Array, Array],
    luck: Float[Array, " time"],
) -> tuple[Array, Array]:
    """For each step, the start and the model of the best segment that ends with it."""
    size, columns, n_models = rows.shape
    slots = limit + n_models * (least + _SLACK)
    ends, lasts = _log_priors(size, *prior, least)
    log_lengths = jnp.log(jnp.arange(1.0, size + 1))

    def step(
        time: Array, carry: tuple[_Particles, Array, Array]
    ) -> tuple[_Particles, Array, Array]:
        particles, best, pointers = carry
        particles = _born(particles, time, best - np.log(n_models), n_models)
        particles = _observed(particles, rows[time][:, particles.model], correlation)
        age = time - particles.start
        evidence = particles.score - parameters[particles.model] / 2 * log_lengths[age]
        grown = particles.alive & (age + 1 >= least)
        going_on = jnp.where(grown, evidence + lasts[age], -jnp.inf)
        closed = jnp.where(grown & (time + 1 < count), evidence + ends[age], going_on)
        best = closed.max()
        winner = jnp.where(closed >= best - 1e-7, n_models - particles.model, 0).argmax()
        pointers = pointers.at[time].set(
            jnp.array([particles.start[winner], particles.model[winner]])
        )
        alive = particles.alive & (
            ~grown | _survivors(going_on, limit, n_models * _SLACK, luck[time])
        )
        return particles._replace(alive=alive), best, pointers

    counters, zeros = jnp.zeros(slots, int), jnp.zeros(slots)
    fits = jnp.zeros((width, columns, slots)), jnp.zeros((columns, slots)), zeros
    start = (
        _Particles(counters > 0, counters, counters, zeros, *fits),
        0.0,
        jnp.zeros((size, 2), int),
    )
    return jax.lax.fori_loop(0, count, step, start)[2].T


def _log_priors(size: int, mean: Array, deviation: Array, least: int) -> tuple[Array, Array]:
    """That a segment has exactly, and at least, 1, 2, ... steps."""
    longer = jax.scipy.special.log_ndtr((mean - jnp.arange(size + 1)) / deviation)
    at_least = longer[:-1] - longer[least - 1]
    return at_least + jnp.log(-jnp.expm1(jnp.minimum(jnp.diff(longer), -1e-300))), at_least


def _born(particles: _Particles, time: Array, score: Array, n_models: int) -> _Particles:
    """With a new particle of each model, in the first free slots."""
    rank = jnp.cumsum(~particles.alive) - 1
    width, columns, _ = particles.triangle.shape
    ridge = _RIDGE * np.eye(width, columns)[..., None]
    fresh: Any = (True, time, rank, score, ridge, 0.0, jnp.inf)
    is_new = ~particles.alive & (rank < n_models)
    return _Particles._make(map(functools.partial(jnp.where, is_new), fresh, particles))


def _observed(particles: _Particles, row: Array, correlation: Array) -> _Particles:
    """With one more step, whitened against the noise that it shares with the step before."""
    gain = -correlation / 2 / particles.last_variance
    innovation, variance = row - gain * particles.last_row, 1 + gain * correlation / 2
    rest, triangle = innovation * jax.lax.rsqrt(variance), []
    for index, held in enumerate(particles.triangle):
        scale = jax.lax.rsqrt(jnp.maximum(held[index] ** 2 + rest[index] ** 2, 1e-300))
        cos, sin = held[index] * scale, rest[index] * scale
        triangle.append(cos * held + sin * rest)
        rest = cos * rest - sin * held
    residuals = rest[len(triangle) :]
    score = particles.score - ((residuals**2).sum(0) + len(residuals) * jnp.log(variance)) / 2
    return particles._replace(
        score=score, triangle=jnp.stack(triangle), last_row=innovation, last_variance=variance
    )


def _survivors(log_weights: Array, limit: int, slack: int, luck: Array) -> Bool[Array, " slots"]:
    """Optimal resampling (Fearnhead and Clifford 2003), once there are `slack` too many.

    With α such that Σ min(1, w/α) = `limit`, keep each w ≥ α, and sample the rest at spacing α.
    """

    def resampled() -> Array:
        # The floor makes the hopeless equal, rather than zero.
        weights = jnp.exp(jnp.maximum(log_weights - log_weights.max(), -600.0)) * present
        # If all but the smallest n are kept, those share the room that is left. The least α holds.
        room = limit - (len(weights) - 1 - np.arange(len(weights)))
        alpha = (jnp.cumsum(jnp.sort(weights))[room > 0] / room[room > 0]).min()
        marks = jnp.floor(jnp.cumsum(jnp.where(weights > alpha, 0.0, weights / alpha)) + luck)
        return (weights > alpha) | (jnp.diff(marks, prepend=0.0) > 0)

    present = log_weights > -jnp.inf
    return jax.lax.cond(present.sum() > limit + slack, resampled, lambda: present)


WINDOW = 6
"""Steps that a level remembers."""


class Detector(NamedTuple):
    """Under the constant model, each segmentation's residuals are linear in the steps."""

    residuals: Float[Array, "ways steps steps"]
    penalties: Float[Array, " ways"]
    last_lengths: Array
    deviation: Float[Array, "2"]

    @classmethod
    def of(cls, noise: Noise) -> "Detector":
        residuals, penalties, last_lengths = [], [], []
        for cuts in itertools.product((False, True), repeat=WINDOW - 1):
            edges = np.flatnonzero([True, *cuts, True]).tolist()
            matrix, penalty = np.zeros((WINDOW, WINDOW)), 0.0
            for start, stop in itertools.pairwise(edges):
                matrix[start:stop, start:stop], cost = _segment(stop - start, noise, stop == WINDOW)
                penalty += cost
            residuals.append(matrix)
            penalties.append(penalty)
            last_lengths.append(WINDOW - edges[-2])
        parts = (residuals, penalties, last_lengths, np.maximum(noise.deviation, 1e-6))
        return cls._make(jnp.asarray(np.array(part, np.float32)) for part in parts)

    def changed(self, steps: Float[Array, "steps 2"], lag: int) -> Bool[Array, ""]:
        """Whether the likeliest segmentation has its last changepoint `lag` steps ago."""
        whitened = self.residuals @ ((steps - steps[-1]) / self.deviation)
        return self.last_lengths[((whitened**2).sum((1, 2)) / 2 + self.penalties).argmin()] == lag


def _segment(steps: int, noise: Noise, is_open: bool) -> tuple[NumpyArray, float]:
    """What leaves a segment's whitened residuals; and its cost in BIC, volume and length prior."""
    whitener = noise.whitener(steps)
    ones = whitener.sum(1)
    remainder = np.eye(steps) - np.outer(ones, ones) / (ones @ ones)
    at_least, longer = (math.erfc(n / WIDE_PRIOR / 2**0.5) for n in (steps - 1, steps))
    prior = at_least if is_open else at_least - longer
    return remainder @ whitener, math.log(steps / prior) - 2 * np.log(whitener.diagonal()).sum()
