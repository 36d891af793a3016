"""What each command does. The docstrings are the help."""

import contextlib
import dataclasses
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from rollwright.cli import sweeps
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

    algorithm: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="ALGORITHM")]
    env: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="ENV")]
    out: Path | None = None
    config: Path | None = None
    preset: str | None = None
    seeds: int | None = None
    workers: int | None = None


def train(job: Job, settings: dict[str, Any]) -> None:
    """Train an agent into a new run folder."""
    from rollwright.experiments.config import Config
    from rollwright.experiments.run_folder import RunFolder

    config = Config.resolve(job.algorithm, job.env, settings, job.config, job.preset)
    if job.seeds is None and job.workers is not None:
        raise SettingError("--workers needs --seeds.")
    with RunFolder.chosen(job.out, config) as folder:
        if job.seeds is None:
            _train_one(folder, config)
            return
        from rollwright.experiments.sweeps.file import MOST_RUNS
        from rollwright.experiments.sweeps.variants import seeded

        first = config.settings["seed"] or 0
        count = int(checked("--seeds", job.seeds, checks.number(1, MOST_RUNS)))
        sweeps.train_seeds(
            folder.path, seeded("", config, range(first, first + count)), job.workers
        )


def _train_one(folder: "RunFolder", config: "Config") -> None:
    from rollwright.experiments import runs

    model = runs.build(config)
    folder.create(config)
    print(
        f"Training {type(model).__name__} on {config.env} for {config.run.steps:,} steps "
        f"({model.n_envs} × {model.backend}){_under(model.protocol)} in {folder.path}",
        flush=True,
    )
    with folder.locked(), _resumable(folder):
        _conclude(folder, runs.Training(folder, config, model).start())


def resume(run: Path, /, n_devices: int | None = None, workers: int | None = None) -> None:
    """Finish a run, from its newest checkpoint.

    Args:
        run: The run folder, or the folder of all the seeds of train --seeds.
        n_devices: Share one run among this many devices. Default: as many as it began with.
        workers: How many processes train the seeds. Default: one for each core.
    """
    from rollwright.experiments.config import Config
    from rollwright.experiments.run_folder import RunFolder
    from rollwright.experiments.sweeps.folders import runs_in

    if not RunFolder(run).is_begun and (seeds := runs_in(run)):
        if n_devices is not None:
            raise SettingError(f"--n-devices is for one run, but {run} holds {len(seeds)}.")
        sweeps.train_seeds(run, seeds, workers)
        return
    folder = RunFolder.existing(run)
    if workers is not None:
        raise SettingError(f"--workers is for a folder of seeds, but {run} is one run.")
    config = Config.load(folder.config)
    if n_devices is not None:
        count = checked("--n-devices", n_devices, checks.count())
        config = dataclasses.replace(config, settings={**config.settings, "n_devices": count})

    from rollwright.experiments import runs

    with folder.locked(), _resumable(folder):
        if folder.model.exists():
            steps = runs.open_model(run).num_timesteps
            print(f"{run} has finished, after {steps:,} steps. There is nothing to resume.")
            return
        model = runs.newest_checkpoint(folder, config)
        if model is None:
            print(f"{run} has no checkpoint, so it starts from the first step.", flush=True)
            _conclude(folder, runs.Training(folder, config, runs.build(config)).start())
            return
        restart = (
            "" if model.backend == "compiled" else " Host environments restart their episodes."
        )
        print(f"Resuming {run} at step {model.num_timesteps:,}.{restart}", flush=True)
        _conclude(folder, runs.Training(folder, config, model).resume())


def evaluate(
    run: Path,
    /,
    episodes: int = 20,
    seed: int = 0,
    best: bool = False,
    stochastic: bool = False,
    env: str | None = None,
    horizon: int | None = None,
    cvar: float | None = None,
    plot: Path | None = None,
    json: bool = False,
) -> None:
    """Score a trained agent on whole episodes.

    Args:
        run: A run folder, or a checkpoint.
        episodes: How many to play.
        seed: Of the environments, and of sampled actions.
        best: Take the run's best model, not its last.
        stochastic: Sample actions, rather than take the likeliest.
        env: A Gymnasium id. Default: the one that it was trained on.
        horizon: Cut episodes after this many steps.
        cvar: Also report the mean of this worst share of the returns, such as 0.1.
        plot: Draw the distribution of the returns into this picture.
        json: Print one JSON object.
    """
    from json import dumps

    from rollwright.envs import registry
    from rollwright.experiments.runs import explores_in_evaluation, open_model
    from rollwright.training import evaluation

    cvar = checked("--cvar", cvar, checks.optional(checks.number(0, 1, above=True)))
    model = open_model(run, best=best)
    result = evaluation.evaluate(
        model,
        env,
        episodes,
        deterministic=not (stochastic or explores_in_evaluation(model)),
        seed=seed,
        log_info=model.log_info,
        horizon=horizon,
    )
    protocol = model.protocol if env is None else registry.protocol_of(env, {})
    summary = {
        "mean": result.mean,
        "std": result.std,
        "episodes": len(result.returns),
        "returns": result.returns.tolist(),
        "lengths": result.lengths.tolist(),
        "success_rate": result.success_rate,
        "protocol": protocol,
        "info": {name: values.tolist() for name, values in result.info.items()},
    }
    tail = ""
    if cvar is not None:
        summary |= {"cvar_alpha": cvar, "cvar": result.cvar(cvar)}
        tail = f", CVaR at {cvar:g} {result.cvar(cvar):.2f}"
    print(dumps(summary) if json else f"{run}: {result}{tail}{_under(protocol)}")
    if plot is not None:
        result.plot(plot, cvar or 0.3)


