"""Which rows of RL Zoo's hyperparameter files work as `--config`.

    pip download --no-deps rl-zoo3 && python benchmarks/zoo.py rl_zoo3-*.whl

Each row is resolved for its environment, saved and reloaded as a run folder's config, and built
into an agent. With `--steps`, each agent also trains that far. Some rows need minigrid, or rl-zoo3
itself, to be installed.
"""

import argparse
import collections
import re
import tempfile
import warnings
import zipfile
from pathlib import Path

import gymnasium
from jobs import table

from rollwright.errors import RollwrightError
from rollwright.experiments import runs
from rollwright.experiments.config import Config
from rollwright.storage import yaml_files

FILES = (
    "ppo",
    "ppo_lstm",
    "a2c",
    "dqn",
    "sac",
    "td3",
    "ddpg",
    "tqc",
    "qrdqn",
    "crossq",
    "trpo",
    "ars",
)
OUTCOMES = ("works", "package not installed", "refused otherwise")


def environment_for(row, algorithm):
    """The row's own id, but one that Gymnasium can still make in place of a retired MuJoCo one."""
    if row == "atari":
        return "PongNoFrameskip-v4"
    if row == "default":  # one that has no row
        return "rollwright/" + ("Catch-v0" if algorithm.endswith("dqn") else "Forgetting-v0")
    if row.startswith("MiniGrid"):
        return f"minigrid:{row}"
    newest = row.replace("-v2", "-v5")
    return newest if newest in gymnasium.registry else row


def outcome_of(algorithm, env, file, steps):
    try:
        config = Config.resolve(algorithm, env, {}, file)
        saved = file.with_name("config.yaml")
        saved.write_text(config.to_yaml())
        assert Config.load(saved).to_yaml() == config.to_yaml()
        model = runs.build(config)
    except RollwrightError as error:
        message = str(error).replace(str(file), file.name)
        is_absent = re.search("Unknown environment|there is no module|No module named", message)
        return OUTCOMES[1 if is_absent else 2], message
    if steps:
        model.learn(steps)
    model.close()
    return OUTCOMES[0], ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("--only", nargs="+", choices=FILES, default=FILES)
    parser.add_argument("--steps", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    counts = {algorithm: collections.Counter() for algorithm in options.only}
    with zipfile.ZipFile(options.wheel) as wheel, tempfile.TemporaryDirectory() as folder:
        for algorithm, count in counts.items():
            file = Path(wheel.extract(f"rl_zoo3/hyperparams/{algorithm}.yml", folder))
            for row in yaml_files.read(file):
                env = environment_for(row, algorithm)
                outcome, message = outcome_of(algorithm, env, file, options.steps)
                count[outcome] += 1
                print(f"{algorithm} {row}: {outcome}. {message}", flush=True)
    counts["all"] = sum(counts.values(), collections.Counter())
    table(
        " | ".join(["File", "rows", *OUTCOMES]),
        [
            [name, count.total(), *(count[each] for each in OUTCOMES)]
            for name, count in counts.items()
        ],
    )


if __name__ == "__main__":
    main()
