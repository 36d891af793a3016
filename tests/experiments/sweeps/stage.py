"""An environment that records its steps and can be held or broken, and sweeps as processes."""

import contextlib
import csv
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np

ENV = f"{__name__}:Staged-v0"
STEPS, CHECKPOINT, HELD_AT = 160, 80, 130


class Staged(gymnasium.Env):
    """Each step adds a byte to NAME.steps. While NAME.hold exists, it waits at step HELD_AT."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, name="", stage=None, prize=1.0):
        self.name, self.stage, self.prize, self.count = name, stage, prize, 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        if self.name == "raises":
            raise RuntimeError("the motor is on fire")
        if self.name == "crashes":
            os._exit(7)
        if self.stage is not None:
            self._record(Path(self.stage, self.name))
        return np.zeros(1, np.float32), self.prize, self.count % 4 == 0, False, {}

    def close(self):
        if self.name == "jams":
            raise RuntimeError("the door is jammed")

    def _record(self, path):
        if self.count == HELD_AT and path.with_suffix(".hold").exists():
            place = {"pid": os.getpid(), "parent": os.getppid(), "command": sys.argv[1]}
            place["threads"] = os.environ.get("ROLLWRIGHT_THREADS")
            path.with_suffix(".part").write_text(json.dumps(place))
            path.with_suffix(".part").replace(path.with_suffix(".held"))
            wait_for(lambda: not path.with_suffix(".hold").exists())
        with path.with_suffix(".steps").open("ab") as file:
            file.write(b".")


gymnasium.register("Staged-v0", Staged)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)


def write_sweep(names, hold=()):
    """sweep.yaml in the current folder, with a run for each name."""
    Path("sweep.yaml").write_text(
        f"algorithms: a2c\nenvironments: {ENV}\nsteps: {STEPS}\ncheckpoint_every: {CHECKPOINT}\n"
        f"eval_every: 0\nlog_interval: 1\nenv_kwargs: {{stage: {Path.cwd()}}}\n"
        f"grid:\n  env_kwargs.name: [{', '.join(names)}]\n"
    )
    for name in hold:
        Path(f"{name}.hold").touch()


@contextlib.contextmanager
def driver(*flags):
    """`rollwright sweep sweep.yaml`, which does not outlive the block."""
    command = [sys.executable, "-m", "rollwright", "sweep", "sweep.yaml", *flags]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def held(name):
    """Where that run is, once it waits."""
    wait_for(Path(f"{name}.held").exists)
    return json.loads(Path(f"{name}.held").read_text())


def folder_of(name):
    (pair,) = Path("runs/sweep").glob("a2c-*")
    return pair / f"env_kwargs.name={name}" / "seed-0"


def steps_taken(name):
    return Path(f"{name}.steps").stat().st_size


def logged_steps(name):
    with (folder_of(name) / "progress.csv").open(newline="") as file:
        return [int(row["time/total_timesteps"]) for row in csv.DictReader(file)]


def files_of(name):
    paths = (path for path in folder_of(name).rglob("*") if path.is_file())
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in paths}
