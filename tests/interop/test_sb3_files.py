"""Agents that SB3 itself trained and saved."""

import base64
import io
import json
import pickle
import zipfile
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common import noise
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

import rollwright as rw
from rollwright.cli.main import main
from rollwright.storage.trees import portable, to_named

VECTOR = spaces.Box(-2, 2, (3,))
TORQUES = spaces.Box(np.float32([0, -4]), np.float32([1, 3]))
THREE = spaces.Discrete(3)
IMAGE = spaces.Box(0, 255, (52, 44, 3), np.uint8)
MIXED = [
    ("z", spaces.MultiBinary(3)),
    ("picture", IMAGE),
    ("a", spaces.MultiDiscrete([2, 3])),
    ("grid", spaces.Box(-1, 1, (2, 2))),
    ("d", THREE),
]
NARROW = {"features_extractor_kwargs": {"features_dim": 6}}


class Anything(gym.Env):
    def __init__(self, observations=VECTOR, actions=TORQUES):
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(0)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(np.sum(action)), False, False, {}


class Same(Anything):
    """Always the same step, so that it cannot matter which rows are sampled."""

    def reset(self, *, seed=None, options=None):
        return super().reset()[0], {}

    def step(self, action):
        return self.observation_space.sample(), 3.0, False, True, {}


def saved(algorithm, env, policy="MlpPolicy", steps=0, **settings):
    """SB3's agent, with weights that are far from their start, in theirs.zip."""
    small = {"n_steps": 4} if algorithm in ("PPO", "A2C") else {"buffer_size": 20}
    small |= {"batch_size": 4} if algorithm != "A2C" else {}
    settings["policy_kwargs"] = {"net_arch": [7, 5], **settings.get("policy_kwargs", {})}
    model = getattr(sb3, algorithm)(policy, env, seed=0, **small | settings)
    with torch.no_grad():
        for tensor in model.policy.parameters():
            tensor.add_(torch.randn_like(tensor) / tensor[0].numel() ** 0.5 * (tensor.ndim > 1))
    model.set_logger(Logger(None, []))
    if steps:
        model.learn(steps)
    model.save("theirs")
    return model


def batch_of(space, count=24):
    space.seed(1)
    return jax.tree.map(lambda *rows: np.stack(rows), *(space.sample() for _ in range(count)))


