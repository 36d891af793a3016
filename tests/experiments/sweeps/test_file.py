import subprocess
import sys
from pathlib import Path

import pytest

from rollwright.errors import SettingError
from rollwright.experiments.sweeps import file

HEAD = "algorithms: [ppo, dqn]\nenvironments: CartPole-v1\n"
SEARCH = HEAD + "search:\n  trials: 3\n  space:\n"


def read(text):
    Path("sweep.yaml").write_bytes(text.encode())
    return file.read(Path("sweep.yaml"))


def test_settings_go_from_the_top_to_the_algorithm_to_the_environment():
    runs = read(
        "\ufeffalgorithms:\r\n"
        "  PPO: {grid: {policy-kwargs.net_arch: [[8, 8], [16]]}, gamma: 0.9}\r\n"
        "  a2c:\r\n"
        "environments:\r\n  - CartPole-v1\r\n  - Acrobot-v1: {steps: 2_000}\r\n"
        "seeds: [3, 7]\r\nsteps: 1e3\r\npolicy_kwargs: {activation_fn: relu}\r\n"
        "grid: {gamma: [0.5, 1]}\r\n"
    ).runs
    assert len(runs) == (2 + 2) * 2 * 2
    config = runs["ppo-CartPole-v1/policy_kwargs.net_arch=8x8/seed-7"]
    network = config.settings["policy_kwargs"]
    assert (network.net_arch["pi"], network.activation_fn) == ((8, 8), "relu")
    assert (config.run.steps, config.settings["gamma"], config.settings["seed"]) == (1000, 0.9, 7)
    assert config.settings["n_steps"] == 32  # the preset's
    config = runs["a2c-Acrobot-v1/gamma=0.5/seed-3"]
    assert (config.run.steps, config.settings["gamma"]) == (2000, 0.5)


def only(text):
    (config,) = read(text).runs.values()
    return config.plain()


def test_a_dotted_name_keeps_the_rest_of_a_configs_dictionary():
    Path("base.yaml").write_text(
        "action_noise: {name: ornstein-uhlenbeck, theta: 0.3}\nnormalize: {norm_reward: false}\n"
        "policy_kwargs: {net_arch: [8]}\nreplay: prioritized\n"
    )
    values = only(
        "algorithms: td3\nenvs: Pendulum-v1\nconfig: base.yaml\nnormalize.clip_obs: 5\n"
        "policy_kwargs.net_arch.qf: [4]\nreplay.alpha: 0.7\ngrid: {action_noise.sigma: [0.5]}\n"
    )
    noise, normalize = values["action_noise"], values["normalize"]
    assert (noise["name"], noise["theta"], noise["sigma"]) == ("ornstein-uhlenbeck", 0.3, 0.5)
    assert (normalize["norm_reward"], normalize["clip_obs"]) == (False, 5)
    assert values["policy_kwargs"]["net_arch"] == {"pi": [8], "qf": [4]}
    assert values["replay"] == {"name": "prioritized", "alpha": 0.7}


def test_a_dotted_name_keeps_the_rest_of_a_preset():
    text = "algorithms: ppo\nenvs: a\npreset: atari\nobjective: kl2clip\n"
    expected = only(text)
    expected["objective"]["kl_range"] = 0.5
    assert only(text + "objective.kl_range: 0.5\n") == expected


@pytest.mark.parametrize("top", ["env_kwargs.g: 5", "grid: {env_kwargs.g: [5, 6]}"])
def test_an_environments_dictionary_replaces_the_dotted_names_that_it_holds(top):
    values = only(
        "algorithms: ppo\nenvs: {a: {env_kwargs: {g: 10}, normalize: false}}\n"
        f"env_kwargs.m: 2\nnormalize.clip_obs: 5\n{top}\n"
    )
    assert (values["env_kwargs"], values["normalize"]) == ({"g": 10, "m": 2}, False)


def test_values_that_no_folder_could_be_named_after_stay_apart_and_inside():
    runs = read(HEAD + "grid:\n  env_kwargs.map: [../a, ..|a, 'a b', a-b]\n").runs
    assert len(runs) == 8
    assert {len(Path(name).parts) for name in runs} == {3}


def test_an_algorithm_may_add_to_the_search_or_keep_out_of_it():
    sweep = read(
        "algorithms:\n  ppo: {search: {space: {n_epochs: {low: 1, high: 4}}}}\n  a2c:\n"
        "  dqn: {gamma: 0.9}\nenvironments: CartPole-v1\n"
        "search: {trials: 2, space: {gamma: [0.9, 0.99]}}\n"
    )
    assert list(sweep.runs) == ["dqn-CartPole-v1/seed-0"]
    assert [list(each.space) for _, each in sweep.searches] == [["gamma", "n_epochs"], ["gamma"]]


