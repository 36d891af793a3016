"""Memory from replay, the privileged critic, offline learners, and HalfCheetah."""

import functools
import time
from statistics import median

import numpy as np
from jobs import build, listing, run_all, run_parts, table

SEEDS = range(5)

# Hidden velocities

_NETWORK = {"net_arch": [64, 64]}
_PENDULUM = {"steps": 30_000, "batch_size": 128, "policy_kwargs": _NETWORK}
HIDDEN = {
    ("sac", "Pendulum"): _PENDULUM,
    ("td3", "Pendulum"): _PENDULUM,
    ("dqn", "CartPole"): {"policy_kwargs": _NETWORK, "normalize": {"norm_reward": False}},
}
"""What differs from the presets, with and without a memory."""
VISIBLE = {"Pendulum": [1, 1, 0], "CartPole": [1, 0, 1, 0]}


def hidden_score(algorithm, task, policy, seed, **changes):
    import gymnasium as gym

    import rollwright as rw
    from rollwright.experiments.config import Config

    visible, flags = np.float32(VISIBLE[task]), HIDDEN[algorithm, task] | changes

    class Hidden(getattr(rw.envs, task)):
        def observe(self, state):
            return super().observe(state) * visible

    if policy != "MlpPolicy":
        flags["policy_kwargs"] = {"lstm_hidden_size": 32} | flags["policy_kwargs"]
    config = Config.resolve(algorithm, f"{task}-v1", {"seed": seed, "policy": policy, **flags})
    model = rw.make_agent(algorithm, Hidden(), **config.settings).learn(config.run.steps)

    def judge():
        return gym.wrappers.TransformObservation(gym.make(f"{task}-v1"), visible.__mul__, None)

    return rw.evaluate(model, judge, 100, n_envs=10, seed=10_000).mean


def memory(out):
    rows = [(*row, policy) for row in HIDDEN for policy in ("MlpGruPolicy", "MlpPolicy")]
    found = run_all(hidden_score, [(*row, seed) for row in rows for seed in SEEDS], out)
    table("Algorithm | Task | Policy | Each seed | Median", _summaries(rows, found, SEEDS))


def _summaries(rows, found, seeds):
    scores = ([found[(*row, seed)] for seed in seeds] for row in rows)
    return [(*row, listing(e), listing([median(e)])) for row, e in zip(rows, scores, strict=True)]


# The privileged critic

EVERY, GOAL, MOST_STEPS = 8192, -250, 600_000


def noisy_steps(critic, seed):
    """PPO's steps until it swings a pendulum up, when a wage is added to each reward.

    The wage is drawn for each episode, so no action changes it. The actor never sees it.
    """
    import jax
    from gymnasium import spaces

    import rollwright as rw

    pendulum = rw.envs.Pendulum()

    class Paid(rw.envs.CompiledEnv):
        action_space, max_episode_steps = pendulum.action_space, 200
        observation_space = spaces.Dict(pendulum=pendulum.observation_space)
        if critic == "privileged":
            observation_space["wage"] = spaces.Box(-np.inf, np.inf, (1,))

        def __init__(self, noise=10.0):
            self.noise = noise

        def initial(self, key):
            return pendulum.initial(key), jax.random.normal(jax.random.fold_in(key, 1), (1,))

        def advance(self, state, action, key):
            outcome = pendulum.advance(state[0], action, key)
            reward = outcome.reward + self.noise * state[1][0]
            return outcome._replace(state=(outcome.state, state[1]), reward=reward)

        def observe(self, state):
            parts = {"pendulum": pendulum.observe(state[0]), "wage": state[1]}
            return {name: parts[name] for name in self.observation_space}

    settings = rw.preset("ppo", "Pendulum-v1") | {"seed": seed, "learning_rate": 1e-3}
    options = {"critic_only": ["wage"] * (critic == "privileged")}
    model = rw.PPO("MultiInputPolicy", Paid(), policy_kwargs=options, **settings)
    while model.learn(EVERY, reset_num_timesteps=False).num_timesteps < MOST_STEPS:
        if rw.evaluate(model, Paid(0.0), 20, seed=10_000).mean >= GOAL:
            break
    return model.num_timesteps


