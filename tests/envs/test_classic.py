import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import rollwright as rw
from rollwright.envs.classic import TWINS

# Wide enough to reach every wall, speed limit and goal.
STATES = {
    "CartPole-v1": ([-2.5, -3, -0.22, -3], [2.5, 3, 0.22, 3]),
    "Acrobot-v1": ([-3.1, -3.1, -10, -20], [3.1, 3.1, 10, 20]),
    "Pendulum-v1": ([-10, -8], [10, 8]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
}


def assert_same_step(twin, advance, original, action):
    outcome = advance(np.float32(original.state), action, jax.random.key(0))
    observation, reward, terminated, _, _ = original.step(action)
    np.testing.assert_allclose(
        twin.observe(outcome.state),
        observation,
        rtol=2e-4,
        atol=2e-4 * max(1, np.abs(observation).max()) ** 2 if "Acrobot" in twin.original else 1e-5,
    )
    assert outcome.reward == pytest.approx(reward, abs=1e-4)
    assert outcome.terminated == terminated
    return terminated


@pytest.mark.parametrize("env_id", TWINS)
def test_a_twin_steps_like_gymnasium_from_any_state(env_id):
    twin, original = TWINS[env_id](), gym.make(env_id).unwrapped
    advance, generator = jax.jit(twin.advance), np.random.default_rng(0)
    original.action_space.seed(0)
    endings = 0
    for _ in range(500):
        original.reset()
        original.state = np.float32(generator.uniform(*STATES[env_id])).astype(float)
        endings += assert_same_step(twin, advance, original, original.action_space.sample())
    assert (endings > 0) == (env_id != "Pendulum-v1")


@pytest.mark.parametrize("env_id", TWINS)
def test_a_twin_follows_gymnasium_along_episodes(env_id):
    twin, original = TWINS[env_id](), gym.make(env_id).unwrapped
    advance = jax.jit(twin.advance)
    original.action_space.seed(0)
    original.reset(seed=0)
    for _ in range(300):
        if assert_same_step(twin, advance, original, original.action_space.sample()):
            original.reset()


@pytest.mark.parametrize("env_id", TWINS)
def test_a_twin_has_the_same_spaces_starts_and_limit(env_id):
    twin, original = TWINS[env_id](), gym.make(env_id)
    assert (twin.observation_space, twin.action_space) == (
        original.observation_space,
        original.action_space,
    )
    assert twin.max_episode_steps == original.spec.max_episode_steps
    ours, theirs = (
        np.array([env.reset(seed=i)[0] for i in range(1000)]) for env in (twin, original)
    )
    for summary in (np.min, np.max, np.mean, np.std):
        gap = np.abs(summary(ours, 0) - summary(theirs, 0))
        assert (gap <= 0.06 * np.ptp(theirs, axis=0)).all()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("env_id", TWINS)
def test_a_twin_is_a_gymnasium_environment(env_id):
    twin = TWINS[env_id](render_mode="rgb_array")
    check_env(twin)
    twin.reset(seed=0)
    assert twin.render().std() > 0


def test_the_time_limit_truncates_through_the_gymnasium_interface():
    env = rw.envs.Pendulum()
    env.reset(seed=0)
    flags = [env.step([0.0])[2:4] for _ in range(200)]
    assert flags == [(False, False)] * 199 + [(False, True)]
