"""The `train` and `resume` commands. The docstrings are the help."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollwright.cli.output import advising, under
from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import checked

if TYPE_CHECKING:
    from rollwright.experiments.config import Config
    from rollwright.experiments.run_folder import RunFolder


@dataclasses.dataclass(frozen=True)
class Job:
    """Train an agent into a new run folder. Flags override --config, which overrides the preset.

    Attributes:
        algorithm: ppo, a2c, ppo_lstm, dqn, rainbow, sac, td3, ddpg, awac, risk_sac or offpac;
            or a regime: selfplay, rarl, rl2 or reptile.
        env: A Gymnasium id, or module:id to import the module that registers it. A
            PettingZoo game is an id such as classic/rps-v2, or module:function.
        out: The run folder, which must be new or empty. Default: runs/ALGORITHM-ENV-NUMBER.
        config: A YAML file of settings.
        preset: An id, a suite such as atari, or none. Default: the environment's, if it has one.
        seeds: Train this many seeds, counting from --seed, into seed-N folders within --out.
        workers: How many processes train the seeds. Default: one for each core.
    """

    algorithm: str
    env: str
    out: Path | None = None
    config: Path | None = None
    preset: str | None = None
    seeds: int | None = None
    workers: int | None = None


def train(job: Job, settings: dict[str, Any]) -> None:
    """Train an agent into a new run folder."""
    from rollwright.experiments.config import Config
    from rollwright.experiments.run_folder import RunFolder, claimed_new

    config = Config.resolve(job.algorithm, job.env, settings, job.config, job.preset)
    if job.seeds is None and job.workers is not None:
        raise SettingError("--workers needs --seeds.")
    with claimed_new(job.out, f"{config.algorithm}-{config.env}") as path:
        if job.seeds is None:
            _train_one(RunFolder(path), config)
        else:
            from rollwright.cli import sweeps

            sweeps.train_seeds(path, config, job.seeds, job.workers)


def _train_one(folder: "RunFolder", config: "Config") -> None:
    folder.create(config)  # before the slow imports, so that a run that is killed in them resumes
    try:
        from rollwright.experiments import runs

        model = runs.build(config)
    except BaseException:
        folder.config.unlink()
        raise
    with _resumable(folder):
        print(
            f"Training {type(model).__name__} on {config.env} for {config.run.steps:,} steps "
            f"({model.n_envs} × {model.backend}){under(model.protocol)} in {folder.path}",
            flush=True,
        )
        _conclude(folder, runs.Training(folder, config, model).start())


def resume(run: Path, /, n_devices: int | None = None, workers: int | None = None) -> None:
    """Finish a run, from its newest checkpoint.

    Args:
        run: The run folder, or the folder of all the seeds of train --seeds.
        n_devices: Share one run among this many devices. Default: as many as it began with.
        workers: How many processes train the seeds. Default: one for each core.
    """
    from rollwright.experiments.config import Config
    from rollwright.experiments.run_folder import RunFolder, claimed
    from rollwright.experiments.sweeps.folders import seeds_in

    with claimed(run) if run.is_dir() else contextlib.nullcontext():
        if not RunFolder(run).is_begun and (seeds := seeds_in(run)):
            from rollwright.cli import sweeps

            if n_devices is not None:
                raise SettingError(f"--n-devices is for one run, but {run} holds {len(seeds)}.")
            sweeps.finish_seeds(run, seeds, workers)
            return
        folder = RunFolder.existing(run)
        if workers is not None:
            raise SettingError(f"--workers is for a folder of seeds, but {run} is one run.")
        config = Config.load(folder.config)
        if n_devices is not None:
            count = checked("--n-devices", n_devices, checks.count())
            config = dataclasses.replace(config, settings={**config.settings, "n_devices": count})
        with _resumable(folder):
            _resume_one(folder, config)


def _resume_one(folder: "RunFolder", config: "Config") -> None:
    from rollwright.experiments import runs, trained

    if folder.model.exists():
        steps = trained.open_model(folder.path).num_timesteps
        print(f"{folder.path} has finished, after {steps:,} steps. There is nothing to resume.")
    elif (model := trained.newest_checkpoint(folder, config)) is None:
        print(f"{folder.path} has no checkpoint, so it starts from the first step.", flush=True)
        _conclude(folder, runs.Training(folder, config, runs.build(config)).start())
    else:
        note = "" if model.backend == "compiled" else " Host environments restart their episodes."
        print(f"Resuming {folder.path} at step {model.num_timesteps:,}.{note}", flush=True)
        _conclude(folder, runs.Training(folder, config, model).resume())


@contextlib.contextmanager
def _resumable(folder: "RunFolder") -> Iterator[None]:
    from rollwright.experiments.run_folder import resume_command

    try:
        with advising(resume_command(folder.path)):
            yield
    except (KeyboardInterrupt, SystemExit):
        print(f"To go on: {resume_command(folder.path)}", file=sys.stderr)
        raise


def _conclude(folder: "RunFolder", evaluation: object) -> None:
    if evaluation is not None:
        print(f"Final evaluation: {evaluation}")
    print(f"Wrote {folder.model} and {folder.curve}")
