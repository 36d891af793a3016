"""The aim of an edge by which one object turns, pushes or takes another."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from rollwright.skills.changepoints.champ import WINDOW, Detector
from rollwright.skills.changepoints.models import Noise
from rollwright.skills.hypotheses.changes import BEFORE
from rollwright.skills.hypotheses.presence import JUMP
from rollwright.skills.hypotheses.proposing import Hypothesis
from rollwright.skills.options.aims import Features, OfModes, Past, Subject, Verdict, on_device

_PROGRESS = 0.1  # for each of its usual steps by which a free parent nears its place
_IDLE_PULL, _PULL, _LAST_PULL = 0.01, 0.05, 0.25  # on one that keeps to a line
_LOSS, _WAIT, _WRONG_PUSH = 2.0, 0.3, 0.5
_SAME_WAY = np.cos(np.pi / 6)
_LEAST_NOISE = 0.1  # of a usual step, for rounding that the recording happened not to show


class _Arrival(NamedTuple):
    """Of the target at the parent's line, if it keeps its velocity and bounces off its limits."""

    is_coming: Bool[Array, ""]
    frames: Float[Array, ""]
    place: Float[Array, ""]
    gap: Float[Array, ""]
    """From where the parent would have to be."""


class Contact(OfModes):
    """The changepoint reward: +1 at a changepoint of the mode, near the parent; or else −0.01.

    Where a mode is sustained, each of its steps counts.

    Contacts are rare, so the parent is also drawn to where it has caused that mode. Losing the
    target has a cost, and so does leaving it out of play.
    """

    patience, ends_when_met = 100, True

    def __init__(self, hypothesis: Hypothesis, subject: Subject) -> None:
        super().__init__(hypothesis, subject)
        assert subject.parent is not None
        scale, self.approach = hypothesis.scale, hypothesis.approach
        self.discount = 0.9 if self.approach is None else 0.85  # a free parent may need detours
        noise = np.maximum(scale.noise, _LEAST_NOISE * scale.unit)[:2]
        self.detector = Detector.of(Noise(noise, float(scale.correlation)))
        self.reach = on_device(hypothesis.reach + scale.unit[0] / 100)
        # Noise hides a new velocity until it has lasted for a few steps.
        lag = max(np.ceil((6 * scale.noise / scale.unit).max()), 1 + hypothesis.response.delay)
        self.lag = int(min(lag, WINDOW - BEFORE))
        self.is_sustained = hypothesis.is_sustained and bool(
            hypothesis.modes.steps[:, :2].any(1).all()
        )
        self.takes = bool(hypothesis.modes.steps[:, 2].any())

    @property
    def _parent(self) -> Subject:
        assert self.subject.parent is not None
        return self.subject.parent

    def observe(self, past: Past, goal: Array) -> Features:
        features = super().observe(past, goal)
        if self.approach is None:
            return features
        is_coming, frames, place, gap = self._arrival(past, goal)
        scale, along = self.subject.scale, 1 - self.approach
        features["arrival"] = jnp.stack(
            [
                jnp.arcsinh(gap / self._grain) / 2,
                (gap / self._parent.scale.unit[along] / 2).clip(-1.5, 1.5),
                (place - scale.centre[along]) / jnp.maximum(scale.spread, scale.unit)[along],
            ]
        )
        features["urgency"] = is_coming * jnp.exp(-frames / np.array([2, 6, np.inf]))
        return features

    @property
    def _grain(self) -> Array:
        """The distance that matters to a contact."""
        return jnp.minimum(self._parent.scale.unit[0], self.reach / 2)

    def _arrival(self, past: Past, goal: Array) -> _Arrival:
        assert self.approach is not None
        across, along, scale = self.approach, 1 - self.approach, self.subject.scale
        track = self.subject.track(past.frames)
        place, step = track[-1], self.subject.steps(track)[-1]
        wanted = self._parent.track(past.frames)[-1] + self.modes.offsets[goal]
        moves = step[across] != 0
        frames = (wanted - place)[across] / jnp.where(moves, step[across], 1)
        is_coming = moves & (frames > -0.5)
        frames = jnp.where(is_coming, frames.clip(min=0), 0)
        low, width = (scale.centre - scale.spread)[along], 2 * scale.spread[along] + 1e-6
        unfolded = place[along] + step[along] * frames - low
        arrives = low + width - jnp.abs(unfolded % (2 * width) - width)
        return _Arrival(is_coming, frames, arrives, arrives - wanted[along])

    def judge(self, past: Past, goal: Array) -> Verdict:
        subject, at = self.subject, WINDOW - self.lag
        track = subject.track(past.frames, self.lag)
        steps, is_present = subject.steps(track), subject.is_present(track)
        offsets = (track - self._parent.track(past.frames))[:, :2]
        jumps = (jnp.abs(steps) > 2 * JUMP * subject.scale.unit)[:, :2].any(1)
        flip = steps[at, 2] * self.takes
        changed = self.detector.changed(steps[:, :2], self.lag) | (flip != 0) | self.is_sustained
        changed &= is_present[at - 1 : at + 1].all() & ~jumps[at - 1 :].any()
        changed &= past.age >= self.lag + BEFORE
        occurred = changed & self._modes_of(jnp.append(steps[at:, :2].mean(0), flip))
        met = occurred & (jnp.abs(offsets[at - BEFORE : at + 1]).sum(1).min() <= self.reach)

        last = at if self.takes else WINDOW - 1  # to vanish may be what was wanted
        is_lost = (jumps[last] | (is_present[last] & ~is_present[last + 1])) & ~met.any()
        pull = self._pull(past, goal, offsets[-2:], is_present[-2])
        cost = jnp.where(is_present[-1], pull, _WAIT * bool(subject.triggers)) + _LOSS * is_lost
        cost += _WRONG_PUSH * (self.is_sustained & met.any() & ~met[goal])
        return Verdict(jnp.where(met[goal], 1.0, -0.01) - cost, met, occurred)

    def _modes_of(self, onward: Float[Array, "3"]) -> Bool[Array, " options"]:
        """Speeds may grow as a game goes on, so failing any other, it is the mode that heads so."""
        steps = self.modes.steps
        is_alike = (jnp.abs(onward - steps) <= self.modes.tolerances).all(1)
        lengths = jnp.linalg.norm(steps[:, :2], axis=1) * jnp.linalg.norm(onward[:2])
        cosines = steps[:, :2] @ onward[:2] / jnp.maximum(lengths, 1e-30)
        heads_so = (np.arange(len(steps)) == cosines.argmax()) & (cosines >= _SAME_WAY)
        return jnp.where(is_alike.any(), is_alike, heads_so)

    def _pull(
        self, past: Past, goal: Array, offsets: Float[Array, "2 2"], was_there: Array
    ) -> Array:
        if self.approach is None:
            gaps = jnp.abs(offsets - self.modes.offsets[goal, :2]) / self._parent.scale.unit[:2]
            change = (gaps[1] - gaps[0]).clip(-1, 1) * self._parent.is_mobile[:2]
            return _PROGRESS * change.sum() * was_there
        is_coming, frames, _, gap = self._arrival(past, goal)
        weight = _IDLE_PULL + is_coming * (_PULL + _LAST_PULL * jnp.exp(-frames / 2))
        return weight * jnp.arcsinh(jnp.abs(gap) / self._grain)
