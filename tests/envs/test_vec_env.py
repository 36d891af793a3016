"""Our `VecEnv` and `make_vec_env`, against SB3's."""

import functools
import importlib.util
import sys

import gymnasium as gym
import numpy as np
import pettingzoo
import pygame
import pytest
from gymnasium import spaces
from stable_baselines3.common import env_util, monitor, vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env.base_vec_env import tile_images

import rollwright as rw
from rollwright.envs.games.joint import joint_of
from rollwright.envs.vec_env import vec_env_of
from tests.instruments import CompiledCounter, Recorder, recorded, samples
from tests.probes import Counter, FewLegal, Strict, Tenth

KINDS = {"host": Counter, "compiled": CompiledCounter}


def test_a_batch_has_one_vec_env():
    ours, theirs = rw.make_vec_env(Counter), vec_env.DummyVecEnv([Counter])
    for given in (ours, theirs):
        assert vec_env_of(rw.Agent(Recorder(n_steps=4), given).training_envs) is given
    batch = rw.Agent(Recorder(n_steps=4), Counter()).training_envs
    assert vec_env_of(batch) is vec_env_of(batch)


def test_an_id_draws_what_sb3s_draws_and_shows_it_in_a_window():
    ours = rw.make_vec_env("CartPole-v1", 3, seed=0, backend="gymnasium")
    theirs = env_util.make_vec_env("CartPole-v1", 3, seed=0)
    np.testing.assert_equal(ours.reset(), theirs.reset())
    assert ours.render_mode == theirs.render_mode
    assert (ours.spec.id, ours.metadata["render_fps"]) == ("CartPole-v1", 50)
    assert np.array_equal(picture := ours.render(), theirs.render())
    assert ours.render("human") is None
    assert np.array_equal(
        pygame.surfarray.array3d(pygame.display.get_surface()), picture.swapaxes(0, 1)
    )
    ours.close()
    assert not pygame.display.get_init()


def test_a_twin_shows_its_originals_and_stays_compiled():
    envs = rw.make_vec_env("CartPole-v1", 3, seed=0)
    seen = envs.reset()
    assert envs.has_attr("gravity")
    assert not envs.has_attr("mu")
    assert np.array_equal(envs.render(), tile_images([env.render() for env in envs.envs]))
    np.testing.assert_allclose([env.unwrapped.state for env in envs.envs], seen)
    assert envs.env_is_wrapped(gym.wrappers.TimeLimit, [0, 2]) == [True, True]
    assert envs._batch.backend == "compiled"


def test_an_environment_with_no_mode_says_how_to_get_pictures():
    envs = rw.make_vec_env(lambda: gym.make("CartPole-v1"))
    envs.reset()
    with pytest.warns(UserWarning, match="render") as warned:
        assert envs.render("human") is None
    assert 'render_mode="rgb_array"' in str(warned[-1].message)


@pytest.mark.parametrize("kind", KINDS)
def test_options_hold_for_one_reset_by_hand_and_in_training(kind):
    envs = rw.make_vec_env(KINDS[kind], 2)
    envs.set_options([{"start": 1}, {"start": 2}])
    assert envs.reset().tolist() == [[1], [2]]
    envs.step_async([0, 0])
    assert envs.step_wait()[0].tolist() == [[2], [0]]
    assert envs.reset().tolist() == [[0], [0]]
    envs.set_options({"start": 1})
    assert recorded(envs, 4)["observation"][:, 0, 0].tolist() == [1, 2, 0, 1]


@pytest.mark.parametrize("kind", KINDS)
def test_envs_reach_each_copy(kind):
    envs = rw.make_vec_env(KINDS[kind], 2)
    envs.envs[1].unwrapped.length = 1
    assert envs.get_attr("length") == [env.length for env in envs.envs] == [3, 1]
    envs.reset()
    assert envs.step([0, 0])[2].tolist() == [False, True]
    assert envs.seed(4) == [4, 5]
    assert envs.unwrapped is envs


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda envs: envs.length, r"get_attr\('length'\)"),
        (lambda envs: envs.get_attr("width"), "no attribute 'width'"),
        (lambda envs: envs.env_method("get_episode_rewards"), "wrapper_class=Monitor"),
    ],
)
def test_a_missing_attribute_is_an_attribute_error_with_a_cure(use, message):
    with pytest.raises(AttributeError, match=message) as caught:
        use(rw.make_vec_env(Counter))
    assert isinstance(caught.value, rw.RollwrightError)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda envs: envs.step([0]), "each of the 2 environments"),
        (lambda envs: envs.step_wait(), "step_async"),
        (lambda envs: envs.set_options([{}]), "a list of 2"),
        (lambda envs: envs.render("film"), "mode must be"),
        (lambda envs: envs.envs.__setitem__(0, Counter()), "cannot be replaced"),
        (lambda _: rw.make_vec_env(Counter, vec_env_kwargs={"a": 1}), "does not take"),
        (lambda _: rw.make_vec_env(Counter, monitor_kwargs={"info_keyword": ()}), "Did you mean"),
    ],
)
def test_misuse_is_refused(use, message):
    (envs := rw.make_vec_env(Counter, 2)).reset()
    with pytest.raises(rw.RollwrightError, match=message):
        use(envs)


