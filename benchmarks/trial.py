"""One timing of one library, in a process of its own: `trial.py LIBRARY CASE [STEPS]` prints JSON.

It trains for STEPS, or else for at least three seconds, after a first update that is not counted.
"""

import importlib
import json
import math
import os
import sys
import time
from typing import NamedTuple


def decaying(start):
    return lambda progress_remaining: start * max(progress_remaining, 0.0)


# RL Baselines3 Zoo's settings for CartPole.
ZOO = {
    "n_steps": 32,
    "batch_size": 256,
    "n_epochs": 20,
    "gamma": 0.98,
    "gae_lambda": 0.8,
    "learning_rate": decaying(1e-3),
    "clip_range": decaying(0.2),
}
PONG_PPO = {"n_steps": 128, "batch_size": 256, "n_epochs": 4}
SELF_PLAY = {"n_steps": 4096}  # the published settings are otherwise SB3's defaults
# RLtools' own two benchmarks.
SMALL_PPO = {"n_steps": 1024, "batch_size": 256, "n_epochs": 2, "gamma": 0.9, "learning_rate": 1e-3}
SMALL_SAC = {"batch_size": 100, "learning_rate": 1e-3, "policy_kwargs": {"net_arch": [64, 64]}}


class Case(NamedTuple):
    agent: str
    policy: str
    env: str
    n_envs: int
    steps: int
    """A unit of training: one rollout, or enough to leave the warm-up behind."""
    settings: dict = {}  # noqa: RUF012 - what differs from the defaults
    backend: str = "auto"
    relu: bool = False
    callback: bool = False
    """Whether one reads the rewards at each step."""


CASES = {
    "cartpole": Case("PPO", "MlpPolicy", "CartPole-v1", 8, 8 * 2048),
    "cartpole-host": Case("PPO", "MlpPolicy", "CartPole-v1", 8, 8 * 2048, backend="gymnasium"),
    "callback": Case("PPO", "MlpPolicy", "CartPole-v1", 1, 2048, callback=True),
    "small-ppo": Case("PPO", "MlpPolicy", "Pendulum-v1", 4, 4 * 1024, SMALL_PPO, relu=True),
    "small-sac": Case("SAC", "MlpPolicy", "Pendulum-v1", 1, 200, SMALL_SAC),
    "halfcheetah": Case("PPO", "MlpPolicy", "HalfCheetah-v5", 1, 2048),
    "lstm": Case("RecurrentPPO", "MlpLstmPolicy", "CartPole-v1", 8, 8 * 128),
    "dqn": Case("DQN", "MlpPolicy", "CartPole-v1", 1, 1000),
    "dqn-host": Case("DQN", "MlpPolicy", "CartPole-v1", 1, 1000, backend="gymnasium"),
    "sac": Case("SAC", "MlpPolicy", "Pendulum-v1", 1, 200),
    "td3": Case("TD3", "MlpPolicy", "Pendulum-v1", 1, 200),
    "tqc": Case("TQC", "MlpPolicy", "Pendulum-v1", 1, 200),
    "crossq": Case("CrossQ", "MlpPolicy", "Pendulum-v1", 1, 120),
    "small-tqc": Case("TQC", "MlpPolicy", "Pendulum-v1", 1, 200, SMALL_SAC),
    "small-crossq": Case("CrossQ", "MlpPolicy", "Pendulum-v1", 1, 200, SMALL_SAC),
    "qrdqn": Case("QRDQN", "MlpPolicy", "CartPole-v1", 1, 1000),
    "trpo": Case("TRPO", "MlpPolicy", "CartPole-v1", 1, 2048),
    "ars": Case("ARS", "MlpPolicy", "Pendulum-v1", 1, 16 * 200),
    "ppo-pong": Case("PPO", "CnnPolicy", "PongNoFrameskip-v4", 8, 8 * 128, PONG_PPO),
    "dqn-pong": Case("DQN", "CnnPolicy", "PongNoFrameskip-v4", 1, 200, {"buffer_size": 100_000}),
    "selfplay": Case("SelfPlay", "MlpPolicy", "rollwright/SlimeVolley-v0", 1, 4096, SELF_PLAY),
}


def reading_rewards(base):
    """The same callback for each library."""

    class Total(base):
        total = 0.0

        def _on_step(self):
            self.total += self.locals["rewards"][0]
            return True

    return Total()


def rollwright(case):
    import rollwright as rw

    settings = {"backend": case.backend, **case.settings}
    if case.relu:
        settings["policy_kwargs"] = {"activation_fn": "relu"}
    if case.agent == "SelfPlay":
        settings["match_every"] = 10**9
    model = getattr(rw, case.agent)(case.policy, case.env, n_envs=case.n_envs, seed=0, **settings)
    sinks = [rw.sinks.CSV("progress.csv"), rw.sinks.TensorBoard(".")]
    callback = reading_rewards(rw.callbacks.BaseCallback) if case.callback else None
    return units_of(model, case, sinks=sinks, callback=callback)


