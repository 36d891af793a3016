"""The arguments that `evaluate_policy` shares with SB3's and sb3-contrib's."""

import copy
import dataclasses
import functools

import numpy as np
import pytest
from stable_baselines3.common import evaluation, vec_env

import rollwright as rw
from tests.probes import Counter, FewLegalByMethod


@dataclasses.dataclass
class Idle:
    seed: int = 0

    def predict(self, observation, **keywords):
        self.keywords = keywords
        return np.zeros(len(observation), int), None


def test_a_callback_sees_what_sb3s_sees():
    names = ["i", "reward", "done", "observations", "new_observations", "actions", "dones"]
    names += ["current_rewards", "current_lengths", "episode_rewards", "episode_counts"]

    def shown(evaluate_policy):
        def note(values, _):
            calls.append(copy.deepcopy([values["info"]["cost"], *map(values.get, names)]))

        calls = []
        envs = vec_env.DummyVecEnv([functools.partial(Counter, length) for length in (2, 5)])
        return evaluate_policy(Idle(), envs, 4, True, False, note, warn=False), calls

    np.testing.assert_equal(shown(rw.evaluate_policy), shown(evaluation.evaluate_policy))


def test_any_predict_is_given_the_arguments_that_it_takes():
    class Brief:
        def predict(self, obs, deterministic=False):
            assert deterministic
            return [0] * len(obs), None

    assert (
        rw.evaluate(Brief(), Counter, 1).mean == rw.evaluate(idle := Idle(), Counter, 1).mean == 3
    )
    assert idle.keywords.keys() == {"state", "episode_start", "deterministic"}


def test_masks_are_obeyed_unless_that_is_switched_off():
    class FirstLegal:
        def predict(self, observation, action_masks=None, **_):
            return action_masks.argmax(-1), None

    envs = rw.make_vec_env(FewLegalByMethod, seed=0)
    assert rw.evaluate_policy(FirstLegal(), envs, 1) == (4, 0)
    with pytest.raises(rw.RollwrightError, match="illegal action"):
        rw.evaluate_policy(FirstLegal(), envs, 1, use_masking=False)


def test_an_agents_policy_is_given_the_masks():
    model = rw.PPO("MlpPolicy", FewLegalByMethod, policy_kwargs={"net_arch": []})
    assert rw.evaluate_policy(model.policy, model.get_env(), 2) == (4, 0)
