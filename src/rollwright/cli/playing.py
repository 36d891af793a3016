"""The commands that play, export or compare trained agents. The docstrings are the help."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from rollwright.cli.training import keywords
from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import checked

if TYPE_CHECKING:
    from rollwright.envs.opening import EnvSpec
    from rollwright.experiments.trained import Opened


def evaluate(
    run: Path,
    /,
    episodes: int = 20,
    seed: int = 0,
    best: bool = False,
    stochastic: bool = False,
    env: str | None = None,
    env_kwargs: str = "{}",
    horizon: int | None = None,
    cvar: float | None = None,
    plot: Path | None = None,
    json: bool = False,
    no_normalize: bool = False,
    env_wrapper: tyro.conf.UseAppendAction[tuple[str, ...]] = (),
    vec_env_wrapper: tyro.conf.UseAppendAction[tuple[str, ...]] = (),
    trust: bool = False,
    code: str = "{}",
) -> None:
    """Score a trained agent on whole episodes.

    Args:
        run: A run folder, a checkpoint, or a chain.
        episodes: How many to play.
        seed: Of the environments, and of sampled actions.
        best: Take the run's best model, not its last.
        stochastic: Sample actions, rather than take the likeliest.
        env: A Gymnasium id. Default: the one that it was trained on.
        env_kwargs: Changes to the environment's, in YAML, such as "{g: 5}".
        horizon: Cut episodes after this many steps. Default: only those that seem endless.
        cvar: Also report the mean of this worst share of the returns, such as 0.1.
        plot: Draw the distribution of the returns into this picture.
        json: Print one JSON object.
        no_normalize: For SB3's zip: say that it was not trained under VecNormalize.
        env_wrapper: A wrapper to play in, as module:object, or a list. Default: the run's own.
        vec_env_wrapper: The same, for wrappers of SB3's VecEnv.
        trust: Import modules that only the run folder names.
        code: What it cannot import, in YAML, such as "{learner: mine:Median}".
    """
    from json import dumps

    from rollwright.envs import registry
    from rollwright.evaluation import evaluate as evaluation
    from rollwright.experiments.launching import under
    from rollwright.experiments.trained import explores_in_evaluation

    cvar = checked("--cvar", cvar, checks.optional(checks.number(0, 1, above=True)))
    with _output_aside() if json else contextlib.nullcontext():
        opened = _open(run, trust, code, best=best, no_normalize=no_normalize)
        model = opened.model
        place, changes = _stage(opened, env, env_kwargs, env_wrapper, vec_env_wrapper)
        result = evaluation.evaluate(
            model,
            place,
            checked("--episodes", episodes, checks.count()),
            deterministic=not (stochastic or explores_in_evaluation(model)),
            seed=checked("--seed", seed, checks.count(0)),
            env_kwargs=changes,
            log_info=getattr(model, "log_info", ()),
            horizon=checked("--horizon", horizon, checks.optional(checks.count())),
        )
    protocol = model.protocol if place is None else None
    if isinstance(place, str):
        protocol = registry.protocol_of(place, changes)
    summary = {
        "mean": result.mean,
        "std": result.std,
        "episodes": len(result.returns),
        "returns": result.returns.tolist(),
        "lengths": result.lengths.tolist(),
        "cut": result.cut.tolist(),
        "success_rate": result.success_rate,
        "protocol": protocol,
        "info": {name: values.tolist() for name, values in result.info.items()},
    }
    tail = ""
    if cvar is not None:
        summary |= {"cvar_alpha": cvar, "cvar": result.cvar(cvar)}
        tail = f", CVaR at {cvar:g} {result.cvar(cvar):.2f}"
    print(dumps(summary) if json else f"{run}: {result}{tail}{under(protocol)}")
    if plot is not None:
        result.plot(plot, cvar or 0.3)


@contextlib.contextmanager
def _output_aside() -> Iterator[None]:
    """Send to stderr whatever an environment prints, even from C as PyBullet does."""
    kept = os.dup(1)
    try:
        os.dup2(2, 1)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def record(
    run: Path,
    /,
    out: Path | None = None,
    episodes: int = 1,
    seed: int = 0,
    best: bool = False,
    stochastic: bool = False,
    max_steps: float = 10_000,
    fps: float | None = None,
    env: str | None = None,
    env_kwargs: str = "{}",
    no_normalize: bool = False,
    env_wrapper: tyro.conf.UseAppendAction[tuple[str, ...]] = (),
    vec_env_wrapper: tyro.conf.UseAppendAction[tuple[str, ...]] = (),
    trust: bool = False,
    code: str = "{}",
) -> None:
    """Record a video of a trained agent, as MP4 or GIF.

    Args:
        run: A run folder, a checkpoint, or a chain.
        out: A name that ends in .mp4 or .gif. Default: video.mp4 in the run folder.
        episodes: How many to record.
        seed: Of the environment, and of sampled actions.
        best: Take the run's best model, not its last.
        stochastic: Sample actions, rather than take the likeliest.
        max_steps: Stop after this many steps.
        fps: Frames a second. Default: the environment's.
        env: A Gymnasium id. Default: the one that it was trained on.
        env_kwargs: Changes to the environment's, in YAML, such as "{video_camera: 1}".
        no_normalize: For SB3's zip: say that it was not trained under VecNormalize.
        env_wrapper: A wrapper to play in, as module:object, or a list. Default: the run's own.
        vec_env_wrapper: The same, for wrappers of SB3's VecEnv.
        trust: Import modules that only the run folder names.
        code: What it cannot import, in YAML, such as "{learner: mine:Median}".
    """
    from rollwright.evaluation import video
    from rollwright.experiments.trained import explores_in_evaluation

    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")  # pygame need not look for a sound card
    if sys.platform == "linux":  # nor for a screen; but under "dummy", highway-env draws nothing
        os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")
    path = out or beside(run, "video.mp4")
    opened = _open(run, trust, code, best=best, no_normalize=no_normalize)
    model = opened.model
    place, changes = _stage(opened, env, env_kwargs, env_wrapper, vec_env_wrapper)
    result = video.record(
        model,
        path,
        episodes=checked("--episodes", episodes, checks.count()),
        seed=checked("--seed", seed, checks.count(0)),
        deterministic=not (stochastic or explores_in_evaluation(model)),
        max_steps=checked("--max-steps", max_steps, checks.count()),
        fps=checked("--fps", fps, checks.optional(checks.number(0, above=True))),
        env=place,
        env_kwargs=changes,
    )
    print(f"Wrote {path}" + (f": {result}" if len(result.returns) else ""))


def robustness(
    run: Path,
    /,
    out: Path | None = None,
    episodes: int = 30,
    seed: int = 0,
    best: bool = False,
    factors: str = "null",
    disturbance: str = "auto",
    attack_steps: float = 100_000,
    trust: bool = False,
    code: str = "{}",
) -> None:
    """Score a trained agent under other physics, a new adversary, and steady pushes.

    Args:
        run: A run folder, or a checkpoint.
        out: The picture. Default: robustness.png in the run folder.
        episodes: How many to play in each setting.
        seed: Of the environments and the adversary.
        best: Take the run's best model, not its last.
        factors: In YAML, such as "{mass: [0.5, 1, 2]}". Default: 0.5 to 1.4 of all there are.
        disturbance: In YAML, such as action, module:Class, or "{name: bodies, bodies: [torso]}".
        attack_steps: Steps to train the adversary for; 0 for no attack.
        trust: Import modules that only the run folder names.
        code: What it cannot import, in YAML, such as "{learner: mine:Median}".
    """
    from rollwright.experiments.references import objects, with_code
    from rollwright.regimes import robustness
    from rollwright.storage import yaml_files

    result = robustness.robustness(
        _open(run, trust, code, best=best).agent(run, "robustness"),
        episodes=checked("--episodes", episodes, checks.count()),
        factors=yaml_files.parse(factors, "--factors"),
        disturbance=objects(with_code(yaml_files.parse(disturbance, "--disturbance"))),
        attack_steps=checked("--attack-steps", attack_steps, checks.count(0)),
        seed=checked("--seed", seed, checks.count(0)),
    )
    print(f"{run}: {result}")
    result.plot(path := out or beside(run, "robustness.png"))
    print(f"Wrote {path}")


def beside(run: Path, name: str) -> Path:
    """That name within a folder; or a checkpoint's own name, with that suffix."""
    return run / name if run.is_dir() else run.with_suffix(Path(name).suffix)


