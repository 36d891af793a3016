"""PPO and five trust-region objectives under the MuJoCo preset: scores, largest KL, and a plot."""

import argparse
from pathlib import Path

import numpy as np
from jobs import run_all

OBJECTIVES = {
    "PPO": "ratio",
    "PPO-RB": "ratio_rollback",
    "TR-PPO": "kl",
    "TR-PPO-RB": "kl_ratiorollback",
    "Truly PPO": "kl_klrollback_constant_withratio",
    "TRGPPO": "kl2clip",
}
TASKS = ("Hopper-v5", "Walker2d-v5")


def train(task, objective, seed, steps):
    import rollwright as rw

    rows = []

    class Keep(rw.sinks.Sink):
        def write(self, step, values):
            rows.append((step, values["rollout/ep_rew_mean"], values["train/max_kl"]))

    settings = rw.preset("ppo", "mujoco", objective=objective)
    model = rw.PPO("MlpPolicy", task, seed=seed, **settings).learn(steps, sinks=[Keep()])
    return {"score": rw.evaluate(model, task, episodes=20, seed=10_000).mean, "rows": rows}


def print_table(runs):
    print("| Task | Objective | Score of each seed | Median | Largest KL: typical update | Worst |")
    print("|---|---|---|---|---|---|")
    for (task, name), seeds in runs.items():
        scores = [run["score"] for run in seeds]
        largest = np.array([run["rows"] for run in seeds])[..., 2]
        print(
            f"| {task} | {name} | {', '.join(f'{score:.0f}' for score in scores)} "
            f"| {np.median(scores):.0f} | {np.median(largest):.3f} | {largest.max():.2f} |"
        )


def plot(runs, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6), layout="constrained")
    columns = dict(zip(TASKS, figure.subplots(2, len(TASKS), sharex=True).T, strict=True))
    for (task, name), seeds in runs.items():
        steps, returns, largest = np.array([run["rows"] for run in seeds]).transpose(2, 0, 1)
        for axes, values in zip(columns[task], (returns, largest), strict=True):
            (line,) = axes.plot(steps[0] / 1e6, np.median(values, 0), label=name, linewidth=1)
            band = (steps[0] / 1e6, values.min(0), values.max(0))
            axes.fill_between(*band, color=line.get_color(), alpha=0.12, linewidth=0)
    for task, (top, bottom) in columns.items():
        top.set(title=task, ylabel="training return")
        bottom.set(xlabel="million steps", ylabel="largest KL in the update", yscale="log")
    lines = columns[TASKS[0]][0].get_lines()
    figure.legend(
        handles=lines, title="median and range of seeds", loc="outside lower center", ncols=6
    )
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/objectives"))
    options = parser.parse_args()
    seeds = range(options.seeds)
    jobs = [(t, o, s, options.steps) for s in seeds for t in TASKS for o in OBJECTIVES.values()]
    results = run_all(train, jobs, options.out)
    runs = {
        (task, name): [results[task, objective, seed, options.steps] for seed in seeds]
        for task in TASKS
        for name, objective in OBJECTIVES.items()
    }
    print_table(runs)
    plot(runs, options.out / "objectives.png")


if __name__ == "__main__":
    main()
