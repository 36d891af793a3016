import csv
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import imageio.v2 as imageio
import pytest
import yaml

import rollwright as rw
from rollwright.cli.main import main
from rollwright.kernels import library
from tests.instruments import same_bits, small_ppo

COMMAND = [sys.executable, "-m", "rollwright"]
TRAIN = ["train", "ppo", "CartPole-v1"]


def rows(path):
    with Path(path).open(newline="") as file:
        return [
            {k: v for k, v in row.items() if k not in ("time/fps", "time/time_elapsed")}
            for row in csv.DictReader(file)
        ]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("main") / "run"
    main([*TRAIN, "--out", str(folder)])
    return folder


def test_the_main_job_solves_cartpole_and_fills_its_folder(run, capsys):
    names = {path.name.partition(".tfevents")[0] for path in run.iterdir()}
    assert names == {
        "config.yaml",
        "progress.csv",
        "episodes.csv",
        "events.out",
        "curve.png",
        "model.zip",
        "best.zip",
        "checkpoints",
    }
    assert len(list((run / "checkpoints").iterdir())) == 3
    assert imageio.imread(run / "curve.png").std() > 0
    capsys.readouterr()
    main(["evaluate", str(run), "--episodes", "7", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert result["mean"] >= 400  # rounding moves it; benchmarks/scores.py has the real figure
    assert len(result["returns"]) == 7
    assert rw.evaluate(rw.load(run / "best.zip")).mean >= 400


def test_a_finished_run_is_neither_overwritten_nor_trained_again(run, capsys):
    before = {path: path.read_bytes() for path in run.rglob("*.*")}
    with pytest.raises(SystemExit, match="2"):
        main([*TRAIN, "--out", str(run)])
    assert "never overwritten" in capsys.readouterr().err
    main(["resume", str(run)])
    assert "nothing to resume" in capsys.readouterr().out
    assert {path: path.read_bytes() for path in run.rglob("*.*")} == before


def test_a_run_that_is_interrupted_in_every_way_resumes_to_the_same_bits_and_rows(run, capsys):
    command = [*TRAIN, "--out", "cut"]
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        before = {Path("cut/checkpoints/model_0_steps.zip"), *Path().glob("cut/checkpoints/*.zip")}
        with subprocess.Popen([*COMMAND, *command], stderr=subprocess.PIPE, text=True) as process:
            while process.poll() is None and {*Path().glob("cut/checkpoints/*.zip")} <= before:
                time.sleep(0.005)
            process.send_signal(signal.SIGSTOP)
            with pytest.raises(SystemExit, match="2"):
                main(command := ["resume", "cut"])
            process.send_signal(number)
            process.send_signal(signal.SIGCONT)
            message = process.communicate()[1]
        assert "Another rollwright command is at work in cut" in capsys.readouterr().err
        if number != signal.SIGKILL:
            assert process.returncode == 128 + number
            assert "rollwright resume cut" in message
            assert "Traceback" not in message
        assert not Path("cut/model.zip").exists()

    main(["resume", "cut"])
    assert f", with {library.describe()}." in capsys.readouterr().out.splitlines()[0]
    for name in ("model.zip", "best.zip"):
        assert same_bits(rw.load(f"cut/{name}"), rw.load(run / name))
    for name in ("progress.csv", "episodes.csv"):
        assert rows(f"cut/{name}") == rows(run / name)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(capsys):
    main(
        [
            *TRAIN,
            "--steps",
            "2048",
            "--checkpoint-every",
            "700",
            "--eval-every",
            "0",
            "--out",
            "run",
        ]
    )
    Path("run/model.zip").rename("unbroken.zip")
    Path("run/checkpoints/model_1400_steps.zip").write_bytes(b"PK")
    main(["resume", "run"])
    out, err = capsys.readouterr()
    assert "at step 704" in out
    assert "model_1400_steps.zip is damaged" in err
    assert same_bits(rw.load("run/model.zip"), rw.load("unbroken.zip"))


def test_flags_reach_the_agent_and_the_saved_config_repeats_the_run():
    flags = "--steps 1e2 --n_envs=2 --no-normalize --use-rms-prop false --learning-rate lin_1e-3"
    flags += " --eval-episodes 1"
    main(
        [
            "train",
            "a2c",
            "Acrobot-v1",
            *flags.split(),
            "--policy-kwargs",
            "{net_arch: [8], log_std_init: 0}",
        ]
    )
    first = Path("runs/a2c-Acrobot-v1-1")
    model = rw.load(first / "model.zip")
    assert (model.num_timesteps, model.n_envs, model.normalize, model.use_rms_prop) == (
        100,
        2,
        False,
        False,
    )
    assert (model.learning_rate(0.5), model.policy_kwargs["net_arch"]["pi"]) == (5e-4, (8,))
    assert yaml.safe_load((first / "config.yaml").read_text())["seed"] == 0
    main(["train", "a2c", "Acrobot-v1", "--config", str(first / "config.yaml")])
    assert same_bits(rw.load("runs/a2c-Acrobot-v1-2/model.zip"), model)


def test_a_mujoco_preset_runs_and_logs_an_info_number():
    main(
        [
            "train",
            "ppo",
            "Hopper-v5",
            "--steps",
            "2048",
            "--eval-every",
            "2048",
            "--out",
            "run",
            "--log-info",
            "x_position",
            "x_velocity",
            "--best-by",
            "x_position",
        ]
    )
    (row,) = rows("run/progress.csv")
    assert {"rollout/ep_x_velocity_mean", "eval/mean_x_position"} <= row.keys()
    assert float(rows("run/episodes.csv")[0]["x_position"]) != 0


@pytest.mark.parametrize("name", ["film.mp4", "film.gif"])
def test_record(run, name):
    main(["record", str(run), "--out", name, "--max-steps", "12"])
    frames = imageio.mimread(name)
    assert frames[0].shape[:2] == (400, 600)
    assert 1 < len(frames) <= 12  # a GIF merges equal frames
    assert (frames[0] != frames[-1]).any()


def test_an_environment_that_cannot_draw_is_told_what_it_needs(capsys, monkeypatch):
    class Undrawn(gymnasium.Env):
        pass

    spec = gymnasium.envs.registration.EnvSpec("Undrawn-v0", Undrawn)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    small_ppo().save("agent.zip")
    with pytest.raises(SystemExit, match="2"):
        main(["record", "agent.zip", "--env", spec.id])
    (line,) = capsys.readouterr().err.splitlines()
    assert 'cannot be filmed: it must take render_mode="rgb_array"' in line


def test_a_chain_is_scored_and_filmed_in_its_own_game(capsys):
    Path("found").mkdir()
    shutil.copy(Path(__file__).parents[1] / "fixtures/format-1/chain.zip", "found")
    main(["evaluate", "found", "--episodes", "1", "--horizon", "4", "--json"])
    assert json.loads(capsys.readouterr().out)["lengths"] == [4]
    main(["record", "found/chain.zip", "--max-steps", "3"])
    assert len(imageio.mimread("found/chain.mp4")) == 3
    for command, message in {"robustness": "holds a Chain", "resume": "discover` again"}.items():
        with pytest.raises(SystemExit, match="2"):
            main([command, "found"])
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train ppoo CartPole-v1", "Did you mean 'ppo'"),
        ("train ppo Cartpole-v1", "Did you mean 'CartPole-v1'"),
        ("train ppo CartPole-v1 --learning-rat 1", "Did you mean 'learning_rate'"),
        ("train ppo CartPole-v1 --gamma 2", "gamma must be a number from 0 to 1"),
        ("train ppo CartPole-v1 --steps -5", "steps must be a whole number"),
        ("train ppo CartPole-v1 --steps", "steps must be a whole number"),
        ("train a2c CartPole-v1 --clip-range 0.1", "Unknown setting 'clip_range'"),
        ("train ppo CartPole-v1 --objective klclip", "Unknown objective"),
        ("train ppo CartPole-v1 --preset mujuco", "Did you mean 'mujoco'"),
        ("train ppo CartPole-v1 --config absent.yaml", "Cannot read absent.yaml"),
        ("train ppo CartPole-v1 --out a --out=b", "--out is given twice"),
        ("train ppo CartPole-v1 --seeds 0", "--seeds must be a whole number"),
        ("resume absent", "not a run folder"),
        ("evaluate absent", "no checkpoint at absent"),
    ],
)
def test_a_mistake_gives_status_2_and_one_line_and_leaves_nothing(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(Path().iterdir())


def test_a_run_imports_only_what_it_uses_and_leaves_pythons_settings_alone():
    script = (
        "import gc, sys, threading, rollwright as rw\n"
        "def settings(): return gc.isenabled(), gc.get_threshold(), sys.getswitchinterval()\n"
        "before = settings()\n"
        "rw.train('ppo', 'CartPole-v1', steps=256, eval_every=0)\n"
        "[each.join() for each in threading.enumerate()[1:] if not each.daemon]\n"
        "print(settings() == before, gc.get_freeze_count(), *sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert printed[0].endswith(f", with {library.describe()}")
    is_unchanged, frozen, *modules = printed[-1].split()
    assert (is_unchanged, frozen) == ("True", "0")
    assert "rollwright.learners.ppo" in modules
    assert not {"optax._src", "rollwright.learners.sac", "rollwright.skills.chain"} & {*modules}


@pytest.mark.parametrize(
    ("arguments", "text"), [("--help", "resume"), ("train a2c --help", "--rms-prop-eps")]
)
def test_help_does_not_import_jax(arguments, text):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert text in result.stdout
    assert " rollwright.cli.main" in result.stderr
    assert " jax" not in result.stderr
