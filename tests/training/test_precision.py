"""Numbers that float32 cannot tell apart, or cannot add up."""

from pathlib import Path

import jax
import numpy as np
import pytest
from gymnasium import spaces

import rollwright as rw
from rollwright.envs.vmap import VmapEnv
from rollwright.interop.onnx.export import open_session
from tests.instruments import CompiledCounter, Recorder, same_bits, samples, small, small_ppo
from tests.probes import Counter

EPOCH = 1_700_000_050  # float32 rounds this, and the next ten numbers, to 1,700,000,000


class Clock(Counter):
    def __init__(self, origin=EPOCH, dtype=np.float64):
        super().__init__()
        self.origin, self.observation_space = origin, spaces.Box(0, 2e9, (1,), dtype)

    def observe(self):
        return np.array([self.origin + self.count], self.observation_space.dtype)


class Coin(Clock):
    """Shows 0 or 1 beyond its origin, and pays for naming which."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = self.np_random.integers(2)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), float(action == self.count), True, False, {}


SIDES = EPOCH + np.array([[0.0], [1.0]])


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_collected_observations_keep_every_digit(dtype):
    env = Clock(dtype=dtype)
    buffer = rw.replay.Buffer(env.observation_space, env.action_space, 8)
    data = rw.collect("random", env, steps=4, into=buffer)
    assert (data.observations.ravel() - EPOCH).tolist() == [0, 1, 2, 0]
    assert (data.next_observations.ravel() - EPOCH).tolist() == [1, 2, 3, 1]
    np.testing.assert_array_equal(buffer.transitions().observation, data.observations)


def test_normalised_observations_are_standard_scores_across_a_checkpoint():
    model = rw.Agent(Recorder(n_steps=6), Clock(), normalize=True)
    model.learn(12, rw.callbacks.StopAtStep(9)).save("halfway")
    rollout = samples(rw.load("halfway", Clock(), learner=Recorder).resume())
    expected = (np.arange(6) % 3 - 1) / np.std([0, 1, 2])
    np.testing.assert_allclose(rollout["observation"].ravel(), expected, atol=1e-5)


@pytest.mark.parametrize("algorithm", ["PPO", "DQN"])
def test_an_agent_acts_on_a_difference_that_float32_loses(algorithm):
    settings = {"normalize": True, "learning_rate": 0.01}
    if algorithm == "PPO":
        model = small_ppo(Coin, n_envs=4, **settings).learn(640)
    else:
        model = small("DQN", Coin, **settings).learn(400)
        assert set(model.replay_buffer.transitions().observation.ravel()) == {EPOCH, EPOCH + 1}
    model.save("coin", replay=True)
    loaded = rw.load("coin", Coin)
    assert loaded.predict(SIDES, deterministic=True)[0].tolist() == [0, 1]
    assert rw.evaluate(loaded, Coin).mean == 1
    rw.export(loaded, "coin.onnx")
    session = open_session(Path("coin.onnx").read_bytes())
    assert session.run(None, {"observation": SIDES})[0].tolist() == [0, 1]


def test_parameters_without_low_bits_fit():
    first, second = (small_ppo(Coin, n_envs=4, normalize=True, seed=seed) for seed in (0, 1))
    second.set_parameters({k: v for k, v in first.get_parameters().items() if "low_bits" not in k})
    assert same_bits(first, second)


def test_a_replay_takes_rows_with_and_without_low_bits():
    model = small("DQN", Coin, normalize=True, learning_rate=0.01).learn(8)
    model.replay_buffer.add([5.0], 0, 0.0, [6.0], True)
    model.replay_buffer.extend(rw.collect("random", Clock(7), steps=1))
    assert model.replay_buffer.transitions().observation[-2:].ravel().tolist() == [5, 7]


def test_an_observation_beyond_float32_is_refused():
    with np.errstate(over="ignore"), pytest.raises(rw.RollwrightError, match="is infinite"):
        rw.collect("random", Clock(1e300), steps=1)


def test_a_million_tenths_add_up_in_compiled_code():
    class Tenths(CompiledCounter):
        def advance(self, state, action, key):
            return rw.envs.Outcome(state, 0.1, False)

    copies, keys = VmapEnv.of(Tenths()), jax.random.split(jax.random.key(0), 1)

    def step(_, episodes):
        return copies.step(episodes, np.zeros(1, int), keys, False).state

    assert jax.lax.fori_loop(0, 10**6, step, copies.start(keys)).reward.tolist() == [100_000]


def test_small_rewards_count_beside_a_large_one_on_the_host():
    rewards = iter([1e9, 0.25, 0.25])
    env = Counter()
    env.step = lambda action: (np.zeros(1), reward := next(rewards), False, reward > 2e9, {})
    assert rw.evaluate("random", env, episodes=1, horizon=3).mean == 1e9 + 0.5
