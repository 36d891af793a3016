"""Logs without a config: as spreadsheets save them, and in the folders that people make."""

from pathlib import Path

import numpy as np
import pytest

import rollwright as rw
from rollwright.experiments.reports.report import compare, write

EUROPEAN = "r;l;t\n37,0;37;1,25\n38,0;38;2,25\n39,0;39;3,25\n"
BARE = "37.0,37,1.25\n38.0,38,2.25\n39.0,39,3.25\n"
HEADER = '#{"t_start": 10.5, "env_id": "CartPole-v1"}\n'
RESAVED = '"#{""t_start"": 10.5";" ""env_id"": ""CartPole-v1""}";\n'


def save(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def scores_of(*paths, **options):
    results = compare(paths, **options).everything
    return {(each.env, each.variant): sorted(each.scores) for each in results}


def log_into(*folders):
    """Each scores its place among them."""
    for score, folder in enumerate(folders):
        save(
            f"logs/{folder}/progress.csv", f"time/total_timesteps,rollout/ep_rew_mean\n9,{score}\n"
        )


@pytest.mark.parametrize("name", ["monitor.csv", "0.Monitor.CSV", "monitor (copy).csv"])
@pytest.mark.parametrize(
    "text",
    [
        EUROPEAN,
        f"sep=;\n{EUROPEAN}",
        RESAVED + EUROPEAN,
        BARE,
        HEADER + BARE,
        BARE.replace("\n", ",True\n"),
        HEADER + "T\tL\tR\n1.25\t37\t37\n2.25\t38\t38\n3.25\t39\t39",
    ],
)
def test_a_monitor_reads_the_same_however_it_was_saved(name, text):
    save(name, text)
    (result,) = compare([name]).everything
    curve = [[37, 75, 114], [1.25, 2.25, 3.25], [37, 37.5, 38]]
    np.testing.assert_equal(list(result.counted[0]), curve)
    assert result.env == ("CartPole-v1" if "env_id" in text else "unknown environment")


def test_a_monitor_that_lost_its_header_stays_in_its_vector():
    save("run/0.monitor.csv", HEADER + "r,l,t\n" + BARE)
    save("run/1.monitor.csv", BARE)
    (result,) = compare(["run"]).everything
    assert (result.scores.tolist(), result.steps, result.seconds) == ([38], 228, 3.25)


def test_other_numbers_without_a_header_are_no_monitor():
    save("monitor.csv", "1,2.5,3\n")
    with pytest.raises(rw.RollwrightError, match=r"line 1: this episode lacks .* a whole length"):
        compare(["monitor.csv"])


@pytest.mark.parametrize(
    ("folders", "envs"),
    [
        (["CartPole-v1/ppo", "Pendulum-v1/ppo"], ["CartPole-v1", "Pendulum-v1"]),
        (["ppo_cartpole", "ppo_pendulum"], ["CartPole-v1", "Pendulum-v1"]),
        (["ppo/CartPole-v0_1", "ppo/CartPole-v1_1"], ["CartPole-v0", "CartPole-v1"]),
        (["ppo-Pendulum-v1", "ppo-InvertedPendulum-v5"], ["Pendulum-v1", "InvertedPendulum-v5"]),
        (["ppo-My-Maze-v0", "ppo-Rooms-v2"], ["My-Maze-v0", "Rooms-v2"]),
    ],
)
def test_folders_named_after_two_environments_are_kept_apart(folders, envs):
    log_into(*folders)
    assert scores_of("logs") == {(env, "ppo (log)"): [score] for score, env in enumerate(envs)}
    assert scores_of("mine=logs") == {(env, "mine"): [score] for score, env in enumerate(envs)}
    assert scores_of("mine=logs", env="A-v0") == {("A-v0", "mine"): [0, 1]}


@pytest.mark.parametrize(
    ("folders", "groups"),
    [
        (["-0.5", "0.5"], {"-0.5": [0], "0.5": [1]}),
        (["-0.5/seed1", "-0.5/seed2", "0.5/seed1"], {"-0.5": [0, 1], "0.5": [2]}),
        (["-1", "0", "1"], {"-1": [0], "0": [1], "1": [2]}),
        (["0", "0.5", "1"], {"0": [0], "0.5": [1], "1": [2]}),
        (["s0.5", "s1.5"], {"s0.5": [0], "s1.5": [1]}),
        (["64/0", "64/1", "128/0", "128/1"], {"64": [0, 1], "128": [2, 3]}),
        (["0/a", "1/a", "0/b"], {"a": [0, 1], "b": [2]}),
        (["Model-v1", "Model-v2"], {"Model-v1": [0], "Model-v2": [1]}),
    ],
)
def test_a_number_is_a_seed_only_where_it_can_be_one(folders, groups):
    log_into(*folders)
    wanted = {("unknown environment", f"{name} (log)"): each for name, each in groups.items()}
    assert scores_of("logs") == wanted


def evaluate_into(folder, **changes):
    Path(folder).mkdir(parents=True, exist_ok=True)
    arrays = {
        "timesteps": [10, 20],
        "results": [[2, np.nan], [5, 8]],
        "successes": [[0, 0], [0, 1]],
    }
    np.savez(f"{folder}/evaluations.npz", **arrays | changes)


def test_evaluations_alone_give_the_curve_and_no_picture_of_time():
    evaluate_into("run")
    comparison = compare(["run"])
    curve = comparison.everything[0].counted[0]
    assert comparison.metric == "eval/mean_reward"
    np.testing.assert_equal([curve.steps, curve.values], [[10, 20], [2, 6.5]])
    assert compare(["run/evaluations.npz"], "eval/success_rate").everything[0].scores == [0.5]
    write(comparison, Path("report"))
    assert {path.name for path in Path("report").glob("*.png")} == {"scores.png", "steps.png"}


@pytest.mark.parametrize("folder", ["run", "run/results"])
def test_evaluations_belong_to_the_monitor_beside_or_above_them(folder):
    save("run/monitor.csv", HEADER + BARE)
    evaluate_into(folder)
    assert scores_of("run") == {("CartPole-v1", "run (SB3)"): [38]}
    assert scores_of("run", metric="eval/mean_reward") == {("CartPole-v1", "run (SB3)"): [6.5]}


@pytest.mark.parametrize(
    ("results", "message"),
    [([[1.0]], "a row of results for each"), (np.array([[1], []], object), "would need pickle")],
)
def test_unusable_evaluations_are_refused(results, message):
    evaluate_into("run", results=results)
    with pytest.raises(rw.RollwrightError, match=message):
        compare(["run"])
