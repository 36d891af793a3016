from pathlib import Path

import pytest
import yaml

import rollwright as rw
from rollwright import learners, registry
from rollwright.experiments import presets
from rollwright.experiments.config import Config
from rollwright.experiments.config_files import read_saved

TYPED = "steps: 1e6\nlearning-rate: 1e-3\nn_steps: 1_000\nseed: 010\nclip_range_vf: None\n"
TASKS = [
    "CartPole-v1",
    "Acrobot-v1",
    "Pendulum-v1",
    "MountainCar-v0",
    "MountainCarContinuous-v0",
    "HalfCheetah-v5",
    "Hopper-v5",
    "Walker2d-v5",
]


def resolve(content, flags=None):
    Path("config.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return Config.resolve("ppo", "CartPole-v1", flags or {}, Path("config.yaml"))


@pytest.mark.parametrize(
    "content",
    [
        TYPED,
        TYPED.replace("\n", "\r\n"),
        TYPED.encode("utf-8-sig"),
        TYPED.encode("utf-16"),
        f"# café\n{TYPED}".encode("cp1252"),
        f"# 学習率\n{TYPED}".encode("cp932"),
        f"%YAML 1.1\n---\n{TYPED}",
    ],
)
def test_a_file_means_what_it_looks_like(content):
    config = resolve(content)
    found = [
        config.settings[name] for name in ("learning_rate", "n_steps", "seed", "clip_range_vf")
    ]
    assert (config.run.steps, found) == (1_000_000, [0.001, 1000, 10, None])


def test_flags_override_the_file_which_overrides_the_preset():
    settings = resolve("gamma: 0.5\nn_steps: 7\n", {"gamma": 0.25}).settings
    assert [settings[name] for name in ("gamma", "n_steps", "n_envs", "seed")] == [0.25, 7, 8, 0]


def test_a_released_versions_run_counts_as_the_same_run():
    path = Path(__file__).parents[1] / "fixtures/format-1/run/config.yaml"
    config, saved = Config.load(path), read_saved(path)
    assert config.difference(saved) is None
    assert config.replace(gamma=0.5).difference(saved) == ("gamma", 0.99, 0.5)


BOMB = "a: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 40))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "gamma: 0.9\ngama: 1\n",
            "config.yaml, line 2: Unknown setting 'gama'. Did you mean 'gamma'",
        ),
        ("gamma: 0.9\n\ngamma: 1\n", "line 3: gamma is given twice"),
        ("n_steps: 8\nn-steps: 9\n", "line 2: n_steps is given twice"),
        ("gamma: 0,99\n", "line 1: gamma must be a number from 0 to 1, got '0,99'"),
        ("gamma: [1\n", "line 2: expected"),
        ("- gamma\n", "must hold lines such as"),
        ("env: Acrobot-v1\n", "but the command says CartPole-v1"),
        (
            "gamma: !!python/object/apply:os.getpid []\n",
            "line 1: !!python/object/apply:os.getpid is not plain",
        ),
        ("gamma: &self [*self]\n", "line 1: self holds itself"),
        ("", "config.yaml is empty"),
        ("# gamma: 1\n", "config.yaml is empty"),
        ('steps: "many"\n', "line 1: steps must be a whole number of at least 0, got 'many'"),
        pytest.param(BOMB, "expands to more than 100,000", id="aliases"),
        pytest.param("#" * 2**21, "larger than the limit", id="huge"),
    ],
)
def test_a_wrong_file_is_refused_with_its_line(content, message):
    with pytest.raises(rw.RollwrightError, match=message):
        resolve(content)


def test_each_algorithms_presets_are_those_of_the_whole_file():
    whole = yaml.safe_load(Path(presets.__file__).with_suffix(".yaml").read_text("utf-8"))
    assert {name: presets.names(name) for name in whole} == {k: [*v] for k, v in whole.items()}
    assert rw.preset("ppo_lstm", "CartPole-v1")["n_steps"] == whole["ppo"]["CartPole-v1"]["n_steps"]


@pytest.mark.parametrize(
    ("algorithm", "name"), [(a, n) for a in registry.names() for n in presets.names(a)]
)
def test_every_preset_is_valid_and_survives_a_run_folder(algorithm, name):
    config = Config.resolve(algorithm, "Some-v0", {}, preset=name)
    Path("saved.yaml").write_text(config.to_yaml())
    assert Config.load(Path("saved.yaml")) == config


@pytest.mark.parametrize("algorithm", ["ppo", "a2c"])
def test_the_standard_tasks_have_presets(algorithm):
    assert set(TASKS) <= set(presets.names(algorithm))


@pytest.mark.parametrize("suite", ["mujoco", "mujoco-humanoid", "atari"])
@pytest.mark.parametrize("name", rw.objectives.NAMED)
def test_a_suite_takes_any_objective(suite, name):
    values = rw.preset("ppo", suite, objective=name)
    assert (
        learners.PPO(
            **{k: v for k, v in values.items() if k in learners.PPO.defaults()}
        ).surrogate.name
        == name
    )


def test_the_atari_suite_has_the_published_values():
    values = rw.preset("ppo", "atari", objective="kl_klrollback_constant_withratio")
    objective = rw.objectives.get(**values["objective"])
    assert (objective.slope, objective.kl_range(0.5), values["ent_coef"]) == (-20, 0.0004, 0)
    assert values["n_envs"] * values["n_steps"] / values["batch_size"] == 4


@pytest.mark.parametrize(
    ("algorithm", "env", "suite"),
    [("ppo", "PongNoFrameskip-v4", "atari"), ("sac", "dm_control/walker-walk-v0", "dm_control")],
)
def test_an_ids_preset_in_python_is_the_command_lines(algorithm, env, suite):
    assert rw.preset(algorithm, env) == rw.preset(algorithm, suite)
