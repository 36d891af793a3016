"""Files in the form of RL Zoo's. `benchmarks/zoo.py` checks the real ones."""

import warnings
from collections import OrderedDict
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

import rollwright as rw
from rollwright.envs import registry
from rollwright.envs.base import LIFE_LOST
from rollwright.experiments import runs, trust
from rollwright.experiments.config import Config
from rollwright.experiments.reports.report import compare
from rollwright.experiments.trained import environment

ROWS = """\
default:
  n_timesteps: !!float 3e3
atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper:
        terminal_on_life_loss: False
  frame_stack: 2
  policy: 'CnnPolicy'
  n_timesteps: 5000
Pendulum-v1: &shared
  n_timesteps: !!float 2e3
  n_envs: 3
  normalize: "{'norm_obs': False, 'norm_reward': True}"
  learning_rate: lin_2e-3
  policy_kwargs: "dict(log_std_init=-1.5,
                       activation_fn=nn.GELU, optimizer_class=RMSpropTFLike,
                       net_arch=dict(pi=[8], vf=[4, 4]),
                       )"
Reacher-v2:
  <<: *shared
  n_envs: 5
Maze-v0:
  env_wrapper: mazes.Flatten
"""


def resolve(text, env="Pendulum-v1", algorithm="ppo", **flags):
    Path("zoo.yml").write_text(text)
    return Config.resolve(algorithm, env, flags, Path("zoo.yml"))


def row(*lines):
    return "Pendulum-v1:\n  n_timesteps: 10\n" + "".join(f"  {line}\n" for line in lines)


def test_a_row_sets_the_agent_over_sb3s_defaults_and_not_the_preset():
    config = resolve(ROWS, gamma=0.5)
    model = runs.build(config)
    assert (config.run.steps, model.n_envs, model.gamma, model.n_steps) == (2000, 3, 0.5, 2048)
    assert (model.learning_rate(0.25), model.use_sde) == (5e-4, False)
    assert (model.normalize.norm_obs, model.normalize.norm_reward) == (False, True)
    assert model.policy_kwargs == {
        "log_std_init": -1.5,
        "activation_fn": "gelu",
        "optimizer_class": "rmsprop_tf_like",
        "net_arch": {"shared": (), "pi": (8,), "vf": (4, 4)},
    }
    Path("saved.yaml").write_text(config.to_yaml())
    assert Config.load(Path("saved.yaml")) == config


@pytest.mark.parametrize(
    ("env", "steps", "notice"),
    [
        ("Pendulum-v1", 2000, None),
        ("Breakout-v4", 5000, None),
        ("Reacher-v5", 2000, "line 19: Reacher-v5 has no row of its own, so it takes Reacher-v2."),
        ("Acrobot-v1", 3000, "line 1: Acrobot-v1 has no row of its own, so it takes default."),
    ],
)
def test_the_row_is_chosen_by_the_environment(env, steps, notice):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        assert resolve(ROWS, env).run.steps == steps
    said = [str(each.message) for each in caught if "zoo.yml" in str(each.message)]
    assert said == ([f"zoo.yml, {notice}"] if notice else [])


def test_a_row_may_stand_alone():
    config = resolve("n_timesteps: 1e3\npolicy_kwargs: dict(n_critics=3)\n", algorithm="sac")
    assert (config.run.steps, config.settings["policy_kwargs"].n_critics) == (1000, 3)


def test_noise_and_hindsight():
    noisy = row("noise_type: ornstein-uhlenbeck", "noise_std: 0.4")
    noise = resolve(noisy, algorithm="td3").settings["action_noise"]
    assert noise == rw.noise.OrnsteinUhlenbeckActionNoise(sigma=0.4)
    her = "n_timesteps: 9\nreplay_buffer_class: HerReplayBuffer\n"
    her += "replay_buffer_kwargs: dict(n_sampled_goal=2, goal_selection_strategy='final')\n"
    model = runs.build(resolve(her, "rollwright/BitFlipping-v0", "dqn"))
    wanted = rw.replay.Hindsight(n_sampled_goal=2, goal_selection_strategy="final")
    assert model.replay.hindsight == wanted


@pytest.mark.parametrize(("option", "counted"), [("False", False), ("True", True)])
def test_the_atari_wrapper_becomes_the_classic_protocol(option, counted):
    options = resolve(ROWS.replace("loss: False", f"loss: {option}"), "ALE/Breakout-v5").settings
    assert options["env_kwargs"]["protocol"] == "classic"
    env = registry.make(registry.find_spec("ALE/Breakout-v5"), **options["env_kwargs"])
    observation, info = env.reset(seed=0)
    while info["lives"] == 5:
        info = env.step(2)[-1]
    assert (observation.shape, LIFE_LOST in info) == ((2, 84, 84), counted)


