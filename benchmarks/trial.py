"""One timing of one library, in a process of its own: `trial.py LIBRARY CASE` prints JSON."""

import json
import os
import sys
import time


def decaying(start):
    return lambda progress_remaining: start * max(progress_remaining, 0.0)


# RL Baselines3 Zoo's settings for CartPole, and its network for CartPole with memory.
ZOO = {
    "n_steps": 32,
    "batch_size": 256,
    "n_epochs": 20,
    "gamma": 0.98,
    "gae_lambda": 0.8,
    "learning_rate": decaying(1e-3),
    "clip_range": decaying(0.2),
}
ZOO_LSTM = {"net_arch": [64], "lstm_hidden_size": 64, "ortho_init": False}

# policy, environment, copies, and what differs from the defaults
CASES = {
    "cartpole": ("MlpPolicy", "CartPole-v1", 8, {}),
    "halfcheetah": ("MlpPolicy", "HalfCheetah-v5", 1, {}),
    "lstm": ("MlpLstmPolicy", "CartPole-v1", 8, {}),
    "lstm-zoo": ("MlpLstmPolicy", "CartPole-v1", 8, {**ZOO, "policy_kwargs": ZOO_LSTM}),
}


def rollwright(policy, env, n_envs, settings):
    import rollwright as rw

    agent = rw.RecurrentPPO if "Lstm" in policy else rw.PPO
    model = agent(policy, env, n_envs=n_envs, seed=0, **settings)
    sinks = [rw.sinks.CSV("progress.csv"), rw.sinks.TensorBoard(".")]
    return rollouts_of(model, sinks=sinks)


def sb3(policy, env, n_envs, settings, agent=None):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.logger import configure

    if "Lstm" in policy:
        from sb3_contrib import RecurrentPPO as agent  # noqa: N813

    model = (agent or PPO)(policy, make_vec_env(env, n_envs), seed=0, device="cpu", **settings)
    model.set_logger(configure(".", ["csv", "tensorboard"]))
    return rollouts_of(model)


def sbx(*case):
    from sbx import PPO

    return sb3(*case, agent=PPO)


def rollouts_of(model, **arguments):
    def train(rollouts):
        steps = rollouts * model.n_steps * model.n_envs
        model.learn(steps, reset_num_timesteps=False, **arguments)
        return steps

    return train


def rejax(policy, env, n_envs, settings):
    """SB3's defaults, in rejax's words. It has no log, and its evaluations are left out."""
    import jax
    from rejax import PPO

    algorithm = PPO.create(
        env=env,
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


def measure(library, case, least_seconds=4.0):
    train = {"rollwright": rollwright, "sb3": sb3, "sbx": sbx, "rejax": rejax}[library](
        *CASES[case]
    )
    train(1)
    first_update = time.time() - float(os.environ["TRIAL_BEGAN"])
    if library == "sbx":
        train(1)  # it compiles again once its optimiser has a state
    rollouts = 1
    while True:
        began = time.perf_counter()
        steps = train(rollouts)
        seconds = time.perf_counter() - began
        if seconds >= least_seconds:
            return {"speed": steps / seconds, "first_update": first_update}
        rollouts = int(rollouts * 1.2 * least_seconds / seconds) + 1


if __name__ == "__main__":
    if sys.argv[1:] == ["sb3-job"]:
        sb3_job()
    else:
        print(json.dumps(measure(*sys.argv[1:])))
