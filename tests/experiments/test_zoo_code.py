"""RL Zoo's rows that name code, and another package's environment, from the command line."""

import json
import shutil
import sys
from pathlib import Path

import gymnasium
import imageio.v2 as imageio
import onnxruntime
import pytest
import yaml

import rollwright as rw
from rollwright import sb3
from rollwright.experiments import runs
from rollwright.experiments.config import Config
from tests.experiments.test_own_code import refusal, run
from tests.experiments.test_trust import TELLTALE

ROW = """\
Corridor-v0:
  env_wrapper:
    - grids.Corner:
        width: 2
    - grids.Times: {factor: 2}
    - grids.Times: {factor: 5}
  vec_env_wrapper:
    - stable_baselines3.common.vec_env.VecMonitor
    - grids.VecPlus: {amount: 3}
  frame_stack: 2
  callback:
    - grids.Diary: {file: diary.txt}
    - stable_baselines3.common.callbacks.CheckpointCallback: {save_freq: 8, save_path: own}
  n_timesteps: 16
  n_envs: 2
  n_steps: 8
  batch_size: 16
"""


@pytest.fixture(autouse=True)
def _grids(mine, monkeypatch):
    shutil.copy(Path(__file__).with_name("users_package.py"), "grids.py")
    monkeypatch.setattr(runs, "plot_curve", lambda *_: None)
    monkeypatch.delenv("SDL_VIDEODRIVER")
    yield
    sys.modules.pop("grids", None)
    gymnasium.registry.pop("Corridor-v0", None)


def resolve(*lines, env="CartPole-v1", algorithm="ppo", **flags):
    Path("zoo.yml").write_text("\n".join(["n_timesteps: 16", *lines]))
    return Config.resolve(algorithm, env, flags, Path("zoo.yml"))


def test_every_command_uses_the_wrappers_and_callbacks_of_a_row(capfd):
    Path("zoo.yml").write_text(ROW)
    run("train --algo ppo --env Corridor-v0 --gym-packages grids -conf zoo.yml --out run "
        "--eval-freq 16 --eval-episodes 1 --env-kwargs pay:2.5")  # fmt: skip
    # The count, times ten, plus three; and only then stacked, with zeros before an episode.
    episode = ["13 13 23 23", "23 23 33 33", "33 33 43 43", "0 0 13 13"]
    assert Path("diary.txt").read_text().splitlines() == episode * 2
    run("resume run --steps 32")
    assert Path("diary.txt").read_text().splitlines() == episode * 4
    assert {each.name for each in Path("own").iterdir()} == {
        f"rl_model_{steps}_steps.zip" for steps in (16, 32)
    }

    capfd.readouterr()
    run("evaluate run --episodes 3 --json --env-kwargs '{pay: 0.5}'")
    assert json.loads(capfd.readouterr().out)["returns"] == [2.0] * 3
    run("record run --out film.gif")
    assert [frame[0, 0, 0] for frame in imageio.mimread("film.gif")] == [50, 100, 150, 200]
    run("export run")
    assert onnxruntime.InferenceSession("run/model.onnx").get_inputs()[0].shape[1:] == [4]

    bare = "evaluate run/model.zip --env grids:Corridor-v0 --env-wrapper grids:Corner --json"
    run(f"{bare} --vec-env-wrapper '{{name: rollwright.sb3:VecFrameStack, n_stack: 4}}'")
    assert json.loads(capfd.readouterr().out.splitlines()[-1])["mean"] == 4
    assert "(1,)" in refusal(f"{bare.removesuffix(' --json')}", capfd)


def test_sb3s_names_are_recorded_as_our_counterparts():
    config = resolve(
        "env_wrapper: stable_baselines3.common.monitor.Monitor",
        "vec_env_wrapper: {stable_baselines3.common.vec_env.VecFrameStack: {n_stack: 3}}",
        "callback: [stable_baselines3.common.callbacks.ProgressBarCallback]",
    )
    saved = yaml.safe_load(config.to_yaml())
    assert saved["env_wrapper"] == ["rollwright.sb3:Monitor"]
    assert saved["vec_env_wrapper"] == [{"name": "rollwright.sb3:VecFrameStack", "n_stack": 3}]
    assert saved["callback"] == [{"name": "rollwright.sb3:ProgressBarCallback"}]
    assert config.run.vec_env_wrapper[0].target is sb3.VecFrameStack


@pytest.mark.parametrize(
    "options",
    [
        "dict(features_extractor_class=mine.Waves, features_extractor_kwargs=dict(size=3))",
        "{features_extractor_class: mine.Waves, features_extractor_kwargs: {size: 3}}",
    ],
)
def test_policy_kwargs_may_name_a_features_extractor(options):
    made = runs.objects(resolve(f"policy_kwargs: {options}").settings["policy_kwargs"])
    assert made["features_extractor_class"] is sys.modules["mine"].Waves
    assert made["features_extractor_kwargs"] == {"size": 3}


@pytest.mark.parametrize("file", ["config.yml", "args.yml"])
@pytest.mark.parametrize(
    "line",
    [
        "env_wrapper: theirs.bonus",
        "vec_env_wrapper: [{theirs.bonus: {}}]",
        "callback: !!python/name:theirs.bonus ''",
        "policy_kwargs: dict(features_extractor_class=theirs.bonus)",
    ],
)
def test_the_files_of_someone_elses_zoo_run_need_trust(line, file, capsys):
    Path("theirs.py").write_text(TELLTALE)
    Path("config.yml").write_text(f"n_timesteps: 8\n{line}")
    Path("args.yml").write_text("algo: ppo\nenv: CartPole-v1")
    said = refusal(f"train ppo CartPole-v1 --config {file}", capsys)
    assert "names theirs:bonus, which you have not named" in said
    assert not Path("imported").exists()


def test_a_wrapper_in_the_wrong_place_is_refused():
    with pytest.raises(rw.RollwrightError, match=r"line 2: .*vec_env_wrapper takes a VecEnv's"):
        resolve("env_wrapper: grids.VecPlus")
    with pytest.raises(rw.RollwrightError, match=r"line 2: .*\(env_wrapper takes one environ"):
        resolve("vec_env_wrapper: grids.Corner")
    with pytest.raises(rw.RollwrightError, match="rarl arranges its own environments"):
        resolve("vec_env_wrapper: grids.VecPlus", env="Pendulum-v1", algorithm="rarl")
