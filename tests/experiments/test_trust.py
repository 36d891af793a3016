"""A run folder from someone else imports nothing that this user has not named or trusted."""

import shutil
import sys
from pathlib import Path

import pytest
import yaml

import rollwright as rw
from rollwright.experiments.config import Config
from tests.experiments.test_own_code import STILL, refusal, run

pytestmark = pytest.mark.usefixtures("mine")

TELLTALE = "open('imported', 'w').close()\ndef bonus(transition): return 0.0\n"


def theirs(file="config.yaml", **settings):
    """A stranger's folder, and a module of theirs that leaves a file if it is imported."""
    Path("theirs.py").write_text(TELLTALE)
    Path("run/checkpoints").mkdir(parents=True, exist_ok=True)
    values = {"algorithm": "ppo", "env": "CartPole-v1", "steps": 8, "seed": 0, **settings}
    Path("run", file).write_text(yaml.safe_dump(values))


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "theirs:Learner"},
        {"algorithm": "theirs", "registered": {"theirs": ["theirs:Learner"]}},
        {"env": "theirs:Maze-v0"},
        {"env": "theirs:1st/Maze-v0"},
        {"tasks": ["theirs:Maze-v0"]},
        {"env_kwargs": {"inner": ["theirs:Maze-v0"]}},
        {"policy_kwargs": {"activation_fn": "theirs:bonus"}},
        {"callback": [{"name": "theirs:Callback", "every": 1}]},
        {"policy_kwargs": {"features_extractor_kwargs": {"device": "theirs:bonus"}}},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "command",
    [
        *(f"{name} run" for name in ("resume", "evaluate", "record", "robustness", "export")),
        "train ppo CartPole-v1 --config run/config.yaml",
    ],
)
def test_no_command_imports_what_only_a_folder_names(command, settings, capsys):
    theirs(**settings)
    assert "--trust" in refusal(command, capsys)
    assert not Path("imported").exists()
    assert str(Path.cwd()) not in sys.path


def test_nor_do_seeds_sweeps_reports_and_fine_tuning(capsys):
    theirs("seeds.yaml", reward_fn="theirs:bonus", seeds=2)
    assert "names theirs:bonus, which you have not named" in refusal("resume run", capsys)
    theirs(reward_fn="theirs:bonus")
    Path("run/model.zip").touch()
    Path("run/progress.csv").write_text("time/total_timesteps,rollout/ep_rew_mean\n8,3\n")
    assert "--trust" in refusal("train ppo CartPole-v1 --from run", capsys)
    assert rw.report("run").scores[0].iqm == 3
    shutil.copytree("run", "out/ppo-CartPole-v1/seed-0")
    with pytest.raises(rw.RollwrightError, match="was run with"):
        rw.sweep(algorithms="ppo", envs="CartPole-v1", out="out")
    assert not Path("imported").exists()


def test_trust_is_given_once_and_kept(capsys, monkeypatch, tmp_path):
    run(f"train mine:Still mine:Counter-v0 {STILL} --out run")
    run("evaluate run --episodes 1")
    monkeypatch.delenv("ROLLWRIGHT_TRUST")  # another user
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    assert "mine:Still, mine:Counter-v0" in refusal("evaluate run", capsys)
    run("evaluate run --episodes 1 --trust")
    run("evaluate run --episodes 1")
    assert capsys.readouterr().out.count("4.00") == 2
    recorded = (tmp_path / "state/rollwright/trusted.txt").read_text()
    assert f"mine:Still\t{Path('mine.py').resolve()}\n" in recorded


def test_a_module_of_the_same_name_elsewhere_is_not_trusted(capsys, monkeypatch):
    Config.resolve("ppo", "CartPole-v1", {"reward_fn": "mine:weighted"})
    theirs(reward_fn="mine:weighted")
    Path("run/mine.py").write_text(TELLTALE)
    del sys.modules["mine"]
    sys.path.remove(home := str(Path.cwd()))
    monkeypatch.chdir("run")
    assert f"the one that you named is {home}/mine.py" in refusal("resume .", capsys)
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("settings", "is_trusted"),
    [
        ({"reward_fn": "mine:weighted"}, True),
        ({"reward_fn": {"name": "mine:Fading", "rate": 0.1}}, True),
        ({"env": "mine:Counter-v0"}, True),
        ({"env": "mine:system", "env_kwargs": {"command": "touch imported"}}, False),
        ({"reward_fn": "mine:system"}, False),
        ({"reward_fn": "mine:Path.touch"}, False),
        ({"objective": {"name": "mine:objective", "width": 2}}, False),
        ({"env": "numpy:load", "env_kwargs": {"file": "a", "allow_pickle": True}}, False),
        ({"env": "rollwright:train", "env_kwargs": {"trust": True}}, False),
        ({"env": "os:system"}, False),
    ],
    ids=str,
)
def test_within_a_trusted_module_a_folder_may_name_only_its_own_parts(settings, is_trusted):
    network = {"activation_fn": "numpy:tanh"}
    Config.resolve("mine:Hasty", "CartPole-v1", {"policy_kwargs": network})
    theirs(**settings)
    if is_trusted:
        assert Config.load(Path("run/config.yaml")).described().items() >= settings.items()
    else:
        with pytest.raises(rw.RollwrightError, match="--trust"):
            Config.load(Path("run/config.yaml"))
