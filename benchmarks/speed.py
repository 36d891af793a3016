"""rollwright beside SB3, SBX and rejax at equal hyperparameters. Run it on an idle machine."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

TRIAL = Path(__file__).with_name("trial.py").resolve()
ZOO_FLAGS = "--n-epochs 20 --learning-rate lin_1e-3 --gamma 0.98 --gae-lambda 0.8 --no-normalize"
PEERS = {
    "cartpole": ("sb3", "rejax"),
    "halfcheetah": ("sb3", "sbx"),
    "lstm": ("sb3",),
    "dqn": ("sb3",),
    "sac": ("sb3", "sbx"),
    "td3": ("sb3", "sbx"),
    "ppo-pong": ("sb3",),
    "dqn-pong": ("sb3",),
    "selfplay": ("sb3",),
}


def run(*arguments, cache="off"):
    """Run Python in a scratch folder: its last line of output, its seconds and its peak MB."""
    began = time.time()
    environment = {**os.environ, "ROLLWRIGHT_CACHE": cache, "TRIAL_BEGAN": str(began)}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=folder, env=environment, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.time() - began, status
        output.seek(0)
        lines = output.read().splitlines()
    if status:
        sys.exit("\n".join(lines))
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return {"lines": lines, "seconds": seconds, "megabytes": megabytes}


def print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def ratios(firsts, seconds):
    each = [first / second for first, second in zip(firsts, seconds, strict=True)]
    return f"{median(each):.1f}× ({', '.join(f'{ratio:.1f}' for ratio in each)})"


def compare(case, rounds):
    ours = ("rollwright", "rollwright-host") if case == "dqn" else ("rollwright",)
    limits = {own: own.replace("rollwright", "limit") for own in ours}
    trials = {library: [] for library in (*limits.values(), *ours, *PEERS[case])}
    for _ in range(rounds):
        for library, results in trials.items():
            result = run(TRIAL, library, case)
            report = next(line for line in result["lines"] if line.startswith('{"'))
            results.append(result | json.loads(report))
    speeds = {name: [each["speed"] for each in trials[name]] for name in (*ours, *PEERS[case])}
    print_header(
        case, "Steps a second", "rollwright is faster by", "To first update", "Peak memory"
    )
    for library in (*ours, *PEERS[case]):
        results = trials[library]
        print_row(
            library,
            f"{median(speeds[library]):,.0f}",
            "; ".join(ratios(speeds[own], speeds[library]) for own in ours if library not in ours),
            f"{median(each['first_update'] for each in results):.1f} s",
            f"{median(each['megabytes'] for each in results):,.0f} MB",
        )
    return {
        f"{case}: {own}": {"speed": median(speeds[own])}
        | {name: median(each[name] for each in trials[limit]) for name in ("rate", "work", "step")}
        for own, limit in limits.items()
    }


def print_limits(rows):
    """At the best rate that any row saw, since the machine's speed drifts."""
    rate = max(row["rate"] for row in rows.values())
    columns = ("Arithmetic, µs", "Environment, µs", "Limit", "Share reached")
    print_header(f"At {rate / 1e9:.0f} GFLOP/s", *columns)
    for name, row in rows.items():
        times = row["work"] / rate, row["step"]
        shown = [f"{each * 1e6:,.1f}" for each in times]
        print_row(name, *shown, f"{1 / sum(times):,.0f}", f"{row['speed'] * sum(times):.0%}")


def whole_job(rounds):
    job = ("-m", "rollwright", "train", "ppo", "CartPole-v1")
    commands = {"cold": job, "warm": job}
    commands["cold, Zoo's settings"] = (*job, *ZOO_FLAGS.split())
    trials = {name: [] for name in ("SB3, Zoo's settings", *commands, "--help")}
    for _ in range(rounds):
        trials["SB3, Zoo's settings"].append(run(TRIAL, "sb3-job"))
        with tempfile.TemporaryDirectory() as caches:
            for name, command in commands.items():
                trials[name].append(run(*command, cache=f"{caches}/{len(command)}"))
        trials["--help"].append(run("-m", "rollwright", "--help"))
    seconds = {name: [each["seconds"] for each in results] for name, results in trials.items()}
    print_header("Whole process", "Seconds", "Faster than SB3 by", "Peak memory")
    for name, results in trials.items():
        print_row(
            name,
            f"{median(seconds[name]):.2f}",
            ratios(seconds["SB3, Zoo's settings"], seconds[name]) if name in commands else "",
            f"{median(each['megabytes'] for each in results):,.0f} MB",
        )


def objectives(rounds):
    import rollwright as rw

    def seconds(model):
        began = time.perf_counter()
        model.learn(8 * 2048)
        return time.perf_counter() - began

    def compiled(env, name):
        return rw.PPO("MlpPolicy", env, n_envs=8, objective=name, seed=0).learn(1)

    tasks = ("CartPole-v1", "Pendulum-v1")
    clipped = {env: compiled(env, "ratio") for env in tasks}
    print_header("Speed against `ratio`", *tasks)
    for name in rw.objectives.NAMED:
        shares = []
        for env in tasks:
            model = compiled(env, name)
            shares.append(median(seconds(clipped[env]) / seconds(model) for _ in range(rounds)))
        print_row(name, *(f"{share:.0%}" for share in shares))


def main():
    parts = (*PEERS, "job", "objectives")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=3, help="interleaved repeats of everything")
    options = parser.parse_args()
    rows = {}
    for part in options.only:
        if part in PEERS:
            rows |= compare(part, options.rounds)
        else:
            {"job": whole_job, "objectives": objectives}[part](options.rounds)
    if rows:
        print_limits(rows)


if __name__ == "__main__":
    main()
