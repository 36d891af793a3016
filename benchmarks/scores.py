"""The presets' scores over seeds: final models, in Gymnasium's own environments."""

import argparse
from pathlib import Path
from statistics import median

from jobs import run_all

CLASSIC = ("CartPole-v1", "Acrobot-v1", "Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0")
HIDDEN = "CartPole-hidden-velocities"
ROWS = {
    "ppo": [("ppo", task, 5) for task in CLASSIC],
    "a2c": [("a2c", task, 5) for task in CLASSIC],
    "memory": [("ppo_lstm", HIDDEN, 5), ("ppo", HIDDEN, 5)],
    "mujoco": [("ppo", task, 3) for task in ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")],
}


def score(algorithm, task, seed):
    import gymnasium as gym
    import numpy as np

    import rollwright as rw
    from rollwright.experiments.config import Config
    from rollwright.experiments.runs import build

    config = Config.resolve(algorithm, "CartPole-v1" if task == HIDDEN else task, {"seed": seed})
    if task == HIDDEN:
        visible = np.float32([1, 0, 1, 0])

        class Hidden(rw.envs.CartPole):
            def observe(self, state):
                return state * visible

        model = rw.PPO(env=Hidden(), **config.settings)
        judge = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), visible.__mul__, None)
    else:
        model, judge = build(config), task
    model.learn(config.run.steps)
    episodes = 20 if task.endswith("-v5") else 100
    return rw.evaluate(model, judge, episodes, seed=10_000).mean, config.run.steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/scores"))
    options = parser.parse_args()
    rows = [row for name in options.only for row in ROWS[name]]
    jobs = [(algorithm, task, seed) for algorithm, task, seeds in rows for seed in range(seeds)]
    results = run_all(score, jobs, options.out)
    print("| Algorithm | Task | Steps | Score of each seed | Median |\n|---|---|---|---|---|")
    for algorithm, task, seeds in rows:
        scores, steps = zip(*(results[algorithm, task, seed] for seed in range(seeds)), strict=True)
        each = ", ".join(f"{value:.0f}" for value in scores)
        print(f"| {algorithm} | {task} | {steps[0]:,} | {each} | {median(scores):.0f} |")


if __name__ == "__main__":
    main()
