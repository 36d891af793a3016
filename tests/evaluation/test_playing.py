"""`evaluate` and `collect`."""

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv

import rollwright as rw
from tests.instruments import CompiledCounter, Recorder, same_bits, samples, small_ppo
from tests.probes import Counter


def test_short_episodes_are_not_favoured():
    envs = gym.vector.SyncVectorEnv([lambda: Counter(2), lambda: Counter(100)])
    result = rw.evaluate("random", envs, episodes=10)
    assert (result.mean, result.std, result.lengths.tolist()) == (51, 49, [2] * 5 + [100] * 5)


@pytest.mark.parametrize(("length", "wanted"), [(3, 3), (10**9, 4)])
def test_a_horizon_cuts_only_episodes_that_had_all_of_it(length, wanted):
    assert rw.evaluate("random", Counter(length), 3, horizon=4).returns.tolist() == [wanted] * 3


def test_scores_are_those_of_a_plain_loop_in_gymnasium():
    model, env, returns = small_ppo(normalize=True).learn(640), gym.make("CartPole-v1"), []
    before = model.get_parameters()
    for seed in (5, 6, 7):
        observation, total, ended = env.reset(seed=seed)[0], 0, False
        while not ended:
            observation, reward, *flags, _ = env.step(
                model.predict(observation, deterministic=True)[0]
            )
            total, ended = total + reward, any(flags)
        returns.append(total)
    assert rw.evaluate(model, "CartPole-v1", episodes=3, seed=5).returns.tolist() == returns
    np.testing.assert_equal(model.get_parameters(), before)


def test_either_library_evaluates_the_others_agent():
    ours = rw.PPO("MlpPolicy", Counter())
    assert evaluate_policy(ours, DummyVecEnv([Counter]), warn=False) == (3, 0)
    assert rw.evaluate_policy(sb3.PPO("MlpPolicy", Counter()), Counter()) == (3, 0)
    assert rw.evaluate_policy(ours, Counter(), 2, return_episode_rewards=True) == ([3, 3], [3, 3])


def test_playing_in_the_training_object_truncates_the_open_episode():
    env = Counter(9)
    model = rw.Agent(Recorder(n_steps=5), env).learn(5, rw.callbacks.StopAtStep(3))
    rw.collect(model, env, steps=7)
    rollout = samples(model.resume())
    assert rollout["observation"].ravel().tolist() == [0, 1, 2, 0, 1]
    assert np.flatnonzero(rollout["truncated"]).tolist() == [2]


def test_an_agents_own_env_is_copied_where_it_can_be():
    model = small_ppo(backend="gymnasium").learn(200, rw.callbacks.StopAtStep(100))
    rw.evaluate(model, episodes=2)
    assert same_bits(model.resume(), small_ppo(backend="gymnasium").learn(200))


@pytest.mark.parametrize("counter", [Counter, CompiledCounter])
def test_collect_by_steps(counter):
    data = rw.collect(
        lambda seen: int(seen[0] % 2), counter, steps=7, n_envs=2, record_info=["cost"]
    )
    assert len(data) == 7
    assert data.observations.ravel().tolist() == [0, 1, 2, 0, 0, 1, 2]
    assert data.next_observations.ravel().tolist() == [1, 2, 3, 1, 1, 2, 3]
    assert data.actions.tolist() == [0, 1, 0, 0, 0, 1, 0]
    assert np.flatnonzero(data.terminations).tolist() == [2, 6]
    assert np.flatnonzero(data.episode_starts).tolist() == [0, 3, 4]
    assert data.env_indices.tolist() == [0, 0, 0, 0, 1, 1, 1]
    np.testing.assert_array_equal(data.extras["cost"], 10 * data.next_observations.ravel())
    assert data.episodes.returns.tolist() == [3, 3]


@pytest.mark.parametrize("counter", [Counter, CompiledCounter])
def test_collect_by_episodes_uses_the_options_at_every_reset(counter):
    data = rw.collect("random", counter(5), episodes=3, reset_options={"start": 3})
    assert data.observations.ravel().tolist() == [3, 4] * 3


def test_collect_samples_or_takes_the_mode_within_bounds():
    model = small_ppo("Pendulum-v1", policy_kwargs={"log_std_init": 1})
    sampled, again, likeliest = (
        rw.collect(model, steps=100, seed=1, deterministic=choice)
        for choice in (False, False, True)
    )
    np.testing.assert_array_equal(sampled.actions, again.actions)
    assert (sampled.actions.min(), sampled.actions.max()) == (-2, 2)
    np.testing.assert_allclose(
        likeliest.actions, model.predict(likeliest.observations, deterministic=True)[0], atol=1e-6
    )


@pytest.mark.parametrize("env", ["CartPole-v1", rw.envs.CartPole])
def test_frames_show_their_observations(env):
    data = rw.collect(lambda _: 1, env, episodes=1, frames=True, seed=0)
    assert data.frames.shape == (len(data), 400, 600, 3)
    cart = [np.flatnonzero(frame[310, :, 0] == 0).mean() for frame in data.frames]
    np.testing.assert_allclose(cart, 300 + 125 * data.observations[:, 0], atol=2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rw.collect("random", Counter()), "one of steps= and episodes="),
        (lambda: rw.collect("random", Counter(), steps=0), "steps must be a whole number"),
        (lambda: rw.collect(lambda _: 7, Counter(), steps=1), "outside Discrete"),
        (lambda: rw.collect("randm", Counter(), steps=1), "policy must be an agent"),
        (lambda: rw.evaluate("random", Counter(), episode=1), "Did you mean 'episodes'"),
        (lambda: rw.evaluate(small_ppo(), "Acrobot-v1"), "environment's observation space is"),
        (lambda: rw.evaluate("random"), "env is needed"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(rw.RollwrightError, match=message):
        call()


def test_a_factory_that_takes_a_render_mode_is_given_one_for_frames():
    def make(render_mode=None):
        return gym.make("CartPole-v1", render_mode=render_mode)

    assert rw.collect("random", make, steps=2, frames=True).frames.shape == (2, 400, 600, 3)
