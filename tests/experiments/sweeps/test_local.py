import csv
import signal
from pathlib import Path

import psutil
import pytest
import yaml

from rollwright.cli.main import main
from rollwright.experiments.sweeps.dispatcher import Dispatcher
from rollwright.experiments.sweeps.processes import Kind, usable_cores
from rollwright.kernels import library
from tests.experiments.sweeps import stage
from tests.experiments.sweeps.stage import STEPS, files_of, folder_of, logged_steps, steps_taken

SWEEP = ["sweep", "sweep.yaml", "--workers", "1"]


def test_a_killed_driver_loses_and_repeats_nothing_and_a_failure_stops_nothing(capsys):
    stage.write_sweep(["early", "raises", "middle", "crashes", "jams", "late"], hold=["middle"])
    with stage.driver("--workers", "1") as driver:
        orphan = psutil.Process(stage.held("middle")["pid"])
        assert 1 <= int(stage.held("middle")["threads"]) <= len(usable_cores())
        with pytest.raises(SystemExit, match="2"):
            main(SWEEP)
        assert "Another rollwright command is at work" in capsys.readouterr().err
        driver.send_signal(signal.SIGKILL)
    early = files_of("early")
    Path("middle.hold").unlink()

    with pytest.raises(SystemExit, match="1"):
        main(SWEEP)
    out, err = capsys.readouterr()
    assert "2 finished, 1 had finished before, 3 failed." in out
    assert out.count(f"Workers train with {library.describe()}\n") == 1
    assert "the door is jammed" in err
    assert str(folder_of("raises")) in err
    assert (
        f"3 times. The last time, its process ended: exit status 7.\n  {folder_of('crashes')}"
        in err
    )
    assert "the motor is on fire" in (folder_of("raises") / "error.txt").read_text()
    assert files_of("early") == early
    for name in ("early", "middle", "late"):  # the orphan saved its run, so no step was lost
        assert steps_taken(name) == STEPS
        assert logged_steps(name) == list(range(5, STEPS + 1, 5))
        assert (folder_of(name) / "model.zip").exists()
    assert not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE

    Path("sweep.yaml").write_text(Path("sweep.yaml").read_text() + "gamma: 0.5\n")
    with pytest.raises(SystemExit, match="2"):
        main(SWEEP)
    assert "was run with gamma: 0.99, but the sweep now says 0.5" in capsys.readouterr().err


def test_a_search_prunes_poor_trials_and_finds_the_best(capsys, monkeypatch):
    hear, hold = Dispatcher._hear, Path("trial.hold")

    def hear_and_release(dispatcher, worker, message):
        """Each trial is held until its first evaluation has been judged, and any HALT sent."""
        hear(dispatcher, worker, message)
        if message.kind == Kind.READY:
            hold.touch()
        elif message.kind == Kind.EVALUATED:
            hold.unlink(missing_ok=True)

    monkeypatch.setattr(Dispatcher, "_hear", hear_and_release)
    text = (
        f"algorithms: a2c\nenvironments: {stage.ENV}\nsteps: 160\neval_episodes: 1\n"
        f"env_kwargs: {{name: trial, stage: {Path.cwd()}}}\n"
        "search:\n  trials: 5\n  sampler: random\n"
        "  pruner: {name: median, n_startup_trials: 1}\n"
        "  space:\n    env_kwargs.prize: {low: 0.0, high: 1.0}\n"
    )
    Path("sweep.yaml").write_text(text)
    main(SWEEP)
    (study,) = Path("runs/sweep").glob("a2c-*")
    with (study / "trials.csv").open(newline="") as file:
        trials = list(csv.DictReader(file))
    assert len(trials) == 5
    assert {trial["state"] for trial in trials} == {"complete", "pruned"}
    for trial in trials:  # an episode is four steps, whatever the agent does
        assert float(trial["score"]) == pytest.approx(4 * float(trial["env_kwargs.prize"]))
        model = study / f"trial-{trial['trial']}/seed-0/model.zip"
        assert model.exists() == (trial["state"] == "complete")
    best = max(float(trial["env_kwargs.prize"]) for trial in trials)
    assert yaml.safe_load((study / "best.yaml").read_text())["env_kwargs"]["prize"] == best

    Path("sweep.yaml").write_text(text.replace("high: 1.0", "high: 2.0"))
    with pytest.raises(SystemExit, match="2"):
        main(SWEEP)
    assert "began with other space" in capsys.readouterr().err
