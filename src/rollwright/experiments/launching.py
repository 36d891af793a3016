"""`rw.train`, `rw.resume` and `rw.sweep`, which the commands of those names call too.

JAX is imported only once a run's config is on disk, and not at all to hand runs to workers.
"""

# ruff: noqa: PLC0415

import contextlib
import dataclasses
import functools
import importlib
import os
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from rollwright.compilation.interpreter import importing
from rollwright.errors import SettingError, StorageError, import_extra
from rollwright.experiments import trust as trusting
from rollwright.experiments.config import Config
from rollwright.experiments.config_files import read_saved
from rollwright.experiments.run_folder import (
    RUNS,
    SEEDS,
    RunFolder,
    advising,
    amend,
    claimed,
    claimed_new,
    resume_command,
)
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage.atomic import PathLike, patiently, remove, write_file, writing

if TYPE_CHECKING:
    from rollwright.agents.agent import Agent
    from rollwright.experiments.sweeps.processes import Pool


@dataclasses.dataclass(frozen=True)
class Run(os.PathLike[str]):
    """A run folder. It serves as a path, so `rw.report` takes it as it is."""

    path: Path
    """The folder."""
    _config: Config = dataclasses.field(repr=False, compare=False)

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def settings(self) -> dict[str, Any]:
        """What its `config.yaml` holds."""
        return self._config.described()

    @property
    def score(self) -> float | None:
        """The last evaluation's mean return, or its mean of `best_by`; None if there was none."""
        from rollwright.experiments.sweeps.variants import final_score

        return final_score(RunFolder(self.path), self._config)

    def load(self, *, best: bool = False) -> "Agent":
        """Its final agent, or its `best`, with the run's own code and environment."""
        from rollwright.experiments.trained import agent_in

        return agent_in(RunFolder(self.path), self._config, best=best)


@overload
def train(algorithm: Any, env: Any, *, seeds: None = None, **settings: Any) -> Run: ...
@overload
def train(algorithm: Any, env: Any, *, seeds: int, **settings: Any) -> list[Run]: ...
def train(
    algorithm: Any,
    env: Any,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    preset: str | None = None,
    seeds: int | None = None,
    workers: int | None = None,
    trust: bool = False,
    **settings: Any,
) -> Run | list[Run]:
    """Train into a run folder, as `rollwright train` does.

    Making the same call again resumes what it left unfinished in `out`, and trains nothing twice.

    Args:
        algorithm: A name such as "sac", a learner's class, or "module:Class". A subclass of a
            shipped learner takes its parent's preset. An instance adds the values set on it.
        env: An id, or a class or function that makes an environment.
        out: The run folder. Default: a new one in `runs/`.
        config: A YAML file of settings.
        preset: An id, a suite such as "atari", or "none". Default: the environment's.
        seeds: Train this many seeds, counting from `seed`, in worker processes.
        workers: How many processes. Default: one for each core or GPU.
        trust: Import the modules that a run folder in `config` or `start_from` names.
        **settings: Any flag of the command, such as `steps`, `learning_rate`, `reward_fn`,
            `callback`, `env_wrapper` or `start_from`. They may be classes and functions.

    Returns:
        The run; or with `seeds`, a list of them.
    """
    with trusting.granted(trust):
        resolved = Config.resolve(algorithm, env, settings, _path("config", config), preset)
    return start(resolved, _path("out", out), seeds, workers, may_resume=True)


def start(
    config: Config,
    out: Path | None,
    seeds: int | None,
    workers: int | None,
    *,
    may_resume: bool,
    within: Path = RUNS,
) -> Run | list[Run]:
    """The same for a config. Unless it `may_resume`, the folder must be new.

    Without `out`, that is a numbered one `within` another.
    """
    config.require_code()
    workers = _count_or_none("--workers", workers)
    if seeds is None and workers is not None:
        raise SettingError("--workers needs --seeds.")
    if config.run.start_from is not None and not Path(config.run.start_from).is_file():
        raise SettingError(f"There is no checkpoint at {config.run.start_from} to start from.")
    with contextlib.ExitStack() as stack:
        if may_resume and out is not None and (out / (SEEDS if seeds else "config.yaml")).is_file():
            stack.enter_context(claimed(path := out))
        else:
            names = (str(getattr(each, "name", each)) for each in (config.algorithm, config.env))
            path = stack.enter_context(claimed_new(out, "-".join(names), within))
        if seeds is not None:
            return _start_seeds(path, config, seeds, workers)
        folder = RunFolder(path)
        if not folder.is_begun:
            return _start_one(folder, config)
        folder.require_same(config, "the call")
        return _finish_one(folder, config)


