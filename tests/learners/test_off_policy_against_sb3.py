"""From the same weights and transition, gradient steps give SB3's weights."""

import gymnasium as gym
import jax
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.logger import Logger

import rollwright as rw


class Same(gym.Env):
    """Always the same step, so that it cannot matter which rows are sampled."""

    observation_space = spaces.Box(-9, 9, (3,))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        return np.float32([1, -2, 0.5]), {}

    def step(self, action):
        return np.float32([0.3, 2, -1]), 3.0, False, True, {}


def pairs(ours, theirs):
    """Each of our weights and biases, with SB3's tensor or tensors for it."""
    parts = {
        "q": "q_net",
        "target": "q_net_target",
        "critics": "critic",
        "target_critics": "critic_target",
        "actor": "actor",
        "target_actor": "actor_target",
    }
    for name, other in parts.items():
        if vars(ours.networks).get(name) is not None:
            tensors = list(getattr(theirs, other).parameters())
            if isinstance(theirs, sb3.SAC) and name == "actor":  # our one layer is their two
                tensors[-4:] = [(tensors[-4], tensors[-2]), (tensors[-3], tensors[-1])]
            for array, each in zip(
                jax.tree.leaves(getattr(ours.networks, name)), tensors, strict=True
            ):
                yield np.array(array).T, each if isinstance(each, tuple) else (each,)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("DQN", {"max_grad_norm": 0.5, "train_freq": 1}),
        ("DDPG", {"tau": 0.3}),
        ("TD3", {"tau": 0.3, "target_policy_noise": 9, "target_noise_clip": 0.25}),
        ("SAC", {"tau": 0.3, "ent_coef": "auto_0.1", "target_update_interval": 2}),
    ],
)
def test_updates_match(algorithm, settings, monkeypatch):
    # Both libraries get the same "random" normal draws.
    monkeypatch.setattr(jax.random, "normal", lambda key, shape, dtype: np.full(shape, 0.7, dtype))
    monkeypatch.setattr(torch.Tensor, "normal_", lambda self, mean=0, std=1: self.fill_(0.7 * std))
    box = spaces.Box(np.float32([0, -4]), np.float32([1, 4]))
    env = Same(spaces.Discrete(3) if algorithm == "DQN" else box)
    common = {"learning_rate": 0.01, "batch_size": 4, "learning_starts": 0, "buffer_size": 7}
    settings = {**common, **settings, "policy_kwargs": {"net_arch": [9, 7]}, "seed": 0}
    ours = getattr(rw, algorithm)("MlpPolicy", env, gradient_steps=7, **settings)
    theirs = getattr(sb3, algorithm)("MlpPolicy", env, **settings)
    for array, tensors in pairs(ours, theirs):
        for tensor, part in zip(tensors, np.split(array, len(tensors)), strict=True):
            tensor.data = torch.tensor(part.copy())

    row = ours.learn(1).replay_buffer.transitions()
    action = row.action if algorithm == "DQN" else theirs.policy.scale_action(row.action)
    timeout = [{"TimeLimit.truncated": True}]
    theirs.replay_buffer.add(row.observation, row.next_observation, action, 3, True, timeout)
    theirs.set_logger(Logger(None, []))
    theirs.train(gradient_steps=7, batch_size=4)

    for array, tensors in pairs(ours, theirs):
        np.testing.assert_allclose(array, torch.cat(tensors).detach(), atol=2e-4)
    if algorithm == "SAC":
        assert ours.networks.log_ent_coef == pytest.approx(theirs.log_ent_coef.item(), abs=1e-4)


@pytest.mark.parametrize("algorithm", ["DQN", "SAC", "TD3", "DDPG"])
def test_defaults_and_sizes_are_sb3s(algorithm):
    env = "CartPole-v1" if algorithm == "DQN" else "Pendulum-v1"
    ours, theirs = (getattr(library, algorithm)("MlpPolicy", env) for library in (rw, sb3))
    shared = {
        name: value
        for name, value in vars(theirs).items()
        if isinstance(value, int | float) and name in ours._engine.learner.values()
    }
    del shared["optimize_memory_usage"]
    shared.pop("target_entropy", None)  # theirs reads back as a number
    assert len(shared) >= 8
    assert {name: getattr(ours, name) for name in shared} == shared
    assert ours.train_freq == theirs.train_freq.frequency
    assert all(array.shape == torch.cat(each).shape for array, each in pairs(ours, theirs))


def test_sb3s_noise_objects_and_her_class_are_taken():
    noise = sb3.common.noise.OrnsteinUhlenbeckActionNoise(np.zeros(1), np.full(1, 0.5), theta=0.25)
    model = rw.TD3("MlpPolicy", "Pendulum-v1", action_noise=noise)
    assert (model.action_noise.sigma, model.action_noise.theta) == ((0.5,), 0.25)
    her = {
        "replay_buffer_class": sb3.HerReplayBuffer,
        "replay_buffer_kwargs": {"n_sampled_goal": 2},
    }
    model = rw.DQN("MultiInputPolicy", "rollwright/BitFlipping-v0", **her)
    assert model.replay.hindsight == rw.replay.Hindsight(n_sampled_goal=2)
