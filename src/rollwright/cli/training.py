"""The commands that train. The docstrings are the help."""

import dataclasses
from pathlib import Path
from typing import Any

from rollwright.errors import SettingError


@dataclasses.dataclass(frozen=True)
class Job:
    """Train an agent into a new run folder. Flags override --config, which overrides the preset.

    Attributes:
        algorithm: A name such as ppo, dqn or sac, or a regime such as selfplay; or module:Class
            for a learner of your own.
        env: A Gymnasium id; module:id to import the module that registers it; or module:object
            for a class or a function. A PettingZoo game is an id such as classic/rps-v2.
        out: The run folder, which must be new or empty. Default: runs/ALGORITHM-ENV-NUMBER.
        config: A YAML file of settings, ours or RL Zoo's.
        preset: An id, a suite such as atari, or none. Default: the environment's, if it has one.
        seeds: Train this many seeds, counting from --seed, into seed-N folders within --out.
        workers: How many processes train the seeds. Default: one for each core or GPU.
        trust: Import the modules that a run folder in --config or --from names.
        log_folder: Without --out, where the numbered run folder is made. Default: runs.
    """

    algorithm: str
    env: str
    out: Path | None = None
    config: Path | None = None
    preset: str | None = None
    seeds: int | None = None
    workers: int | None = None
    trust: bool = False
    log_folder: Path | None = None


def train(job: Job, settings: dict[str, Any]) -> None:
    """Train an agent into a new run folder."""
    from rollwright.cli import zoo_flags
    from rollwright.experiments import launching, trust
    from rollwright.experiments.config import Config
    from rollwright.experiments.run_folder import RUNS

    if job.out and job.log_folder:
        raise SettingError("Give one of --out, the run's own folder, and --log-folder.")
    env, settings, hyperparams = zoo_flags.translated(job.algorithm, job.env, settings)
    with trust.granted(job.trust):
        config = Config.resolve(job.algorithm, env, settings, job.config, job.preset, hyperparams)
    within = job.log_folder or RUNS
    launching.start(config, job.out, job.seeds, job.workers, may_resume=False, within=within)


def resume(
    run: Path,
    /,
    n_devices: int | None = None,
    workers: int | None = None,
    steps: float | None = None,
    trust: bool = False,
    code: str = "{}",
) -> None:
    """Finish a run from its newest checkpoint, or extend it.

    Args:
        run: The run folder, or the folder of all the seeds of train --seeds.
        n_devices: Share one run among this many devices. Default: as many as it began with.
        workers: How many processes train the seeds. Default: one for each core or GPU.
        steps: Extend it to this total, whether it has finished or not.
        trust: Import modules that only the run folder names.
        code: What the folder cannot import, in YAML, such as "{learner: mine:Median}".
    """
    from rollwright.experiments import launching

    launching.resume_with(keywords("--code", code), run, steps, n_devices, workers, trust=trust)


def sweep(
    file: Path,
    /,
    out: Path | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    dry_run: bool = False,
    trust: bool = False,
) -> None:
    """Run the experiments that a YAML file lists.

    Running it again skips the runs that have finished, and resumes the others.

    Args:
        file: YAML with algorithms, environments, seeds, any settings, and a grid or a search.
        out: The folder for the runs. Default: runs/ and the file's name.
        workers: How many processes. Default: one for each core or GPU, or thread of the cluster.
        scheduler: The address of a Dask scheduler, to train on its cluster.
        dry_run: Check the file and list its runs, but train nothing.
        trust: Import the modules that a run folder in its config or start_from names.
    """
    from rollwright.experiments import launching

    launching.sweep(
        file, out=out, workers=workers, scheduler=scheduler, dry_run=dry_run, trust=trust
    )


def keywords(flag: str, text: str) -> dict[str, Any]:
    """The value of a flag that takes a dictionary in YAML."""
    from rollwright.settings import checks
    from rollwright.settings.declaration import checked
    from rollwright.storage import yaml_files

    return checked(flag, yaml_files.parse(text, flag), checks.keywords)
