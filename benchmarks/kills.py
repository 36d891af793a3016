"""SIGKILL runs at random moments, resume them, and compare each with an unbroken one.

A kill from outside comes after a random amount of CPU time. A kill within a write comes from the
process itself, once a random part of the bytes has reached the file. Where each one landed is
read from what it left in the folder.
"""

import argparse
import collections
import contextlib
import csv
import fnmatch
import io
import itertools
import json
import os
import random
import shlex
import signal
import statistics
import struct
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from unittest import mock

import psutil

RUNS = {
    "PPO": "ppo CartPole-v1 --steps 30000",
    "DQN, with its replay": "dqn CartPole-v1 --preset none --steps 10000 --buffer-size 4000",
    "self-play": "selfplay rollwright/SlimeVolley-v0 --preset none --steps 20000 --n-envs 8 "
    "--n-steps 64 --n-epochs 2 --match-every 3000 --match-games 4 --match-horizon 100 "
    "--promotion-score -9 --eval-every 0 --horizon 64",
    "a sequence of tasks": "a2c rollwright/Forgetting-v0 --preset none --steps 6000 --n-envs 4 "
    "--eval-episodes 4 --tasks '[{task: A}, {task: B}, {task: A}]'",
    "PPO, host environment": "ppo CartPole-v1 --steps 10000 --backend gymnasium",
}
START_UP_SECONDS = 3.0  # of CPU time: a little more than the imports take
CLOCKS = ("time/fps", "time/time_elapsed")


# Within the process


@contextlib.contextmanager
def watching_writes(listener):
    """Call `listener(name, file, data)` before each write. A draft goes by its file's name."""
    opener = Path.open

    class Watched(io.BufferedWriter):
        def write(self, data):
            listener(_meant(Path(self.name)), self, data)
            return super().write(data)

    def watched(path, mode="r", *arguments, **keywords):
        if mode in ("wb", "ab"):
            return Watched(io.FileIO(os.fspath(path), mode))
        return opener(path, mode, *arguments, **keywords)

    with mock.patch.object(Path, "open", watched):
        yield


def write_part(file, data, share):
    """Have only the start of a write reach the file."""
    io.BufferedWriter.write(file, bytes(data)[: max(int(len(data) * share), 1)])
    file.flush()


def _meant(path):
    return path.name[1:].rsplit(".", 2)[0] if path.suffix == ".draft" else path.name


def _be_the_victim(pattern, spared, share, *command):
    from rollwright.cli.main import main

    writes = itertools.count()

    def listener(name, file, data):
        if fnmatch.fnmatch(name, pattern) and next(writes) == int(spared):
            write_part(file, data, float(share))
            os.kill(os.getpid(), signal.SIGKILL)

    sys.argv[1:] = command
    with watching_writes(listener):
        main()


# From outside


def _start(folder, flags, trap=None):
    """What a user would type next: `train` until there is a config, and then `resume`."""
    command = ["train", *shlex.split(flags), "--out", str(folder)]
    if (folder / "config.yaml").exists():
        command = ["resume", str(folder)]
    program = ["-m", "rollwright"] if trap is None else [__file__, "--victim", *map(str, trap)]
    return subprocess.Popen([sys.executable, *program, *command], stdout=subprocess.DEVNULL)


def _cpu_seconds(process):
    return sum(psutil.Process(process.pid).cpu_times()[:2])


def _wait(process, condition):
    while process.poll() is None and not condition():
        time.sleep(0.01)


def _checkpoints(folder):
    return {path.name for path in folder.glob("checkpoints/*.zip")}


def _unbroken(folder, flags):
    """Run it to the end. Returns the usual CPU time from one checkpoint to the next."""
    process, seen = _start(folder, flags), {}
    while process.poll() is None:
        seen = dict.fromkeys(_checkpoints(folder), _cpu_seconds(process)) | seen
        time.sleep(0.01)
    assert process.returncode == 0
    return statistics.median(b - a for a, b in itertools.pairwise(sorted(seen.values())))


def _plan(flags, chance, count):
    """In an order that a run can meet them in. A pair is a file, and the writes to let pass."""
    logs = [(name, chance.randint(1, 4)) for name in ("progress.csv", "episodes.csv", "events.*")]
    middle = ["training", ("model_*", chance.randint(0, 25)), "start-up", *chance.sample(logs, 2)]
    middle = [*itertools.islice(itertools.cycle(middle), count - 5), "training"]
    chance.shuffle(middle)
    prize = ("tasks.csv", 1) if "--tasks" in flags else ("best.zip", chance.randint(0, 20))
    first = ["start-up", ("model_0_*", chance.randint(0, 20)), prize]
    return [*first, *middle, chance.choice([("curve.png", 1), ("model.zip", 9)])]


def _kill(folder, flags, moment, chance, gap):
    """Returns whether the process died of it, rather than finish first."""
    if isinstance(moment, tuple):
        process = _start(folder, flags, (*moment, chance.random()))
    else:
        before, process = _checkpoints(folder), _start(folder, flags)
        delay = chance.uniform(0, START_UP_SECONDS if moment == "start-up" else gap)
        if moment == "training":
            _wait(process, lambda: _checkpoints(folder) - before)
            delay += 0 if process.returncode is not None else _cpu_seconds(process)
        log = folder / "progress.csv"  # once it exists, a first start-up is over
        _wait(process, lambda: _cpu_seconds(process) >= delay or (not before and log.exists()))
        process.kill()
    assert process.wait() in (0, -signal.SIGKILL), f"it failed after a kill, in {folder}"
    return process.returncode != 0


