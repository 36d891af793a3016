"""On files that SB3 itself has just written."""

import csv
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

import rollwright as rw
from rollwright.experiments.reports.report import compare

ENV = "CartPole-v1"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sb3")
    env = make_vec_env(ENV, 3, seed=0, monitor_dir=str(folder))
    model = A2C("MlpPolicy", env, n_steps=100, seed=0, policy_kwargs={"net_arch": []})
    model.set_logger(configure(str(folder), ["csv"]))
    evaluations = EvalCallback(make_vec_env(ENV, seed=0), n_eval_episodes=1, eval_freq=450)
    model.learn(3000, evaluations, log_interval=1)
    assert len(model.ep_info_buffer) == 100  # so the window has moved
    return folder


def logged(folder, key):
    with (folder / "progress.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row[key]]
    return np.array([[float(row["time/total_timesteps"]), float(row[key])] for row in rows]).T


def only_run(*paths, **options):
    (result,) = compare(list(map(str, paths)), **options).everything
    (run,) = result.group.runs
    return run


def play(env, steps=60):
    env.reset(seed=0)
    for _ in range(steps):
        if any(env.step(0)[2:4]):
            env.reset()
    env.close()
    return env.get_episode_lengths()


@pytest.mark.parametrize("metric", ["rollout/ep_rew_mean", "eval/mean_reward"])
def test_progress_gives_the_curve_and_monitors_the_environment(written, metric):
    run = only_run(written, metric=metric)
    assert run.env == ENV
    np.testing.assert_array_equal([run.curve.steps, run.curve.values], logged(written, metric))
    assert np.isfinite(run.curve.seconds).all()  # though evaluations' rows have no time


def test_a_vectors_monitors_give_exactly_the_means_that_sb3_logged(written):
    curve = only_run(*written.glob("*.monitor.csv")).curve
    steps, means = logged(written, "rollout/ep_rew_mean")
    assert curve.values[np.searchsorted(curve.steps, steps, "right") - 1] == pytest.approx(means)
    with pytest.raises(rw.RollwrightError, match="Monitor files hold no eval/mean_reward"):
        only_run(written / "0.monitor.csv", metric="eval/mean_reward")


def test_a_monitor_that_appends_keeps_its_steps_and_its_clock_rising():
    lengths = play(Monitor(gym.make(ENV), "log/"))
    lengths += play(Monitor(gym.make(ENV), "log/.monitor.csv", override_existing=False))
    curve = only_run("log").curve
    np.testing.assert_array_equal(curve.steps, np.cumsum(lengths))
    assert curve.values[-1] == pytest.approx(np.mean(lengths))
    assert (np.diff(curve.seconds) > 0).all()


def test_numbered_monitors_that_ran_in_turn_are_seeds():
    for seed in range(2):
        play(Monitor(gym.make(ENV), f"a2c/{seed}"))
    comparison = compare(["a2c"])
    (result,) = comparison.everything
    assert (result.variant, len(result.scores), result.steps <= 60) == ("a2c (SB3)", 2, True)
    assert "did not run together" in comparison.notes[0]


def test_a_vec_monitor_names_no_environment(written):
    env = VecMonitor(DummyVecEnv([lambda: gym.make(ENV)] * 2), "vector/monitor.csv")
    env.reset()
    for _ in range(30):
        env.step(np.zeros(2, int))
    env.close()
    assert only_run("vector").env == "unknown environment"
    assert only_run("vector", env="Mine-v0").env == "Mine-v0"
    comparison = compare(["vector", str(written)])
    assert list(comparison.results) == [ENV]
    assert "Name it with --env" in comparison.notes[0]


def test_folders_are_seeds_only_if_their_names_say_so(written):
    names = ["ppo/CartPole-v1_1", "ppo/CartPole-v1_2", "DQN_1", "DQN_2", "a2c-seed0", "a2c-seed1"]
    for name in [*names, "n_steps_128", "n_steps_256", "lr=0.1/0", "lr=0.1/1", "lr=0.2/0"]:
        shutil.copytree(written, Path("logs", name))

    def counts(path):
        return {result.variant: len(result.scores) for result in compare([path]).everything}

    expected = {"ppo": 2, "DQN": 2, "a2c": 2, "n_steps_128": 1, "n_steps_256": 1}
    expected |= {"lr=0.1": 2, "lr=0.2": 1}
    assert counts("logs") == {f"{name} (SB3)": count for name, count in expected.items()}
    assert counts("a=b=logs/lr=0.1") == {"a=b": 2}
