"""gymnax's own rule of truncation is the one that holds."""

import jax
import numpy as np
from gymnax.environments import MountainCar

from tests.instruments import recorded


class Impatient(MountainCar):
    def is_truncated(self, state, params):
        return state.time >= 5


def test_an_environments_own_truncation_replaces_its_time_limit():
    env = Impatient()
    params = env.default_params.replace(max_steps_in_episode=3)
    key, truncations = jax.random.key(0), []
    _, state = env.reset(key, params)
    for _ in range(12):
        _, state, _, _, truncated, _ = env.step(key, state, 0, params)
        truncations.append(bool(truncated))
    rollout = recorded((env, params), 12)
    assert rollout["truncated"].ravel().tolist() == truncations
    assert np.flatnonzero(truncations).tolist() == [4, 9]
    assert not rollout["terminated"].any()
