"""The commands of skill discovery. The docstrings are the help."""

import csv
import io
import itertools
import sys
from pathlib import Path

from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import checked
from rollwright.storage.atomic import require_writable, write_file


def discover(
    env: str,
    /,
    out: Path | None = None,
    max_frames: float = 150_000,
    seed: int = 0,
    options: str = "{}",
    task: str = "{}",
    env_kwargs: str = "{}",
    edge: tuple[str, str] | None = None,
    episodes: int = 10,
    video_frames: int = 3000,
) -> None:
    """Find what the actions control, level by level, and learn a chain of options.

    Args:
        env: A Gymnasium id, or module:id, whose observations are images, or a Dict of objects.
        out: The folder. If it holds the start of this chain, the rest is run. Default:
            runs/discover-ENV-SEED.
        max_frames: Of the game, in all stages.
        seed: Of every stage.
        options: How options are learned, in YAML, such as "{learner: cmaes}". The keys are
            learner (a name or module:Class), learner_kwargs, encoder, hold and rollout_frames.
        task: The same for the task policy.
        env_kwargs: The environment's, in YAML.
        edge: A parent and a target: run that one stage alone, and write no report.
        episodes: Games to score for the report.
        video_frames: The length of its video, or 0 for none.
    """
    import jax

    from rollwright import skills
    from rollwright.experiments import references, run_folder, trained
    from rollwright.experiments.run_folder import RunFolder
    from rollwright.kernels import library
    from rollwright.storage import yaml_files

    checked("--episodes", episodes, checks.count())
    checked("--video-frames", video_frames, checks.count(0))
    texts = {"options": options, "task": task, "env_kwargs": env_kwargs}
    settings = {
        name: yaml_files.parse(text, f"--{name.replace('_', '-')}") for name, text in texts.items()
    }
    for name in ("options", "task"):
        settings[name] = references.objects(references.with_code(settings[name]))
    references.make_importable(env)
    folder = out or run_folder.default_folder(f"discover-{env}-{seed}")
    path = RunFolder(folder).chain
    with run_folder.claimed(folder), run_folder.advising("run the same command again"):
        chain = trained.chain_at(path, env, max_frames=max_frames, seed=seed, verbose=1, **settings)
        going_on = f", after {chain.frames_used:,}" if chain.frames_used else ""
        print(
            f"Discovering skills in {env} within {max_frames:,.0f} frames{going_on}, in {folder}, "
            f"with {library.describe() if jax.default_backend() == 'cpu' else 'plain JAX'}",
            flush=True,
        )
        require_writable(path)  # now, and not once a stage has been learned
        if edge is not None:
            chain.learn_edge(*edge)
            chain.save(path)
            print(f"Wrote {path}")
            return
        chain.resume(path, log_folder=folder / "logs")
        edges = ", ".join(map(" → ".join, chain.edges))
        print(f"Found {edges} in {chain.frames_used:,} frames", flush=True)
        print(f"Games: {skills.report(chain, folder, episodes, video_frames=video_frames)}")
        print(f"Wrote {path} and {folder / 'report.html'}")


def segment(
    file: Path,
    /,
    out: Path | None = None,
    plot: Path | None = None,
    columns: tuple[str, ...] = (),
    noise: float | None = None,
    noise_on: str = "auto",
    models: tuple[str, ...] = ("constant", "velocity", "position", "displacement"),
    min_length: int = 1,
    mean_length: float | None = None,
    length_std: float | None = None,
    max_particles: int = 100,
    separator: str | None = None,
    decimal: str | None = None,
) -> None:
    """Cut a track into segments of simple motion.

    Args:
        file: A table with a row for each step, and a column for each dimension.
        out: Write the segments to this CSV file, rather than print them.
        plot: Draw the track and its changepoints into this picture.
        columns: Names, numbers from 1, or an object of a recording. Default: all with numbers,
            but for a time or an index.
        noise: Its standard deviation. Default: estimated.
        noise_on: steps, positions, or auto to estimate that.
        models: Those that a segment may follow.
        min_length: The fewest steps in a segment.
        mean_length: Of the prior on segments' steps. Default: no length is favoured.
        length_std: That prior's standard deviation. Default: its mean.
        max_particles: How many possible starts are left by each pruning.
        separator: Between columns. Default: found from the file.
        decimal: The decimal mark, a point or a comma. Default: found from the file.
    """
    from rollwright import skills
    from rollwright.skills import tracks

    if clashes := [path for path in (out, plot) if path and _is_same(path, file)]:
        raise SettingError(f"{clashes[0]} is the track itself. Choose another name.")
    track, places = tracks.track_in(tracks.read_table(file, separator, decimal), columns)
    if "Action" in track.names or "Action.row" in track.names:
        raise SettingError(f"{file} is a recording. Name one of its objects with --columns.")
    labels = itertools.zip_longest(track.names, places)
    used = ", ".join(name or str(place + 1) for name, place in labels)
    print(f"Read {len(track.points):,} rows of {file}. Columns used: {used}", file=sys.stderr)
    result = skills.segment(
        track.points,
        noise,
        noise_on=noise_on,
        models=models,
        min_length=min_length,
        mean_length=mean_length,
        length_std=length_std,
        max_particles=max_particles,
    )
    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    writer.writerow(["start", "stop", "model", "parameters"])
    for *place, parameters in result.segments:
        writer.writerow(
            [*place, " ".join(f"{round(value, 12) + 0:.5g}" for value in parameters.flat)]
        )
    if out is None:
        print(table.getvalue(), end="")
    else:
        write_file(out, table.getvalue().encode())
        print(f"Wrote {len(result.segments):,} segments to {out}")
    if plot is not None:
        result.plot(plot, track.names)


def _is_same(path: Path, other: Path) -> bool:
    return path.exists() and other.exists() and path.samefile(other)