@pytest.mark.parametrize("kind", KINDS)
def test_sb3s_wrappers_work_around_ours(kind):
    def wrapped(envs):
        envs = vec_env.VecNormalize(vec_env.VecCheckNan(vec_env.VecFrameStack(envs, 2)))
        return vec_env.VecMonitor(envs)

    with pytest.warns(UserWarning, match="already wrapped"):  # as around SB3's make_vec_env
        ours = wrapped(rw.make_vec_env(KINDS[kind], 2, env_kwargs={"timeout": True}))
    theirs = wrapped(vec_env.DummyVecEnv([functools.partial(Counter, timeout=True)] * 2))
    np.testing.assert_equal(recorded(ours, 4), recorded(theirs, 4))
    model = rw.Agent(Recorder(n_steps=4), ours)
    assert evaluate_policy(model, ours, 2, return_episode_rewards=True)[1] == [3, 3]


def test_masks_and_scores_come_through_a_wrapper():
    envs = vec_env.VecFrameStack(rw.make_vec_env(FewLegal, 2, wrapper_class=Tenth), 2)
    assert rw.evaluate("random", envs, 2).returns.tolist() == [4, 4]
    assert [info["action_mask"].shape for info in envs.unwrapped.reset_infos] == [(1400,)] * 2


def test_an_agent_notices_that_the_vector_within_its_wrapper_was_played_in():
    inner = rw.make_vec_env(CompiledCounter, 2, env_kwargs={"length": 100})
    model = rw.Agent(Recorder(n_steps=4), vec_env.VecCheckNan(inner)).learn(1)
    rw.evaluate("random", inner, 1, horizon=2)
    model.learn(1, reset_num_timesteps=False)
    assert samples(model)["observation"][:, 0, 0].tolist() == [0, 1, 2, 3]


def test_monitor_files_are_sb3s_and_evaluation_leaves_them_alone():
    arguments = {"wrapper_class": Tenth, "monitor_kwargs": {"info_keywords": ("cost",)}}
    model = rw.Agent(Recorder(n_steps=4), rw.make_vec_env(Counter, 2, 0, 5, "ours", **arguments))
    rw.evaluate(model.learn(16), episodes=1)
    (theirs := env_util.make_vec_env(Counter, 2, 0, 5, "theirs", **arguments)).reset()
    for _ in range(8):
        theirs.step([0, 0])
    ours, wanted = (monitor.load_results(folder).drop(columns="t") for folder in ("ours", "theirs"))
    assert len(ours) == 4
    assert ours.equals(wanted)
    assert sorted(monitor.get_monitor_files("ours")) == ["ours/5.monitor.csv", "ours/6.monitor.csv"]


@pytest.mark.parametrize("callback", [None, lambda *_: True])
def test_monitor_files_are_written_at_compiled_speed(callback):
    envs = rw.make_vec_env(CompiledCounter, 2, monitor_dir="logs")
    assert rw.Agent(Recorder(n_steps=4), envs).learn(16, callback).backend == "compiled"
    envs.reset()
    for _ in range(3):
        envs.step([0, 0])
    rows = monitor.load_results("logs")
    assert rows[["index", "r", "l"]].values.tolist() == [[n // 2, 3, 3] for n in range(6)]


def test_a_users_own_class_of_vector_is_made():
    class Own(vec_env.DummyVecEnv):
        def __init__(self, env_fns, label):
            super().__init__(env_fns)
            self.label = label

    envs = rw.make_vec_env(Counter, 2, vec_env_cls=Own, vec_env_kwargs={"label": "a"})
    assert (type(envs), envs.label, envs.num_envs) == (Own, "a", 2)


def test_an_id_with_no_version_is_the_latest():
    envs = rw.make_vec_env("CartPole")
    assert (envs.spec.id, envs._batch.backend) == ("CartPole-v1", "compiled")


def test_a_range_of_frames_may_be_a_list():
    envs = rw.make_vec_env("ALE/Pong-v5", seed=0, env_kwargs={"frameskip": [2, 5]})
    envs.reset()
    frames = [envs.step([0])[3][0]["frame_number"] for _ in range(30)]
    assert set(np.diff(frames)) == {2, 3, 4}


def test_an_unregistered_id_names_the_installed_package_that_has_it(tmp_path, monkeypatch):
    files = {
        "mazes/__init__.py": 'import gymnasium\ngymnasium.register("Hedge-v0", "mazes:Hedge")',
        "mazes-1.dist-info/METADATA": "Name: mazes\nVersion: 1\nRequires-Dist: gymnasium",
        "mazes-1.dist-info/RECORD": "mazes/__init__.py,,",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(rw.RollwrightError, match="name both: mazes:Hedge-v0"):
        rw.make_vec_env("Hedge-v0")
    assert importlib.util.find_spec("mazes")
    assert "mazes" not in sys.modules


MISSION = spaces.Dict(image=spaces.Box(0, 9, (2,)), mission=spaces.Text(5))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("PandaReach-v3", "panda_gym:PandaReach-v3"),
        ("CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("classic/rps-v2", "rw.SelfPlay"),
        (lambda: pettingzoo.make("parallel", "classic/rps-v2"), "rw.SelfPlay"),
        (rw.envs.SlimeVolleyGame(), "rw.SelfPlay"),
        (lambda: Strict(MISSION, spaces.Discrete(2)), r"FilterObservation\(env, \['image'\]\)"),
    ],
)
def test_what_an_agent_cannot_take_gets_the_right_hint(env, message):
    with pytest.raises(rw.RollwrightError, match=message):
        rw.PPO("MlpPolicy", env)


def test_a_turn_based_id_is_told_its_conversion():
    with pytest.raises(
        rw.RollwrightError, match=r'to_parallel\(pettingzoo.make\("aec", "classic/t'
    ):
        joint_of("classic/tictactoe-v3", {})
    game = pettingzoo.utils.turn_based_aec_to_parallel(
        pettingzoo.make("aec", "classic/tictactoe-v3")
    )
    assert joint_of(lambda: game, {})().action_space[0] == spaces.Discrete(9)
