import csv
import html
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib.figure
import numpy as np
import pytest

import rollwright as rw
from rollwright.cli.main import main
from rollwright.experiments.config import Config
from rollwright.experiments.reports.comparison import run_table, settings_table
from rollwright.experiments.reports.report import compare

HEADER = "time/total_timesteps,rollout/ep_rew_mean,time/time_elapsed\n"
NAMES = ['<img src=x onerror="document.title=1">', "=1+1", "_$\\frac{$ 名", "@a,b\nc"]


def make_run(path, score, env="CartPole-v1", algorithm="ppo", last=1000, done=True, **flags):
    """A run whose curve is a line from 0 to `score` at step 1,000."""
    folder = Path(path)
    folder.mkdir(parents=True)
    config = Config.resolve(algorithm, env, flags)
    (folder / "config.yaml").write_text(config.to_yaml())
    rows = (f"{step},{score * step / 1000},{step / 100}\n" for step in range(100, last + 1, 100))
    (folder / "progress.csv").write_text(HEADER + "".join(rows))
    if done:
        (folder / "model.zip").touch()
    return folder


def make_seeds(path, scores, **options):
    for seed, score in enumerate(scores):
        make_run(f"{path}/seed-{seed}", score, seed=seed, **options)


def scores_of(*paths, **options):
    results = compare(paths, **options).everything
    return {(each.env, each.variant): each.scores.tolist() for each in results}


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A report on awkward names, and whether making it imported JAX."""
    folder = tmp_path_factory.mktemp("study")
    for index in range(len(NAMES)):
        scores = np.array([-10, 2, 4, 90]) - index
        make_seeds(folder / str(index), scores, env_kwargs={"</table>": NAMES[index]})
    paths = [f"{name}={folder / str(index)}" for index, name in enumerate(NAMES)]
    script = "from rollwright.cli.main import *; main(); sys.exit('jax' in sys.modules)"
    command = [sys.executable, "-W", "error", "-c", script, "report", *paths]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "report"


def test_the_files_hold_the_scores_and_names_stay_text_in_a_spreadsheet(study):
    pictures = {"scores.png", "steps.png", "time.png", "improvement.png"}
    assert {path.name for path in study.glob("*.png")} == pictures
    rows = read_csv(study / "scores.csv")
    assert [row["variant"] for row in rows] == [NAMES[0], "'=1+1", NAMES[2], "'@a,b\\nc"]
    assert [row["config.env_kwargs.</table>"] for row in rows] == [row["variant"] for row in rows]
    wanted = {
        "iqm": "3",
        "mean": "21.5",
        "scored": "4",
        "seconds": "10",
    }
    assert wanted.items() <= rows[0].items()
    widening = (4 / 3) ** 0.5 * 3.1824 / 1.96  # of the resamples' percentiles, which are -10 and 90
    ends = [float(rows[0][end]) for end in ("low", "high")]
    assert ends == pytest.approx([3 - 13 * widening, 3 + 87 * widening], rel=1e-3)
    assert read_csv(study / "improvement.csv")[0]["probability"] == "0.625"  # 10 pairs of 16
    assert [row["score"] for row in read_csv(study / "runs.csv")[:4]] == ["-10", "2", "4", "90"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_shows_the_pictures_and_names_as_text(study, tmp_path):
    # The page allows no script, so a copy without that rule reports what the browser made of it.
    page = (study / "report.html").read_text(encoding="utf-8")
    page, rules = re.subn(r'<meta http-equiv="Content-Security-Policy"[^>]*>', "", page)
    probe = """<script>onload = () => document.body.innerText = JSON.stringify([
        document.title, [...document.images].map(image => image.naturalWidth > 500),
        performance.getEntriesByType("resource").length,
        [...document.querySelector("tbody").rows].map(row => row.cells[1].innerText)])</script>"""
    Path("alone.html").write_text(page + probe, encoding="utf-8")
    quiet = "gpu quic background-networking component-update sync"
    command = ["chromium", "--headless", "--no-first-run", f"--user-data-dir={tmp_path / 'data'}"]
    command += [f"--disable-{name}" for name in quiet.split()]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND"]
    command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command += ["--dump-dom", (tmp_path / "alone.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=180).stdout.decode()
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))
    names = [*NAMES[:3], "@a,b\\nc"]
    assert seen == ["16 runs of 4 variants in CartPole-v1", [True] * 4, 0, names]
    assert rules == 1


def test_pictures_show_names_as_they_are_and_curves_where_they_belong(monkeypatch):
    make_seeds("a", [10, 20, 60])
    make_run("a/cut", 500, seed=9, last=300, done=False)
    figures = []
    monkeypatch.setattr(
        matplotlib.figure.Figure, "savefig", lambda self, *_, **__: figures.append(self)
    )
    main(["report", "_$x$=a"])
    steps, time, _ = figures
    name = steps.legends[0].get_texts()[0]
    assert (name.get_text(), name.get_parse_math()) == ("_$x$", False)
    for figure, end in ((steps, 1000), (time, 10)):
        dotted, middle = figure.axes[0].lines
        assert dotted.get_xydata()[-1] == pytest.approx([0.3 * end, 150])
        assert middle.get_ydata() == pytest.approx(middle.get_xdata() * 30 / end)
        assert middle.get_xdata()[-1] == end


def test_variants_are_named_by_what_differs_within_an_environment():
    for env in ("CartPole-v1", "Pendulum-v1"):  # whose presets differ in much else
        make_seeds(f"runs/{env}/deep/slow", [1, 2], env=env, gamma=0.99991)
        make_seeds(f"runs/{env}/fast", [3], env=env, gamma=0.99992, keep_checkpoints=1)
        make_run(f"runs/{env}/other", 4, env=env, gamma=0.99992, seed=1, verbose=1)
    make_run("runs/dqn", 5, algorithm="dqn")
    Path("runs/circle").symlink_to(Path("runs").absolute())
    assert scores_of("runs", "runs/dqn") == {
        **{(env, "ppo gamma=0.99991"): [1, 2] for env in ("CartPole-v1", "Pendulum-v1")},
        **{(env, "ppo gamma=0.99992"): [3, 4] for env in ("CartPole-v1", "Pendulum-v1")},
        ("CartPole-v1", "dqn"): [5],
    }
    table = settings_table(compare(["runs"]), "Pendulum-v1")
    assert table == (["variant", "gamma"], [[f"ppo gamma={g}", g] for g in ("0.99992", "0.99991")])


def test_many_differences_give_a_short_name_and_a_whole_table():
    for index, gamma in enumerate((0.9, 0.8)):
        make_run(f"runs/{index}", 1, gamma=gamma, n_epochs=index + 1, vf_coef=gamma, ent_coef=gamma)
    comparison = compare(["runs"])
    assert comparison.variants == ["ppo gamma=0.9 …", "ppo gamma=0.8 …"]
    assert len(settings_table(comparison, "CartPole-v1").header) == 5


def test_runs_that_stopped_failed_or_repeat_are_told_of_and_not_scored():
    make_seeds("runs", [10, 20])
    make_run("runs/twice", 10, seed=0)
    make_run("runs/stopped", 1000, seed=2, last=500, done=False)
    failed = make_run("runs/failed", 0, seed=3, done=False)
    (failed / "progress.csv").unlink()
    (failed / "error.txt").write_text("Traceback\nreward is NaN\n")
    comparison = compare(["runs"])
    rows = {Path(row[2]).name: (row[4], row[5], row[-1]) for row in run_table(comparison).rows}
    assert rows == {
        "seed-0": ("finished", 10, ""),
        "seed-1": ("finished", 20, ""),
        "twice": ("finished", None, "It repeats the settings and seed of runs/seed-0."),
        "stopped": ("unfinished", None, ""),
        "failed": ("failed", None, "reward is NaN"),
    }
    assert "leave out 3 of 5 runs" in comparison.notes[0]
    assert "fewer than 3 runs has no interval" in comparison.notes[1]
    assert scores_of("runs", at=450) == {("CartPole-v1", "ppo"): [4.5, 9, 450]}
    assert scores_of("runs", at=800) == {("CartPole-v1", "ppo"): [8, 16]}


def test_unequal_lengths_are_pointed_out_and_single_runs_are_not_paired():
    make_run("runs/long", 10, steps=1000)
    make_run("runs/short", 10, steps=400, last=400)
    comparison = compare(["runs"])
    assert (
        "scored after 400 to 1,000 steps. To score all at one step, pass --at 400"
        in comparison.notes[0]
    )
    assert not comparison.improvements


def test_several_environments_are_normalised_and_only_whole_variants_aggregated():
    for name, (cart, swing) in {
        "ppo": ([100, 300], [-10, -20]),
        "a2c": ([0, 400], [-50, -30]),
    }.items():
        make_seeds(f"runs/{name}/cart", cart, algorithm=name)
        make_seeds(f"runs/{name}/swing", swing, algorithm=name, env="Pendulum-v1")
    make_seeds("runs/dqn", [900, 50], algorithm="dqn")
    comparison = compare(["runs"])
    # ppo has 0.25, 0.75, 0.75 and 1; a2c has 0, 0, 0.5 and 1.
    assert {name: each.value for name, each in comparison.overall.items()} == {
        "ppo": 0.75,
        "a2c": 0.25,
    }
    assert "these have no overall one: dqn" in comparison.notes[0]
    pairs = {pair: (each.value, count) for pair, (each, count) in comparison.improvements.items()}
    assert pairs == {("ppo", "a2c"): (0.75, 2), ("ppo", "dqn"): (0.5, 1), ("a2c", "dqn"): (0.25, 1)}
    ranges = {"CartPole-v1": (0, 1000), "Pendulum-v1": (-100, 0)}
    assert compare(["runs"], ranges=ranges).overall["ppo"].value == pytest.approx(0.55)


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        ("\ufeff" + (HEADER + "1,5,0\n\n \n2,7,1").replace("\n", "\r\n"), 7),
        (HEADER + "1,5,0\n2,7,1\n3,1", 7),  # half written
        (HEADER + '1,"5",0\n2,7,\n3,,2\n4,nan,3\n', 7),
        (HEADER + "1,5,0\n2,seven,1\n", "line 3: 'seven' is not a number"),
        (HEADER + "1,5,0\n2,7,5,1\n", "line 3: it has 4 cells, for 3 columns"),
        (HEADER + "2,5,0\n1,7,1\n", "steps go back"),
        (HEADER.replace(",", ";") + "1;5;0\n2;7,25;1,5\n3;NA;2\n", 7.25),
        ("runs/a,1/2/2024,\n" + HEADER.upper() + "-,-,s\n1,5,0\n2,7,1\n,,\n", 7),
        (HEADER + '"1,024",5.5,0\n"2,048","1,007",1\n', 1007),
        (HEADER.replace(",", ";") + "1.024;5;0\n", "steps are not whole numbers"),
        ("1,5,0\n", "must start with the names of its columns"),
        (HEADER.replace("rew_", "reward_") + "1,5,0\n", "Did you mean 'rollout/ep_reward_mean'"),
        (HEADER, "holds no rollout/ep_rew_mean yet"),
        ("", "holds no rollout/ep_rew_mean yet"),
    ],
)
def test_a_log_is_read_rightly_or_refused_with_the_cause(text, outcome):
    Path("progress.csv").write_text(text, encoding="utf-8", newline="")
    if isinstance(outcome, str):
        with pytest.raises(rw.RollwrightError, match=outcome):
            compare(["progress.csv"])
    else:
        assert list(scores_of("progress.csv").values()) == [[outcome]]


def test_damaged_runs_do_not_stop_the_others():
    make_seeds("runs", [1, 2, 3])
    Path("runs/seed-0/config.yaml").write_text("algorithm: [")
    Path("runs/seed-1/progress.csv").write_bytes(b"\xff\x00")
    comparison = compare(["runs"])
    assert comparison.everything[0].scores.tolist() == [3]
    assert "seed-0 is left out" in comparison.notes[0]
    assert "seed-1/progress.csv is not text" in comparison.notes[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name the runs"),
        (["absent"], "no such file or folder: absent"),
        (["run", "empty"], "empty holds no run folder"),
        (["run/model.zip"], "is not a run"),
        (["run", "--at", "0"], "--at must be"),
        (["run", "--ranges", "{CartPole-v1: [1, 1]}"], "two different scores"),
        (["run", "--ranges", "{CartPole-v0: [0, 1]}"], "Did you mean 'CartPole-v1'"),
        (["run", "--out", "run/model.zip"], "Cannot write run/model.zip"),
    ],
)
def test_a_mistake_gives_one_message(arguments, message, capsys):
    make_run("run", 1)
    Path("empty").mkdir()
    with pytest.raises(SystemExit, match="2"):
        main(["report", *arguments])
    assert message in capsys.readouterr().err
