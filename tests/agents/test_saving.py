import io
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rollwright as rw
from rollwright.callbacks import StopAtStep
from rollwright.storage import checkpoint
from tests.instruments import Recorder, Rows, logged, same_bits, samples, small_ppo
from tests.probes import Counter, Strict

SCHEDULES = {
    "learning_rate": lambda left: 1e-3 * left**1.7,
    "gae_lambda": lambda left: 0.5 + 0.45 * left,
}


def make():
    """What tests/contract leaves out: noise that is held, a horizon, and a schedule in a part."""
    return small_ppo(
        "Pendulum-v1",
        policy="MlpGruPolicy",
        policy_kwargs={"lstm_hidden_size": 8},
        use_sde=True,
        sde_sample_freq=3,
        normalize=True,
        horizon=8,
        objective=rw.objectives.AdaptiveKL(kl_range=lambda left: 1e-4 * left**2),
    )


@pytest.mark.parametrize("stop", [1000, 1280])  # inside a rollout, and at the end of one
def test_stop_save_load_and_resume_gives_the_bits_of_an_unbroken_run(stop):
    unbroken, broken = make(), make()
    whole = logged(unbroken, 2000, log_interval=1)
    halves = logged(broken, 2000, log_interval=1, callback=StopAtStep(stop))
    assert broken.num_timesteps == stop
    broken.save("half")
    rw.load("half").save("passed-on")  # without ever making its environments
    resumed = rw.load("passed-on").resume(sinks=[halves])

    assert same_bits(resumed, unbroken)
    assert halves.episodes == whole.episodes
    for key in (
        "time/total_timesteps",
        "train/loss",
        "train/learning_rate",
        "train/n_updates",
        "rollout/ep_rew_mean",
    ):
        assert halves.column(key) == whole.column(key)
    assert same_bits(resumed.resume(), unbroken)


def test_seeds_decide_everything():
    first, again, other = (
        small_ppo(seed=seed, backend="gymnasium").learn(200) for seed in (1, 1, 2)
    )
    assert same_bits(first, again)
    assert not same_bits(first, other)


def test_a_host_environment_restarts_its_episodes_and_keeps_its_steps():
    learner = Recorder(n_steps=5)
    rw.Agent(learner, Counter(9)).learn(5, StopAtStep(3)).save("half")
    with pytest.raises(rw.RollwrightError, match=r"no environment\. Pass env="):
        rw.load("half", learner=learner).resume()
    rollout = samples(rw.load("half", Counter(9), learner=learner).resume())
    assert rollout["observation"].ravel().tolist() == [0, 1, 2, 0, 1]
    assert np.flatnonzero(rollout["truncated"]).tolist() == [2]


def test_schedules_and_counters_go_on_with_a_host_environment():
    whole = logged(small_ppo(backend="gymnasium", **SCHEDULES), 2000)
    broken = small_ppo(backend="gymnasium", **SCHEDULES)
    halves = logged(broken, 2000, callback=StopAtStep(1000))
    broken.save("half")
    assert rw.load("half").resume(sinks=[halves]).backend == "gymnasium"
    for key in ("time/total_timesteps", "train/learning_rate", "train/n_updates"):
        assert halves.column(key) == whole.column(key)


def test_a_loaded_schedule_serves_a_new_horizon():
    small_ppo(**SCHEDULES).save("model")
    rates = logged(rw.load("model"), 192).column("train/learning_rate")
    assert rates == pytest.approx([1e-3 * left**1.7 for left in (2 / 3, 1 / 3, 0)], rel=1e-4)


def test_a_new_process_predicts_the_same_on_raw_observations_without_pickle():
    env = Strict(spaces.Box(999, 1001, (3,)), spaces.Box(-1, 1, (2,)))
    model = small_ppo(env, normalize=True, **SCHEDULES).learn(160)
    model.save("model.zip")
    observations = [[999.5, 1000, 1000.5], [1000.9, 999.2, 1000]]
    script = (
        "import pickle, rollwright as rw; load = rw.load; pickle.load = pickle.loads = None;"
        f"print(load('model.zip').predict({observations}, deterministic=True)[0].tolist())"
    )
    found = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert found == model.predict(observations, deterministic=True)[0].tolist()
    assert found[0] != found[1]
    assert {Path(name).suffix for name in zipfile.ZipFile("model.zip").namelist()} == {
        ".json",
        ".safetensors",
    }


def test_loading_imports_nothing_that_a_checkpoint_names():
    small_ppo("gymnasium.envs:CartPole-v1").save("model")
    assert rw.load("model").get_env() is None