def resume(
    run: PathLike,
    *,
    steps: float | None = None,
    n_devices: int | None = None,
    workers: int | None = None,
    trust: bool = False,
    **code: Any,
) -> Run | list[Run]:
    """Finish a run from its newest checkpoint, or extend it, as `rollwright resume` does.

    Args:
        run: The run folder, or the folder of all the seeds.
        steps: Extend it to this total, finished or not. Schedules span the new total.
        n_devices: Share one run among this many devices. Default: as many as it began with.
        workers: How many processes train the seeds. Default: one for each core or GPU.
        trust: Import modules that only the folder names.
        **code: What the folder cannot import, by setting: `learner=Mine, reward_fn=bonus`.

    Returns:
        The run; or for a folder of seeds, a list of them.
    """
    return resume_with(code, run, steps, n_devices, workers, trust=trust)


def resume_with(
    code: Mapping[str, Any],
    run: PathLike,
    steps: float | None,
    n_devices: int | None,
    workers: int | None,
    *,
    trust: bool,
) -> Run | list[Run]:
    """The same, for `code` that may have any keys."""
    from rollwright.experiments.sweeps.variants import seeds_in

    path = Path(checked("run", run, checks.text))
    total, workers = _count_or_none("--steps", steps), _count_or_none("--workers", workers)
    n_devices = _count_or_none("--n-devices", n_devices)
    with claimed(path) if path.is_dir() else contextlib.nullcontext(), trusting.granted(trust):
        if not RunFolder(path).is_begun and (runs := seeds_in(path, code)):
            if n_devices is not None:
                raise SettingError(f"--n-devices is for one run, but {path} holds {len(runs)}.")
            return _finish_seeds(path, _ready(path, runs, total), workers)
        folder = RunFolder.existing(path)
        if workers is not None:
            raise SettingError(f"--workers is for a folder of seeds, but {path} is one run.")
        config = _ready(path, {"": Config.load(folder.config, code)}, total)[""]
        return _finish_one(folder, config.replace(n_devices=n_devices) if n_devices else config)


def sweep(
    file: PathLike | Mapping[str, Any] | None = None,
    *,
    out: PathLike | None = None,
    workers: int | None = None,
    scheduler: Any = None,
    dry_run: bool = False,
    trust: bool = False,
    **keys: Any,
) -> list[Run]:
    """Run a grid or a search, as `rollwright sweep` does.

    Making the same call again skips the runs that have finished, and resumes the others. If some
    fail, the rest go on, and then an error lists the failures.

    Args:
        file: A sweep file, or a dictionary of what it would hold.
        out: The folder for the runs. Default: `runs/` and the file's name, or `runs/sweep`.
        workers: How many processes. Default: one for each core or GPU, or thread of the cluster.
        scheduler: The address of a Dask scheduler; or a Dask client or cluster.
        dry_run: Check and list the runs, but train nothing.
        trust: Import the modules that a run folder in `config` or `start_from` names.
        **keys: These replace the file's: `algorithms`, `environments`, `seeds`, `grid`, `search`
            and any setting. They may hold classes and functions.

    Returns:
        The runs, in the order of the grid, and then those of any trials.
    """
    from rollwright.experiments.sweeps import display
    from rollwright.experiments.sweeps import file as sweep_file
    from rollwright.experiments.sweeps.search import Searches, Study

    workers = _count_or_none("--workers", workers)
    if isinstance(file, Mapping):
        keys, file = {**file, **keys}, None
    with trusting.granted(trust):
        plan = sweep_file.read(source := _path("file", file), keys)
    root = _path("out", out) or RUNS / (source.stem if source else "sweep")
    total = len(plan.runs) + len(plan.seeds) * sum(search.trials for _, search in plan.searches)
    advice = "run the same command again"
    with contextlib.ExitStack() as stack:
        if not checked("dry_run", dry_run, checks.flag):
            stack.enter_context(claimed(root))
            stack.enter_context(advising(advice))
        for name, config in plan.runs.items():
            config.require_code()
            RunFolder(root / name).require_same(config, "the sweep")
        if dry_run:
            display.show_plan(plan, total, root)
            return [Run(root / name, config) for name, config in plan.runs.items()]
        pool = stack.enter_context(
            contextlib.closing(_pool(root, total, plan.runs.values(), workers, scheduler))
        )
        studies = [Study(root, *each, plan.seeds) for each in plan.searches]
        place = "" if pool.size else " There are none yet: it starts when one joins."
        print(
            f"Sweeping {total:,} runs into {root}, on {_count(pool.size, 'worker')}.{place}",
            flush=True,
        )
        planner = Searches(studies, plan.seeds) if studies else None
        outcomes, configs = display.train(root, plan.runs, pool, advice, planner)
    display.summarise([each for each in outcomes if each.run in plan.runs])
    for study in studies:
        display.show_best(study)
    display.conclude(root, outcomes)
    return [Run(root / name, config) for name, config in configs.items()]