def rewritten(member, change):
    with zipfile.ZipFile("theirs.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile("theirs.zip", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, change(content) if name == member else content)


def torch_file(contents):
    torch.save(contents, file := io.BytesIO())
    return file.getvalue()


def with_weights(**changes):
    def change(content):
        return torch_file(torch.load(io.BytesIO(content), weights_only=True) | changes)

    rewritten("policy.pth", change)


@pytest.mark.parametrize(
    ("algorithm", "policy", "observations", "actions", "use_sde", "options"),
    [
        ("PPO", "Mlp", VECTOR, THREE, False, {"net_arch": {"pi": [], "vf": [3]}}),
        ("PPO", "Mlp", VECTOR, TORQUES, True, {"activation_fn": nn.Mish, "full_std": False}),
        ("PPO", "Cnn", IMAGE, TORQUES, False, {**NARROW, "share_features_extractor": False}),
        ("A2C", "Mlp", spaces.MultiBinary(5), spaces.MultiBinary(4), False, {}),
        ("A2C", "Mlp", spaces.Box(0, 255, (5, 4, 2), np.uint8), TORQUES, False, {}),
        ("A2C", "MultiInput", spaces.Dict(MIXED), spaces.MultiDiscrete([3, 2]), False, {}),
        ("DQN", "Mlp", spaces.Discrete(30), spaces.Discrete(40), False, {"net_arch": [16, 17, 18]}),
        ("DQN", "Cnn", spaces.Box(0, 255, (2, 44, 52), np.uint8), THREE, False, {"net_arch": []}),
        ("SAC", "Mlp", VECTOR, TORQUES, False, {"n_critics": 3, "activation_fn": nn.ELU}),
        ("SAC", "Cnn", IMAGE, TORQUES, True, {**NARROW, "share_features_extractor": True}),
        ("TD3", "MultiInput", spaces.Dict(MIXED[::2]), TORQUES, False, {}),
        ("DDPG", "Mlp", VECTOR, TORQUES, False, {"net_arch": {"pi": [4], "qf": [5, 6]}}),
    ],
)
def test_an_imported_agent_acts_and_judges_as_sb3s_does(
    algorithm, policy, observations, actions, use_sde, options
):
    settings = {"policy_kwargs": options, **({"use_sde": True} if use_sde else {})}
    theirs = saved(algorithm, Anything(observations, actions), f"{policy}Policy", **settings)
    if policy == "MultiInput":  # a Dict is the same space in any order
        observations = spaces.Dict(list(observations.items())[::-1])
    ours = rw.load("theirs", Anything(observations, actions))
    assert (type(ours).__name__, ours.get_learner().policy) == (algorithm, f"{policy}Policy")
    seen = batch_of(observations)
    wanted = theirs.predict(seen, deterministic=True)[0]
    np.testing.assert_allclose(ours.predict(seen, deterministic=True)[0], wanted, atol=1e-4)
    assert len(np.unique(wanted, axis=0)) > 1

    tensor, unit = theirs.policy.obs_to_tensor(seen)[0], np.full((24, 2), 0.3, np.float32)
    if algorithm in ("PPO", "A2C"):
        judged = theirs.policy.evaluate_actions(tensor, torch.tensor(wanted).float())
        for own, expected in zip(ours.policy.evaluate_actions(seen, wanted), judged, strict=True):
            np.testing.assert_allclose(own, expected.detach(), 1e-4, 1e-4, strict=True)
        return
    if algorithm == "DQN":
        judged, judge = theirs.q_net_target(tensor), lambda net: net.target(seen)
    else:
        judged = torch.stack(theirs.critic_target(tensor, torch.tensor(unit)))[..., 0]
        judge = lambda net: net.target_q(seen, unit)  # noqa: E731
    np.testing.assert_allclose(jax.jit(judge)(ours.networks), judged.detach(), 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("algorithm", "policy", "settings"),
    [
        (
            "DQN",
            "MlpPolicy",
            {"target_update_interval": 3, "policy_kwargs": {"net_arch": [200] * 2}},
        ),
        ("TD3", "MlpPolicy", {"target_policy_noise": 0}),
        ("SAC", "MlpPolicy", {}),
    ],
)
def test_off_policy_training_goes_on_as_in_sb3(algorithm, policy, settings, monkeypatch):
    """With the optimisers' moments: from fresh ones, the steps would be quite different."""
    monkeypatch.setattr(jax.random, "normal", lambda key, shape, dtype: np.full(shape, 0.7, dtype))
    monkeypatch.setattr(torch.Tensor, "normal_", lambda self, mean=0, std=1: self.fill_(0.7 * std))
    monkeypatch.setattr(torch, "randn_like", torch.rand_like)
    env = Same(VECTOR, THREE if algorithm == "DQN" else TORQUES)
    common = {"learning_starts": 0, "train_freq": 1, "learning_rate": 0.01, "gradient_steps": 3}
    theirs = saved(algorithm, env, policy, steps=5, **common | settings)
    # One row refills the replay for a batch of one, which is as good as four copies of that row.
    ours = rw.load("theirs", env, train_freq=1, batch_size=1, normalize=False)
    before = ours.get_parameters()
    row = ours.learn(1, reset_num_timesteps=False).replay_buffer.transitions()
    assert ours.num_timesteps == 6

    action = row.action if algorithm == "DQN" else theirs.policy.scale_action(row.action)
    theirs.replay_buffer.reset()
    timeout = [{"TimeLimit.truncated": True}]
    theirs.replay_buffer.add(row.observation, row.next_observation, action, 3, True, timeout)
    theirs._on_step()
    theirs.train(gradient_steps=3, batch_size=4)
    theirs.save("theirs")
    assert_moved_alike(before, ours, rw.load("theirs", env, normalize=False))


def assert_moved_alike(before, ours, theirs):
    start, found, wanted = (
        np.concatenate([array.ravel() for array in each.values()])
        for each in (before, ours.get_parameters(), theirs.get_parameters())
    )
    assert np.linalg.norm(found - wanted) < 0.01 * np.linalg.norm(wanted - start)


@pytest.mark.parametrize(
    ("algorithm", "shared"), [("A2C", True), ("A2C", False), ("SAC", True), ("TD3", True)]
)
def test_moments_find_their_weights_though_an_encoder_has_several_names(algorithm, shared):
    options = {**NARROW, "share_features_extractor": shared}
    early = {} if algorithm == "A2C" else {"learning_starts": 0}
    theirs = saved(algorithm, Anything(IMAGE), "CnnPolicy", 2, policy_kwargs=options, **early)
    ours = to_named(
        portable(rw.load("theirs", Anything(IMAGE), normalize=False)._engine.state.learner)
    )
    if algorithm == "A2C":
        wanted = theirs.policy.optimizer.state[theirs.policy.value_net.weight]["square_avg"]
        vector = ours["nu"]
    else:
        wanted = theirs.critic.optimizer.state[theirs.critic.qf1[-1].weight]["exp_avg"]
        vector = ours.get("critics.mu", ours.get("optimizers.critics.mu"))
    found = vector[-6:-1, None]  # the last layer's bias is last of all
    assert wanted.any()
    np.testing.assert_array_equal(found.T, wanted)


def test_on_policy_training_goes_on_as_in_sb3():
    env = Same(VECTOR, THREE)
    theirs = saved("PPO", env, steps=8, normalize_advantage=False)
    ours = rw.PPO.load("theirs", env)
    before = ours.get_parameters()
    actions = iter(ours.learn(4)._engine.attached.last_rollout().action)

    def act_as_ours_did(observation):
        action = torch.tensor(next(actions)).long()
        return action, *theirs.policy.evaluate_actions(observation, action)[:2]

    theirs.policy.forward = act_as_ours_did
    theirs.learn(4).save("theirs")
    assert_moved_alike(before, ours, rw.load("theirs", env))


def test_settings_and_counters_come_from_the_text():
    schedule = LinearSchedule(1e-3, 1e-4, 0.5)
    settings = {"gamma": 0.5, "n_epochs": 2, "clip_range_vf": 0.3, "learning_rate": schedule}
    saved("PPO", DummyVecEnv([lambda: gym.make("CartPole-v1")] * 2), steps=9, **settings)
    ours = rw.PPO.load("theirs.zip", "CartPole-v1", ent_coef=0.25)
    assert (ours.gamma, ours.n_epochs, ours.clip_range_vf, ours.ent_coef) == (0.5, 2, 0.3, 0.25)
    assert (ours.num_timesteps, ours.n_envs, ours.backend) == (16, 2, "compiled")
    assert ours.learning_rate(0.8) == pytest.approx(schedule(0.8))


@pytest.mark.parametrize(
    ("theirs", "n_envs", "ours"),
    [
        (noise.NormalActionNoise, 2, rw.noise.NormalActionNoise([0, 1], [0.5, 2])),
        (noise.NormalActionNoise, 1, rw.noise.NormalActionNoise([0, 1], [0.5, 2])),
        (
            noise.OrnsteinUhlenbeckActionNoise,
            1,
            rw.noise.OrnsteinUhlenbeckActionNoise([0, 1], [0.5, 2]),
        ),
        (noise.OrnsteinUhlenbeckActionNoise, 2, None),  # its printed form lacks theta
    ],
)
def test_action_noise_comes_from_the_text(theirs, n_envs, ours):
    action_noise = theirs(np.array([0.0, 1]), np.array([0.5, 2]))
    saved("TD3", DummyVecEnv([Anything] * n_envs), steps=1, action_noise=action_noise)
    assert getattr(rw.load("theirs", normalize=False), "action_noise", None) == ours


def test_hindsight_comes_from_the_text():
    strategy = sb3.her.GoalSelectionStrategy.FINAL
    her = {"replay_buffer_class": sb3.HerReplayBuffer}
    her["replay_buffer_kwargs"] = {"goal_selection_strategy": strategy, "n_sampled_goal": 2}
    saved("DQN", gym.make("rollwright/BitFlipping-v0"), "MultiInputPolicy", **her)
    hindsight = rw.load("theirs", "rollwright/BitFlipping-v0").replay.hindsight
    assert hindsight == rw.replay.Hindsight(goal_selection_strategy="final", n_sampled_goal=2)


def test_what_was_only_pickled_is_asked_for_even_after_saving():
    theirs = saved("SAC", Anything(), learning_rate=lambda remaining: remaining / 100)
    rw.SAC.load("theirs").save("ours")
    assert "manifest.json" in zipfile.ZipFile("ours.zip").namelist()
    ours, seen = rw.load("ours", Anything()), batch_of(VECTOR)
    wanted = theirs.predict(seen, deterministic=True)[0]
    np.testing.assert_allclose(ours.predict(seen, deterministic=True)[0], wanted, atol=1e-4)
    with pytest.raises(rw.RollwrightError, match=r"load\(\): learning_rate, train_freq\.$"):
        ours.learn(1)
    ours = rw.load("ours", Anything(), custom_objects={"train_freq": 2})
    with pytest.raises(rw.RollwrightError, match=r"load\(\): learning_rate\.$"):
        ours.learn(1)
    ours.learning_rate = 0.5
    assert (ours.learn(0).learning_rate, ours.train_freq) == (0.5, 2)


@pytest.mark.parametrize("algorithm", ["PPO", "DDPG"])
def test_statistics_come_from_an_argument(algorithm):
    space = spaces.Box(90, 110, (3,))
    wrapper = VecNormalize(DummyVecEnv([lambda: Anything(space)]), clip_obs=1.5, epsilon=3)
    theirs, seen = saved(algorithm, wrapper, steps=8), batch_of(space)
    wanted = theirs.predict(wrapper.normalize_obs(seen), deterministic=True)[0]
    plain = {"obs_rms": vars(wrapper.obs_rms), "clip_obs": 1.5, "epsilon": 3}
    for statistics in (plain, wrapper):
        rw.load("theirs", Anything(space), normalize=statistics).save("ours")
        found = rw.load("ours").predict(seen, deterministic=True)[0]
        np.testing.assert_allclose(found, wanted, atol=1e-4)
    scale = rw.load("ours").get_parameters()["normalizer.returns.variance"]
    assert scale == pytest.approx(wrapper.ret_rms.var + 3)

    found = rw.load("theirs", wrapper).predict(wrapper.normalize_obs(seen), deterministic=True)
    np.testing.assert_allclose(found[0], wanted, atol=1e-4)
    if algorithm == "PPO":
        with pytest.raises(rw.RollwrightError, match="was trained under VecNormalize"):
            rw.load("theirs", Anything(space))
    else:
        with pytest.raises(rw.RollwrightError, match=r"does not show whether.*normalize=False"):
            rw.load("theirs", Anything(space))
    for wrong, message in [
        (True, "normalize must be False, a VecNormalize"),
        ({"obs_rms": {"mean": [0], "var": [1], "count": 1}}, r"the shape \(3,\)"),
        ({"obs_rms": {"mean": [0] * 3}}, "needs numbers under mean, var and count"),
        ({"obs_rm": {}}, "Did you mean 'obs_rms'"),
    ]:
        with pytest.raises(rw.RollwrightError, match=message):
            rw.load("theirs", Anything(space), normalize=wrong)
    with pytest.raises(rw.RollwrightError, match="will normalise for itself"):
        rw.load("theirs", wrapper, normalize=wrapper)


def test_an_off_policy_file_needs_no_word_where_its_spaces_rule_statistics_out(capsys):
    theirs = saved("DQN", Anything(THREE, THREE), steps=4)
    wanted = theirs.predict(np.arange(3), deterministic=True)[0]
    assert (rw.load("theirs").predict(np.arange(3), deterministic=True)[0] == wanted).all()

    saved("DQN", gym.make("CartPole-v1"), steps=4)
    command = ["evaluate", "theirs.zip", "--env", "CartPole-v1", "--episodes", "1", "--json"]
    with pytest.raises(SystemExit):
        main(command)
    assert "--no-normalize" in capsys.readouterr().err
    main([*command, "--no-normalize"])
    wanted = rw.evaluate(rw.load("theirs", normalize=False), "CartPole-v1", 1).mean
    assert json.loads(capsys.readouterr().out)["mean"] == wanted


def test_a_file_from_2020_gives_the_same_agent():
    """Its members are not zips, its optimisers know parameters by address, and names differ."""
    saved("SAC", Anything(), steps=6, learning_starts=2)
    new = rw.load("theirs", normalize=False)
    with zipfile.ZipFile("theirs.zip") as source, zipfile.ZipFile("old.zip", "w") as archive:
        data = json.loads(source.read("data")) | {"train_freq": -1, "n_episodes_rollout": 2}
        del data["_total_timesteps"]
        archive.writestr("data", json.dumps(data | {"tensorboard_log": "their-folder"}))
        for name in (name for name in source.namelist() if name.endswith(".pth")):
            held = torch.load(io.BytesIO(source.read(name)), weights_only=True)
            if "state" in held:
                (group,) = held["param_groups"]
                group.update(params=[-8 * i for i in group["params"]], lr=np.float64(0.1))
                held["state"] = {-8 * index: each for index, each in held["state"].items()}
            held = {k.replace("qf0", "q1_net").replace("qf1", "q2_net"): v for k, v in held.items()}
            torch.save(held, file := io.BytesIO(), _use_new_zipfile_serialization=False)
            archive.writestr(name.replace("pytorch_variables", "tensors"), file.getvalue())
    old = rw.load("old", normalize=False)
    assert (old.num_timesteps, old.train_freq, old.tensorboard_log) == (6, (2, "episode"), None)
    np.testing.assert_equal(old.get_parameters(), new.get_parameters())
    moments = [to_named(portable(each._engine.state.learner)) for each in (old, new)]
    np.testing.assert_equal(*moments)
    assert all(array.any() for name, array in moments[0].items() if name.endswith(".mu"))


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_no_pickle_is_opened():
    def with_traps(content):
        data = json.loads(content)
        for value in (value for value in data.values() if ":serialized:" in str(value)):
            value[":serialized:"] = base64.b64encode(pickle.dumps(Trap())).decode()
        return json.dumps(data)

    saved("PPO", Anything())
    rewritten("data", with_traps)
    rewritten("policy.optimizer.pth", lambda _: torch_file(Trap()))
    with pytest.warns(UserWarning, match="that optimiser starts anew"):
        assert rw.load("theirs").n_steps == 4
    with_weights(log_std=Trap())
    with pytest.raises(rw.RollwrightError, match="holds something other than weights"):
        rw.load("theirs")
    assert not Path("sprung").exists()


def deflated(content):
    with (
        zipfile.ZipFile(io.BytesIO(content)) as old,
        zipfile.ZipFile(file := io.BytesIO(), "w", 8) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name) + bytes(10**6))
    return file.getvalue()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda: with_weights(log_std=torch.zeros(1).expand(10**6, 10**6)),
            "claims to hold 4,000,",
        ),
        (lambda: rewritten("policy.pth", deflated), "policy.pth claims to hold"),
        (lambda: rewritten("policy.pth", lambda content: content[:999]), "is damaged"),
        (lambda: rewritten("data", lambda content: content[:999]), "is damaged"),
        (lambda: with_weights(log_std=torch.full((2,), torch.nan)), "log_std .* is not finite"),
        (lambda: with_weights(log_std=torch.zeros(3)), r"has shape \(3,\), but needs \(2,\)"),
        (lambda: with_weights(**{"value_net.weight": torch.zeros(1, 9)}), "follows 5 features"),
        (lambda: with_weights(extra=torch.zeros(1)), "holds extra, which no standard policy has"),
    ],
)
def test_a_damaged_file_is_refused(damage, message):
    saved("PPO", Anything())
    damage()
    with pytest.raises(rw.RollwrightError, match=message):
        rw.load("theirs")


