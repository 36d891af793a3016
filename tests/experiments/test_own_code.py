"""`module:object` in flags and files. Results are compared with agents that are built by hand."""

import csv
import importlib
import json
import shlex
from pathlib import Path

import imageio.v2 as imageio
import pytest
import yaml

import rollwright as rw
from rollwright import registry
from rollwright.cli.main import main
from rollwright.experiments import runs
from rollwright.experiments.config import Config
from tests.instruments import same_bits, small, small_ppo

pytestmark = pytest.mark.usefixtures("mine")

PPO = "--preset none --n-envs 4 --n-steps 16 --batch-size 32 --n-epochs 2 --eval-every 0"
REPLAY = "--preset none --buffer-size 200 --batch-size 16 --learning-starts 20 --eval-every 0"
STILL = "--n-steps 8 --steps 32 --eval-episodes 1 --eval-every 32"


def run(command):
    main(shlex.split(command))


def refusal(command, capsys):
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        run(command)
    (line,) = capsys.readouterr().err.splitlines()
    return line


def column(path, key):
    with Path(path).open(newline="") as file:
        return [float(row[key]) for row in csv.DictReader(file) if row[key]]


def test_a_variant_is_compared_with_its_baseline_in_two_commands(capsys):
    Path("median.yaml").write_text(
        "algorithms:\n  sac:\n  mine:MedianSAC:\n    policy_kwargs.n_critics: 3\n"
        "environments: Pendulum-v1\nseeds: 3\nsteps: 200\neval_every: 0\nlearning_starts: 20\n"
        "buffer_size: 200\nbatch_size: 16\npolicy_kwargs: {net_arch: [16]}\n"
    )
    run("sweep median.yaml --workers 1")
    run("report runs/median")
    with Path("report/scores.csv").open(newline="") as file:
        rows = {row["variant"]: row for row in csv.DictReader(file)}
    assert {name: row["scored"] for name, row in rows.items()} == {"MedianSAC": "3", "sac": "3"}
    differing = {name for name in rows["sac"] if name.startswith("config.")}
    assert differing == {"config.algorithm", "config.policy_kwargs.n_critics"}
    ours, theirs = (
        yaml.safe_load(Path(f"runs/median/{name}-Pendulum-v1/seed-1/config.yaml").read_text())
        for name in ("mine.MedianSAC", "sac")
    )
    assert {name for name in theirs if ours[name] != theirs[name]} == {"algorithm", "policy_kwargs"}

    folder, mine = "runs/median/mine.MedianSAC-Pendulum-v1/seed-1", importlib.import_module("mine")
    changes = {"learning_starts": 20, "buffer_size": 200, "batch_size": 16, "seed": 1}
    changes["policy_kwargs"] = {"net_arch": [16], "n_critics": 3}
    by_hand = rw.make_agent(
        mine.MedianSAC, "Pendulum-v1", **rw.preset("sac", "Pendulum-v1") | changes
    )
    assert same_bits(rw.load(f"{folder}/model.zip", learner=mine.MedianSAC), by_hand.learn(200))
    capsys.readouterr()
    run(f"evaluate {folder} --episodes 1 --json")
    assert (
        json.loads(capsys.readouterr().out)["mean"] == rw.evaluate(by_hand, episodes=1, seed=0).mean
    )
    run(f"export {folder}")
    assert "MedianSAC after 200 steps" in capsys.readouterr().out
    assert "learner=MedianSAC" in refusal(f"evaluate {folder}/model.zip", capsys)
    run(f"evaluate {folder}/model.zip --episodes 1 --code '{{learner: mine:MedianSAC}}'")


def test_ppos_extension_points_take_references_and_resume():
    network = (
        "{features_extractor_class: mine:Waves, features_extractor_kwargs: {size: 3}, "
        "activation_fn: mine:softer, optimizer_class: mine:momentum}"
    )
    Path("code.yaml").write_text(
        f"policy_kwargs: {network}\nreward_fn: {{name: mine:Fading, rate: 0.25}}\n"
        "learning_rate:\n  name: mine:cosine\n  peak: 1e-2\n"
    )
    Path("crash").touch()
    with pytest.raises(SystemExit, match="130"):
        run(
            f"train ppo CartPole-v1 {PPO} --steps 256 --checkpoint-every 64 --out run "
            "--config code.yaml --objective '{name: mine:objective, width: 0.5}' "
            "--extra-loss mine:small_weights --callback '{name: mine:Tally, every: 64, until: 192}'"
        )
    Path("crash").unlink()
    run("resume run")
    assert Path("tally.txt").read_text().split() == ["64", "128", "192", "256"]

    mine = importlib.import_module("mine")
    network = {"features_extractor_class": mine.Waves, "features_extractor_kwargs": {"size": 3}}
    network |= {"activation_fn": mine.softer, "optimizer_class": mine.momentum}
    by_hand = small_ppo(
        policy_kwargs=network,
        reward_fn=mine.Fading(rate=0.25),
        learning_rate=lambda remaining: mine.cosine(remaining, 1e-2),
        objective=lambda sample: mine.objective(sample, 0.5),
        extra_loss=mine.small_weights,
    )
    assert same_bits(rw.load("run/model.zip", policy_kwargs=network), by_hand.learn(256))


