import os
import re
import signal
import socket
from pathlib import Path

import dask
import distributed
import pytest

from rollwright.cli.main import main
from rollwright.errors import StorageError
from rollwright.experiments.sweeps import cluster as relay
from tests.experiments.sweeps import stage
from tests.experiments.sweeps.stage import (
    CHECKPOINT,
    HELD_AT,
    STEPS,
    files_of,
    folder_of,
    logged_steps,
    steps_taken,
    wait_for,
)

LOOPBACK = "127.0.0.1"


def local_cluster(workers, folder, *, processes):
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        processes=processes,
        protocol="tcp://",
        host=LOOPBACK,
        dashboard_address=f"{LOOPBACK}:0",
        worker_dashboard_address=f"{LOOPBACK}:0",
        scheduler_kwargs={"dashboard": False},
        local_directory=str(folder),
    )


@pytest.fixture
def cluster(tmp_path_factory):
    with local_cluster(2, tmp_path_factory.mktemp("elsewhere"), processes=True) as cluster:
        yield cluster


def has_checkpoint(name):
    return (folder_of(name) / f"checkpoints/model_{CHECKPOINT}_steps.zip").exists()


@pytest.mark.long
def test_neither_a_killed_worker_nor_a_killed_driver_loses_or_repeats_a_run(cluster, capsys):
    names = ["early", "victim", "stranded", "late"]
    stage.write_sweep(names, hold=["victim", "stranded"])
    flags = "--scheduler", cluster.scheduler_address
    with stage.driver(*flags) as driver:
        victim, stranded = stage.held("victim"), stage.held("stranded")
        assert victim["parent"] != stranded["parent"]
        assert "elsewhere" in victim["command"]  # it trains in the Dask worker's own folder
        wait_for(lambda: has_checkpoint("victim") and has_checkpoint("stranded"))
        finished = [name for name in names if (folder_of(name) / "model.zip").exists()]
        before = {name: files_of(name) for name in finished}

        os.kill(victim["parent"], signal.SIGKILL)
        os.kill(victim["pid"], signal.SIGKILL)
        for name in ("early", "victim", "late"):
            wait_for((folder_of(name) / "model.zip").exists)
            before.setdefault(name, files_of(name))
        driver.send_signal(signal.SIGKILL)
        assert "restarted" in driver.stdout.read()

    main(["sweep", "sweep.yaml", *flags])
    assert "1 finished, 3 had finished before, 0 failed." in capsys.readouterr().out
    assert {name: files_of(name) for name in before} == before
    for name in names:  # only the steps since the last checkpoint were taken again
        again = HELD_AT - 1 - CHECKPOINT if name in ("victim", "stranded") else 0
        assert steps_taken(name) == STEPS + again
        assert logged_steps(name) == list(range(5, STEPS + 1, 5))
        assert {path.name.partition(".")[0] for path in folder_of(name).iterdir()} == {
            *("config", "progress", "episodes", "events", "curve", "model", "checkpoints")
        }
    wait_for(lambda: not any(ws.processing for ws in cluster.scheduler.workers.values()))


def test_a_scheduler_that_does_not_answer_is_named(capsys):
    stage.write_sweep(["only"])
    with socket.socket() as deaf, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        deaf.bind((LOOPBACK, 0))
        address = f"tcp://{LOOPBACK}:{deaf.getsockname()[1]}"
        with pytest.raises(SystemExit, match="2"):
            main(["sweep", "sweep.yaml", "--scheduler", address])
    assert f"Cannot reach a Dask scheduler at {address}" in capsys.readouterr().err
    assert not Path("runs").exists()


class Inert:
    """In place of a worker process."""

    def __init__(self, root, listener):
        pass

    def kill(self):
        pass


@pytest.mark.parametrize(
    ("method", "error", "message"),
    [
        ("run", OSError("disk full"), "No worker will start. .* failed with OSError: disk full"),
        ("_pass_down", StorageError("Full."), r"Dask .* failed with StorageError: Full\.\n"),
        ("run", ImportError("no jax"), "no jax. The scheduler and the workers need this version"),
    ],
)
def test_tasks_that_keep_failing_end_the_sweep(method, error, message, monkeypatch, capsys):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(relay, "WorkerProcess", Inert)
    monkeypatch.setattr(relay._Relay, method, fail)
    stage.write_sweep(["only"])
    with local_cluster(1, ".", processes=False) as cluster, pytest.raises(SystemExit, match="2"):
        main(["sweep", "sweep.yaml", "--scheduler", cluster.scheduler_address])
    assert re.search(message, capsys.readouterr().err)
