"""`set_logger`, SB3's output formats and the readers of its logs, beside SB3's own."""

import io
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest
from matplotlib import pyplot
from stable_baselines3.common import logger as sb3
from stable_baselines3.common import results_plotter as sb3_plotter
from stable_baselines3.common.monitor import ResultsWriter

import rollwright as rw
from rollwright.interop.sb3 import logger as ours
from rollwright.interop.sb3 import results_plotter as plotter
from tests.instruments import Recorder, logged
from tests.probes import Counter

STEPS = "time/total_timesteps"


def agent(**settings):
    return rw.Agent(Recorder(n_steps=4), Counter(), seed=0, **settings)


def test_the_files_and_the_console_are_as_sb3_writes_them(capsys):
    printed = {}
    for library in (ours, sb3):
        logger = library.configure("logs", ["stdout", "log", "csv", "json"])  # replacing the last
        for step in (1, 2):
            logger.record("train/loss", step / 8)
            logger.record("train/" + "long" * 10, 'a, "b"')
            logger.record(f"only/{step}", np.int64(step))
            logger.record("alone", True, exclude="csv")
            logger.record("hidden", 1, exclude=("log", "json"))
            for value in (1, None, 2):
                logger.record_mean("mean/value", value)
            logger.dump(step)
        logger.debug("unseen")
        logger.log("seen", 2, level=library.WARN)
        logger.set_level(library.DISABLED)
        logger.error("unseen")
        logger.record("unseen", 1)
        logger.dump()
        logger.close()
        tables = [
            pandas.read_csv("logs/progress.csv"),
            pandas.read_json("logs/progress.json", lines=True),
            ours.read_csv("logs/progress.csv"),
            ours.read_json("logs/progress.json"),
        ]
        printed[library] = capsys.readouterr().out, Path("logs/log.txt").read_text(), tables
    assert printed[ours][:2] == printed[sb3][:2]
    for mine, theirs in zip(
        printed[ours][2] + printed[sb3][2], printed[sb3][2][:2] * 4, strict=True
    ):
        pandas.testing.assert_frame_equal(mine, theirs, check_like=True)


@pytest.mark.parametrize("library", [ours, sb3])
def test_a_logger_that_is_set_gets_everything_across_calls_of_learn(library, capsys):
    model, logger = (
        agent(verbose=1, tensorboard_log="board"),
        library.configure(".", ["csv", "log"]),
    )
    model.logger.record("early", 1)
    model.set_logger(logger)
    logger.record("direct", 2)
    assert logged(model, 8).column("direct") == [2]
    model.learn(4, lambda *_: model.logger.record_mean("mean", 3), reset_num_timesteps=False)
    model.logger.record("after", 4)
    logger.dump(99)
    model.logger.warn("the end")
    table = pandas.read_csv("progress.csv").fillna(0)
    assert table[[STEPS, "early", "direct", "mean", "after"]].to_numpy().tolist() == [
        [4, 1, 2, 0, 0],
        [8, 0, 0, 0, 0],
        [12, 0, 0, 3, 0],
        [0, 0, 0, 0, 4],
    ]
    assert Path("log.txt").read_text().endswith("-\nthe end\n")
    assert (capsys.readouterr().out, Path("board").exists()) == ("", False)
    assert (model.logger.get_dir(), model.logger.output_formats) == (".", logger.output_formats)


class Keeping(ours.KVWriter):
    def __init__(self):
        self.rows = []

    def write(self, key_values, key_excluded, step=0):
        assert key_values.keys() == key_excluded.keys()
        self.rows.append((step, key_values, key_excluded))


def test_a_users_format_gets_raw_values_and_their_exclusions():
    model, kept, file = agent(), Keeping(), io.StringIO()
    model.set_logger(ours.Logger(None, [ours.HumanOutputFormat(file), kept]))
    model.logger.record("list", [1, 2], exclude="mlflow")
    log = logged(model, 4)
    ((step, values, excluded),) = kept.rows
    assert (step, values["list"], values["rollout/ep_rew_mean"]) == (4, [1, 2], 3)
    assert (excluded["list"], log.column("list")) == (("mlflow",), ["[1, 2]"])
    assert "|    ep_rew_mean " in file.getvalue()
    assert model.logger.dir is None


