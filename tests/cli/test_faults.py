"""Kills, full disks, read-only folders and rivals. benchmarks/kills.py sends real signals."""

import collections
import errno
import fnmatch
import os
import shutil
import zipfile
from pathlib import Path

import pytest

import rollwright as rw
from benchmarks.kills import contents, differences, watching_writes, write_part
from rollwright.cli.main import main
from rollwright.evaluation import video
from rollwright.experiments import runs
from rollwright.experiments import runs as curve
from rollwright.experiments.run_folder import claimed
from rollwright.storage.atomic import drafting, write_file
from tests.instruments import small_ppo

_SMALL = "--preset none --n-envs 4 --n-steps 16 --batch-size 32 --n-epochs 2 --steps 256"
TRAIN = f"train ppo CartPole-v1 {_SMALL} --checkpoint-every 64 --eval-episodes 1"
PLAIN, TASKS = f"{TRAIN} --eval-every 64", f"{TRAIN} --tasks CartPole-v1 CartPole-v1"


@pytest.fixture(autouse=True)
def _draw_quickly(monkeypatch):
    """Drawing takes longer than these runs do."""
    monkeypatch.setattr(curve, "plot_curve", lambda folder, _: write_file(folder.curve, b"curve"))
    monkeypatch.setattr(rw.callbacks.TaskSequence, "plot", lambda _, path: write_file(path, b"x"))


def run(command):
    main(command.split())


def refusal(command, capsys):
    """The one line that it ends with."""
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        run(command)
    (line,) = capsys.readouterr().err.splitlines()
    return line


def at_writes(moments, action):
    """Act at each (pattern, count): that write to the files whose names match."""
    counts = collections.Counter()

    def listener(name, file, data):
        for pattern in {pattern for pattern, _ in moments if fnmatch.fnmatch(name, pattern)}:
            counts[pattern] += 1
            if (pattern, counts[pattern]) in moments:
                action(file, data)

    return watching_writes(listener)


def full_from(pattern, count):
    """From that write on, each leaves half of its bytes and fails."""
    is_full = []

    def listener(name, file, data):
        is_full.extend([name] * fnmatch.fnmatch(name, pattern))
        if len(is_full) >= count:
            write_part(file, data, 0.5)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return watching_writes(listener)


