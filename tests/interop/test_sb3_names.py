"""`rollwright.sb3` has what the migration guide says, and needs neither PyTorch nor SB3."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3.common import utils

from rollwright import sb3

GUIDE = Path(__file__).parents[2] / "docs" / "from-sb3.md"
SCRIPT = """
import sys
sys.modules.update(torch=None, stable_baselines3=None, sb3_contrib=None)
from rollwright.sb3 import *
env = VecNormalize(VecFrameStack(make_vec_env("CartPole-v1", monitor_dir="logs", seed=0), 2))
model = DQN(MlpPolicy, env, learning_starts=100, policy_kwargs={
    "features_extractor_class": FlattenExtractor, "optimizer_class": RMSpropTFLike})
model.set_logger(configure("logs", ["csv", "tensorboard"]))
model.learn(64, LogEveryNTimesteps(32), log_interval=None).policy.save("policy")
print(read_csv("logs/progress.csv")["time/total_timesteps"].tolist(), len(load_results("logs")) > 0)
print(MlpPolicy.load("policy").observation_space.shape)
"""


def test_every_name_in_the_guides_table_is_there():
    table = GUIDE.read_text().partition("| Old module |")[2].partition("\n\n")[0]
    rows = table.splitlines()[2:]
    names = [name for row in rows for name in re.findall(r"`(\w+)`", row.split("|")[2])]
    assert len(names) > 60
    assert [name for name in names if not hasattr(sb3, name)] == []


def test_a_script_runs_without_pytorch():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=False
    )
    assert done.stdout.splitlines()[-2:] == ["[32, 64] True", "(8,)"], done.stderr


def test_a_name_with_no_counterpart_says_what_to_use():
    with pytest.raises(ImportError, match=r"no ReplayBuffer\. .*rw\.replay\.Buffer"):
        from rollwright.sb3 import ReplayBuffer  # noqa: F401, PLC0415


@pytest.mark.parametrize(
    ("name", "arguments"), [("LinearSchedule", (1.0, 0.2, 0.5)), ("ConstantSchedule", (0.3,))]
)
def test_schedules_are_sb3s(name, arguments):
    ours, theirs = (getattr(module, name)(*arguments) for module in (sb3, utils))
    for remaining in np.linspace(0, 1, 9):
        assert ours(remaining) == pytest.approx(theirs(remaining))
