"""Keeping the agent whose training score was best."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import rollwright as rw
from rollwright.callbacks import SaveBest, StopAtStep

SMALL = {"n_steps": 2, "policy_kwargs": {"net_arch": []}, "stats_window_size": 2}


class Hill(gym.Env):
    """Episodes of one step, whose rewards peak at the tenth. The first is a fluke."""

    observation_space, action_space, count = spaces.Box(-1, 1, (1,)), spaces.Discrete(2), 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        return self.reset()[0], 5 if self.count == 1 else -abs(self.count - 10), True, False, {}


def test_the_file_is_of_the_best_window_also_across_a_resume_from_before_it():
    model = rw.A2C("MlpPolicy", env := Hill(), **SMALL)
    model.learn(20, [saving := SaveBest("best", every=1), StopAtStep(6)]).save("early")
    assert saving.best_score == -1.5  # the fluke counts only with its neighbour
    model.resume([saving])
    assert (saving.best_score, rw.load("best/best_model").num_timesteps) == (-0.5, 10)
    env.count = 11  # from here on, all is worse than the file, and some is better than the resumed
    rw.load("early", env).resume([SaveBest("best", every=1)])
    assert rw.load("best/best_model").num_timesteps == 10


def test_a_run_can_choose_its_best_without_evaluating():
    settings = {"steps": 400, "eval_every": 0, "best_by_training": True, "stats_window_size": 3}
    run = rw.train("a2c", "CartPole-v1", n_envs=1, out="run", **settings)
    best, last = run.load(best=True), run.load()
    found, final = (np.mean([e["r"] for e in each.ep_info_buffer]) for each in (best, last))
    assert found >= final
    assert len(best.ep_info_buffer) == 3