@pytest.mark.parametrize(
    ("command", "moments"),
    [
        (PLAIN, [("progress.csv", 1), ("progress.csv", 4), ("episodes.csv", 5), ("events.*", 3)]),
        (PLAIN, [("best.zip", 2), ("model_128_*", 5), ("model_256_*", 5), ("model.zip", 5)]),
        (TASKS, [("model_0_*", 2), ("tasks.csv", 2), ("tasks.png", 1), ("curve.png", 1)]),
    ],
)
def test_what_a_kill_would_leave_resumes_to_the_same_files(command, moments):
    left = []

    def copy_the_folder(file, data):
        file.flush()
        left.append(copy := shutil.copytree("run", Path(f"killed-{len(left)}")))
        with (copy / Path(file.name).relative_to("run")).open("r+b") as torn:
            torn.seek(file.tell())
            torn.write(bytes(data)[: len(data) // 2])

    with at_writes(moments, copy_the_folder):
        run(f"{command} --out run")
    assert len(left) == len(moments)
    unbroken = contents(Path("run"))
    for folder in left:
        run(f"resume {folder}")
        assert differences(contents(folder), unbroken) == []


def test_a_run_that_is_killed_while_its_agent_is_built_resumes(monkeypatch):
    def build(*arguments, build=runs.build):
        if not Path("killed").exists():
            shutil.copytree("run", "killed")
        return build(*arguments)

    monkeypatch.setattr(runs, "build", build)
    Path("run").mkdir()
    Path("run/.config.yaml.0123abcd.draft").touch()  # of a kill that came sooner still
    run(f"{PLAIN} --out run")
    run("resume killed")
    assert differences(contents(Path("killed")), contents(Path("run"))) == []


def test_a_full_disk_gives_one_message_at_every_file_and_loses_nothing(capsys):
    run(f"{PLAIN} --out unbroken")
    with full_from("config.yaml", 1):
        assert "Cannot write run/config.yaml: No space" in refusal(f"{PLAIN} --out run", capsys)
    assert not Path("run").exists()
    command = f"{PLAIN} --out run"
    for moment in [
        ("events.*", 1),
        ("model_0_*", 3),
        ("best.zip", 3),
        ("progress.csv", 4),
        ("episodes.csv", 3),
        ("events.*", 1),
        ("model_256_*", 3),
        ("curve.png", 1),
        ("model.zip", 3),
    ]:
        saved = {path: path.read_bytes() for path in Path("run").glob("checkpoints/*")}
        with full_from(*moment):
            line, command = refusal(command, capsys), "resume run"
        assert line.startswith("error: Cannot write run/"), moment
        assert line.endswith("device. What was saved is safe. To go on: rollwright resume run")
        assert all(not path.exists() or path.read_bytes() == saved[path] for path in saved)
        assert len(list(Path("run").glob("checkpoints/*"))) >= len(saved)
        assert not list(Path("run").rglob(".*"))
    run("resume run")
    assert differences(contents(Path("run")), contents(Path("unbroken"))) == []


@pytest.mark.parametrize("moment", [("progress.csv", 4), ("events.*", 3), ("best.zip", 1)])
def test_an_agent_that_met_a_full_disk_goes_on_in_the_same_process(moment):
    def learn(model, folder):
        sinks = [rw.sinks.CSV(f"{folder}/progress.csv"), rw.sinks.TensorBoard(folder)]
        evaluator = rw.callbacks.EvalCallback(
            every=200, n_eval_episodes=1, best_model_save_path=f"{folder}/best.zip"
        )
        model.learn(320, evaluator, sinks=sinks)

    learn(small_ppo(), "unbroken")
    model = small_ppo()
    with full_from(*moment), pytest.raises(rw.RollwrightError, match="No space left"):
        learn(model, "run")
    model.resume()
    assert differences(contents(Path("run")), contents(Path("unbroken"))) == []


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_ffmpegs_failure_is_not_taken_for_a_film():
    frames = iter(rw.collect("random", "CartPole-v1", steps=2, n_envs=1, frames=True).frames)
    with pytest.raises(OSError, match="No space left"):
        video.encode_mp4(Path("/dev/full"), frames, 30)


def test_a_folder_that_cannot_be_written_can_be_read(capsys, monkeypatch):
    run(f"{PLAIN} --out run")
    Path("run/model.zip").unlink()
    max(Path("run").glob("checkpoints/model_2*")).unlink()
    before = contents(Path("run"))

    def guarded(function):  # permissions would not bind root
        def guard(path, *arguments, **keywords):
            is_reading = function is os.open and not arguments[0] & (os.O_WRONLY | os.O_RDWR)
            if Path("run").absolute() in Path(path).absolute().parents and not is_reading:
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            return function(path, *arguments, **keywords)

        return guard

    with monkeypatch.context() as patch:
        for name in ("open", "mkdir", "unlink", "utime", "truncate"):
            patch.setattr(os, name, guarded(getattr(os, name)))
        for command in ("resume run", "record run", f"{PLAIN} --out run/inner"):
            assert "Read-only file system" in refusal(command, capsys)
        run("evaluate run --episodes 1")
        assert "over 1 episodes" in capsys.readouterr().out
    assert contents(Path("run")) == before
    run("resume run")
    assert rw.load("run/model.zip").num_timesteps == 256


@pytest.mark.parametrize(
    "command",
    [
        f"{PLAIN} --out busy",
        f"{PLAIN} --seeds 2 --out busy",
        "resume busy",
        "sweep sweep.yaml --out busy",
        "discover rollwright/ObjectPushing-v0 --out busy",
    ],
)
def test_no_command_writes_in_a_folder_that_another_has(command, capsys):
    Path("sweep.yaml").write_text("algorithms: ppo\nenvironments: CartPole-v1")
    with claimed(Path("busy")):
        assert "Another rollwright command is at work in busy" in refusal(command, capsys)
        assert [path.name for path in Path("busy").iterdir()] == [".rollwright.lock"]
    assert not Path("busy").exists()


def test_a_save_removes_the_drafts_of_killed_ones_and_no_others():
    for name in (".a.zip.0123abcd.draft", ".b.zip.0123abcd.draft"):
        Path(name).touch()
    with drafting(Path("a.zip")) as live:
        write_file(Path("a.zip"), b"first")
        live.write_bytes(b"second")
    assert sorted(path.name for path in Path().iterdir()) == [".b.zip.0123abcd.draft", "a.zip"]
    assert Path("a.zip").read_bytes() == b"second"


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_locks_hold_on_a_file_system_without_flock(number, capsys, monkeypatch):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    with claimed(Path("busy")), drafting(Path("a.zip")) as live:
        assert "Another rollwright command is at work" in refusal(f"{PLAIN} --out busy", capsys)
        write_file(Path("a.zip"), b"first")
        assert live.exists()
    assert [path.name for path in Path().iterdir()] == ["a.zip"]


def test_a_run_that_must_start_again_keeps_its_old_logs():
    run(f"{PLAIN} --out run")
    shutil.rmtree("run/checkpoints")
    Path("run/model.zip").unlink()
    before = Path("run/progress.csv").read_bytes()
    run("resume run")
    assert zipfile.Path("run/earlier-logs-1.zip", "progress.csv").read_bytes() == before
    assert len(Path("run/progress.csv").read_bytes().splitlines()) == 1 + 4


def test_a_report_replaces_only_an_earlier_report(capsys):
    Path("logs").mkdir()
    Path("logs/progress.csv").write_text("time/total_timesteps,rollout/ep_rew_mean\n1,2\n2,3\n")
    Path("time.png").write_bytes(b"mine")
    assert "time.png is not from an earlier report" in refusal("report logs --out .", capsys)
    assert sorted(path.name for path in Path().iterdir()) == ["logs", "time.png"]
    assert Path("time.png").read_bytes() == b"mine"
