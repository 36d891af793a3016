"""Sixteen PPO seeds on CartPole beside one, and beside SB3's one. Run it on an idle machine."""

import argparse
import tempfile
from statistics import median

from speed import TRIAL, print_header, print_row, ratios, run

JOB = ("-m", "rollwright", "train", "ppo", "CartPole-v1")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3, help="interleaved repeats of everything")
    parser.add_argument("--steps", help="in place of the preset's, and without SB3: for a trial")
    options = parser.parse_args()
    job = JOB if options.steps is None else (*JOB, "--steps", options.steps)
    many = f"{options.seeds} seeds"
    commands = {"1 seed": job, many: (*job, "--seeds", str(options.seeds))}
    with tempfile.TemporaryDirectory() as cache:
        cold = {name: run(*command, cache=cache)["seconds"] for name, command in commands.items()}
        if options.steps is None:
            commands["SB3, 1 seed"] = (TRIAL, "sb3-job")
        seconds = {name: [] for name in commands}
        for _ in range(options.rounds):
            for name, command in commands.items():
                seconds[name].append(run(*command, cache=cache)["seconds"])
    print_header("Whole process", "Seconds, warm cache", "Against 1 seed", "Seconds, cold cache")
    for name, each in seconds.items():
        first = f"{cold[name]:.1f}" if name in cold else ""
        print_row(name, f"{median(each):.1f}", ratios(each, seconds["1 seed"]), first)


if __name__ == "__main__":
    main()