def sb3(case, library="stable_baselines3"):
    import torch
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.logger import configure
    from stable_baselines3.common.vec_env import VecFrameStack

    if case.agent == "SelfPlay":
        return sb3_self_play(case)
    if case.policy == "CnnPolicy":
        env = VecFrameStack(make_atari_env(f"ale_py:{case.env}", case.n_envs), 4)
    else:
        env = make_vec_env(case.env, case.n_envs)
    module = importlib.import_module(library)
    if not hasattr(module, case.agent):
        module = importlib.import_module("sb3_contrib")
    relu = {"policy_kwargs": {"activation_fn": torch.nn.ReLU}} if case.relu else {}
    model = getattr(module, case.agent)(
        case.policy, env, seed=0, device="cpu", **case.settings, **relu
    )
    model.set_logger(configure(".", ["csv", "tensorboard"]))
    return units_of(model, case, callback=reading_rewards(BaseCallback) if case.callback else None)


def sb3_self_play(case):
    """Against a frozen copy, in the original game. Matches are left out on both sides."""
    from judge import Original
    from stable_baselines3 import PPO
    from stable_baselines3.common.logger import configure

    champion = PPO(case.policy, Original(), seed=1, device="cpu")
    env = Original(lambda observation: champion.predict(observation)[0])
    model = PPO(case.policy, env, seed=0, device="cpu", **case.settings)
    model.set_logger(configure(".", ["csv", "tensorboard"]))
    return units_of(model, case)


def sbx(case):
    """SBX's defaults differ from SB3's in places, so those are spelt out."""
    differing = {
        "CrossQ": {"policy_kwargs": {"net_arch": {"pi": [256, 256], "qf": [1024, 1024]}}},
        "TD3": {"policy_kwargs": {"net_arch": [400, 300]}, "learning_rate": 1e-3},
    }
    return sb3(case._replace(settings=differing.get(case.agent, {}) | case.settings), "sbx")


def units_of(model, case, **arguments):
    def train(units):
        before = model.num_timesteps
        model.learn(units * case.steps, reset_num_timesteps=False, **arguments)
        return model.num_timesteps - before

    return train


def rejax(case):
    """SB3's defaults, in rejax's words. It has no log, and its evaluations are left out."""
    import gymnax
    import jax
    from rejax import PPO

    (env, parameters), n_envs = gymnax.make(case.env), case.n_envs

    class OneFlag(type(env)):
        """rejax expects the results of an older gymnax."""

        def step(self, *arguments):
            observation, state, reward, *flags, info = super().step(*arguments)
            return observation, state, reward, flags[0] | flags[-1], info

    algorithm = PPO.create(
        env=OneFlag(),
        env_params=parameters,
        num_envs=n_envs,
        num_steps=2048,
        num_minibatches=2048 * n_envs // 64,
        num_epochs=10,
        ent_coef=0.0,
        max_grad_norm=0.5,
        agent_kwargs={"activation": "tanh"},
    )
    iterate = jax.jit(
        lambda count, state: jax.lax.fori_loop(
            0, count, lambda _, s: algorithm.train_iteration(s), state
        )
    )
    start = algorithm.init_state(jax.random.PRNGKey(0))

    def train(rollouts):
        # From the start each time: a trained state has other weak types, and would recompile.
        jax.block_until_ready(iterate(rollouts, start))
        return rollouts * 2048 * n_envs

    return train


def sb3_job():
    """What `rollwright train ppo CartPole-v1` does, in SB3 with the Zoo's settings."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.logger import configure

    model = PPO("MlpPolicy", make_vec_env("CartPole-v1", 8), seed=0, device="cpu", **ZOO)
    model.set_logger(configure(".", ["csv", "tensorboard"]))
    model.learn(100_000).save("model.zip")


def measure(library, name, steps=None, least_seconds=3.0):
    libraries = {"rollwright": rollwright, "sb3": sb3, "sbx": sbx, "rejax": rejax}
    train = libraries[library](CASES[name])

    def timed(units):
        began = time.perf_counter()
        return train(units), time.perf_counter() - began

    _, seconds = timed(1)
    first_update = time.time() - float(os.environ["TRIAL_BEGAN"])
    if library == "sbx":
        train(1)  # it compiles again once its optimiser has a state
    if steps is not None:
        done, seconds = timed(math.ceil(int(steps) / CASES[name].steps))
        return {"speed": done / seconds, "first_update": first_update}
    units = 1
    while True:  # where the first update was mostly compilation, the first guess is too short
        units = math.ceil(units * 1.15 * least_seconds / seconds)
        done, seconds = timed(units)
        if seconds >= least_seconds:
            return {"speed": done / seconds, "first_update": first_update}


if __name__ == "__main__":
    if sys.argv[1:] == ["sb3-job"]:
        sb3_job()
    else:
        print(json.dumps(measure(*sys.argv[1:])))
