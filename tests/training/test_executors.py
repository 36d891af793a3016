import jax
import numpy as np
import pytest

import rollwright as rw
from rollwright.cli.main import main
from rollwright.errors import DivergenceError
from rollwright.training import executors
from rollwright.training.executors import run_together
from tests.instruments import same_bits

SETTINGS = {"n_envs": 2, "n_steps": 8, "policy_kwargs": {"net_arch": [4]}}
STEPS = 208


def agent(seed, learning_rate=7e-4):
    return rw.A2C("MlpPolicy", "CartPole-v1", seed=seed, learning_rate=learning_rate, **SETTINGS)


def learn_together(models, *, vectorised):
    errors = {}

    def job(index):
        def learn(executor):
            models[index].use_executor(executor)
            try:
                runs_ahead = index == 3 and not vectorised
                models[index].learn(STEPS, (lambda *_: True) if runs_ahead else None)
            except DivergenceError as error:
                errors[index] = error

        return learn

    run_together([job(index) for index in range(len(models))], 8, vectorised=vectorised)
    return errors


@pytest.mark.parametrize("vectorised", [False, True], ids=["in turn", "at once"])
def test_mapped_runs_learn_as_they_would_alone_and_one_may_diverge(vectorised, monkeypatch):
    name, widths = "at_once" if vectorised else "in_turn", []
    mapped = getattr(executors, name)
    monkeypatch.setattr(
        executors, name, lambda *call: (widths.append(len(call[1])), mapped(*call))[1]
    )
    recipes = [(0, 7e-4), (1, 3e38), (1, 7e-4), (1, "lin_0.003")]
    models = [agent(*recipe) for recipe in recipes]
    assert list(learn_together(models, vectorised=vectorised)) == [1]
    assert widths[0] == 4
    assert 3 in widths

    with pytest.raises(DivergenceError):
        (broken := agent(*recipes[1])).learn(STEPS)
    assert models[1].num_timesteps == broken.num_timesteps < STEPS
    for index in (0, 2, 3):
        model, alone = models[index], agent(*recipes[index]).learn(STEPS)
        assert list(model.ep_info_buffer) == list(alone.ep_info_buffer)
        assert vectorised or same_bits(model, alone)
        for key, array in alone.get_parameters().items():
            np.testing.assert_allclose(model.get_parameters()[key], array, atol=1e-5)
    assert not same_bits(models[2], models[3])


def test_seeds_are_ordinary_runs_with_the_bits_of_solo_ones(tmp_path, capsys):
    flags = f"--preset none --steps {STEPS} --n-envs 2 --n-steps 8 --eval-episodes 1".split()
    train = ["train", "a2c", "CartPole-v1", *flags, "--policy-kwargs", "{net_arch: [4]}"]
    main([*train, "--seed", "5", "--seeds", "3", "--workers", "1", "--out", "many"])
    assert "over 3 seeds" in capsys.readouterr().out
    many = tmp_path / "many"
    folders = sorted(path.name for path in many.iterdir())
    assert folders == ["seed-5", "seed-6", "seed-7", "seeds.yaml"]
    main([*train, "--seed", "6", "--out", "solo"])
    for name in ("config.yaml", "episodes.csv"):
        assert (many / "seed-6" / name).read_text() == (tmp_path / "solo" / name).read_text()
    solo = rw.load("solo/model.zip")
    assert same_bits(rw.load(many / "seed-6/model.zip"), solo)
    assert not same_bits(rw.load(many / "seed-7/model.zip"), solo)

    (many / "seed-6/model.zip").unlink()
    for late in sorted((many / "seed-6/checkpoints").iterdir())[1:]:
        late.unlink()
    main(["resume", "many/seed-6"])
    assert same_bits(rw.load(many / "seed-6/model.zip"), solo)
    main(["resume", "many"])
    assert "3 had finished before, 0 failed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seeds 0", "--seeds must be a whole number of at least 1"),
        ("--seeds 2 --workers 0", "--workers must be a whole number of at least 1"),
        ("--workers 2", "--workers needs --seeds"),
    ],
)
def test_senseless_counts_are_refused(flags, message, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "ppo", "CartPole-v1", *flags.split()])
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_a_default_device_may_be_the_name_of_a_platform():
    with jax.default_device("cpu"):
        assert agent(0).device == jax.devices("cpu")[0]