def _path(name: str, value: PathLike | None) -> Path | None:
    return None if value is None else Path(checked(name, value, checks.text))


def _count_or_none(flag: str, value: float | None) -> int | None:
    return checked(flag, value, checks.optional(checks.count()))


# One run, in this process


def _import_jax() -> None:
    importing(importlib.import_module, "rollwright.experiments.runs")


def _start_one(folder: RunFolder, config: Config) -> Run:
    try:
        folder.create(config)  # before the slow imports, so that a run killed in them resumes
        _import_jax()
        from rollwright.experiments import runs, trained

        model = runs.build(config, folder)
        training = runs.Training(folder, config, model)
    except BaseException:
        for path in (folder.config, folder.start):
            path.unlink(missing_ok=True)
        raise
    with _resumable(folder, config):
        print(
            f"Training {trained.name_of(model)} on {config.env} for {config.run.steps:,} steps "
            f"({model.n_envs} × {model.backend}){under(model.protocol)} in {folder.path}, "
            f"with {trained.code_path(model)}",
            flush=True,
        )
        return _concluded(folder, config, training.start())


def _finish_one(folder: RunFolder, config: Config) -> Run:
    _import_jax()
    from rollwright.experiments import runs, trained

    if folder.model.exists():
        steps = trained.steps_in(folder.model)
        print(f"{folder.path} has finished, after {steps:,} steps. There is nothing to resume.")
        return Run(folder.path, config)
    with _resumable(folder, config):
        folder.prepare(config)
        if (model := trained.newest_checkpoint(folder, config)) is None:
            training = runs.Training(folder, config, model := runs.build(config, folder))
            print(
                f"{folder.path} has no checkpoint, so it starts from the first step, "
                f"with {trained.code_path(model)}.",
                flush=True,
            )
            return _concluded(folder, config, training.start())
        note = "" if model.backend == "compiled" else " Host environments restart their episodes."
        place = f"{folder.path} at step {model.num_timesteps:,}"
        print(f"Resuming {place}, with {trained.code_path(model)}.{note}", flush=True)
        return _concluded(folder, config, runs.Training(folder, config, model).resume())


def _concluded(folder: RunFolder, config: Config, evaluation: object) -> Run:
    if evaluation is not None:
        print(f"Final evaluation: {evaluation}")
    print(f"Wrote {folder.model} and {folder.curve}")
    return Run(folder.path, config)


def under(protocol: str | None) -> str:
    """The end of a sentence about scores."""
    return "" if protocol is None else f", as whole games under the {protocol} Atari protocol"


@contextlib.contextmanager
def _resumable(folder: RunFolder, config: Config) -> Iterator[None]:
    advice = _how_to_go_on(folder.path, config)
    try:
        with advising(advice):
            yield
    except (KeyboardInterrupt, SystemExit):
        print(f"To go on: {advice}", file=sys.stderr)
        raise
    except (StorageError, OSError):
        raise  # that is not the run's fault
    except Exception:
        with contextlib.suppress(StorageError):
            write_file(folder.error, traceback.format_exc().encode(errors="replace"))
        raise


