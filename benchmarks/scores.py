"""The presets' scores over seeds: final models, in Gymnasium's own environments.

A task that reports success is scored by its percentage.
"""

import argparse
from pathlib import Path
from statistics import median

from jobs import run_all

CLASSIC = ("CartPole-v1", "Acrobot-v1", "Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0")
HIDDEN = "CartPole-hidden-velocities"
SHORT_CHEETAH, NO_HINDSIGHT = "HalfCheetah-v5-100k", "BitFlipping-without-hindsight"
ROWS = {
    "ppo": [("ppo", task, 5) for task in CLASSIC],
    "a2c": [("a2c", task, 5) for task in CLASSIC],
    "memory": [("ppo_lstm", HIDDEN, 5), ("ppo", HIDDEN, 5)],
    "mujoco": [("ppo", task, 3) for task in ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")],
    "replay": [
        ("dqn", "CartPole-v1", 5),
        ("rainbow", "CartPole-v1", 5),
        ("dqn", "LunarLander-v3", 5),
        *((algorithm, "Pendulum-v1", 5) for algorithm in ("sac", "td3", "ddpg")),
    ],
    "contrib": [
        *((algorithm, "Pendulum-v1", 5) for algorithm in ("tqc", "crossq", "trpo")),
        *((algorithm, "CartPole-v1", 5) for algorithm in ("qrdqn", "trpo", "ars", "sac")),
    ],
    "cheetah": [("sac", SHORT_CHEETAH, 2)],
    "pixels": [("ppo", "Catch", 3), ("dqn", "Catch", 3)],
    "hindsight": [("dqn", "BitFlipping", 3), ("dqn", NO_HINDSIGHT, 3)],
}
# The id, and what differs from its preset.
VARIANTS = {
    HIDDEN: ("CartPole-v1", {}),
    SHORT_CHEETAH: ("HalfCheetah-v5", {"steps": 100_000}),
    "Catch": ("rollwright/Catch-v0", {}),
    "BitFlipping": ("rollwright/BitFlipping-v0", {}),
    NO_HINDSIGHT: ("rollwright/BitFlipping-v0", {"replay": "uniform"}),
}


def score(algorithm, task, seed):
    import gymnasium as gym
    import numpy as np

    import rollwright as rw
    from rollwright.experiments.config import Config
    from rollwright.experiments.runs import build

    env, flags = VARIANTS.get(task, (task, {}))
    config = Config.resolve(algorithm, env, {"seed": seed, **flags})
    if task == HIDDEN:
        visible = np.float32([1, 0, 1, 0])

        class Hidden(rw.envs.CartPole):
            def observe(self, state):
                return state * visible

        model = rw.PPO(env=Hidden(), **config.settings)
        judge = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), visible.__mul__, None)
    else:
        model, judge = build(config), env
    model.learn(config.run.steps)
    result = rw.evaluate(model, judge, 20 if env.endswith("-v5") else 100, seed=10_000)
    percent = result.success_rate and 100 * result.success_rate
    return result.mean if percent is None else percent, config.run.steps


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
