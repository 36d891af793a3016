"""Where evaluation plays, on which episodes, and for how long."""

import io
import os
import random
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image, ImageSequence
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import rollwright as rw
from rollwright.callbacks import CheckpointCallback, EvalCallback
from rollwright.evaluation import playing, video
from rollwright.training import concurrency
from tests.instruments import CompiledCounter, Recorder, Rows, logged
from tests.probes import Counter


def agent(env, **settings):
    return rw.Agent(Recorder(n_steps=4), env, **{"seed": 0, **settings})


class Lessons(Counter):
    """Keeps its length where no copy could see it."""

    def __init__(self):
        super().__init__()
        self.plan = {"lengths": [3]}

    def lengthen(self, length):
        self.plan["lengths"].append(length)

    def reset(self, **arguments):
        self.length = self.plan["lengths"][-1]
        return super().reset(**arguments)


def by_callback(model, env):
    evaluator = EvalCallback(env, n_eval_episodes=2, eval_freq=4, verbose=0)
    model.learn(8, evaluator)
    return evaluator.last_mean_reward


WAYS = pytest.mark.parametrize(
    "score",
    [
        lambda model, env: rw.evaluate_policy(model, env, 2)[0],
        lambda model, env: rw.evaluate(model, env, 2).mean,
        lambda model, env: rw.collect(model, env, episodes=2).episodes.mean,
        by_callback,
    ],
    ids=["evaluate_policy", "evaluate", "collect", "EvalCallback"],
)


@WAYS
@pytest.mark.parametrize("is_training", [True, False])
def test_the_environment_that_is_passed_plays(score, is_training):
    env = rw.make_vec_env(Lessons, 2)
    model = agent(env if is_training else Lessons)
    env.env_method("lengthen", 7)
    assert score(model, env) == 7


@WAYS
@pytest.mark.parametrize("counter", [Counter, CompiledCounter])
def test_the_agents_own_environment_plays_with_its_changes(score, counter):
    model = agent(counter, n_envs=2)
    model.get_env().set_attr("length", 7)
    assert (score(model, None), score(model, model.get_env())) == (7, 7)


def test_a_callback_follows_a_curriculum_and_a_new_environment():
    def teach(locals_, _):
        model = locals_["self"]
        if model.num_timesteps == 5:
            model.get_env().set_attr("length", 5)
        elif model.num_timesteps == 9:
            model.set_env(Counter, env_kwargs={"length": 8})

    log = logged(agent(Counter), 12, callback=[teach, EvalCallback(eval_freq=4)])
    assert log.column("eval/mean_reward") == [3, 5, 8]


def test_the_agents_own_id_keeps_its_arguments_unless_others_are_given():
    model = agent("Pendulum-v1", env_kwargs={"max_episode_steps": 9})
    assert rw.evaluate(model, "Pendulum-v1", 1).lengths == 9
    assert rw.evaluate(model, "Pendulum-v1", 1, env_kwargs={}).lengths == 200


def test_a_vec_normalize_keeps_its_statistics_unless_a_callback_syncs_them():
    training, other = (VecNormalize(DummyVecEnv([Counter]), norm_reward=False) for _ in range(2))
    model = agent(training).learn(8)
    other.obs_rms.mean[:], other.obs_rms.var[:], other.obs_rms.count = 1, 4, 100
    seen = rw.collect(model, other, episodes=1).observations
    rw.evaluate_policy(model, other, 2)
    np.testing.assert_allclose(seen.ravel(), [-0.5, 0, 0.5], atol=1e-6)
    assert (other.obs_rms.mean, other.obs_rms.count, other.training) == (1, 100, True)
    by_callback(model, other)
    assert other.obs_rms.mean == training.obs_rms.mean != 1


