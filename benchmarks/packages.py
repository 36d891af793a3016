"""Whether other packages' environments train, evaluate, record and export by commands alone.

    pip install minigrid highway-env panda-gym gymnasium-robotics && python benchmarks/packages.py

It installs nothing, and skips a package that is missing. gymnasium-robotics 1.4.2 fails with
MuJoCo 4.2, and works with 3.3. Runs are a few hundred steps long, so their scores mean nothing.
"""

import argparse
import importlib.util
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import imageio.v2 as imageio
import onnx
from jobs import table

ON_POLICY = "--steps 128 --n-steps 64 --eval-every 128 --eval-episodes 1"
HINDSIGHT = "--replay hindsight --steps 200 --eval-every 200 --eval-episodes 1"
TRAINING = {
    "minigrid": "ppo minigrid:MiniGrid-Empty-5x5-v0 --policy CnnPolicy "
    f"--env-wrapper minigrid.wrappers:ImgObsWrapper {ON_POLICY}",
    "highway_env": f"ppo highway_env:highway-fast-v0 {ON_POLICY}",
    "panda_gym": f"sac panda_gym:PandaReach-v3 {HINDSIGHT}",
    "gymnasium_robotics": f"sac gymnasium_robotics:FetchReach-v4 {HINDSIGHT}",
}


def rollwright(command, folder):
    """What it prints. Its record of trusted modules is the folder's own."""
    return subprocess.run(
        [sys.executable, "-m", "rollwright", *shlex.split(command)],
        cwd=folder,
        env=os.environ | {"ROLLWRIGHT_TRUST": str(folder / "trusted.txt")},
        capture_output=True,
        text=True,
        check=True,
    ).stdout


def train(run, folder):
    rollwright(f"train {TRAINING[run]} --out runs/{run}", folder)
    return "yes"


def evaluate(run, folder):
    result = json.loads(rollwright(f"evaluate runs/{run} --episodes 2 --json", folder))
    return f"return {result['mean']:.2f}"


def record(run, folder):
    rollwright(f"record runs/{run} --max-steps 20", folder)
    frames = imageio.mimread(folder / "runs" / run / "video.mp4")
    height, width, _ = frames[-1].shape
    return f"{len(frames)} frames of {width}×{height}" if frames[-1].std() > 5 else "failed: blank"


def export(run, folder):
    rollwright(f"export runs/{run}", folder)  # which checks the file against predict
    inputs = onnx.load(folder / "runs" / run / "model.onnx").graph.input
    return ", ".join(each.name for each in inputs)


def outcome_of(step, package, folder):
    if importlib.util.find_spec(package) is None:
        return "not installed"
    try:
        return step(package, folder)
    except subprocess.CalledProcessError as error:
        print(error.stderr, file=sys.stderr)
        return "failed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TRAINING, default=TRAINING)
    parser.add_argument("--keep", type=Path, help="a new folder for the runs and their videos")
    options = parser.parse_args()
    steps = train, evaluate, record, export
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (options.keep or Path(scratch)).resolve()).mkdir(exist_ok=True)
        rows = [
            [package, *(outcome_of(step, package, folder) for step in steps)]
            for package in options.only
        ]
    table(" | ".join(["Package", *(step.__name__ for step in steps)]), rows)
    sys.exit(any(cell.startswith("failed") for row in rows for cell in row))


if __name__ == "__main__":
    main()