def test_a_range_is_of_whole_numbers_if_its_setting_is_a_count():
    sweep = read(SEARCH + "    gamma: {low: 0, high: 1}\n    batch_size: {low: 1e1, high: 1e2}\n")
    kinds = [type(each.distribution).__name__ for each in sweep.searches[0][1].space.values()]
    assert kinds == ["FloatDistribution", "IntDistribution"]


@pytest.mark.parametrize(("step", "kind"), [(0.5, float), (2.5, float), (2, int)])
def test_a_fractional_step_makes_a_range_of_floats(step, kind):
    sweep = read(SEARCH + f"    env_kwargs.g: {{low: 0, high: 10, step: {step}}}\n")
    drawn = sweep.searches[0][1].space["env_kwargs.g"].distribution
    assert (drawn.step, type(drawn.low)) == (step, kind)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("algorithms: ppo\n", "environments is missing"),
        ("envs: a\nalgorithms: [ppo, pop0]\n", "line 2: Unknown algorithm"),
        ("envs: a\nalgorithms: [ppo, PPO]\n", "line 2: PPO is given twice"),
        (HEAD + "grids: {}\n", "line 3: Unknown key 'grids'. Did you mean 'grid'"),
        (HEAD + "seed: 3\n", "line 3: .* Did you mean 'seeds'"),
        (HEAD + "seeds: [1, 1]\n", "line 3: seeds must be"),
        (HEAD + "seeds: 1e9\n", "limit of 10,000 runs"),
        (HEAD + "gama: 0.9\nsteps: 10\n", "line 3: Unknown setting 'gama'. Did you mean 'gamma'"),
        (HEAD + "steps: 10\nn_epochs: 2\n", r"line 4: .*n_epochs.*For dqn on CartPole-v1"),
        (HEAD + "grid:\n  gamma: [0.9, 2]\n  steps: [5]\n", "line 4: gamma must be"),
        (HEAD + "grid:\n  gamma: 0.9\n", "line 4: In a grid, gamma must be a list"),
        (HEAD + "grid:\n  steps: [1e3, 1000]\n", "line 4: steps has the same value twice"),
        (HEAD + "grid:\n  seed: [1, 2]\n", "line 4: .* Use `seeds:`"),
        (HEAD + "gamma: 1\ngrid:\n  gamma: [0.9]\n", "line 5: gamma can have only one"),
        (HEAD + "steps: 5\ngrid:\n  steps.x: [1]\n", "line 5: x cannot be set within 5"),
        (HEAD + "config: absent.yaml\n", "line 3: Cannot read absent.yaml"),
        (HEAD + "search:\n  trials: 3\n", "line 4: A search needs a `space:`"),
        ("envs: a\nalgorithms: {ppo: {search: {trials: 5}}}\n", "line 2: A search needs a `space"),
        (SEARCH + "    batch_size: {low: 2, high: 7, step: 2.5}\n", "line 6: .* whole number"),
        (SEARCH + "    batch_size: {low: 2, high: 7, step: 0}\n", "line 6: step must be"),
        (SEARCH + "    gamma: {low: 0.5, high: 1.5}\n", "line 6: gamma must be"),
        (SEARCH + "    gamma: {low: 0.9, high: 0.5}\n", "line 6: .*low"),
        (SEARCH + "    gamma: {low: 0.5, high: 1, logg: true}\n", "line 6: .* Did you mean 'log'"),
        (SEARCH + "    gamma: [0.9]\n  pruner: medain\n", "line 7: .* Did you mean 'median'"),
        (SEARCH + "    gamma: [0.9]\n  pruner: {name: median, x: 1}\n", "line 7: .*'x'"),
        (SEARCH + "    gamma: [0.9]\neval_every: 0\n", "line 6: A search needs evaluations"),
    ],
)
def test_a_mistake_names_the_file_and_the_line(text, message):
    with pytest.raises(SettingError, match=f"^sweep.yaml.*{message}"):
        read(text)


def test_a_grid_needs_neither_the_extra_nor_jax_to_be_checked():
    read(HEAD + "seeds: 2\n")
    script = (
        "import sys; sys.modules.update(jax=None, optuna=None, distributed=None, dask=None); "
        "from rollwright.cli.main import main; main(['sweep', 'sweep.yaml', '--dry-run'])"
    )
    assert b"4 runs" in subprocess.check_output([sys.executable, "-c", script])
    assert not Path("runs").exists()
