from pathlib import Path

import pytest

from rollwright.cli.main import main
from rollwright.experiments.config import Config
from rollwright.experiments.run_folder import RunFolder, claimed_new
from rollwright.experiments.sweeps import variants
from rollwright.experiments.sweeps.variants import seeded

CONFIG = Config.resolve("ppo", "CartPole-v1", {})


def finished(*scores):
    for (name, config), score in zip(seeded("many", CONFIG, range(2)).items(), scores, strict=True):
        folder = RunFolder(Path(name))
        folder.create(config)
        folder.model.touch()
        folder.progress.write_text(f"time/total_timesteps,eval/mean_reward\n9,{score}\n")


def test_commands_that_start_together_get_folders_of_their_own():
    with claimed_new(None, "ppo") as first, claimed_new(None, "ppo") as second:
        assert (first.name, second.name) == ("ppo-1", "ppo-2")
    assert not Path("runs").exists()


def test_seeds_that_were_killed_before_they_had_folders_are_not_forgotten():
    planned = variants.plan_seeds(Path("many"), Config.resolve("ppo", "Acrobot-v1", {"seed": 9}), 3)
    RunFolder(Path("many/seed-9")).create(planned["seed-9"])
    found = variants.seeds_in(Path("many"))
    assert list(found) == ["seed-9", "seed-10", "seed-11"]
    assert all(found[name].to_yaml() == planned[name].to_yaml() for name in found)


def test_resume_takes_workers_for_seeds_and_sums_up_any_score(capsys):
    finished(1, "nan")
    main(["resume", "many", "--workers", "2"])
    out = capsys.readouterr().out
    assert "on 2 workers" in out
    assert "nan ± nan over 2 seeds" in out
    with pytest.raises(SystemExit, match="2"):
        main(["resume", "many/seed-0", "--workers", "2"])
    assert "--workers is for a folder of seeds" in capsys.readouterr().err