def _open(run: Path, trust: bool, code: str, **options: bool) -> "Opened":
    from rollwright.experiments.trained import open_model
    from rollwright.experiments.trust import granted

    with granted(trust):
        return open_model(run, code=keywords("--code", code), **options)


def _stage(
    opened: "Opened",
    env: str | None,
    env_kwargs: str,
    wrappers: tuple[str, ...],
    around: tuple[str, ...],
) -> "EnvSpec":
    chosen = wrappers_in(wrappers) if wrappers else None
    vec_wrappers = wrappers_in(around, "--vec-env-wrapper") if around else None
    return opened.stage(env, keywords("--env-kwargs", env_kwargs), chosen, vec_wrappers)


def wrappers_in(texts: tuple[str, ...], flag: str = "--env-wrapper") -> list[object]:
    """What the uses of a flag name."""
    from rollwright.storage import yaml_files

    chosen = []
    for text in texts:
        given = yaml_files.parse(text, flag) or []
        chosen += given if isinstance(given, list) else [given]
    return chosen


def export(
    run: Path,
    /,
    out: Path | None = None,
    best: bool = False,
    masks: bool = False,
    no_masks: bool = False,
    no_normalize: bool = False,
    trust: bool = False,
    code: str = "{}",
) -> None:
    """Write a trained policy as ONNX, with normalisation and action scaling inside.

    Args:
        run: A run folder, or a checkpoint.
        out: A name that ends in .onnx. Default: model.onnx, or best.onnx, in the run folder.
        best: Take the run's best model, not its last.
        masks: Take action masks as an input. Default: if the agent was trained under them.
        no_masks: Take none, for a checkpoint that has no record of them.
        no_normalize: For SB3's zip: say that it was not trained under VecNormalize.
        trust: Import modules that only the run folder names.
        code: What it cannot import, in YAML, such as "{learner: mine:Median}".
    """
    if out is not None and out.suffix.lower() != ".onnx":
        raise SettingError(f"--out must be a name that ends in .onnx, got {out}.")
    if masks and no_masks:
        raise SettingError("Give one of --masks and --no-masks.")

    from rollwright.experiments.trained import name_of
    from rollwright.interop.onnx import export as exporting

    model = _open(run, trust, code, best=best, no_normalize=no_normalize).agent(run, "export")
    path = out or beside(run, "best.onnx" if best else "model.onnx")
    result = exporting.export(model, path, masks=masks if masks or no_masks else None)
    print(f"Wrote {path}: {name_of(model)} after {model.num_timesteps:,} steps\n{result}")


def report(
    runs: Annotated[tuple[str, ...], tyro.conf.arg(metavar="RUN...", help_behavior_hint="")],
    /,
    out: Path = Path("report"),
    metric: str | None = None,
    at: float | None = None,
    env: str | None = None,
    ranges: str = "{}",
) -> None:
    """Compare runs: curves, intervals, and the settings that differ.

    Args:
        runs: Run folders, SB3's logs, or folders that hold them. NAME=PATH names what is there.
        out: The folder for the page, pictures and tables. An earlier report's are replaced.
        metric: A column of progress.csv, such as eval/mean_reward. Default: rollout/ep_rew_mean,
            unless there are only evaluations.
        at: Score every run at this step, finished or not. Default: finished ones, at their end.
        env: The environment of logs that do not name theirs.
        ranges: The scores that count as 0 and 1 over several environments, in YAML, such as
            "{CartPole-v1: [22, 500]}". Default: those of the worst and best run.
    """
    from rollwright.experiments.reports import report as reporting
    from rollwright.storage import yaml_files

    given = yaml_files.parse(ranges, "--ranges")
    reporting.report(runs, out=out, metric=metric, at=at, env=env, ranges=given)
