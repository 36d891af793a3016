"""Episodes are scored beneath wrappers, while the agent learns from what the wrappers pay."""

import copy
import functools
import pickle

import ale_py
import envpool
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TransformReward, vector
from stable_baselines3.common import atari_wrappers, vec_env
from stable_baselines3.common.monitor import Monitor

import rollwright as rw
from tests.instruments import CompiledCounter, Recorder, logged, samples
from tests.probes import Counter, Tenth


def scaled():
    return Tenth(Counter(5))


class VecTenth(vec_env.VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observation, reward, *rest = self.venv.step_wait()
        reward /= 10
        return observation, reward, *rest


TWO = [functools.partial(Counter, 5)] * 2
WAYS_TO_WRAP = {
    "instance": scaled,
    "compiled": lambda: Tenth(CompiledCounter(5)),
    "factory": lambda: scaled,
    "wrapper_class": lambda: rw.make_vec_env(TWO[0], 2, wrapper_class=Tenth),
    "workers": lambda: rw.make_vec_env(TWO[0], wrapper_class=Tenth, backend="subprocess"),
    "vector": lambda: vector.TransformReward(gym.vector.SyncVectorEnv(TWO), lambda r: r / 10),
    "in place": lambda: vector.ClipReward(gym.vector.SyncVectorEnv(TWO), 0, 0.1),
    "VecEnv": lambda: VecTenth(vec_env.DummyVecEnv(TWO)),
}


@pytest.mark.parametrize("way", WAYS_TO_WRAP)
def test_logs_evaluations_and_collections_give_the_true_score(way):
    env = WAYS_TO_WRAP[way]()
    model = rw.Agent(Recorder(n_steps=15), env, record_info=["cost"])
    assert logged(model, 1).column("rollout/ep_rew_mean") == [5]
    np.testing.assert_allclose(samples(model)["reward"], 0.1)
    assert rw.evaluate("random", env, episodes=2).returns.tolist() == [5, 5]
    data = rw.collect("random", env, episodes=2)
    assert data.episodes.returns.tolist() == [5, 5]
    np.testing.assert_allclose(data.rewards, 0.1)
    model.close()


def test_stepping_by_hand_reports_the_true_score():
    envs = WAYS_TO_WRAP["wrapper_class"]()
    envs.reset()
    *_, (_, rewards, _, infos) = (envs.step(np.zeros(2, int)) for _ in range(5))
    assert (rewards[0], infos[0]["episode"]["r"]) == (np.float32(0.1), 5)


def test_steps_that_a_wrapper_repeats_or_takes_in_its_reset_count():
    class Hasty(gym.Wrapper):
        def reset(self, **arguments):
            self.env.reset(**arguments)
            return self.env.step(0)[0], {}

    env = Tenth(atari_wrappers.MaxAndSkipEnv(Hasty(Counter(7)), 2))
    result = rw.evaluate("random", env, episodes=2)
    assert (result.returns.tolist(), result.lengths.tolist()) == ([7, 7], [3, 3])


def test_a_wrapper_that_makes_one_reward_of_several_is_scored():
    several = Counter(5)
    several.step = lambda action, step=several.step: (
        (result := step(action))[0],
        np.array([1.0, 2.0]),
        *result[2:],
    )
    assert rw.evaluate("random", TransformReward(several, sum), episodes=1).mean == 15


def test_a_registration_defines_its_task_and_a_monitor_says_where_to_score(monkeypatch):
    wrappers = (Tenth.wrapper_spec(),)
    spec = gym.envs.registration.EnvSpec("Tenths-v0", TWO[0], additional_wrappers=wrappers)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    for env in (spec.id, Tenth(gym.make(spec.id)), Tenth(Monitor(scaled()))):
        assert rw.evaluate("random", env, episodes=1).mean == pytest.approx(0.5)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_an_environment_that_was_trained_in_can_be_copied(clone):
    env = scaled()
    rw.Agent(Recorder(n_steps=15), env, record_info=["cost"]).learn(1)
    twin = clone(env)
    assert twin.step(0)[1] == 0.1
    assert (env.unwrapped.total, twin.unwrapped.total) == (15, 16)


def fire(observation):
    return 1


def game_of(env):
    """The score and the length of one game of firing on the spot, in a plain vector."""
    env.reset()
    score = length = 0
    while True:
        _, reward, terminated, *_ = env.step(np.ones(1, int))
        score, length = score + reward[0], length + 1
        if terminated[0]:
            return score, length


SMALL = {"stack_num": 1, "img_height": 8, "img_width": 8, "noop_max": 1, "use_fire_reset": False}


@pytest.mark.parametrize("wrap", [lambda pool: pool, gym.vector.VectorWrapper])
def test_envpool_scores_whole_games_without_clipping(wrap):
    make = functools.partial(envpool.make_gymnasium, "SpaceInvaders-v5", num_envs=1, **SMALL)
    data = rw.collect(fire, wrap(make(episodic_life=True, reward_clip=True)), episodes=1)
    assert data.terminations.sum() == 3
    assert data.rewards.max() == 1
    assert data.episodes.returns.tolist() == [game_of(make())[0]]


def arcade(**settings):
    return gym.make_vec("ALE/SpaceInvaders-v5", 1, repeat_action_probability=0, **SMALL, **settings)


def test_the_log_says_when_ale_has_clipped_the_score():
    def keys(env):
        (row,) = logged(rw.Agent(Recorder(n_steps=128), env), 1).rows
        return {key for key in row if "rew" in key}

    short = {"max_num_frames_per_episode": 400}
    assert keys(arcade(**short)) == {"rollout/ep_clipped_rew_mean"}
    assert keys(arcade(**short, reward_clipping=False)) == {"rollout/ep_rew_mean"}


def test_ale_plays_on_after_a_life_and_no_step_is_lost():
    data = rw.collect(fire, arcade(life_loss_info=True, reward_clipping=False), episodes=1)
    score, length = game_of(arcade(reward_clipping=False))
    assert (data.episodes.returns.tolist(), len(data)) == ([score], length)
    assert data.terminations.sum() == 3


def test_a_reward_beyond_one_shows_that_ale_does_not_clip():
    env = ale_py.AtariVectorEnv("space_invaders", 1, reward_clipping=False, **SMALL)
    assert rw.evaluate(fire, env, episodes=1).info == {}
