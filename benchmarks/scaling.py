"""Ten times the steps, the environments and the capacity: time, memory and compilations.

Each row is a process of its own that fills a run folder, with a cold cache. Evaluations and
checkpoints keep their interval, so a run of ten times the steps has ten times as many. Time,
growth and late compilations are counted from the second of those to the last step.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import psutil
from jobs import run_all, table

# The algorithm, the environment, the steps between evaluations, and the settings at 1×.
RUNS = {
    "ppo": ("ppo", "CartPole-v1", 16_000, {"n_envs": 8}),
    "dqn": ("dqn", "CartPole-v1", 2400, {"n_envs": 1, "buffer_size": 10_000}),
    "frames": (
        "dqn",
        "rollwright/Catch-v0",
        800,
        {"n_envs": 1, "buffer_size": 4000, "policy": "MlpPolicy", "learning_starts": 200},
    ),
    "host": ("ppo", "CartPole-v1", 2400, {"n_envs": 8, "backend": "gymnasium"}),
    "selfplay": (
        "selfplay",
        "rollwright/SlimeVolley-v0",
        8000,
        {"n_envs": 8, "n_steps": 32, "batch_size": 256, "match_games": 8, "match_horizon": 50},
    ),
}
PERIODS = 5  # in a run of 1×
SCALED = {"usual": None, "steps": None, "envs": "n_envs", "capacity": "buffer_size"}


def measure(name, scaled, share):
    """All but the usual run take ten times the steps, which also fill a larger replay."""
    os.environ.setdefault("ROLLWRIGHT_CACHE", "off")
    import jax

    import rollwright as rw
    from rollwright.experiments import runs
    from rollwright.experiments.config import Config
    from rollwright.experiments.run_folder import RunFolder

    algorithm, env, period, settings = RUNS[name]
    period, settings = round(period * share), dict(settings)
    if setting := SCALED[scaled]:
        settings[setting] *= 10
    if algorithm == "selfplay":
        settings |= {"match_every": period, "swap_every": period // 4, "promotion_score": -9}
        settings |= {"archive_size": 4}  # every match promotes, so the archive fills
    steps = period * PERIODS * (1 if scaled == "usual" else 10)
    intervals = {"eval_every": period, "checkpoint_every": period}
    flags = {**settings, **intervals, "steps": steps, "eval_episodes": 5, "eval_horizon": 50}
    config, compiled, marks = Config.resolve(algorithm, env, flags), [], []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details.get("fun_name"))

    class Marks(rw.sinks.Sink):
        def write(self, step, values):
            pass

        def tick(self, step, total):
            if step > 2 * period or (marks and step == total):
                mark = step, time.process_time(), psutil.Process().memory_info().rss, len(compiled)
                marks[1:] = [mark]

    jax.monitoring.register_event_duration_secs_listener(listen)
    with tempfile.TemporaryDirectory() as path:
        folder = RunFolder(Path(path))
        folder.create(config)
        runs.Training(folder, config, runs.build(config), Marks()).start()
    first, last = marks
    return {
        "steps": steps,
        "seconds": time.process_time(),
        "pace": (last[1] - first[1]) / (last[0] - first[0]),
        "memory": last[2],
        "growth": last[2] - first[2],
        "compilations": len(compiled),
        "late": compiled[first[3] : last[3]],
    }


def alone(*job):
    """Workers live on from job to job, and so would their memory and their programs."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure, job)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--share", type=float, default=1.0, help="of the steps, for a quick look")
    parser.add_argument("--out", type=Path, default=Path("runs/scaling"))
    options = parser.parse_args()
    jobs = [
        (name, scaled, options.share)
        for name in options.only
        for scaled, setting in SCALED.items()
        if setting is None or setting in RUNS[name][3]
    ]
    table(
        "Run | Ten times the | Steps | CPU s in all | CPU µs a step | MB at the end | MB grown "
        "| Compilations | Late ones",
        (
            (
                name,
                "" if scaled == "usual" else scaled,
                f"{found['steps']:,}",
                f"{found['seconds']:.1f}",
                f"{found['pace'] * 1e6:.1f}",
                f"{found['memory'] / 1e6:.0f}",
                f"{found['growth'] / 1e6:.1f}",
                found["compilations"],
                ", ".join(found["late"]) or 0,
            )
            for (name, scaled, _), found in run_all(alone, jobs, options.out).items()
        ),
    )
