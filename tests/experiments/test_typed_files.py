"""What people type inside a config file's nested settings, and the line that an error names."""

from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings, strategies

import rollwright as rw
from rollwright.experiments import runs
from rollwright.experiments.config import Config
from rollwright.storage import yaml_files


def resolve(text, algorithm="ppo", **flags):
    Path("config.yaml").write_text(text, "utf-8")
    return Config.resolve(algorithm, "CartPole-v1", flags, Path("config.yaml"), "none")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("09", 9),
        ("-010", -10),
        ("0x10", 16),
        ("1_000.5", 1000.5),
        ("1_0e-3", 0.01),
        ("+1E3", 1000),
        ("-.5e3", -500),
        ("1:30", "1:30"),
        ("2024-01-01", "2024-01-01"),
        ("[yes, Off, None, n, =]", [True, False, None, "n", "="]),
    ],
)
def test_a_number_means_what_it_looks_like(text, value):
    assert yaml_files.parse(text, "--flag") == value


TEXTS = ["08", "1e3", "None", "yes", "1:30", "0o17", "1_0", ".5e3", "~", "<<", "2024-01-01", "é名"]


def test_text_in_a_run_folders_config_stays_text():
    keywords = {"names": TEXTS, "08": "1e3", "small": 1e-5}
    config = resolve("best_by: '08'\nlog_info: ['1e3']", env_kwargs=keywords)
    Path("run.yaml").write_text(config.to_yaml(), "utf-8")
    again = Config.load(Path("run.yaml"))
    assert (again.run.best_by, again.settings["log_info"]) == ("08", ("1e3",))
    assert again.settings["env_kwargs"] == keywords
    assert yaml.safe_load(config.to_yaml())["env_kwargs"] == keywords  # in YAML 1.1 too


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    strategies.dictionaries(
        strategies.text(max_size=4),
        strategies.text() | strategies.text("01e._-+:#' \n") | strategies.floats(allow_nan=False),
        max_size=4,
    )
)
def test_what_is_written_reads_back(values):
    assert yaml_files.parse(yaml_files.dump(values), "text") == values


def test_quotes_do_not_matter_where_only_a_number_or_a_switch_will_do():
    lines = ['steps: "50000"', "learning_rate: '3e-4'", 'normalize: "true"', 'best_by: "1"']
    lines += ['policy_kwargs: {net_arch: ["8"]}', 'objective: {name: kl, kl_range: "0.5"}']
    config = resolve("\n".join([*lines, 'env_kwargs: {level: "1"}']), n_steps="64")
    assert (config.run.steps, config.run.best_by, config.settings["n_steps"]) == (50_000, "1", 64)
    assert config.settings["env_kwargs"] == {"level": "1"}
    bare = "\n".join(
        line if "best_by" in line else line.translate({34: "", 39: ""}) for line in lines
    )
    assert config == resolve(bare, n_steps=64, env_kwargs={"level": "1"})


def test_dashes_serve_in_nested_names_but_not_in_an_environments_data():
    nested = "policy-kwargs:\n  net-arch: [1e1]\n  optimizer-kwargs: {weight-decay: 1e-2}\n"
    settings = resolve(
        nested + "env-kwargs: {the-map: {a-b: 1}}", normalize={"norm-obs": False}
    ).settings
    assert settings["policy_kwargs"].net_arch["pi"] == (10,)
    assert settings["policy_kwargs"].optimizer_kwargs == {"weight_decay": 0.01}
    assert (settings["env_kwargs"], settings["normalize"].norm_obs) == (
        {"the_map": {"a-b": 1}},
        False,
    )


def test_a_time_limit_is_a_count_like_any_other():
    model = runs.build(resolve("env_kwargs: {max_episode_steps: 3e0}"))
    assert rw.evaluate(model, episodes=1).lengths.tolist() == [3]


NESTED = "gamma: 0.9\npolicy_kwargs:\n  ortho_init: false\n"
DEEP_ALIASES = f"a: &a {'[' * 40}{']' * 40}\nb: {'[' * 40}*a{']' * 40}"
LONG_ALIASES = f"a: &a {'x' * 50_000}\nb: [{'*a,' * 1000}]"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NESTED + "  net_arc: [1]\n", "line 4: Unknown policy_kwargs key 'net_arc'"),
        (NESTED + "  activation_fn: rellu\n", "line 4: Unknown activation 'rellu'"),
        (NESTED + "\tnet_arch: [1]\n", "Line 4 has a tab"),
        ("gamma:\xa01\nseed: 1\n", "Line 1 has a tab or a no-break space"),
        (NESTED + "  net-arch: wide\n", "line 4: net_arch must be a list"),
        (NESTED + "  ortho-init: true\n", "line 4: ortho_init is given twice"),
        (NESTED + "  use_expln: true\n", "line 4: use_expln needs use_sde=True"),
        (NESTED + "  optimizer_kwargs:\n    eps: x\n", "line 5: eps must be a number"),
        ("gamma: 0.9\nsde_sample_freq: 4\n", "line 2: sde_sample_freq needs use_sde=True"),
        ("gamma: 0.9\nobjective: kl2clp\n", "line 2: Unknown objective 'kl2clp'"),
        ("objective:\n  name: ratio\n  slop: 1\n", "line 3: Unknown .* 'slop'"),
        ("\nn_steps: 1:30\n", "line 2: n_steps must be a whole number"),
        ("\nn_steps: !!float x\n", "line 2: 'x' is not a usable number"),
        ("\nuse_sde: !!bool x\n", "config.yaml is not usable YAML"),
        ("\ngamma: \x00\n", "line 2: special characters"),
        ("\n<<: {gamma: 1, gamma: 0}\n", "line 2: gamma is given twice"),
        pytest.param("gamma: " + "9" * 99, "line 1: gamma must be a number", id="vast"),
        pytest.param(f"[&a [{'1,' * 999}]{',*a' * 100}]", "more than 100,000 values", id="many"),
        pytest.param("[" * 60 + "]" * 60, "nested more than 50 deep", id="deep"),
        pytest.param(DEEP_ALIASES, "nested more than 50 deep", id="deep aliases"),
        pytest.param("gamma: " + "9" * 500_000, "not a usable number", id="endless"),
        ('\nbest_by: "\\ud800"\n', "line 2: this is half a character"),
        ("\nreward_fn: theirs:bonus\n", "line 2: Cannot import theirs:bonus: there is no module"),
        ("\nreward_fn: os:system\n", "line 2: os:system is in Python's own library"),
        pytest.param(LONG_ALIASES, "expands to more than 100,000", id="long aliases"),
    ],
)
def test_an_error_names_the_line_at_fault(text, message):
    with pytest.raises(rw.RollwrightError, match=message):
        resolve(text)


def test_an_unknown_replay_part_names_its_line():
    with pytest.raises(rw.RollwrightError, match="line 2: Unknown replay part 'prioritised'"):
        resolve("\nreplay: prioritised\n", "dqn")


def test_a_flags_mistake_is_not_blamed_on_the_file():
    with pytest.raises(rw.RollwrightError, match=r"^sde_sample_freq needs use_sde"):
        resolve("sde_sample_freq: -1\n", sde_sample_freq=4)


def test_without_an_adversary_its_preset_goes_too():
    usual, alone = (
        Config.resolve("rarl", "CartPole-v1", flags) for flags in ({}, {"disturbance": None})
    )
    assert runs.build(alone).adversary is None
    assert alone.settings["n_steps"] == usual.settings["n_steps"]