@pytest.mark.parametrize("is_factory", [False, True])
def test_playing_in_the_training_environment_teaches_gymnasiums_normaliser_nothing(is_factory):
    env = gym.wrappers.NormalizeObservation(Counter())
    model = agent((lambda: env) if is_factory else env).learn(8)
    before = env.obs_rms.count
    rw.evaluate_policy(model, model.get_env(), 2)
    assert (env.obs_rms.count, env.update_running_mean) == (before, True)


class Lottery(Counter):
    """Pays what it draws from its own generator, or from the global ones."""

    def __init__(self, is_global=False):
        super().__init__(1)
        self.is_global, self.bonus = is_global, is_global and np.random.rand()

    def step(self, action):
        observation, _, *rest = super().step(action)
        drawn = np.random.rand() + random.random() if self.is_global else self.np_random.random()
        return observation, drawn + self.bonus, *rest


def seeded(env):
    env.reset(seed=5)
    return env


@pytest.mark.parametrize(
    "make", [lambda: None, Lottery, lambda: Lottery, lambda: gym.wrappers.TimeLimit(Lottery(), 9)]
)
@pytest.mark.parametrize("is_global", [False, True])
def test_successive_evaluations_are_new_and_follow_from_the_agents_seed(make, is_global):
    def scores(seed):
        model, env = agent(Lottery, env_kwargs={"is_global": is_global}, seed=seed), make()
        log = logged(model, 12, callback=EvalCallback(make(), eval_freq=4, n_eval_episodes=1))
        by_hand = [rw.evaluate_policy(model, env or model.get_env(), 1)[0] for _ in range(3)]
        return [*log.column("eval/mean_reward"), *by_hand]

    assert scores(1) == scores(1)
    assert len({*scores(1), *scores(2)}) == 12


def sb3s(seed):
    (env := DummyVecEnv([Lottery])).seed(seed)
    return env


@pytest.mark.parametrize(
    "make", [lambda: rw.make_vec_env(Lottery, seed=5), lambda: seeded(Lottery()), lambda: sb3s(5)]
)
def test_an_environments_own_seed_holds(make):
    wanted, env = np.random.default_rng(5).random(2).tolist(), make()
    assert [rw.evaluate_policy(agent(Lottery), env, 1)[0] for _ in wanted] == pytest.approx(wanted)
    log = logged(agent(Lottery), 8, callback=EvalCallback(make(), eval_freq=4, n_eval_episodes=1))
    assert log.column("eval/mean_reward") == pytest.approx(wanted)


def test_evaluating_leaves_trainings_global_generators_alone():
    def meddle(locals_, _):
        rw.evaluate(locals_["self"], episodes=1, seed=None)
        rw.collect("random", lambda: Lottery(True), steps=2)

    plain, meddled = (
        logged(agent(lambda: Lottery(True)), 8, callback=callback).episodes
        for callback in (None, [meddle, EvalCallback(eval_freq=2)])
    )
    assert plain == meddled


# Episodes that do not end


class Stuck(Counter):
    def observe(self):
        return np.zeros(1, np.float32)


@pytest.fixture
def _short_patience(monkeypatch):
    for name, steps in {"LONGEST": 300, "_REVIEWED": 100, "_WATCHED": 10}.items():
        monkeypatch.setattr(playing, name, steps)


def test_an_agent_that_walks_into_a_wall_is_cut_after_10_000_steps():
    result = rw.evaluate(lambda _: 3, "CliffWalking-v1", 1)
    assert str(result) == "return -10000.00 ± 0.00 over 1 episodes (1 cut short)"