def test_replay_parts_and_noise_take_references():
    run(
        f"train td3 Pendulum-v1 {REPLAY} --steps 60 --policy-kwargs '{{net_arch: [16]}}' --out run "
        "--replay '[reservoir, mine:Oldest]' --action-noise '{name: mine:Drift, sigma: 0.3}'"
    )
    mine = importlib.import_module("mine")
    parts = {"replay": ["reservoir", mine.Oldest()], "action_noise": mine.Drift(sigma=0.3)}
    assert same_bits(rw.resume("run").load(), small("TD3", "Pendulum-v1", **parts).learn(60))


def test_a_regime_takes_a_learner_and_a_disturbance():
    flags = {"learner": "mine:Hasty", "disturbance": {"name": "mine:Brake", "share": 0.25}}
    config, usual = (Config.resolve("rarl", "Pendulum-v1", each) for each in (flags, {}))
    changed = {name for name, value in usual.plain().items() if config.plain()[name] != value}
    assert changed == {"learner", "disturbance", "learning_rate"}
    small = {"n_envs": 4, "n_steps": 16, "batch_size": 32, "n_epochs": 2, "eval_every": 0}
    model = rw.train("rarl", "Pendulum-v1", steps=64, **flags, **small).load()
    mine = importlib.import_module("mine")
    assert type(model.get_learner()) is mine.Hasty
    assert (model.disturbance, model.learning_rate) == (mine.Brake(share=0.25), 0.01)


@pytest.mark.parametrize("family", ["mine:Prizes", "mine:Prizes.sample_task"])
def test_a_family_of_ones_own_has_its_tasks_drawn(family):
    runs.build(Config.resolve("reptile", family, {"learner": "mine:Still"})).close()
    assert Path("drawn").exists()


def test_a_module_may_register_a_name_which_its_run_folders_remember(monkeypatch):
    with Path("mine.py").open("a") as file:
        file.write("def name_it(): rw.register('still_life', Still)\nrw.register('quick', Hasty)")
    assert Config.resolve("mine:quick", "CartPole-v1", {}).algorithm == "quick"
    with monkeypatch.context() as earlier_process:
        earlier_process.setattr(registry, "_entries", dict(registry._entries))
        importlib.import_module("mine").name_it()
        run(f"train StillLife mine:Counter-v0 {STILL} --out run")
    assert "still_life" not in registry.names()
    assert list(rw.resume("run", steps=40).load().get_parameters().values()) == [5]


def test_a_learners_own_hyperparameters_are_flags_and_can_be_searched(capsys):
    with pytest.raises(SystemExit, match="0"):
        run("train mine:Still --help")
    assert "--repeats" in capsys.readouterr().out
    run(f"train mine:Still mine:Counter-v0 {STILL} --stride 0.5 --repeats 3e0 --out run")
    assert list(rw.resume("run").load().get_parameters().values()) == [4 * 0.5 * 3]
    assert yaml.safe_load(Path("run/config.yaml").read_text())["repeats"] == 3

    reward = {"reward_fn": "mine:Fading", "grid": {"reward_fn.rate": [0.1, 0.2]}}
    planned = rw.sweep(algorithms="mine:Still", envs="CartPole-v1", dry_run=True, **reward)
    assert [each.settings["reward_fn"]["rate"] for each in planned] == [0.1, 0.2]
    search = {"trials": 2, "space": {"repeats": {"low": 2, "high": 9}}}
    settings = {"n_steps": 8, "steps": 32, "eval_episodes": 1, "workers": 1}
    trials = rw.sweep(algorithms="mine:Still", envs="mine:Counter", search=search, **settings)
    assert len(trials) == 2
    for trial in trials:
        assert list(trial.load().get_parameters().values()) == [4 * trial.settings["repeats"]]


