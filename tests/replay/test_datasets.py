from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces

import rollwright as rw
from tests.instruments import small


class Turns(gym.Env):
    """At step t of three, only action t is legal. Its info holds more than the mask."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(4)

    def __init__(self, timeout):
        self.timeout = timeout

    def info(self):
        goes_on = self.count < 3 or self.timeout
        return {"action_mask": np.int8((np.arange(4) == self.count) & goes_on), "time": self.count}

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return 0, self.info()

    def step(self, action):
        self.count += 1
        ends = self.count == 3
        return self.count, 1.0, ends and not self.timeout, ends and self.timeout, self.info()


@pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:.*eval_env", "ignore:.*env_spec")
@pytest.mark.parametrize("timeout", [False, True])
def test_minaris_masks_go_with_their_own_steps_and_dqn_trains_on_from_them(timeout, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))
    with minari.DataCollector(Turns(timeout), record_infos=True) as env:
        rw.collect("random", env, episodes=2, seed=0)
        dataset = env.create_dataset("turns/mine-v0")
    alone = rw.replay.Buffer(Turns.observation_space, Turns.action_space, 200)
    alone.extend(dataset)
    assert alone.transitions().extras["time"].tolist() == [1, 2, 3] * 2

    model = small("DQN", Turns(timeout))
    model.replay_buffer.extend(dataset)
    rows = model.learn(24).replay_buffer.transitions()
    legal = np.eye(4, dtype=bool)
    legal[3] |= not timeout
    assert rows.action.tolist() == [0, 1, 2] * 10
    np.testing.assert_array_equal(rows.extras["action_mask"], np.tile(legal[:3], (10, 1)))
    np.testing.assert_array_equal(rows.extras["next_action_mask"], np.tile(legal[1:], (10, 1)))