@pytest.mark.parametrize(
    "argument", ["module:Id-v0", {"kind": ["module.Class"]}, "/data/maze", "../maze"]
)
def test_arguments_that_may_name_a_module_or_a_path_need_the_callers_word(argument, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Plugged-v0", lambda plugin: Counter())
    monkeypatch.setitem(gym.registry, spec.id, spec)
    rw.Agent(Recorder(), spec.id, env_kwargs={"plugin": argument}).save("model")
    with pytest.raises(rw.RollwrightError, match=r"Pass env='Plugged-v0'.*were \{'plugin'"):
        rw.load("model", learner=Recorder).learn(1)
    assert rw.load("model", spec.id, learner=Recorder).get_env() is not None
    assert rw.load("model", learner=Recorder, env_kwargs={"plugin": "a.b"}).get_env() is not None


def events(folder):
    return sorted(path.parent.as_posix() for path in Path(folder).rglob("events.*"))


def test_tensorboard_log_is_used_only_if_given_or_if_it_holds_the_runs_own_log(capsys):
    model = rw.Agent(Recorder(n_steps=5), Counter(), tensorboard_log="logs")
    model.learn(20, StopAtStep(5)).save("half")

    def loaded(**settings):
        return rw.load("half", Counter(), learner=Recorder, **settings)

    (file,) = Path("logs/Recorder_1").iterdir()
    size = file.stat().st_size
    loaded().resume().learn(5)
    assert events(".") == ["logs/Recorder_1", "logs/Recorder_2"]
    assert file.stat().st_size > size

    shutil.rmtree("logs")  # as on another person's machine, who may have such a folder too
    Path("logs/Recorder_1").mkdir(parents=True)
    loaded().resume()
    loaded().learn(5)
    assert events(".") == []
    assert "Not logging to 'logs'" in capsys.readouterr().err
    loaded(tensorboard_log="mine").resume()
    assert events(".") == ["mine/Recorder_1"]


@pytest.mark.parametrize("folder", ["elsewhere", "mine/../elsewhere"])
def test_a_run_cannot_name_a_folder_outside_tensorboard_log(folder):
    rw.Agent(Recorder(n_steps=5), Counter()).learn(20, StopAtStep(5)).save("half")
    saved = checkpoint.read("half")
    saved.manifest["run"]["tensorboard_folder"] = folder
    checkpoint.write("half", saved)
    for settings in ({}, {"tensorboard_log": "mine"}):
        rw.load("half", Counter(), learner=Recorder, **settings).resume()
    assert events(".") == ["mine/Recorder_1"]


def test_a_saved_opponent_is_opened_only_when_it_is_named_again():
    settings = {"n_steps": 8, "batch_size": 8, "match_every": 0}
    game = "rollwright/SlimeVolley-v0"
    rw.SelfPlay("MlpPolicy", game, opponent="random", **settings).save("other.zip")
    rw.SelfPlay("MlpPolicy", game, opponent="other.zip", **settings).save("model")
    assert rw.load("model", opponent="other.zip").learn(0).opponent == "other.zip"
    Path("other.zip").write_text("opening this would be an error")
    with pytest.raises(rw.RollwrightError, match=r"load\(\) again: opponent \(other\.zip\)"):
        rw.load("model", game).learn(0)


def test_a_users_learner_keeps_the_saved_values_that_it_does_not_set_itself():
    rw.Agent(Recorder(n_steps=5, gamma=0.5), Counter()).save("model")
    for learner, wanted in [(Recorder, 0.5), (Recorder(), 0.5), (Recorder(gamma=0.1), 0.1)]:
        model = rw.load("model", learner=learner)
        assert (model.n_steps, model.gamma) == (5, wanted)


def test_load_takes_other_settings_and_environments():
    small_ppo(gamma=0.5).learn(128, StopAtStep(80)).save(buffer := io.BytesIO())
    model = rw.PPO.load(buffer, gym.make("CartPole-v1"), custom_objects={"ent_coef": 0.25})
    assert (model.gamma, model.ent_coef, model.n_envs, model.backend) == (0.5, 0.25, 1, "gymnasium")
    assert model.resume().num_timesteps == 128
    assert rw.load(buffer, n_steps=8).resume().num_timesteps == 144
    for arguments, message in [
        ({"env": "Acrobot-v1"}, "observation space"),
        ({"policy_kwargs": {"net_arch": [8]}}, "does not fit these settings"),
        ({"gama": 1}, "Did you mean 'gamma'"),
    ]:
        with pytest.raises(rw.RollwrightError, match=message):
            rw.load(buffer, **arguments)
    with pytest.raises(rw.RollwrightError, match="holds a ppo agent"):
        rw.A2C.load(buffer)


def test_set_env_truncates_the_open_episodes():
    model = rw.Agent(Recorder(n_steps=5), Counter(9)).learn(5, StopAtStep(2))
    model.set_env(Counter(2))
    rollout = samples(model.resume(sinks=[Rows()]))
    assert rollout["observation"].ravel().tolist() == [0, 1, 0, 1, 0]
    assert (np.flatnonzero(rollout["truncated"]), np.flatnonzero(rollout["terminated"])) == (1, 3)


def test_an_sb3_script_runs_with_other_imports():
    vec_env = rw.make_vec_env("CartPole-v1", n_envs=4, seed=3)
    model = rw.PPO("MlpPolicy", vec_env, n_steps=16, batch_size=32, n_epochs=2).learn(
        total_timesteps=100
    )
    assert (model.num_timesteps, model.seed, model.learning_rate, model.policy_kwargs) == (
        128,
        3,
        3e-4,
        {},
    )
    observations, endings = model.get_env().reset(), []
    observations = vec_env.reset()
    for _ in range(60):
        observations, _, dones, infos = vec_env.step(model.predict(observations)[0])
        endings += [infos[i]["terminal_observation"] for i in np.flatnonzero(dones)]
    assert len(endings) > 3
    assert all(abs(last[2]) > 0.2 for last in endings)
    assert vec_env.render().shape == (800, 1200, 3)
