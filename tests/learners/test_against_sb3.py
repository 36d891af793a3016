"""From the same weights and rollout, an update gives SB3's weights."""

import re

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.distributions import CategoricalDistribution
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike

import rollwright as rw
from tests.instruments import logged

LAYERS = {
    "actor.layers.0": "mlp_extractor.policy_net.0",
    "actor.layers.1": "mlp_extractor.policy_net.2",
    "critic.layers.0": "mlp_extractor.value_net.0",
    "critic.layers.1": "mlp_extractor.value_net.2",
    "head.mean": "action_net",
    "head.logits": "action_net",
    "value_head": "value_net",
    "critic_core": "critic",
}
WHOLE = {"batch_size": 64, "n_epochs": 6}  # one minibatch, so that the order cannot matter


def as_torch(model):
    tensors = {}
    for name, array in model.get_parameters().items():
        layer, _, kind = name.removeprefix("networks.").rpartition(".")
        if kind == "log_std":
            tensors[kind] = torch.tensor(array)
        elif cell := re.fullmatch(r"(\w+)_core\.layers\.(\d)(\.input)?", layer):
            side = "ih" if cell[3] else "hh"
            tensors[f"lstm_{cell[1]}.{kind}_{side}_l{cell[2]}"] = torch.tensor(array.T)
        else:
            tensors[f"{LAYERS[layer]}.{kind}"] = torch.tensor(array.T)
    return tensors


def train_on(theirs, rollout):
    """Fill SB3's buffer as its own collector would, and update."""
    buffer, starts = theirs.rollout_buffer, np.ones(1)
    with torch.no_grad():
        for step in map(rw.Transition._make, zip(*rollout[:-1], [{}] * 64, strict=True)):
            seen, done = torch.tensor(step.observation), torch.tensor(step.action)
            value, log_prob, _ = theirs.policy.evaluate_actions(seen, done)
            after = theirs.policy.predict_values(torch.tensor(step.next_observation))
            reward = step.reward + theirs.gamma * after.item() * (step.truncated & ~step.terminated)
            buffer.add(step.observation, step.action, reward, starts, value, log_prob)
            starts = step.ended
    buffer.compute_returns_and_advantage(after, starts)
    theirs.set_logger(Logger(None, []))
    theirs.train()


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("PPO", "CartPole-v1", {**WHOLE, "ent_coef": 0.05, "learning_rate": 3e-3}),
        (
            "PPO",
            "Pendulum-v1",
            {**WHOLE, "clip_range_vf": 0.01, "clip_range": 0.01, "max_grad_norm": 99},
        ),
        (
            "PPO",
            "Pendulum-v1",
            {**WHOLE, "use_sde": True, "ent_coef": 0.05, "normalize_advantage": False},
        ),
        ("PPO", "CartPole-v1", {**WHOLE, "target_kl": 1e-3, "learning_rate": 3e-3}),
        (
            "PPO",
            "CartPole-v1",
            {
                **WHOLE,
                "policy_kwargs": {
                    "activation_fn": torch.nn.GELU,
                    "optimizer_class": torch.optim.AdamW,
                    "optimizer_kwargs": {"weight_decay": 0.5, "eps": 1e-5},
                },
            },
        ),
        ("A2C", "CartPole-v1", {}),
        (
            "A2C",
            "Pendulum-v1",
            {"normalize_advantage": True, "gae_lambda": 0.9, "use_rms_prop": False},
        ),
        (
            "A2C",
            "CartPole-v1",
            {"policy_kwargs": {"optimizer_class": RMSpropTFLike}, "learning_rate": 0.1},
        ),
    ],
)
def test_an_update_matches(algorithm, env, settings):
    ours, theirs = (
        getattr(library, algorithm)(
            "MlpPolicy", gym.make(env, max_episode_steps=15), n_steps=64, seed=0, **settings
        )
        for library in (rw, sb3)
    )
    before = as_torch(ours)
    theirs.policy.load_state_dict(before)
    (row,) = logged(ours, 64).rows
    rollout = ours.last_rollout()
    assert rollout.truncated.any()
    train_on(theirs, rollout)

    wanted = theirs.policy.state_dict()
    for name, found in as_torch(ours).items():
        moved = (wanted[name] - before[name]).norm()
        assert (found - wanted[name]).norm() < 0.01 * moved, name
    their_log = theirs.logger.name_to_value
    assert their_log.keys() <= row.keys()
    for key in ("value_loss", "entropy_loss", "n_updates"):
        assert row[f"train/{key}"] == pytest.approx(their_log[f"train/{key}"], rel=1e-3)
    if "target_kl" in settings:
        assert row["train/n_updates"] < WHOLE["n_epochs"]


class Replayed(gym.Env):
    """Shows the steps of one environment again, and requires the same actions."""

    def __init__(self, model, steps):
        self.observation_space, self.action_space = model.observation_space, model.action_space
        self.steps = steps

    def reset(self, *, seed=None, options=None):
        return self.steps[0].observation if self.steps else self.observation_space.sample(), {}

    def step(self, action):
        step = self.steps.pop(0)
        assert action == step.action
        return step.next_observation, float(step.reward), step.terminated, step.truncated, {}


@pytest.mark.parametrize(
    "memory",
    [
        {"n_lstm_layers": 2},
        {"enable_critic_lstm": False},
        {"enable_critic_lstm": False, "shared_lstm": True},
    ],
)
def test_recurrent_updates_match_sb3_contribs(memory, monkeypatch):
    """Its own collector sees our steps. The second rollout starts within an episode."""
    settings = {"n_steps": 32, "batch_size": 32, "n_epochs": 4, "ent_coef": 0.05, "seed": 0}
    settings |= {"learning_rate": 3e-3, "policy_kwargs": {"lstm_hidden_size": 8, **memory}}
    env = gym.make("CartPole-v1", max_episode_steps=13)
    ours = rw.RecurrentPPO("MlpLstmPolicy", env, **settings)
    before, steps = as_torch(ours), []
    for _ in range(2):
        rollout = ours.learn(32, reset_num_timesteps=False).last_rollout()
        columns = [column[:, 0] for column in rollout[:-1]]
        steps += map(rw.Transition._make, zip(*columns, [{}] * 32, strict=True))
    assert not steps[31].ended
    assert any(step.truncated for step in steps)
    assert any(step.terminated for step in steps)

    theirs = sb3_contrib.RecurrentPPO("MlpLstmPolicy", Replayed(ours, steps), **settings)
    second_biases = theirs.policy.load_state_dict(before, strict=False).missing_keys
    for name in second_biases:  # PyTorch's cell adds two biases, where ours has one
        assert "bias_hh" in name
        theirs.policy.get_parameter(name).requires_grad_(False).zero_()
    monkeypatch.setattr(
        CategoricalDistribution, "sample", lambda _: torch.tensor([steps[0].action])
    )
    monkeypatch.setattr(np.random, "randint", lambda _: 0)  # or it cuts the sequence at random
    theirs.learn(64)

    wanted = theirs.policy.state_dict()
    for name, found in as_torch(ours).items():
        assert (found - wanted[name]).norm() < 0.01 * (wanted[name] - before[name]).norm(), name
