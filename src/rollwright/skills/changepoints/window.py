"""CHAMP on the last few steps, inside an environment, by trying every way to cut them."""

import itertools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from rollwright.envs.values import Array as NumpyArray
from rollwright.skills.changepoints.champ import WIDE_PRIOR
from rollwright.skills.changepoints.models import Noise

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
