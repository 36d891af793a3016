"""SB3's and PyTorch's own functions, objects and classes, used with our agents."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common import noise
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from torch import nn

import rollwright as rw
from rollwright.networks.layers import activate
from rollwright.settings.networks import ACTIVATIONS, NetworkSettings

CLASSES = {name.lower(): kind for name, kind in vars(nn).items()}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_class_computes_what_pytorch_does(name):
    kind, inputs = CLASSES[name.replace("_", "")], np.linspace(-30, 30, 241, dtype=np.float32)
    found = activate(NetworkSettings(activation_fn=kind).activation_fn, inputs)
    np.testing.assert_allclose(found, kind()(torch.tensor(inputs)), atol=1e-5)


class ReLU(nn.ReLU):
    """A user's own, which may do anything."""


@pytest.mark.parametrize(
    ("activation", "message"),
    [
        (nn.PReLU, "Unknown activation 'PReLU'"),
        (nn.LeakyReLU(0.2), "without arguments"),
        (functools.partial(nn.LeakyReLU, 0.2), "without arguments"),
        (ReLU, "PyTorch's own classes"),
    ],
)
def test_other_pytorch_activations_are_refused(activation, message):
    with pytest.raises(rw.RollwrightError, match=message):
        rw.PPO("MlpPolicy", "CartPole-v1", policy_kwargs={"activation_fn": activation})


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
@pytest.mark.parametrize("make", [make_vec_env, rw.make_vec_env])
def test_sb3s_evaluate_policy_scores_as_ours_does(policy, make):
    model = rw.PPO(policy, "Pendulum-v1", seed=0)
    env = make("Pendulum-v1", 2, seed=3, env_kwargs={"max_episode_steps": 9})
    theirs, lengths = evaluate_policy(model, env, 4, return_episode_rewards=True)
    ours = rw.evaluate(model, lambda: gym.make("Pendulum-v1", max_episode_steps=9), 1, seed=3)
    assert (theirs[0], lengths) == (pytest.approx(ours.mean, rel=1e-5), [9] * 4)


@pytest.mark.parametrize("env", [lambda model: model.get_env(), lambda _: gym.make("Pendulum-v1")])
def test_sb3s_evaluate_policy_takes_the_agents_own_environments(env):
    model = rw.PPO("MlpPolicy", "Pendulum-v1", n_envs=2, seed=0)
    _, lengths = evaluate_policy(model, env(model), 2, return_episode_rewards=True, warn=False)
    assert lengths == [200, 200]


def test_sb3s_noise_is_added_to_the_actions():
    inner = noise.NormalActionNoise(np.full(1, 0.25), np.zeros(1))
    settings = {"learning_starts": 0, "learning_rate": 0, "policy_kwargs": {"net_arch": [4]}}
    vectorized = noise.VectorizedActionNoise(inner, 2)
    model = rw.DDPG("MlpPolicy", "Pendulum-v1", action_noise=vectorized, seed=0, **settings)
    rows = model.learn(3).replay_buffer.transitions()
    plain = model.predict(rows.observation, deterministic=True)[0]
    np.testing.assert_allclose(rows.action - plain, 0.5, atol=1e-5)  # the range is ±2