class Encoder(FlattenExtractor):
    pass


class Tanh(nn.ReLU):
    pass


class Policy(sb3.ppo.MlpPolicy):
    pass


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"policy_kwargs": {"features_extractor_class": Encoder}},
            "a features extractor of its own",
        ),
        ({"policy_kwargs": {"activation_fn": Tanh}}, "activation_fn=.*Tanh.*, which is code"),
        ({"policy_kwargs": {"squash_output": True}, "use_sde": True}, "squash_output"),
        ({"policy": Policy}, "with a standard policy"),
    ],
)
def test_a_policy_with_code_of_its_own_is_refused(settings, message):
    saved("PPO", Anything(), **settings)
    with pytest.raises(rw.RollwrightError, match=message):
        rw.PPO.load("theirs", Anything())


@pytest.mark.parametrize(
    ("kind", "env", "message"),
    [
        (rw.A2C, None, "holds a ppo agent"),
        (rw.PPO, None, "does not spell out this observation space"),
        (rw.PPO, Anything(), r"but SB3's agent has Box\[1001\]"),
        (rw.PPO, Anything(spaces.Box(0, 1, (1001,)), spaces.Box(-4, 3, (2,))), r"low=\[ 0. -4.\]"),
    ],
)
def test_another_algorithm_or_environment_is_refused(kind, env, message):
    saved("PPO", Anything(spaces.Box(0, 1, (1001,))))
    with pytest.raises(rw.RollwrightError, match=message):
        kind.load("theirs", env)


def test_ddpgs_file_is_a_td3s_too_but_not_the_reverse():
    saved("DDPG", Anything())
    assert rw.TD3.load("theirs").policy_delay == 1
    saved("TD3", Anything())
    with pytest.raises(rw.RollwrightError, match="holds a td3 agent"):
        rw.DDPG.load("theirs")
