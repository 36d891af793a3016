from pathlib import Path

import pytest

from rollwright.cli import sweeps
from rollwright.cli.main import main
from rollwright.errors import SettingError
from rollwright.experiments.config import Config
from rollwright.experiments.run_folder import RunFolder
from rollwright.experiments.sweeps import folders
from rollwright.experiments.sweeps.variants import seeded

CONFIG = Config.resolve("ppo", "CartPole-v1", {})


def finished(*scores):
    for (name, config), score in zip(seeded("many", CONFIG, range(2)).items(), scores, strict=True):
        folder = RunFolder(Path(name))
        folder.create(config)
        folder.model.touch()
        folder.progress.write_text(f"eval/mean_reward\n{score}\n")


def test_commands_that_start_together_get_folders_of_their_own():
    with RunFolder.chosen(None, CONFIG) as first, RunFolder.chosen(None, CONFIG) as second:
        assert (first.path.name, second.path.name) == ("ppo-CartPole-v1-1", "ppo-CartPole-v1-2")
    assert not Path("runs").exists()


def test_seeds_keep_out_of_a_folder_that_is_in_use(capsys):
    with folders.claimed(Path("many")), pytest.raises(SystemExit, match="2"):
        main(["train", "ppo", "CartPole-v1", "--seeds", "2", "--out", "many"])
    assert "Another sweep is running in many" in capsys.readouterr().err


def test_seeds_with_other_settings_are_not_taken_for_these():
    finished(1, 2)
    runs = seeded("", Config.resolve("ppo", "CartPole-v1", {"gamma": 0.5}), range(2))
    with pytest.raises(SettingError, match="was run with gamma"):
        sweeps.train_seeds(Path("many"), runs, 1)


def test_resume_takes_workers_for_seeds_and_sums_up_any_score(capsys):
    finished(1, "nan")
    main(["resume", "many", "--workers", "2"])
    out = capsys.readouterr().out
    assert "on 2 workers" in out
    assert "nan ± nan over 2 seeds" in out
    with pytest.raises(SystemExit, match="2"):
        main(["resume", "many/seed-0", "--workers", "2"])
    assert "--workers is for a folder of seeds" in capsys.readouterr().err
