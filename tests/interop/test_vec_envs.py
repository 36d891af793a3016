"""Our counterparts of SB3's environment helpers, against its own, step for step."""

import contextlib
import copy
import functools
import random
import sys
import types
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib.common import envs as contribs_envs
from stable_baselines3.common import env_checker, env_util, monitor, vec_env
from stable_baselines3.common import envs as sb3s_envs

import rollwright as rw
from rollwright.envs.host import seeding
from rollwright.envs.host.monitor import Monitor, get_monitor_files
from rollwright.envs.host.separate import SerialEnvs
from rollwright.envs.vec_base import BaseVecEnv
from rollwright.interop.sb3 import masking, toy_envs, vec_envs, vec_normalize, vec_wrappers
from rollwright.interop.sb3.atari_wrappers import make_atari_env
from rollwright.interop.sb3.env_checker import check_env
from rollwright.interop.sb3.seeding import set_random_seed
from tests.instruments import CompiledCounter, Recorder, recorded, samples
from tests.probes import Counter, Faulty, FewLegal, Tenth

ours = types.SimpleNamespace(**vars(vec_envs) | vars(vec_normalize) | vars(vec_wrappers))
IMAGE, VECTOR = spaces.Box(0, 255, (5, 4, 2), np.uint8), spaces.Box(-9, 5, (3,), np.float64)
BOTH = spaces.Dict(image=IMAGE, vector=VECTOR)


