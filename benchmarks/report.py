"""The time and memory of `rollwright report` on 100 runs of a million steps.

The logs are made up, but of the sizes that real ones have. Monitor files are the worst case:
CartPole agents that never learn, and so end an episode every 22 steps.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from jobs import table

from rollwright.experiments.config import Config

STEPS = 1_000_000
ENVS = ("CartPole-v1", "Acrobot-v1", "Pendulum-v1", "MountainCar-v0", "LunarLander-v3")


def write_progress(folder, rows, random):
    steps = np.linspace(STEPS / rows, STEPS, rows).round()
    returns = 500 * (1 - np.exp(-steps / random.uniform(1e5, 9e5))) + random.normal(0, 9, rows)
    names = ["time/total_timesteps", "rollout/ep_rew_mean", "time/time_elapsed"]
    names += [f"train/other_{index}" for index in range(16)] + ["eval/mean_reward"]
    seconds = steps / random.uniform(2e4, 4e4)
    columns = np.column_stack([steps, returns, seconds, random.normal(size=(rows, 16))])
    formats = ",".join(["%d", *["%.8g"] * 18, ""])
    np.savetxt(folder / "progress.csv", columns, formats, header=",".join(names), comments="")


def write_run(folder, random, env, rate, seed):
    """A run folder's log has at most 1,000 rows. The report does not read `episodes.csv`."""
    flags = {"steps": STEPS, "learning_rate": rate, "seed": seed}
    (folder / "config.yaml").write_text(Config.resolve("ppo", env, flags).to_yaml())
    (folder / "model.zip").touch()
    write_progress(folder, 1000, random)


def write_monitor(folder, random):
    lengths = 8 + random.geometric(1 / 14, STEPS // 22)
    header = json.dumps({"t_start": 1.7e9, "env_id": ENVS[0]})
    episodes = np.column_stack([lengths, lengths, np.cumsum(lengths) / 1500])
    np.savetxt(
        folder / "0.monitor.csv", episodes, "%.1f,%d,%.6f", header=f"#{header}\nr,l,t", comments=""
    )


CASES = {
    "run folders: 10 variants × 10 seeds": lambda folder, random, variant, seed: write_run(
        folder, random, ENVS[0], 1e-4 * (variant + 1), seed
    ),
    "run folders: 5 environments × 4 variants × 5 seeds": lambda folder, random, variant, seed: (
        write_run(
            folder, random, ENVS[variant % 5], 1e-4 * (1 + variant // 5 + seed // 5 * 2), seed
        )
    ),
    "run folders: 100 variants": lambda folder, random, variant, seed: write_run(
        folder, random, ENVS[0], 10 ** random.uniform(-5, -2), 0
    ),
    "SB3's monitor.csv: 45,000 episodes each": lambda folder, random, *_: write_monitor(
        folder, random
    ),
    "SB3's progress.csv: 11,000 rows each": lambda folder, random, *_: write_progress(
        folder, 11_000, random
    ),
}


def measure(write, folder, runs):
    random = np.random.default_rng(0)
    for index in range(runs):
        variant, seed = divmod(index, 10)
        run = folder / "runs" / f"variant-{variant}" / f"seed-{seed}"
        run.mkdir(parents=True)
        write(run, random, variant, seed)
    size = sum(path.stat().st_size for path in folder.rglob("*.csv"))
    command = [sys.executable, "-m", "rollwright", "report", "runs"]
    began = time.perf_counter()
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    assert status == 0
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return [
        f"{size / 1e6:.0f} MB",
        f"{seconds:.1f} s",
        f"{usage.ru_utime + usage.ru_stime:.1f} s",
        f"{peak / 1e6:.0f} MB",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--keep", type=Path, help="a new folder for the logs and their reports")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = [
            [name, *measure(write, Path(options.keep or scratch, str(index)), options.runs)]
            for index, (name, write) in enumerate(CASES.items())
        ]
    table(f"{options.runs} runs of a million steps | Logs | Time | CPU time | Peak memory", rows)


if __name__ == "__main__":
    main()
