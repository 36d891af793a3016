"""PPO with and without RND, on two tasks whose reward random play all but never finds."""

import argparse
from pathlib import Path

import numpy as np
from jobs import run_all

PPO_SETTINGS = {"n_envs": 16, "n_steps": 128, "batch_size": 256, "n_epochs": 4, "normalize": True}
TASKS = {"DeepSea-20": (300_000, 0.9), "MountainCar-v0": (300_000, -150)}
"""The steps to train for, and the mean return that counts as solving it."""


def deep_sea(size):
    """DeepSea (Osband et al. 2020), where random play finds the treasure once in 2**size dives."""
    import gymnasium as gym
    import jax.numpy as jnp

    import rollwright as rw

    class DeepSea(rw.envs.CompiledEnv):
        """Each step goes down, and left or right. Only going right every time is paid."""

        observation_space = gym.spaces.Box(0.0, 1.0, (size * size,))
        action_space = gym.spaces.Discrete(2)
        # Which action goes right differs from cell to cell, so that no bias helps.
        rightward = jnp.asarray(np.random.default_rng(0).integers(2, size=(size, size)))

        def initial(self, key):
            return jnp.zeros(2, jnp.int32)

        def advance(self, state, action, key):
            row, column = state
            goes_right = action == self.rightward[row, column]
            reward = goes_right * ((column == size - 1) - 0.01 / size)
            column = jnp.clip(column + jnp.where(goes_right, 1, -1), 0, size - 1)
            return rw.envs.Outcome(jnp.stack([row + 1, column]), reward, row + 1 == size)

        def observe(self, state):
            return jnp.float32(jnp.arange(size * size) == state[0] * size + state[1])

    return DeepSea()


def train(task, reward_fn, seed, steps):
    import rollwright as rw

    name, _, size = task.partition("-")
    env = deep_sea(int(size)) if name == "DeepSea" else task
    model = rw.PPO("MlpPolicy", env, reward_fn=reward_fn, seed=seed, **PPO_SETTINGS).learn(steps)
    return rw.evaluate(model, episodes=100, seed=10_000).mean


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/exploration"))
    options = parser.parse_args()
    seeds, agents = range(options.seeds), {"PPO": None, "PPO with RND": "rnd"}
    jobs = [(t, r, s, TASKS[t][0]) for t in TASKS for r in agents.values() for s in seeds]
    results = run_all(train, jobs, options.out)
    print("| Task | Steps | Agent | Return of each seed | Solved |")
    print("|---|---|---|---|---|")
    for task, (steps, least) in TASKS.items():
        for name, reward_fn in agents.items():
            scores = [results[task, reward_fn, seed, steps] for seed in seeds]
            listed, solved = ", ".join(f"{s:.2f}" for s in scores), sum(s >= least for s in scores)
            print(f"| {task} | {steps:,} | {name} | {listed} | {solved} of {len(scores)} |")


if __name__ == "__main__":
    main()