class Noise(gym.Env):
    """Random observations, rewards and endings, which follow from the seed."""

    action_space = spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space, self.sampler = copy.deepcopy(space), copy.deepcopy(space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {"luck": self.np_random.random()}

    def observe(self):
        self.sampler.seed(int(self.np_random.integers(99)))
        return self.sampler.sample()

    def step(self, action):
        terminated, truncated = (self.np_random.random(2) < 0.15).tolist()
        return self.observe(), self.np_random.normal() + action, terminated, truncated, {}


def assert_alike(mine, theirs):
    if isinstance(theirs, dict):
        for key in theirs.keys() - {"t"}:
            assert_alike(mine[key], theirs[key])
    elif isinstance(theirs, list | tuple):
        for pair in zip(mine, theirs, strict=True):
            assert_alike(*pair)
    else:
        is_array = isinstance(theirs, np.ndarray)
        np.testing.assert_allclose(mine, theirs, rtol=1e-5, atol=1e-5, strict=is_array)


def play_both(mine, theirs, steps=25):
    assert (mine.observation_space, mine.seed(3)) == (theirs.observation_space, theirs.seed(3))
    assert_alike(mine.reset(), theirs.reset())
    for step in range(steps):
        actions = (np.arange(mine.num_envs) + step) % 2
        assert_alike(mine.step(actions), theirs.step(actions))
    assert_alike(mine.unwrapped.reset_infos, theirs.unwrapped.reset_infos)


def noise(library, space=VECTOR):
    return library.DummyVecEnv([functools.partial(Noise, space)] * 3)


@pytest.mark.parametrize(
    ("name", "space", "arguments"),
    [
        ("VecMonitor", spaces.Dict(a=spaces.Discrete(4), b=spaces.MultiBinary(2)), {}),
        ("VecCheckNan", VECTOR, {}),
        ("VecNormalize", VECTOR, {"clip_obs": 1.2, "clip_reward": 0.8, "gamma": 0.9}),
        ("VecNormalize", BOTH, {"norm_reward": False}),
        ("VecNormalize", BOTH, {"norm_obs_keys": ["vector"]}),
        ("VecNormalize", VECTOR, {"norm_obs": False}),
        ("VecFrameStack", VECTOR, {"n_stack": 3}),
        ("VecFrameStack", spaces.Box(0, 255, (2, 5, 4), np.uint8), {"n_stack": 2}),
        ("VecFrameStack", IMAGE, {"n_stack": 2, "channels_order": "first"}),
        ("VecFrameStack", BOTH, {"n_stack": 3}),
        ("VecTransposeImage", IMAGE, {}),
        ("VecTransposeImage", BOTH, {}),
        ("VecExtractDictObs", BOTH, {"key": "vector"}),
    ],
)
def test_a_wrapper_gives_what_sb3s_gives(name, space, arguments):
    play_both(*(getattr(each, name)(noise(each, space), **arguments) for each in (ours, vec_env)))


def test_workers_have_the_scripts_ids_and_no_jax():
    def make(length):
        env = masking.ActionMasker(gym.make("Scripted-v0", length=length), lambda _: [True, True])
        env.has_jax = lambda: "jax" in sys.modules
        return Monitor(env, f"logs/{length}")

    gym.register("Scripted-v0", Counter)
    makers = [functools.partial(make, length) for length in (2, 3)]
    with contextlib.closing(ours.SubprocVecEnv(makers, start_method="spawn")) as envs:
        assert recorded(envs, 4)["terminated"].T.tolist() == [[0, 1, 0, 1], [0, 0, 1, 0]]
        assert envs.env_is_wrapped(Monitor) == [True] * 2
        assert envs.env_is_wrapped(Tenth) == envs.env_method("has_jax") == [False] * 2
        assert masking.get_action_masks(envs).shape == (2, 2)
        assert not hasattr(envs, "envs")
    del gym.registry["Scripted-v0"]
    assert get_monitor_files("logs") == ["logs/2.monitor.csv", "logs/3.monitor.csv"]
    assert sorted(monitor.load_results("logs")["l"]) == [2, 2, 3]


def test_an_agent_steps_a_bare_vector_directly_but_not_a_subclasss_own_step():
    class Doubling(ours.DummyVecEnv):
        def step_wait(self):
            observations, rewards, *rest = super().step_wait()
            return observations, 2 * rewards, *rest

    assert type(rw.Agent(Recorder(), ours.DummyVecEnv([Counter])).training_envs) is SerialEnvs
    assert recorded(Doubling([Counter] * 2), 4)["reward"].tolist() == [[2, 2]] * 4


class Forgetful(ours.VecEnvWrapper):
    """Leaves `terminal_observation` as it was, as many users' wrappers do."""

    def __init__(self, venv):
        super().__init__(venv, spaces.Box(0, 1000, (2,)))

    def reset(self):
        return self.venv.reset().repeat(2, 1)

    def step_wait(self):
        observations, *rest = self.venv.step_wait()
        return observations.repeat(2, 1), *rest


def test_a_users_wrapper_trains_until_a_timeout_needs_its_last_observation():
    envs = Forgetful(ours.VecMonitor(ours.DummyVecEnv([Counter] * 2)))
    assert recorded(envs, 4)["observation"][:, 0].tolist() == [[0, 0], [1, 1], [2, 2], [0, 0]]
    assert envs.episode_count == 2
    assert ours.is_vecenv_wrapped(envs, ours.VecMonitor)
    assert ours.unwrap_vec_normalize(envs) is None
    with pytest.raises(rw.RollwrightError, match="must change that one too"):
        recorded(Forgetful(rw.make_vec_env(Counter, env_kwargs={"timeout": True})), 4)


def test_a_monitor_adds_to_its_file_and_keeps_texts_as_text():
    noted = functools.partial(Faulty, lambda *step: (*step[:2], True, False, {"why": "=1,2"}), at=1)
    for _ in range(2):
        (env := Monitor(noted(), ".", info_keywords=["why"], override_existing=False)).reset()
        assert env.step(0)[-1]["episode"]["why"] == "=1,2"
    assert monitor.load_results(".")["why"].tolist() == ["'=1,2"] * 2


def test_a_users_own_vector_trains():
    class Own(BaseVecEnv):
        def reset(self):
            return np.zeros((2, 1), np.float32)

        def step_wait(self):
            return self.reset(), np.float32(self._seeds), np.zeros(2, bool), [{}, {}]

        step_async = close = get_attr = set_attr = env_method = env_is_wrapped = lambda *_: None

    envs = ours.VecCheckNan(Own(2, Counter.observation_space, Counter.action_space))
    assert recorded(envs, 4)["reward"].tolist() == [[0, 1]] * 4


def test_wrappers_of_one_environment_are_found():
    env = Monitor(scaled := Tenth(Counter()))
    assert ours.unwrap_wrapper(env, Tenth) is scaled
    assert not ours.is_wrapped(scaled, Monitor)


@pytest.mark.parametrize("space", [VECTOR, BOTH])
def test_statistics_are_saved_synchronised_and_taken_from_sb3s(space):
    mine, theirs = (
        each.VecNormalize(noise(each, space), clip_obs=np.inf) for each in (ours, vec_env)
    )
    play_both(mine, theirs)
    assert_alike(mine.get_original_obs(), theirs.get_original_obs())
    assert_alike(*(each.unnormalize_obs(each.old_obs) for each in (mine, theirs)))
    mine.training = theirs.training = mine.norm_reward = theirs.norm_reward = False
    mine.save("statistics.pkl")
    settings = {"training": False, "norm_reward": False, "clip_obs": np.inf}
    synchronised = [ours.VecNormalize(noise(ours, space), **settings) for _ in range(2)]
    ours.sync_envs_normalization(mine, synchronised[0])
    vec_env.sync_envs_normalization(mine, synchronised[1])
    loaded = ours.VecNormalize.load("statistics.pkl", noise(ours, space))
    for other in (loaded, ours.VecNormalize.from_sb3(theirs, noise(ours, space)), *synchronised):
        play_both(other, theirs, 3)
        assert other.ret_rms.var == pytest.approx(theirs.ret_rms.var)


def test_files_that_do_not_fit_are_refused():
    vec_env.VecNormalize(noise(vec_env)).save("theirs.pkl")
    ours.VecNormalize(noise(ours)).save("ours.pkl")
    Path("cut.pkl").write_bytes(Path("ours.pkl").read_bytes()[:-40])
    refusals = {"theirs": "from_sb3", "ours": r"shape \(3,\)", "cut": "damaged", "none": "no file"}
    for name, message in refusals.items():
        with pytest.raises(rw.RollwrightError, match=message):
            ours.VecNormalize.load(f"{name}.pkl", ours.DummyVecEnv([Counter]))


def test_an_agent_takes_our_wrappers_statistics_along():
    envs = ours.VecNormalize(rw.make_vec_env(Counter, 2))
    model = rw.Agent(Recorder(n_steps=4), envs).learn(1)
    theirs = recorded(vec_env.VecNormalize(vec_env.DummyVecEnv([Counter] * 2)), 4)
    assert_alike(samples(model), theirs)
    model.set_env(fresh := ours.VecNormalize(rw.make_vec_env(Counter, 2)))
    assert fresh.obs_rms.mean == envs.obs_rms.mean != 0


def test_a_nan_is_traced_to_its_source():
    spoilt = functools.partial(Faulty, lambda seen, _, *rest: (seen, np.nan, *rest), at=1)
    (envs := ours.VecCheckNan(ours.DummyVecEnv([spoilt]), raise_exception=True)).reset()
    with pytest.raises(ValueError, match=r"inf in actions.* from the agent"):
        envs.step(np.array([np.inf]))
    with pytest.raises(ValueError, match=r"nan in rewards.* from the environment"):
        envs.step(np.array([0]))


def test_videos_have_sb3s_names_and_lengths():
    envs = ours.DummyVecEnv([lambda: gym.make("MountainCar-v0", render_mode="rgb_array")])
    (envs := ours.VecVideoRecorder(envs, "films", lambda step: step % 5 == 0, 3, "car")).reset()
    for _ in range(6):
        envs.step([0])
    envs.close()
    lengths = {f.name: imageio_ffmpeg.count_frames_and_secs(f)[0] for f in Path("films").iterdir()}
    assert lengths == {"car-step-0-to-step-3.mp4": 4, "car-step-5-to-step-8.mp4": 2}


def test_atari_is_prepared_as_in_sb3():
    arguments = {"wrapper_kwargs": {"action_repeat_probability": 0.25}}
    arguments["env_kwargs"] = {"max_num_frames_per_episode": 500}
    mine = make_atari_env("BreakoutNoFrameskip-v4", monitor_dir="ours", **arguments)
    theirs = env_util.make_atari_env("BreakoutNoFrameskip-v4", monitor_dir="theirs", **arguments)
    play_both(ours.VecFrameStack(mine, 4), vec_env.VecFrameStack(theirs, 4), 130)
    assert (
        mine.env_method("get_episode_lengths") == theirs.env_method("get_episode_lengths") != [[]]
    )
    (game,) = rw.evaluate(lambda _: 0, ours.VecFrameStack(mine, 4), 1).lengths
    assert game > 400  # the frames of a game, where a life has about 100


def test_masks_are_found_wherever_they_are():
    class Named(Counter):
        def legal(self):
            return [self.count == 0, True]

    (named := masking.ActionMasker(Named(), "legal")).reset()
    assert masking.get_action_masks(named) == [True, True]
    (compiled := CompiledCounter(poison="mask")).reset()
    assert masking.get_action_masks(compiled).tolist() == [True, True]
    (in_infos := ours.VecMonitor(rw.make_vec_env(FewLegal, 2))).reset()
    assert np.array_equal(masking.get_action_masks(in_infos), in_infos.get_attr("mask"))
    assert not masking.is_masking_supported(rw.make_vec_env(Counter))
    with pytest.raises(rw.RollwrightError, match="ActionMasker"):
        masking.get_action_masks(Counter())


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("BitFlippingEnv", {"n_bits": 3}),
        ("BitFlippingEnv", {"continuous": True, "image_obs_space": True}),
        ("BitFlippingEnv", {"discrete_obs_space": True}),
        ("SimpleMultiObsEnv", {"discrete_actions": False, "channel_last": False}),
        ("InvalidActionEnvDiscrete", {"dim": 8, "n_invalid_actions": 5}),
        ("InvalidActionEnvMultiDiscrete", {"dims": [2, 5], "n_invalid_actions": 5}),
        ("InvalidActionEnvMultiBinary", {"dims": 5, "n_invalid_actions": 5}),
    ],
)
def test_the_small_environments_have_sb3s_spaces_and_pass_both_checkers(name, arguments):
    mine = getattr(toy_envs, name)(**arguments)
    theirs = (vars(sb3s_envs) | vars(contribs_envs))[name](**arguments)
    assert mine.observation_space == theirs.observation_space
    assert mine.action_space == theirs.action_space
    check_env(mine, warn=False)
    env_checker.check_env(mine, warn=False)
    if hasattr(theirs, "action_masks"):
        seen, _ = mine.reset()
        assert sum(mine.action_masks()) == sum(theirs.action_masks())
        assert mine.step(seen)[1] == 1