def test_a_game_without_the_wrapper_is_bare():
    config = resolve("atari: {n_timesteps: 9}", "PongNoFrameskip-v4")
    assert config.settings["env_kwargs"] == {"protocol": None}


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("CartPole-v1", {}),
        ("rollwright/Catch-v0", {"channels_first": True}),
        ("rollwright/Catch-v0", {"channels_first": False}),
    ],
)
def test_frames_are_stacked_as_sb3_stacks_them(env, options):
    text = f"n_timesteps: 9\nframe_stack: 3\nenv_kwargs: {options}"
    ours = rw.make_vec_env(env, seed=1, env_kwargs=resolve(text, env).settings["env_kwargs"])
    theirs = VecFrameStack(DummyVecEnv([lambda: gym.make(env, **options)]), 3)
    theirs.seed(1)
    assert ours.observation_space.shape == theirs.observation_space.shape
    np.testing.assert_array_equal(ours.reset(), theirs.reset())
    for _ in range(3):
        np.testing.assert_array_equal(ours.step([1])[0], theirs.step([1])[0])


def test_an_environment_with_its_own_frame_stack_gets_the_argument():
    def make(frame_stack):
        return gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), frame_stack)

    env = registry.make(gym.envs.registration.EnvSpec("Stacking-v0", make), frame_stack=2)
    del gym.registry["Stacking-v0"]
    assert env.observation_space.shape == (2, 4)


