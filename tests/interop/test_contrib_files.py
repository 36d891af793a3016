"""Agents that sb3-contrib itself trained and saved: they act, and train on, as its own do."""

import gymnasium as gym
import jax
import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.logger import Logger

import rollwright as rw
from tests.instruments import logged
from tests.interop.test_sb3_files import THREE, TORQUES, VECTOR, Anything, Same, batch_of
from tests.learners.test_against_sb3 import train_on

BITS = spaces.MultiBinary(4)
_SIZES = {
    "ARS": {"n_delta": 2},
    **{name: {"n_steps": 4, "batch_size": 4} for name in ("TRPO", "MaskablePPO", "RecurrentPPO")},
}


def saved(algorithm, env, policy="MlpPolicy", steps=0, **settings):
    """Their agent, with weights that are far from their start, in theirs.zip."""
    hidden = {} if policy == "LinearPolicy" else {"net_arch": [7, 5]}
    settings["policy_kwargs"] = hidden | settings.get("policy_kwargs", {})
    small = _SIZES.get(algorithm, {"buffer_size": 20, "batch_size": 4})
    model = getattr(sb3_contrib, algorithm)(policy, env, seed=0, **small | settings)
    with torch.no_grad():
        for tensor in model.policy.parameters():
            tensor.add_(torch.randn_like(tensor) / tensor[0].numel() ** 0.5 * (tensor.ndim > 1))
    model.set_logger(Logger(None, []))
    if steps:
        model.learn(steps)
    model.save("theirs")
    return model


def assert_same_step(before, ours, theirs):
    """Every array has moved as theirs has, to a hundredth of its step."""
    found, wanted = ours.get_parameters(), theirs.get_parameters()
    assert any((wanted[name] != array).any() for name, array in before.items())
    for name, array in before.items():
        step = np.linalg.norm(wanted[name] - array)
        assert np.linalg.norm(found[name] - wanted[name]) <= 0.01 * step + 1e-6, name


@pytest.mark.parametrize(
    ("algorithm", "policy", "observations", "actions", "options"),
    [
        ("TQC", "Mlp", VECTOR, TORQUES, {"n_critics": 3, "n_quantiles": 4}),
        ("QRDQN", "Mlp", VECTOR, THREE, {}),
        ("CrossQ", "Mlp", BITS, TORQUES, {"renorm_warmup_steps": 1}),
        ("CrossQ", "Mlp", VECTOR, TORQUES, {"batch_norm": False}),
        ("TRPO", "Mlp", VECTOR, spaces.MultiDiscrete([3, 2]), {}),
        ("ARS", "Mlp", VECTOR, TORQUES, {}),
        ("ARS", "Linear", BITS, THREE, {}),
        ("ARS", "Linear", VECTOR, TORQUES, {"with_bias": True}),
    ],
)
def test_an_imported_agent_acts_as_theirs_does(algorithm, policy, observations, actions, options):
    env = Anything(observations, actions)
    early = {"learning_starts": 0, "steps": 7} if algorithm == "CrossQ" else {}
    theirs = saved(algorithm, env, f"{policy}Policy", policy_kwargs=options, **early)
    ours = getattr(rw, algorithm).load("theirs", env, normalize=False)
    assert ours.get_learner().policy == f"{policy}Policy"
    seen = batch_of(observations)
    wanted = theirs.predict(seen, deterministic=True)[0]
    np.testing.assert_allclose(ours.predict(seen, deterministic=True)[0], wanted, atol=1e-4)
    assert len(np.unique(wanted, axis=0)) > 1


