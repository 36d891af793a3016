"""SB3's own callbacks and our counterparts, against what they do in SB3's training."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3
from sb3_contrib.common.maskable import callbacks as contrib
from stable_baselines3.common import callbacks as sb3
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

import rollwright as rw
from rollwright import callbacks
from tests.instruments import CompiledCounter, Recorder, logged, small, small_ppo
from tests.probes import Counter, FewLegalByMethod

pytestmark = pytest.mark.filterwarnings("ignore:Training and eval env", "ignore:rich is exper")
BOTH = pytest.mark.parametrize("library", [callbacks, sb3])


def agent(counter=CompiledCounter):
    return rw.Agent(Recorder(n_steps=4), counter, n_envs=2, seed=0)


def peer():
    return stable_baselines3.A2C("MlpPolicy", DummyVecEnv([Counter] * 2), n_steps=4)


class Scoring(Counter):
    """Its episodes have these returns."""

    def __init__(self, *scores):
        super().__init__()
        self.scores = iter(scores)

    def step(self, action):
        if not self.count:
            self.length = next(self.scores)
        return super().step(action)


@pytest.mark.parametrize("counter", [Counter, CompiledCounter])
@BOTH
def test_every_n_timesteps_shows_its_child_what_sb3_does(library, counter):
    def seen(library, model):
        calls = []

        def note(locals_, _):
            episodes = [info.get("episode", {}).get("l") for info in locals_["infos"]]
            arrays = [locals_[name].tolist() for name in ("new_obs", "rewards", "dones")]
            calls.append([model.num_timesteps, locals_["n_steps"], *arrays, episodes])
            return len(calls) < 5

        model.learn(80, library.EveryNTimesteps(7, library.ConvertCallback(note)))
        return calls

    envs = DummyVecEnv([lambda: Monitor(Counter())] * 2)
    wanted = seen(sb3, stable_baselines3.A2C("MlpPolicy", envs, n_steps=4))
    assert [call[0] for call in wanted] == [8, 16, 24, 32, 40]
    assert seen(library, agent(counter)) == wanted


def test_periodic_counterparts_take_no_single_steps_and_refuse_late_writes(capsys):
    every = callbacks.EveryNTimesteps(10, None)
    agent().learn(24, [every, callbacks.LogEveryNTimesteps(4), callbacks.ProgressBarCallback()])
    assert ("new_obs" in dict(every.locals), every.last_time_trigger) == (False, 20)
    assert capsys.readouterr().out.count("24/24") == 1
    with pytest.raises(ValueError, match="read-only"):
        agent().learn(24, callbacks.EveryNTimesteps(2, lambda seen, _: seen["rewards"].fill(0)))


@BOTH
def test_log_every_n_timesteps_writes_the_only_rows(library):
    log = logged(agent(), 24, callback=library.LogEveryNTimesteps(10), log_interval=None)
    assert log.steps_with("rollout/ep_rew_mean") == log.steps_with("train/progress") == [10, 20]
    assert log.column("train/n_updates") == [1, 2]


@pytest.mark.parametrize(("most", "least"), [(0, 0), (1, 0), (1, 3), (2, 0)])
def test_training_stops_without_improvement_where_sb3s_does(most, least):
    def stop(parents, children, model):
        child = children.CallbackList([children.StopTrainingOnNoModelImprovement(most, least)])
        env = Monitor(Scoring(2, 1, 1, 3, 1, 4, 1, 1, 1, 1, 1, 1))
        judge = parents.EvalCallback(env, None, child, 1, 2, warn=False)
        return model.learn(48, judge).num_timesteps

    wanted = stop(sb3, sb3, peer())
    assert wanted < 48
    assert {stop(a, b, agent()) for a in (sb3, callbacks) for b in (sb3, callbacks)} == {wanted}


def test_the_new_callbacks_go_on_after_a_resume():
    def make(*scores):
        child = callbacks.StopTrainingOnNoModelImprovement(2)
        judge = callbacks.EvalCallback(Scoring(*scores), None, child, 1, eval_freq=1)
        return callbacks.EveryNTimesteps(6, judge)

    agent().learn(48, [make(5, 1), callbacks.StopAtStep(14)]).save("half")
    model = rw.load("half", CompiledCounter, learner=Recorder(n_steps=4))
    assert model.resume(make(2, 2)).num_timesteps == 24


@BOTH
def test_eval_callback_has_sb3s_attributes_and_can_be_switched_off(library):
    judge = library.EvalCallback(Monitor(Scoring(2, 3, 4)), None, None, 1, 0, "log", "best")
    model = agent().learn(8, judge)
    assert (judge.evaluations_results, [*Path("best").iterdir()]) == ([], [])
    judge.eval_freq = 4
    assert logged(model, 16, callback=judge).column("eval/success_rate") == [0, 1]
    assert (judge.evaluations_timesteps, judge.evaluations_length) == ([8, 16], [[2], [3]])
    assert np.load(f"{judge.log_path}.npz")["results"].tolist() == judge.evaluations_results
    judge.best_mean_reward, judge.best_model_save_path = 10, "other"
    model.learn(8, judge)
    assert (judge.last_mean_reward, [*Path("other").iterdir()]) == (4, [])
    assert rw.load("best/best_model", learner=Recorder).num_timesteps == 16


@pytest.mark.parametrize("library", [callbacks, contrib])
def test_maskable_eval_callback_plays_legal_actions(library):
    judge = library.MaskableEvalCallback(Monitor(FewLegalByMethod()), eval_freq=16)
    model = small_ppo(FewLegalByMethod(), policy_kwargs={"net_arch": []}).learn(16, judge)
    assert judge.last_mean_reward == 4
    with pytest.raises(rw.RollwrightError, match="illegal actions"):
        model.learn(
            16, library.MaskableEvalCallback(judge.eval_env, eval_freq=1, use_masking=False)
        )


def test_sb3s_other_callbacks_work(capsys):
    model = small("DQN", "CartPole-v1")
    saver = sb3.CheckpointCallback(24, ".", "model", True, True)
    model.learn(1000, [saver, sb3.ProgressBarCallback(), sb3.StopTrainingOnMaxEpisodes(3, 1)])
    assert "the DQN model reached max_episodes=3" in capsys.readouterr().out
    assert model.num_episodes == 3
    model.load_replay_buffer("model_replay_buffer_24_steps.pkl")
    assert len(model.replay_buffer) == 23  # as in SB3, the step joins it after the callbacks


class Reading(callbacks.BaseCallback):
    def __init__(self, *keys):
        super().__init__()
        self.keys, self.steps, self.ends, self.losses = keys, [], [], []

    def _on_step(self):
        self.steps.append([self.locals[key] for key in self.keys])
        self.losses.append(self.logger.name_to_value.get("train/loss"))

    def _on_rollout_end(self):
        self.ends.append([self.locals[key] for key in self.keys])


MEMORY = {"policy": "MlpLstmPolicy", "policy_kwargs": {"net_arch": [], "lstm_hidden_size": 3}}


@pytest.mark.parametrize("settings", [{}, MEMORY], ids=["plain", "memory"])
def test_values_and_log_probs_are_those_that_the_update_uses(settings):
    reader = Reading("values", "log_probs", "obs_tensor", "n_steps", "iteration", "tb_log_name")
    model = small_ppo(**settings)
    log = logged(model, 128, callback=reader, tb_log_name="mine")
    values, log_probs, observations, *counts = map(np.array, zip(*reader.steps[16:], strict=True))
    np.testing.assert_allclose(values[..., 0], model.last_samples()["values"], atol=1e-5)
    np.testing.assert_allclose(log_probs, model.last_samples()["log_probs"], atol=1e-5)
    np.testing.assert_array_equal(observations, model.last_rollout().observation)
    assert [each.tolist() for each in counts] == [[*range(16)], [1] * 16, ["mine"] * 16]
    assert reader.losses == [None] * 16 + log.column("train/loss")[:1] * 16
    model.learning_rate = 0
    model.learn(128, reader := Reading("values", "n_steps"))
    np.testing.assert_allclose(reader.ends[0][0], reader.steps[16][0], atol=1e-5)
    assert reader.ends[0][1] == 16


def test_an_off_policy_agents_locals():
    reader = Reading("buffer_actions", "actions", "env", "train_freq", "num_collected_steps")
    model = small("TD3", gym.make("Pendulum-v1"), train_freq=2).learn(4, reader)
    for number, (scaled, actions, *rest) in enumerate(reader.steps):
        np.testing.assert_allclose(scaled, actions / 2, atol=1e-6)
        assert rest == [model.get_env(), model.train_freq, number % 2 + 1]
    assert reader.locals["replay_buffer"] is model.replay_buffer
    assert ("env" in reader.locals, "values" in reader.locals) == (True, False)
    assert reader.locals.get("values", 5) == 5


@pytest.mark.parametrize(
    ("key", "advice"), [("rollout_buffer", r"last_rollout\(\)"), ("done", "Did you mean 'dones'")]
)
def test_a_key_that_we_lack_says_what_to_use(key, advice):
    with pytest.raises(KeyError, match=advice) as caught:
        agent().learn(8, sb3.ConvertCallback(lambda locals_, _: locals_[key]))
    assert isinstance(caught.value, rw.RollwrightError)


def test_state_that_is_set_up_at_the_start_survives_a_resume():
    class Listing(callbacks.PeriodicCallback):
        def _on_training_start(self):
            self.steps = []

        def _on_period(self):
            self.steps.append(self.num_timesteps)

        def state(self):
            return {"steps": self.steps}

        def restore(self, state):
            self.steps = state["steps"]

    model = agent().learn(16, [first := Listing(4), callbacks.StopAtStep(8)])
    model.save("half")
    model.resume()
    rw.load("half", CompiledCounter, learner=Recorder(n_steps=4)).resume(second := Listing(4))
    assert first.steps == second.steps == [4, 8, 12, 16]
    model.learn(8, first)
    assert first.steps == [4, 8]