def _how_to_go_on(path: Path, config: Config) -> str:
    if all(each.is_importable for code in config.code().values() for each in code):
        return resume_command(path)
    return f"make the same call again, with out={str(path)!r}"


# Extending runs


def _ready(root: Path, runs: Mapping[str, Config], steps: int | None) -> dict[str, Config]:
    """The runs that `resume` was asked for, extended to `steps`. A refusal changes nothing."""
    folders = {name: RunFolder(root / name) for name in runs}
    changed: set[str] = set()
    for name, config in runs.items():
        is_extended = steps is not None and steps != config.run.steps
        if is_extended and config.run.tasks:
            raise SettingError(f"{root} shares its steps among tasks, so it cannot be extended.")
        if steps is not None and steps < config.run.steps:
            raise SettingError(
                f"--steps is the new total, so it must be at least the {config.run.steps:,} of "
                f"{folders[name].path}, got {steps:,}."
            )
        if is_extended or not folders[name].model.exists():
            config.require_code()
            if folders[name].is_begun:
                changed.update(config.changed_code(read_saved(folders[name].config)))
    if changed:
        warnings.warn(
            f"The code for {', '.join(sorted(changed))} has changed since {root} began. It goes "
            "on with the code as it is now.",
            stacklevel=3,
        )
    if steps is None:
        return dict(runs)
    if (plan := root / SEEDS).is_file():
        amend(plan, {"steps": steps})
    for name, config in runs.items():
        if folders[name].is_begun and steps > config.run.steps:
            _reopen(folders[name], config)
            amend(folders[name].config, {"steps": steps})
    return {
        name: dataclasses.replace(config, run=config.run.replace(steps=steps))
        for name, config in runs.items()
    }


def _reopen(folder: RunFolder, config: Config) -> None:
    """Make a finished run an unfinished one. Its model becomes its newest checkpoint.

    But the model has no replay, so an agent with one goes on from a checkpoint that has.
    """
    from rollwright.experiments import trained

    if not folder.model.exists():
        return
    if "buffer_size" in config.settings and folder.has_trained:
        remove(folder.model)
        return
    with writing(newest := folder.checkpoint_at(trained.steps_in(folder.model))):
        folder.checkpoints.mkdir(exist_ok=True)
        patiently(functools.partial(folder.model.replace, newest))


# Many runs, in workers


def _start_seeds(root: Path, config: Config, count: int, workers: int | None) -> list[Run]:
    from rollwright.experiments.sweeps import variants

    try:
        return _finish_seeds(root, variants.plan_seeds(root, config, count), workers)
    except SettingError:
        if not any(root.glob("seed-*")):  # a mistake leaves nothing
            (root / SEEDS).unlink(missing_ok=True)
        raise


def _finish_seeds(root: Path, runs: Mapping[str, Config], workers: int | None) -> list[Run]:
    from rollwright.experiments.sweeps import display

    config = next(iter(runs.values()))
    advice = _how_to_go_on(root, config)
    with (
        advising(advice),
        contextlib.closing(_pool(root, len(runs), [config], workers, None)) as pool,
    ):
        print(
            f"Training {_count(len(runs), 'seed')} of {config.algorithm} on {config.env} for "
            f"{config.run.steps:,} steps each, on {_count(pool.size, 'worker')}, in {root}",
            flush=True,
        )
        outcomes = display.train(root, runs, pool, advice, strict=True)[0]
    display.summarise(outcomes)
    display.conclude(root, outcomes)
    return [Run(root / name, config) for name, config in runs.items()]


def _pool(
    root: Path, runs: int, configs: Iterable[Config], workers: int | None, scheduler: Any
) -> "Pool":
    if scheduler is None:
        from rollwright.experiments.sweeps.processes import LocalPool, usual_workers

        devices = [config.settings["device"] for config in configs] or ["auto"]
        return LocalPool(root, min(workers or usual_workers(devices), runs))
    distributed = import_extra("distributed", "--scheduler", "sweeps")
    from rollwright.experiments.sweeps.cluster import ClusterPool

    if isinstance(scheduler, distributed.Client):
        scheduler = scheduler.scheduler.address
    address = getattr(scheduler, "scheduler_address", scheduler)
    return ClusterPool(root, checked("scheduler", address, checks.text), workers)


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