@pytest.mark.usefixtures("_short_patience")
@pytest.mark.parametrize(
    ("make", "length", "is_cut"),
    [
        (lambda: Stuck(10**9), 100, True),
        (lambda: Counter(10**9), 300, True),
        (lambda: CompiledCounter(10**9), 300, True),
        (lambda: Counter(250), 250, False),
        (lambda: gym.wrappers.TimeLimit(Stuck(10**9), 350), 350, False),
        (lambda: CompiledCounter(350, timeout=True), 350, False),
    ],
)
def test_only_episodes_with_no_time_limit_are_cut(make, length, is_cut):
    result, data = rw.evaluate("random", make(), 2), rw.collect("random", make(), episodes=2)
    for each in (result, data.episodes):
        assert (each.returns.tolist(), each.cut.tolist()) == ([length] * 2, [is_cut] * 2)
    ends = np.flatnonzero(data.truncations | data.terminations).tolist()
    assert ends == [length - 1, 2 * length - 1]
    assert np.flatnonzero(data.episode_starts).tolist() == [0, length]


@pytest.mark.usefixtures("_short_patience")
def test_cut_episodes_are_marked_wherever_scores_go():
    def envs():
        return gym.vector.SyncVectorEnv([Counter, lambda: Stuck(10**9)])

    with pytest.warns(UserWarning, match="2 of 4 episodes were cut"):
        assert rw.evaluate_policy("random", envs(), 4) == (51.5, 48.5)
    evaluator = EvalCallback(envs(), n_eval_episodes=4, eval_freq=4, log_path=".")
    assert logged(agent(Counter), 4, callback=evaluator).column("eval/cut_episodes") == [2]
    saved = np.load("evaluations.npz")
    assert saved["ep_lengths"].tolist() == [[3, 3, 100, 100]]
    assert saved["successes"].tolist() == [[1, 1, 0, 0]]


@pytest.mark.usefixtures("_short_patience")
def test_a_horizon_replaces_the_usual_limit():
    assert rw.evaluate("random", Stuck(400), 2, horizon=10**9).lengths.tolist() == [400, 400]
    data = rw.collect("random", Counter(9), episodes=2, horizon=2, reset_options={"start": 3})
    assert data.observations.ravel().tolist() == [3, 4, 3, 4]
    assert data.truncations.tolist() == [False, True] * 2


class Drawn(Lessons):
    def render(self):
        return np.full((2, 2, 3), 50 * min(self.count, 2), np.uint8)


def test_a_film_is_of_the_environment_that_is_passed_and_marks_its_cut():
    model = agent(env := rw.make_vec_env(Drawn, 2))
    env.env_method("lengthen", 5, indices=0)
    options = {"seed": 0, "deterministic": True, "episodes": 2, "max_steps": 7, "fps": 10}
    result = video.record(model, Path("film.gif"), env=env, **options)
    assert (result.lengths.tolist(), result.cut.tolist()) == ([5, 2], [False, True])
    stills = ImageSequence.Iterator(Image.open(io.BytesIO(Path("film.gif").read_bytes())))
    assert [each.info["duration"] for each in stills] == [100, 100, 300, 100, 100]


class Pressed(Counter):
    """Endless, and somebody loses patience."""

    def step(self, action):
        if self.total == 5:
            os.kill(os.getpid(), signal.SIGINT)
        assert self.total < 100, "the signal is being kept waiting"
        return super().step(action)


@pytest.mark.parametrize("steps", [4, 8])
def test_ctrl_c_abandons_an_evaluation_and_a_resume_takes_it_again(steps, monkeypatch):
    monkeypatch.setattr(concurrency, "_GRACE_SECONDS", 0)
    saver, log = CheckpointCallback(999, "."), Rows()
    with pytest.raises(KeyboardInterrupt, match="rl_model_4_steps"):
        agent(Counter).learn(steps, [EvalCallback(Pressed(10**9), eval_freq=4), saver])
    model = rw.load("rl_model_4_steps", Counter, learner=Recorder(n_steps=4))
    model.resume(EvalCallback(Counter(), eval_freq=4, log_path="log"), sinks=[log])
    assert log.steps_with("eval/mean_reward") == list(range(4, steps + 1, 4))
    assert np.load(Path("log/evaluations.npz"))["results"].shape == (steps // 4, 5)
