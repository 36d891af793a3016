"""PPO on Pong under the preset `pong-quick`: each seed's score, and a plot of its learning."""

import time

import numpy as np
from jobs import build, run_all, run_parts, table

GAME, SEEDS = "PongNoFrameskip-v4", range(1)  # each takes one core half an hour


def train(seed):
    import rollwright as rw

    curve = []

    class Keep(rw.sinks.Sink):
        def write(self, step, values):
            if "rollout/ep_rew_mean" in values:
                curve.append((step, values["rollout/ep_rew_mean"]))

    began = time.process_time()
    model, steps = build("ppo", GAME, seed, "pong-quick", stats_window_size=10)
    model.learn(steps, sinks=[Keep()])
    minutes = (time.process_time() - began) / 60
    score = rw.evaluate(model, episodes=10, seed=10_000).mean
    return {"score": score, "minutes": minutes, "steps": steps, "curve": curve}


def pong(out):
    from matplotlib.figure import Figure

    runs = run_all(train, [(seed,) for seed in SEEDS], out)
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    for (seed,), run in runs.items():
        steps, scores = np.transpose(run["curve"])
        axes.plot(steps / 1000, scores, label=f"seed {seed}", linewidth=1.2)
    axes.axhline(0, color="grey", linewidth=0.5)
    axes.set(title="PPO on Pong", xlabel="thousand steps", ylabel="mean of the last ten games")
    axes.legend()
    figure.savefig(out / "pong.png", dpi=90)
    rows = [
        (seed, f"{run['steps']:,}", f"{run['minutes']:.0f}", f"{run['score']:.1f}")
        for (seed,), run in runs.items()
    ]
    table("Seed | Steps | Minutes | Score", rows)


if __name__ == "__main__":
    run_parts((pong,), __doc__, "runs/benchmarks/atari")
