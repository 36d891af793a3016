from pathlib import Path

import pytest

from rollwright.errors import StorageError
from rollwright.experiments.run_folder import RunFolder
from rollwright.experiments.sweeps import cluster

HERE, THERE = RunFolder(Path("here")), RunFolder(Path("there"))


def contents(folder):
    files = (path for path in folder.path.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder.path).as_posix(): path.read_bytes() for path in files}


def test_wherever_copying_stops_files_are_whole_and_logs_are_not_behind(monkeypatch):
    monkeypatch.setattr(cluster, "PIECE_BYTES", 4)
    HERE.checkpoints.mkdir(parents=True)
    HERE.config.write_text("settings")
    HERE.progress.write_text("1")
    (HERE.checkpoints / "1.zip").write_text("the first")
    sender = cluster.Sender(HERE, in_step=False)
    for piece in sender.changes():
        cluster.receive(THERE, piece)
    before = contents(THERE)
    assert before == contents(HERE)
    assert not sender.has_new_checkpoint

    (HERE.checkpoints / "1.zip").unlink()
    (HERE.checkpoints / "2.zip").write_text("the second")
    HERE.model.write_text("the last")
    HERE.progress.write_text("1, 2")
    assert sender.has_new_checkpoint
    arrivals = []
    for piece in sender.changes():
        cluster.receive(THERE, piece)
        assert contents(THERE).items() <= before.items() | contents(HERE).items()
        arrivals += [piece.path] if piece.is_last else []
    assert arrivals == ["progress.csv", "checkpoints/2.zip", "model.zip", "checkpoints/1.zip"]
    assert contents(THERE) == contents(HERE)


def test_a_piece_cannot_land_outside_its_folder():
    with pytest.raises(StorageError, match="not within"):
        cluster.receive(THERE, cluster.Piece("../outside", 0, b"", True))
    assert not Path("outside").exists()
