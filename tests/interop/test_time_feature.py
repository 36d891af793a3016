import gymnasium as gym
import numpy as np
import pytest
from sb3_contrib.common import wrappers

import rollwright as rw
from rollwright.interop.sb3.time_feature import TimeFeatureWrapper


def nested(env):
    space = gym.spaces.Dict(observation=env.observation_space, goal=env.observation_space)
    return gym.wrappers.TransformObservation(env, lambda o: {"observation": o, "goal": -o}, space)


@pytest.mark.parametrize("options", [{}, {"test_mode": True}, {"max_steps": 7}])
@pytest.mark.parametrize("shape", [lambda env: env, nested, lambda env: env.unwrapped])
def test_it_observes_what_sb3_contribs_does(shape, options):
    ours, theirs = (
        kind(shape(gym.make("Pendulum-v1")), **options)
        for kind in (TimeFeatureWrapper, wrappers.TimeFeatureWrapper)
    )
    assert ours.observation_space == theirs.observation_space
    for seed in (0, 1):
        np.testing.assert_equal(ours.reset(seed=seed), theirs.reset(seed=seed))
        for action in np.ones((3, 1), np.float32):
            np.testing.assert_equal(ours.step(action), theirs.step(action))


def test_other_spaces_are_refused():
    with pytest.raises(rw.RollwrightError, match="needs a vector"):
        TimeFeatureWrapper(gym.make("FrozenLake-v1"))
