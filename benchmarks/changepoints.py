"""`rw.skills.segment` on synthetic tracks, beside the package `ruptures`."""

import time
from statistics import mean

import numpy as np
from jobs import table

NOISES = (("steps", 0.1), ("steps", 0.3), ("positions", 0.1), ("positions", 0.3), ("positions", 1))


def synthetic(points, where, deviation, seed):
    """Straight stretches of 10 to 60 steps in a plane. The velocity changes by at least 1."""
    random, velocities = np.random.default_rng(seed), [np.zeros(2)]
    lengths = random.integers(10, 61, points // 10)
    while len(velocities) < len(lengths):
        if np.linalg.norm((velocity := random.uniform(-2, 2, 2)) - velocities[-1]) >= 1:
            velocities.append(velocity)
    lengths = lengths[lengths.cumsum() < points]
    steps = np.repeat(velocities[: len(lengths)], lengths, 0)
    track = np.cumsum(np.r_[[[0, 0]], steps], 0)
    noise = random.normal(0, deviation, track.shape)
    return track + (noise.cumsum(0) if where == "steps" else noise), lengths.cumsum()[:-1]


def f1(found, true):
    """A true changepoint is matched at most once, within two steps."""
    distances = np.abs(np.subtract.outer(found, true))
    return 2 * (distances <= 2).any(0).sum() / (len(found) + len(true))


def ours(track):
    import rollwright as rw

    return rw.skills.segment(track).changepoints


def theirs(track):
    """Its compiled PELT on the steps, with a BIC penalty at a robust estimate of the noise."""
    import ruptures

    steps = np.diff(track, axis=0)
    variance = (np.median(np.abs(np.diff(steps, axis=0))) / 0.6745) ** 2 / 2
    search = ruptures.KernelCPD("linear", min_size=2).fit(steps)
    return np.array(search.predict(pen=3 * variance * np.log(len(steps)))[:-1])


def main():
    def timed(method):
        track, true = synthetic(100_000, "positions", 0.3, 0)
        began, found = time.perf_counter(), method(track)
        return f"{time.perf_counter() - began:.1f} s, F1 {f1(found, true):.3f}"

    last, rows = ("100,000 points, with compilation", timed(ours), timed(theirs)), []
    for noise in NOISES:
        cases = [synthetic(2000, *noise, seed) for seed in range(10)]
        scores = [[f1(method(track), true) for track, true in cases] for method in (ours, theirs)]
        rows.append(
            (f"{noise[1]} on the {noise[0]}", *(f"{mean(s):.3f} ({min(s):.3f})" for s in scores))
        )
    table("Noise | rollwright: mean F1 (worst) | ruptures", [*rows, last])


if __name__ == "__main__":
    main()