def privileged(out):
    rows = [("privileged",), ("plain",)]
    found = run_all(noisy_steps, [(*row, seed) for row in rows for seed in SEEDS], out)
    table(f"Critic | Steps to {GOAL}, each seed | Median", _summaries(rows, found, SEEDS))


# Offline learning

MIXTURES = {"thirds": (20, 20, 20), "mostly-random": (54, 0, 6), "no-expert": (30, 30, 0)}
"""Episodes of random play, and of SAC after 2,000 and after 8,000 steps."""


@functools.cache
def mixtures():
    import rollwright as rw

    model, _ = build("sac", "Pendulum-v1", 100, learning_rate=2e-3)
    found = {name: model.replay_buffer.fresh(12_000) for name in MIXTURES}
    for index, steps in enumerate((0, 2000, 6000)):
        policy = model.learn(steps, reset_num_timesteps=False) if steps else "random"
        for name, counts in MIXTURES.items():
            if counts[index]:
                rw.collect(
                    policy, "Pendulum-v1", episodes=counts[index], seed=index, into=found[name]
                )
    return found


def offline_score(name, algorithm, seed):
    import rollwright as rw

    data = mixtures()[name]
    if algorithm == "the data":
        return 200 * float(data.transitions().reward.mean())
    settings = rw.preset(algorithm, "Pendulum-v1") | {"seed": seed, "demonstrations": data}
    model = rw.make_agent(algorithm, "Pendulum-v1", **settings).learn(0)
    return rw.evaluate(model, episodes=50, n_envs=50, backend="compiled", seed=10_000).mean


def offline(out):
    seeds, names = SEEDS[:3], ("the data", "bc", "iql", "awac")
    rows = [(name, algorithm) for name in MIXTURES for algorithm in names]
    found = run_all(offline_score, [(*row, seed) for row in rows for seed in seeds], out)
    table("Data | Learner | Each seed | Median", _summaries(rows, found, seeds))


# HalfCheetah

RUNS, CHECK_EVERY, MOST_ON_CHEETAH = 5000, 5000, 200_000


def seconds_to_run(algorithm, seed, **flags):
    """On one core, from the constructor until five untimed test episodes average 5,000."""
    import gymnasium as gym

    began = time.process_time()
    if algorithm == "sb3":  # RL Zoo's settings
        from stable_baselines3 import SAC

        model = SAC("MlpPolicy", "HalfCheetah-v5", learning_starts=10_000, seed=seed, device="cpu")
    else:
        model, _ = build(algorithm, "HalfCheetah-v5", seed, "HalfCheetah-quick", **flags)
    import rollwright as rw

    seconds, judge = time.process_time() - began, functools.partial(gym.make, "HalfCheetah-v5")
    while model.num_timesteps < MOST_ON_CHEETAH:
        began = time.process_time()
        model.learn(CHECK_EVERY, reset_num_timesteps=False)
        seconds += time.process_time() - began
        score = rw.evaluate(model, judge, 5, n_envs=5, seed=10_000).mean
        print(algorithm, seed, model.num_timesteps, round(seconds), round(score), flush=True)
        if score >= RUNS:
            return seconds, model.num_timesteps
    return float("inf"), model.num_timesteps


def cheetah(out):
    seeds, names = SEEDS[:3], ("sac", "sb3")
    found = run_all(seconds_to_run, [(name, seed) for name in names for seed in seeds], out)
    rows = [
        (name, *map(listing, zip(*(found[name, s] for s in seeds), strict=True))) for name in names
    ]
    table("Agent | Seconds, each seed | Steps", rows)


if __name__ == "__main__":
    run_parts((memory, privileged, offline, cheetah), __doc__, "runs/benchmarks/agents")
