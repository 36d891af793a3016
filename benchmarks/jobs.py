"""Long training runs, side by side, each remembered in a file so that a rerun skips it."""

import argparse
import concurrent.futures
import json
import multiprocessing
import os
from pathlib import Path


def _take_a_core(cores):
    if hasattr(os, "sched_setaffinity"):  # small networks are quickest on one core
        os.sched_setaffinity(0, {cores.get()})


def _remember(function, job, path):
    path.write_text(json.dumps(function(*job)))
    print("finished", *job, flush=True)


def run_all(function, jobs, folder: Path) -> dict:
    """`function(*job)` for each job, one process a core. The results must be JSON."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = {job: folder / f"{'_'.join(map(str, job))}.json" for job in jobs}
    context = multiprocessing.get_context("spawn")
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count())
    cores = context.Queue()
    for core in usable:
        cores.put(core)
    with concurrent.futures.ProcessPoolExecutor(
        len(usable), context, _take_a_core, (cores,)
    ) as pool:
        pending = [
            pool.submit(_remember, function, job, path)
            for job, path in paths.items()
            if not path.exists()
        ]
        for future in pending:
            future.result()
    return {job: json.loads(path.read_text()) for job, path in paths.items()}


def run_parts(functions, description, out):
    """A script's command line: call the functions that `--only` names, each with its own folder."""
    parts = {function.__name__: function for function in functions}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--out", type=Path, default=Path(out))
    options = parser.parse_args()
    for name in options.only:
        parts[name](options.out / name)


def build(algorithm, env, seed, preset=None, **flags):
    """An agent as the command line would make it, and its preset's steps."""
    from rollwright.experiments import runs
    from rollwright.experiments.config import Config

    config = Config.resolve(algorithm, env, {"seed": seed, **flags}, preset=preset)
    return runs.build(config), config.run.steps


def listing(values, digits=0):
    return ", ".join(f"{value:,.{digits}f}" for value in values)


def table(header, rows):
    print(f"\n| {header} |\n" + "|---" * (header.count("|") + 1) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |")