def test_wrappers_hold_everywhere_and_scores_stay_beneath_them(capsys):
    wrappers = "'{name: mine:Short, scale: 3}' --env-wrapper mine:Short"
    run(
        f"train mine:Still mine:Counter-v0 {STILL} --env-kwargs '{{prize: 2}}' --eval-video "
        f"--env-wrapper {wrappers} --out run"
    )
    run("resume run --steps 64")
    assert column("run/progress.csv", "train/reward") == [2 * 3 * 10] * 8
    assert column("run/progress.csv", "rollout/ep_rew_mean") == [2 * 2] * 8
    assert column("run/progress.csv", "eval/mean_reward") == [2 * 2] * 2
    for flags, score in {
        "": 4,
        "--env-kwargs '{prize: 5}'": 10,
        "--env mine:Counter": 2,
        "--env-wrapper '[]'": 8,
        "--env-wrapper mine:Short --env-wrapper gymnasium:Wrapper": 4,
    }.items():
        capsys.readouterr()
        run(f"evaluate run --episodes 1 --json {flags}")
        assert json.loads(capsys.readouterr().out)["mean"] == score
    run("record run --out run.gif")
    for video in ("run.gif", "run/videos/64.mp4"):
        red, green = imageio.mimread(video)[-1][8, 8, :2]
        assert red > 40 > 10 > green


def test_other_wrappers_are_played_in_the_task_that_a_run_came_to(capsys):
    tasks = "--tasks '[{prize: 1}, {prize: 3}]' --eval-episodes 1"
    run(f"train mine:Still mine:Counter-v0 --n-steps 8 --steps 16 {tasks} --out run")
    capsys.readouterr()
    run("evaluate run --episodes 1 --json --env-wrapper mine:Short")
    assert json.loads(capsys.readouterr().out)["mean"] == 2 * 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent:Mine CartPole-v1", "Cannot import absent:Mine: there is no module absent"),
        ("mine.py:Still CartPole-v1", "Leave out the .py"),
        ("theirs:Mine CartPole-v1", "ZeroDivisionError: division by zero ("),
        ("mine:MedainSAC CartPole-v1", "Did you mean 'MedianSAC'"),
        ("mine:weighted CartPole-v1", "mine:weighted is no learner"),
        ("rarl CartPole-v1 --learner mine:Waves", "mine:Waves is no learner"),
        ("mine:Still CartPole-v1 --repeats many", "repeats must be a whole number"),
        ("mine:Still CartPole-v1 --strid 2", "Did you mean 'stride'"),
        ("ppo mine:WEIGHT", "mine:WEIGHT is none of those"),
        ("ppo mine:Still", "mine:Still must give an environment"),
        ("ppo mine:Counter --env-kwargs '{price: 1}'", "Cannot make mine:Counter"),
        ("ppo CartPole-v1 --objective mine:Oldest", "mine:Oldest does not fit: objective must"),
        ("ppo CartPole-v1 --reward-fn mine:Still", "mine:Still does not fit: reward_fn must"),
        ("ppo CartPole-v1 --reward-fn '{name: mine:Fading, rat: 1}'", "mine:Fading got an unex"),
        ("ppo CartPole-v1 --extra-loss mine:WEIGHT", "mine:WEIGHT does not fit: extra_loss must"),
        ("ppo CartPole-v1 --extra-loss mine:weighted", "called with the networks and a batch"),
        ("ppo CartPole-v1 --learning-rate mine:small_weights", "mine:small_weights does not fit"),
        ("dqn CartPole-v1 --replay mine:Drift", "mine:Drift does not fit: replay must"),
        ("ppo CartPole-v1 --callback mine:Waves", "callback must be a callback"),
        ("ppo CartPole-v1 --callback mine:Tally", "Cannot make mine:Tally"),
        ("ppo CartPole-v1 --env-wrapper mine:Waves", "env_wrapper must be a wrapper"),
        ("ppo CartPole-v1 --env-wrapper Short", "as module:object"),
        ("ppo CartPole-v1 --env-wrapper mine:softer", "Cannot make mine:softer"),
        ("ppo CartPole-v1 --env-wrapper gymnasium.wrappers:ClipAction", "Cannot make gymnasium"),
        ("rl2 rollwright/Bandit-v0 --env-wrapper mine:Short", "does not reach the tasks"),
        ("mine:Trusting CartPole-v1", "has a hyperparameter called trust"),
        ("ppo CartPole-v1 --reward-fn os:system", "os:system is in Python's own library"),
    ],
)
def test_a_wrong_reference_gets_one_error_and_leaves_nothing(arguments, message, capsys):
    Path("theirs.py").write_text("1 / 0")
    assert message in refusal(f"train {arguments}", capsys)
    assert not Path("runs").exists()