@pytest.mark.parametrize(
    ("name", "hidden"),
    [
        ("CartPole-v1", [1, 3]),
        ("Pendulum-v1", [2]),
        ("MountainCar-v0", [1]),
        ("MountainCarContinuous-v0", [1]),
    ],
)
def test_a_novel_task_hides_the_velocities_alone(name, hidden):
    masked, plain = (rw.make_vec_env(each, seed=0) for each in (name.replace("-", "NoVel-"), name))
    assert masked._batch.backend == "compiled"
    action = np.ones((1, *plain.action_space.shape), plain.action_space.dtype)
    masked.reset(), plain.reset()
    wanted = plain.step(action)[0].copy()
    assert wanted.all()
    wanted[:, hidden] = 0
    np.testing.assert_allclose(masked.step(action)[0], wanted, rtol=1e-6)
    assert masked.get_attr("max_episode_steps") == plain.get_attr("_max_episode_steps")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (row("env_wrapper: [{a.B: {x: 1}}, c.D]"), "line 3: Cannot import a:B: there is no module"),
        (row("vec_env_wrapper: os.system"), "line 3: os:system is in Python's own library"),
        (row("callback: [Mine]"), "line 3: Give Mine with its module"),
        (row("env_wrapper: [{a.B: null, x: 1}]"), "line 3: x stands beside a.B. Indent"),
        (row("env_wrapper: [{a.B: {name: x}}]"), "line 3: a.B cannot be given an argument called"),
        (row("env_wrapper: [{a.B: 3}]"), "line 3: The arguments of a.B must be a dictionary"),
        (row("env_wrapper: rl_zoo3.wrappers.FrameSkip"), "line 3: .* Run pip install rl-zoo3"),
        (row("policy_kwargs: dict(features_extractor_class=Net)"), "line 3: Give Net with its"),
        (row("callback: rl_zoo3.callbacks.ParallelTrainCallback"), "line 3: Leave out rl_zoo3"),
        (row("env_wrapper: 3"), "line 3: env_wrapper must be a class's dotted name"),
        (row("policy_kwargs: dict(net_arch=open('made', 'w'))"), r"line 3: open\(.* is code"),
        (row("policy_kwargs: dict(activation_fn=mine.ReLU)"), "line 3: Cannot import mine:ReLU"),
        (row("policy_kwargs: dict(**{})"), "line 3: dict.* is code"),
        (row("policy_kwargs: dict(net_arch=[1]"), "line 3: Cannot read"),
        (row("policy_kwargs: dict(a=1, a=2)"), "line 3: a is given twice"),
        (row("policy_kwargs: dict(net_arc=[1])"), "line 3: Unknown policy_kwargs key 'net_arc'"),
        pytest.param(row(f"normalize: '{'-' * 9000}1'"), "line 3: Cannot read", id="deep"),
        (row("normalize: dict(epsilon=1)"), "line 3: Unknown normalize key 'epsilon'"),
        (row("noise_std: 0.1"), "line 3: noise_std needs noise_type"),
        (row("noise_type: normal"), "line 3: noise_type needs noise_std"),
        (row("noise_type: pink", "noise_std: 1"), "line 3: Unknown action noise 'pink'"),
        (row("noise_type: normal", "noise_std: x"), "line 4: noise_std must be a number"),
        (row("frame_stack: 0"), "line 3: frame_stack must be a whole number"),
        (row("steps: 5"), "line 2: Give one of n_timesteps and steps"),
        (row("replay_buffer_class: Mine"), "line 3: replay_buffer_class must be HerReplayBuffer"),
        (row("n_epochs: 3"), "line 3: Unknown setting 'n_epochs'"),
        ("A-v0: &a\n  gama: 1\nPendulum-v1:\n  <<: *a\n", "line 2: Unknown setting 'gama'"),
        ("A-v0: {}\n", "zoo.yml has no row for Pendulum-v1, and none called default"),
        ("A-v0: {}\nPendulum-v1:\n", "line 2: Pendulum-v1 must hold lines"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_line(text, message):
    with pytest.raises(rw.RollwrightError, match=message):
        resolve(text, algorithm="td3")
    assert not Path("made").exists()


@pytest.mark.parametrize(
    "change", ["noop_max: 0", "noop_max: 30\n    - gymnasium.wrappers.RecordEpisodeStatistics"]
)
def test_an_atari_wrapper_that_is_unusual_or_not_alone_wraps_the_bare_game(change):
    config = resolve(ROWS.replace("terminal_on_life_loss: False", change), "ALE/Pong-v5")
    env = environment(config)(**config.settings["env_kwargs"])
    assert (config.settings["env_kwargs"], env.reset().shape) == (
        {"protocol": None},
        (1, 84, 84, 2),
    )


def save_as_zoo(folder, settings, **arguments):
    """With the calls by which Zoo saves them."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    usual = {"algo": "ppo", "env": "Pendulum-v0", "env_kwargs": None, "n_timesteps": -1, "seed": 7}
    usual |= {"eval_freq": 25, "save_freq": -1, "trained_agent": "", "log_folder": "logs"}
    for name, values in (
        ("config", {"n_timesteps": 256.0} | settings),
        ("args", usual | arguments),
    ):
        Path(folder, f"{name}.yml").write_text(yaml.dump(OrderedDict(sorted(values.items()))))


def saved(name):
    with trust.granted(True):
        return Config.resolve("ppo", "Pendulum-v1", {}, Path(name))


def test_the_files_that_zoo_saves_beside_an_agent_are_configs():
    networks = {"activation_fn": torch.nn.ReLU, "net_arch": (8, 4)}
    settings = {"n_steps": 16, "policy_kwargs": networks, "env_kwargs": {"g": 1, "h": 2}}
    save_as_zoo(".", settings, n_timesteps=99, env_kwargs={"g": 3})
    alone, whole = saved("config.yml"), saved("args.yml")
    for config in (alone, whole):
        assert (config.settings["n_steps"], config.settings["gamma"]) == (16, 0.99)
        assert config.settings["policy_kwargs"].activation_fn == "relu"
        assert config.settings["policy_kwargs"].net_arch["pi"] == (8, 4)
    assert (alone.run.steps, alone.settings["seed"]) == (256, 0)
    assert (whole.run.steps, whole.settings["seed"], whole.run.eval_every) == (99, 7, 25)
    assert whole.settings["env_kwargs"] == {"g": 3, "h": 2}


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"gama": 1}, {}, "config.yml, line 2: Unknown setting 'gama'"),
        ({"env_wrapper": [Path]}, {}, "line 2: pathlib.*Path is in Python's own library"),
        ({"gamma": Path("a")}, {}, "line 3: !!python/object/apply:pathlib.* is not plain data"),
        ({}, {"algo": "sac"}, "args.yml, line 2: algo is sac, but the command says ppo"),
        ({}, {"env": "Ant-v3"}, "args.yml, line 4: env is Ant-v3"),
        ({}, {"trained_agent": "a.zip"}, "trained_agent cannot be honoured"),
    ],
)
def test_a_saved_file_that_cannot_be_honoured_is_refused(settings, arguments, message):
    save_as_zoo(".", settings, **arguments)
    with pytest.raises(rw.RollwrightError, match=message):
        saved("args.yml")


def test_a_report_tells_zoos_runs_apart_by_their_saved_settings():
    for number, gamma in enumerate((0.9, 0.9, 0.5), 1):
        folder = f"logs/ppo/Pendulum-v0_{number}"
        save_as_zoo(f"{folder}/Pendulum-v0", {"gamma": gamma}, seed=number)
        np.savez(f"{folder}/evaluations.npz", timesteps=[25], results=[[number]])
    found = {(e.env, e.variant): e.scores.tolist() for e in compare(["logs"]).everything}
    names = "ppo (log) gamma=0.9", "ppo (log) gamma=0.5"
    assert found == {("Pendulum-v0", names[0]): [1, 2], ("Pendulum-v0", names[1]): [3]}


@pytest.mark.parametrize(("episodes", "steps", "wanted"), [(1, -1, "[1, episode]"), (-1, 8, 8)])
def test_old_saved_files_count_episodes_under_another_name(episodes, steps, wanted):
    old = row(f"n_episodes_rollout: {episodes}", f"train_freq: {steps}")
    assert resolve(old, algorithm="td3") == resolve(row(f"train_freq: {wanted}"), algorithm="td3")