def test_the_default_formats_last_until_the_next_learn(capsys):
    model, always, once = agent(verbose=1), Keeping(), Keeping()
    model.logger.output_formats.append(always)

    class Adding(rw.callbacks.BaseCallback):
        def _on_training_start(self):
            self.logger.output_formats.append(once)

    model.learn(4, Adding())
    capsys.readouterr()
    model.logger.record("score", 7)
    model.logger.dump(5)
    assert capsys.readouterr().out == "-------------\n| score | 7 |\n-------------\n"
    model.verbose = 0
    model.learn(4).logger.info("unseen")
    assert capsys.readouterr().out == ""
    assert [[row[0] for row in each.rows] for each in (always, once)] == [[4, 5, 4], [4, 5]]
    assert Path(model.logger.dir).is_dir()
    Path(model.logger.dir).rmdir()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ours.configure(".", ["csv", "tensorbord"]), "Did you mean 'tensorboard'"),
        (lambda: ours.Logger(None, ["csv"]), r"use configure\(\)"),
        (lambda: agent().set_logger("logs"), r"what configure\(\) or Logger\(\) gives"),
        (lambda: agent().logger.record_mean("a", "text"), "a has no mean"),
        (lambda: ours.read_json("progress.csv"), "line 1: this is not a row of JSON"),
        (lambda: plotter.load_results("."), "no file whose name ends in monitor.csv"),
        (lambda: plotter.ts2xy({"r": []}, "timestep"), "Did you mean 'timesteps'"),
        (lambda: plotter.plot_curves([([], [])], "episodes", "t"), "nothing to plot"),
    ],
)
def test_mistakes_are_named_and_replace_no_file(call, message):
    Path("progress.csv").write_text("kept")
    with pytest.raises(rw.RollwrightError, match=message):
        call()
    assert Path("progress.csv").read_text() == "kept"


def write_monitors(episodes):
    random = np.random.default_rng(0)
    for number, count in enumerate([episodes, episodes // 2, 0]):
        extras = ("is_success", "level", "cost")
        writer = ResultsWriter(str(number), {"t_start": 1e3 + number, "env_id": "A-v0"}, extras)
        for second in np.cumsum(random.random(count)):
            row = {"r": random.normal(), "l": random.integers(1, 50), "t": second}
            writer.write_row(row | {"is_success": row["r"] > 0, "level": "a, b", "cost": number})
        writer.close()


@pytest.mark.parametrize("x_axis", plotter.POSSIBLE_X_AXES)
def test_results_and_their_plots_are_sb3s(x_axis):
    write_monitors(120)
    pandas.testing.assert_frame_equal(plotter.load_results("."), sb3_plotter.load_results("."))
    pyplot.switch_backend("agg")
    drawn = []
    for library in (plotter, sb3_plotter):
        library.plot_results(["."], 4000, x_axis, "Title")
        axes = pyplot.gca()
        labels = axes.get_title(), axes.get_xlabel(), axes.get_ylabel()
        points = axes.collections[0].get_offsets().ravel(), axes.lines[0].get_xydata().ravel()
        drawn.append((labels, np.concatenate([*points, axes.get_xlim()])))
        pyplot.close()
    assert drawn[0][0] == drawn[1][0]
    np.testing.assert_allclose(drawn[0][1], drawn[1][1])


def test_results_can_be_read_before_an_episode_ends_and_while_one_is_written():
    write_monitors(0)
    x, y = plotter.ts2xy(plotter.load_results("."), "timesteps")
    assert [len(each) for each in plotter.window_func(x, y, 50, np.mean)] == [0, 0]
    with Path("0.monitor.csv").open("a") as file:
        file.write("2.5,3,0.5,True,a,1\r\n4.0,")
    assert plotter.load_results(".")[["r", "l", "t"]].to_numpy().tolist() == [[2.5, 3, 0.5]]


def test_a_monitor_file_from_a_spreadsheet_is_read():
    lines = '"#{""t_start"": 5,5"; """env_id"": ""A""}";;\nr;l;t;cost\n-1,5;3;0,25;2,5\n'
    Path("monitor.csv").write_text(lines, "utf-16")
    assert plotter.load_results(".").to_numpy().tolist() == [[0, -1.5, 3, 0.25, 2.5]]


def test_a_missing_pandas_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(rw.RollwrightError, match="pip install pandas"):
        plotter.load_results(".")