def test_the_grid_is_walked_as_sb3s_is():
    mine, theirs = (each.SimpleMultiObsEnv(random_start=False) for each in (toy_envs, sb3s_envs))
    mine.reset(), theirs.reset()
    steps = [(mine.step(each)[1:], theirs.step(each)[1:]) for each in (0, 2, 1, 2, 2, 1, 0, 1, 1)]
    assert all(one == other for one, other in steps)
    assert steps[-1][0][:2] == (1, True)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda seen, *rest: (seen - 5, *rest), "outside its range"),
        (lambda seen, *rest: (seen.astype(float), *rest), "holds float64"),
        (lambda seen, *rest: (seen[None], *rest), "has shape"),
        (lambda seen, *rest: (seen.tolist(), *rest), "NumPy array"),
        (lambda seen, reward, *rest: (seen, np.ones(1), *rest), "one finite number"),
        (lambda seen, reward, _, *rest: (seen, reward, 0, *rest), "True or False"),
        (lambda *result: result[:4], "step must return"),
    ],
)
def test_check_env_refuses_what_sb3s_refuses(fault, message):
    with pytest.raises(AssertionError):
        env_checker.check_env(Faulty(fault, at=1))
    with pytest.raises(AssertionError, match=message):
        check_env(Faulty(fault, at=1))


def test_check_env_gives_advice():
    with pytest.warns(UserWarning, match="from -1 to 1"):
        check_env(gym.make("Pendulum-v1", render_mode="rgb_array"), skip_render_check=False)


def test_set_random_seed_seeds_the_global_generators_and_later_vectors(monkeypatch):
    def starts():
        set_random_seed(4)
        return [rw.make_vec_env(lambda: Noise(VECTOR)).reset().tolist() for _ in range(2)]

    monkeypatch.setattr(seeding, "_later_seeds", [])
    first, second = starts()
    assert [first, second] == starts() != [first, first]
    seeds = [(set_random_seed(4), rw.Agent(Recorder(), Counter).base_seed) for _ in range(2)]
    assert seeds[0] == seeds[1]
    set_random_seed(4)
    assert random.random() == random.Random(4).random()
    assert np.random.random() == np.random.RandomState(4).random()