def test_a_maskable_agent_obeys_masks_as_theirs_does():
    env = ActionMasker(Anything(VECTOR, THREE), lambda _: np.array([True, False, True]))
    theirs, seen = saved("MaskablePPO", env, steps=4), batch_of(VECTOR)
    masks = np.arange(3) != theirs.predict(seen, deterministic=True)[0][:, None]
    found, wanted = (
        each.predict(seen, deterministic=True, action_masks=masks)[0]
        for each in (rw.MaskablePPO.load("theirs", env), theirs)
    )
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("memory", [{"n_lstm_layers": 2}, {"enable_critic_lstm": False}])
def test_a_recurrent_agent_remembers_as_theirs_does(memory):
    options = {"lstm_hidden_size": 6, **memory}
    theirs = saved("RecurrentPPO", Anything(), "MlpLstmPolicy", 4, policy_kwargs=options)
    ours, states = rw.load("theirs", Anything()), [None, None]
    for seen in batch_of(VECTOR, 4):
        (found, states[0]), (wanted, states[1]) = (
            each.predict(seen, state, deterministic=True)
            for each, state in zip((ours, theirs), states, strict=True)
        )
        np.testing.assert_allclose(found, wanted, atol=1e-4)
    assert not np.allclose(found, ours.predict(seen, deterministic=True)[0], atol=1e-3)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("TQC", {"top_quantiles_to_drop_per_net": 3, "policy_kwargs": {"n_quantiles": 7}}),
        ("QRDQN", {"target_update_interval": 3, "policy_kwargs": {"n_quantiles": 5}}),
        ("CrossQ", {"policy_delay": 2, "policy_kwargs": {"renorm_warmup_steps": 16}}),
    ],
)
def test_replay_updates_give_their_weights(algorithm, settings, monkeypatch):
    """On batches of different rows, which both libraries draw in the same order."""
    monkeypatch.setattr(jax.random, "normal", lambda key, shape, dtype: np.full(shape, 0.7, dtype))
    monkeypatch.setattr(torch.Tensor, "normal_", lambda self, mean=0, std=1: self.fill_(0.7 * std))
    monkeypatch.setattr(torch, "randn_like", torch.rand_like)
    env = Anything(VECTOR, THREE if algorithm == "QRDQN" else TORQUES)
    common = {"learning_starts": 4, "train_freq": 1, "learning_rate": 0.01, "gradient_steps": 3}
    theirs = saved(algorithm, env, steps=9, **common | settings)

    class FirstRows(rw.replay.Sampler):
        def draw(self, state, size, count, key):
            return jax.numpy.arange(count), jax.numpy.ones(count)

    ours = rw.load("theirs", env, train_freq=1, normalize=False, replay=FirstRows())
    before, buffer = ours.get_parameters(), theirs.replay_buffer
    rows = buffer._get_samples(np.arange(4))
    action = rows.actions.numpy()
    action = action[:, 0] if algorithm == "QRDQN" else theirs.policy.unscale_action(action)
    fields = (
        rows.observations,
        action,
        rows.rewards[:, 0],
        rows.next_observations,
        np.zeros(4, bool),
    )
    ours.replay_buffer.add(*map(np.asarray, fields))
    ours.train(4)

    buffer.sample = lambda *_, **__: rows
    theirs.train(gradient_steps=4, batch_size=4)
    theirs.save("theirs")
    assert_same_step(before, ours, rw.load("theirs", env, train_freq=1, normalize=False))


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_a_trpo_update_gives_their_weights(env_id, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)  # their search starts from noise
    env = gym.make(env_id, max_episode_steps=15)
    theirs = saved("TRPO", env, steps=64, n_steps=64, batch_size=64, cg_max_steps=5)
    ours = rw.load("theirs", env)
    before, (row,) = ours.get_parameters(), logged(ours, 64).rows
    theirs.rollout_buffer.reset()
    train_on(theirs, ours.last_rollout())
    theirs.save("theirs")
    assert_same_step(before, ours, rw.load("theirs", env))
    assert row["train/is_line_search_success"] == 1
    for key in ("policy_objective", "kl_divergence_loss", "value_loss"):
        wanted = theirs.logger.name_to_value[f"train/{key}"]
        assert row[f"train/{key}"] == pytest.approx(wanted, rel=1e-2)


def test_an_ars_generation_takes_their_step(monkeypatch):
    """With the same directions, in a game that has no chance."""
    env, sizes = Same(VECTOR, TORQUES), {"n_delta": 3, "n_top": 2, "n_eval_episodes": 2}
    env.step = lambda action: (np.ones(3, np.float32), -float(action @ action), False, True, {})
    theirs = saved("ARS", env, "LinearPolicy", alive_bonus_offset=1, delta_std=0.3, **sizes)
    theirs.weights = torch.nn.utils.parameters_to_vector(theirs.policy.parameters()).detach()
    ours = rw.load("theirs", env)
    directions = np.array(ours.networks.directions).reshape(3, 3, 2).swapaxes(1, 2).reshape(3, 6)
    monkeypatch.setattr(torch, "normal", lambda **_: torch.tensor(directions))
    start = np.array(ours.networks.actor.layers.output.weight)
    found = ours.learn(12).networks.actor.layers.output.weight
    wanted = theirs.learn(12).policy.action_net[0].weight.detach().numpy().T
    np.testing.assert_allclose(found - start, wanted - start, rtol=1e-3, atol=1e-6)
    assert abs(wanted - start).max() > 1e-3


@pytest.mark.parametrize("algorithm", ["TQC", "QRDQN", "CrossQ", "TRPO", "ARS"])
def test_defaults_and_sizes_are_theirs(algorithm):
    env = "CartPole-v1" if algorithm == "QRDQN" else "Pendulum-v1"
    ours, theirs = (getattr(library, algorithm)("MlpPolicy", env) for library in (rw, sb3_contrib))
    theirs.save("theirs")
    imported = rw.load("theirs", normalize=False)
    found, wanted = (each.get_learner().values() for each in (ours, imported))
    for name in ("policy_kwargs", "target_entropy", "n_top"):  # theirs are spelt out
        found.pop(name, None)
    assert found.items() <= wanted.items()
    np.testing.assert_equal(*(jax.tree.map(np.shape, e.get_parameters()) for e in (ours, imported)))
