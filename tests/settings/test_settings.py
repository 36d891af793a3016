import inspect

import numpy as np
import pytest
import stable_baselines3 as sb3

import rollwright as rw
from rollwright.schedules import Linear
from rollwright.settings.a2c import A2CSettings
from rollwright.settings.ppo import PPOSettings


@pytest.mark.parametrize(("theirs", "ours"), [(sb3.PPO, rw.PPO), (sb3.A2C, rw.A2C)])
def test_arguments_and_defaults_are_those_of_sb3(theirs, ours):
    lacking = {"rollout_buffer_class", "rollout_buffer_kwargs", "_init_setup_model"}
    parameters = inspect.signature(ours).parameters
    for name, parameter in inspect.signature(theirs).parameters.items():
        if name not in lacking:
            assert parameters[name].default == parameter.default, name


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"log_info": ["cost", "r"]}, "other names than r, l, rew and len"),
        ({"n_epochs": 2**31}, "n_epochs must be at most 1,073,741,824"),
        ({"policy_kwargs": {"n_lstm_layers": 1e9}}, "n_lstm_layers must be at most 1,024"),
        ({"learning_rat": 1e-3}, "Did you mean 'learning_rate'"),
        ({"gamma": 1.5}, "gamma must be a number from 0 to 1, got 1.5"),
        ({"gamma": float("nan")}, "gamma must be"),
        ({"n_steps": 0}, "n_steps must be a whole number of at least 1"),
        ({"n_steps": 2.5}, "n_steps must be a whole number"),
        ({"n_envs": True}, "n_envs must be a whole number"),
        ({"learning_rate": -1}, "learning_rate must be a number of at least 0, or a schedule"),
        ({"learning_rate": "lin_fast"}, "learning_rate must be a schedule"),
        ({"learning_rate": lambda left: left - 0.5}, "value at progress 0.499 must be"),
        ({"normalize": "yes"}, "normalize must be True, False or a dictionary"),
        ({"batch_size": 1}, "batch_size must be at least 2"),
        ({"backend": "subproces"}, "Did you mean 'subprocess'"),
        ({"device": "cpu:9"}, "no device 'cpu:9'"),
        ({"objective": "kl_2clip"}, "Did you mean 'kl2clip'"),
        ({"objective": {"name": "kl", "kl_rang": 1}}, "Did you mean 'kl_range'"),
        ({"objective": rw.objectives.KLClip(distance="wasserstein")}, "needs Box actions"),
        ({"policy_kwargs": {"net_arh": [8]}}, "Did you mean 'net_arch'"),
        ({"policy_kwargs": {"net_arch": [0]}}, "net_arch must be a list of widths"),
        ({"policy_kwargs": {"activation_fn": "rleu"}}, "Did you mean 'relu'"),
        ({"policy_kwargs": {"optimizer_kwargs": {"beta": 1}}}, "Did you mean 'betas'"),
        ({"policy_kwargs": {"lstm_hidden_size": 8}}, "needs a recurrent policy"),
        ({"policy_kwargs": {"log_std_init": -1}}, "log_std_init needs Box actions"),
        ({"policy_kwargs": {"features_extractor_kwargs": {"features_dim": 8}}}, "features_dim"),
        ({"use_sde": True}, "use_sde=True needs Box actions"),
        ({"sde_sample_freq": 4}, "needs use_sde=True"),
        ({"pessimistic_value_clip": True}, "needs a clip_range_vf"),
        ({"horizon": 100}, "whole number of segments"),
        ({"policy": "CnnPolicy"}, "needs images"),
        ({"policy": "MLPPolicy"}, "Did you mean 'MlpPolicy'"),
        ({"env": "CartPol-v1"}, "Did you mean 'CartPole-v1'"),
        ({"env": "FrozenLake-v1", "backend": "compiled"}, "has no compiled twin"),
        ({"env_kwargs": {"gravty": 1}}, "Cannot make CartPole-v1"),
        ({"env": 3}, "env must be an id"),
    ],
)
def test_a_mistake_is_refused_at_construction(settings, message):
    with pytest.raises(rw.RollwrightError, match=message):
        rw.PPO(**{"policy": "MlpPolicy", "env": "CartPole-v1", **settings})


def test_an_epsilon_that_would_be_ignored_is_refused():
    with pytest.raises(rw.RollwrightError, match="rms_prop_eps needs"):
        A2CSettings(use_rms_prop=False, rms_prop_eps=1e-3)


def test_numbers_come_in_any_form():
    settings = PPOSettings(n_steps=1e3, batch_size=np.int64(50), gamma=np.float32(0.5), ent_coef=1)
    assert (settings.n_steps, settings.batch_size, settings.gamma) == (1000, 50, 0.5)
    assert type(settings.ent_coef) is float


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        ("lin_4", [4, 3, 2, 1, 0]),
        ({"start": 4, "end": 2, "end_fraction": 0.5}, [4, 3, 2, 2, 2]),
        (Linear(4, start_fraction=0.5), [4, 4, 4, 2, 0]),
        (Linear(0, 1, start_fraction=0.6, end_fraction=0.6), [0, 0, 0, 1, 1]),
        (lambda left: 16 * left**2, [16, 9, 4, 1, 0]),
    ],
)
def test_schedules_are_functions_of_the_remaining_progress(schedule, values):
    read = PPOSettings(learning_rate=schedule).learning_rate
    assert [read(left) for left in (1, 0.75, 0.5, 0.25, 0)] == pytest.approx(values)