def _stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def _landing(folder, before):
    changed = [path for path, stamp in _stamps(folder).items() if before.get(path) != stamp]
    for name in (_meant(path) for path in changed if path.suffix == ".draft"):
        if name in ("curve.png", "model.zip"):
            return "between the last checkpoint and a whole model.zip"
        if name.startswith("model_"):
            return "mid-save: " + ("a checkpoint" if _checkpoints(folder) else "the first one")
        return "mid-save: " + ("a log's rewrite" if name[:3] in ("pro", "epi") else name)
    if any(map(_is_torn, changed)):
        return "mid-row of a log"
    if not _checkpoints(folder):
        return "start-up" + ("" if (folder / "config.yaml").exists() else ", before config.yaml")
    is_further = any(path.suffix == ".zip" for path in changed)
    return "training" if is_further else "resume, before its first new checkpoint"


def _is_torn(path):
    content, end = path.read_bytes(), 0
    if path.suffix == ".csv":
        return content[-1:] not in (b"\n", b"")
    while path.name.startswith("events.") and end + 8 <= len(content):
        end += 16 + struct.unpack_from("<Q", content, end)[0]
    return path.name.startswith("events.") and end != len(content)


# What a folder holds


def contents(folder):
    """Each file, but for what depends on the clock."""
    found = collections.defaultdict(list)
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        if path.suffix == ".runs":  # a log's ledger, in which each run has a random name
            continue
        name = path.relative_to(folder).as_posix().partition(".out.tfevents")[0]
        read = {".csv": _rows, ".zip": _arrays}.get(path.suffix, Path.read_bytes)
        found[name].append(_events(path) if name == "events" else read(path))
    return dict(found)


def _rows(path):
    with path.open(newline="") as file:
        return [{k: v for k, v in row.items() if k not in CLOCKS} for row in csv.DictReader(file)]


def _arrays(path):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    return members | {"manifest.json": json.loads(members["manifest.json"])["run"] | {"seconds": 0}}


def _events(path):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    assert not _is_torn(path)
    return [
        (event.step, {v.tag: str(v.simple_value) for v in values if v.tag not in CLOCKS})
        for event in LegacyEventFileLoader(str(path)).Load()
        if (values := event.summary.value)
    ]


def differences(ours, unbroken):
    """The names of the files whose `contents` differ, or that only one folder has."""
    return sorted(name for name in ours | unbroken if ours.get(name) != unbroken.get(name))


def _outline(found):
    """Host environments restart their episodes, so only the places of the rows can be the same."""
    (rows,), (episodes,) = found["progress.csv"], found["episodes.csv"]
    ends = [(int(episode["step"]), episode["env"]) for episode in episodes]
    counted = [(int(row["time/total_timesteps"]), row["time/episodes"]) for row in rows]
    return dict.fromkeys(found, "is there") | {
        "progress.csv": [step for step, _ in counted],
        "events": [[step for step, _ in events] for events in found["events"]],
        "episodes.csv": len(set(ends)) == len(ends)
        and all(sum(end <= step for end, _ in ends) == int(n) for step, n in counted if n),
    }


def trial(flags, kills, chance, root):
    """Where the kills landed, and the files that came out wrong."""
    gap, landings, wrong = _unbroken(root / "unbroken", flags), [], []
    view = _outline if "gymnasium" in flags else dict
    for number in itertools.takewhile(lambda _: len(landings) < kills, itertools.count()):
        folder = root / f"killed-{number}"
        for moment in _plan(flags, chance, max(kills, 5))[: kills - len(landings)]:
            before = _stamps(folder)
            if not _kill(folder, flags, moment, chance, gap):
                break
            landings.append(_landing(folder, before))
            print(f"  {moment}: {landings[-1]}", flush=True)
        assert _start(folder, flags).wait() == 0, f"{folder} does not resume"
        wrong += differences(view(contents(folder)), view(contents(root / "unbroken")))
    return landings, wrong


def main():
    from jobs import table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10, help="for each kind of run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--out", type=Path, help="keep the run folders here")
    options, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        for number, name in enumerate(options.only):
            print(name, flush=True)
            root = Path(options.out or scratch, str(number))
            chance = random.Random(f"{options.seed} {name}")
            results[name] = trial(RUNS[name], options.kills, chance, root)
    places = collections.Counter(place for each, _ in results.values() for place in each)
    table("Where the kill landed | Kills", sorted(places.items()))
    rows = [(name, len(each), ", ".join(bad) or "none") for name, (each, bad) in results.items()]
    table("Run | Kills | Files that differ, are missing or are left over", rows)
    sys.exit(any(bad for _, bad in results.values()))


if __name__ == "__main__":
    _be_the_victim(*sys.argv[2:]) if sys.argv[1:2] == ["--victim"] else main()