def record(
    run: Path,
    /,
    out: Path | None = None,
    episodes: int = 1,
    seed: int = 0,
    best: bool = False,
    stochastic: bool = False,
    max_steps: int = 10_000,
    fps: float | None = None,
    env_kwargs: str = "{}",
) -> None:
    """Film a trained agent, as MP4 or GIF.

    Args:
        run: A run folder, or a checkpoint.
        out: A name that ends in .mp4 or .gif. Default: video.mp4 in the run folder.
        episodes: How many to film.
        seed: Of the environment, and of sampled actions.
        best: Take the run's best model, not its last.
        stochastic: Sample actions, rather than take the likeliest.
        max_steps: Stop filming after this many steps.
        fps: Frames a second. Default: the environment's.
        env_kwargs: Changes to the environment's, in YAML, such as "{video_camera: 1}".
    """
    from rollwright.experiments import runs, yaml_files
    from rollwright.training import video

    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")  # pygame need not look for a sound card
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    path = out or (run / "video.mp4" if run.is_dir() else run.with_suffix(".mp4"))
    result = video.record(
        runs.open_model(run, best=best),
        path,
        episodes=checked("--episodes", episodes, checks.count()),
        seed=checked("--seed", seed, checks.count(0)),
        deterministic=not stochastic,
        max_steps=checked("--max-steps", max_steps, checks.count()),
        fps=checked("--fps", fps, checks.optional(checks.number(0, above=True))),
        env_kwargs=checked(
            "--env-kwargs", yaml_files.parse(env_kwargs, "--env-kwargs"), checks.keywords
        ),
    )
    print(f"Wrote {path}" + (f": {result}" if len(result.returns) else ""))


def robustness(
    run: Path,
    /,
    out: Path | None = None,
    episodes: int = 10,
    seed: int = 0,
    best: bool = False,
    factors: str = "null",
    disturbance: str = "auto",
    attack_steps: int = 100_000,
) -> None:
    """Score a trained agent under other physics, and under attack by a new adversary.

    Args:
        run: A run folder, or a checkpoint.
        out: The picture. Default: robustness.png in the run folder.
        episodes: How many to play in each setting.
        seed: Of the environments and the adversary.
        best: Take the run's best model, not its last.
        factors: In YAML, such as "{mass: [0.5, 1, 2]}". Default: 0.5 to 1.4 of all there are.
        disturbance: In YAML, such as action, or "{name: bodies, bodies: [torso]}".
        attack_steps: Steps to train the adversary for; 0 for no attack.
    """
    from rollwright.experiments import runs, yaml_files
    from rollwright.regimes import robustness

    result = robustness.robustness(
        runs.open_model(run, best=best),
        episodes=episodes,
        factors=yaml_files.parse(factors, "--factors"),
        disturbance=yaml_files.parse(disturbance, "--disturbance"),
        attack_steps=attack_steps,
        seed=checked("--seed", seed, checks.count(0)),
    )
    print(f"{run}: {result}")
    path = out or (run / "robustness.png" if run.is_dir() else run.with_suffix(".png"))
    result.plot(path)
    print(f"Wrote {path}")


@contextlib.contextmanager
def _resumable(folder: "RunFolder") -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        print(f"To go on: rollwright resume {shlex.quote(str(folder.path))}", file=sys.stderr)
        raise


def _under(protocol: str | None) -> str:
    return "" if protocol is None else f", as whole games under the {protocol} Atari protocol"


def _conclude(folder: "RunFolder", evaluation: object) -> None:
    if evaluation is not None:
        print(f"Final evaluation: {evaluation}")
    print(f"Wrote {folder.model} and {folder.curve}")
