"""Loading with other settings, and with SB3's keywords, from both kinds of file."""

import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces

import rollwright as rw
from rollwright.errors import SettingError, SpaceError
from rollwright.storage import checkpoint
from tests.fixtures import facts

OURS = facts.FOLDER / "format-2"
UNPICKLABLE = {"learning_rate": 0.0, "lr_schedule": lambda _: 0.0, "clip_range": lambda _: 0.0}


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    folder, small = tmp_path_factory.mktemp("sb3"), {"net_arch": [4]}.copy
    sb3.PPO("MlpPolicy", "Pendulum-v1", policy_kwargs=small()).save(folder / "ppo")
    sb3.SAC("MlpPolicy", "Pendulum-v1", buffer_size=8, policy_kwargs=small()).save(folder / "sac")
    sb3.A2C("MlpPolicy", "Pendulum-v1", policy_kwargs=small()).learn(5).save(folder / "a2c")
    return folder


@pytest.fixture(params=["ours", "theirs"])
def files(request, theirs):
    if request.param == "ours":
        return {"ppo": OURS / "ppo-lstm", "sac": OURS / "sac-reservoir", "a2c": OURS / "a2c-gsde"}
    return {name: theirs / name for name in ("ppo", "sac", "a2c")}


def stored(model, part):
    model.save("stored.zip")
    return checkpoint.read("stored.zip").parts[part]


def test_schedules_in_custom_objects_take_effect(files):
    model = rw.load(files["ppo"], custom_objects=UNPICKLABLE)
    assert (model.learning_rate, model.clip_range(0.5)) == (0, 0)
    assert rw.load(files["sac"], custom_objects=UNPICKLABLE).learning_rate == 0
    model = rw.load(files["ppo"], custom_objects={"lr_schedule": lambda left: left / 4})
    assert model.learning_rate(1.0) == 0.25
    with pytest.raises(SettingError, match="clip_range"):
        rw.load(files["sac"], clip_range=0.1)
    with pytest.raises(SettingError, match="force_reset=True"):
        rw.load(files["sac"], custom_objects={"_last_obs": None})


def test_spaces_may_have_other_bounds_but_not_other_shapes(files):
    narrow = spaces.Box(-0.001, 0.001, (1,))
    env = gymnasium.wrappers.TransformAction(gymnasium.make("Pendulum-v1"), abs, narrow)
    objects = {"observation_space": env.observation_space, "action_space": narrow}
    for given in (None, env):
        assert rw.load(files["ppo"], given, custom_objects=objects).action_space == narrow
    with pytest.raises(SpaceError, match="observation"):
        rw.load(files["ppo"], custom_objects={"observation_space": spaces.Box(0, 1, (5,))})


def test_sacs_temperature_may_be_fixed_and_learned_again(files):
    before, fixed = rw.load(files["sac"]).get_parameters(), rw.load(files["sac"], ent_coef=0.1)
    del before["networks.log_ent_coef"]
    np.testing.assert_equal(fixed.get_parameters(), before)
    fixed.save("fixed.zip")
    assert rw.load("fixed.zip", ent_coef="auto").get_parameters()["networks.log_ent_coef"] == 0
    with pytest.raises(SettingError, match="only sets where"):
        rw.load(files["sac"], ent_coef="auto_0.5")
    with pytest.raises(SettingError, match="only sets where"):
        rw.load(files["ppo"], policy_kwargs={"log_std_init": -1})


def test_another_optimizer_starts_anew_and_the_same_one_goes_on(files):
    adam = stored(rw.load(files["a2c"], use_rms_prop=False), "learner")
    assert not np.any([adam["state.mu"], adam["state.nu"]])
    assert stored(rw.load(files["a2c"], rms_prop_eps=1e-3), "learner")["state.nu"].any()


def test_rewards_but_not_observations_may_be_normalised_otherwise():
    name = "normalizer.observations.0.mean"
    parameters = rw.load(OURS / "ppo", normalize={"norm_reward": False}).get_parameters()
    np.testing.assert_array_equal(parameters[name], rw.load(OURS / "ppo").get_parameters()[name])
    assert "normalizer.returns.mean" not in parameters
    model = rw.load(OURS / "dqn", normalize={"norm_obs": False})
    assert model.get_parameters()["normalizer.returns.seen"] == 0
    with pytest.raises(SettingError, match="freeze_normalization"):
        rw.load(OURS / "ppo", normalize=False)


def test_force_reset_drops_the_open_episodes():
    assert stored(rw.load(OURS / "ppo", force_reset=False), "episodes")
    assert not stored(rw.load(OURS / "ppo", force_reset=True), "episodes")


def test_hindsight_is_changed_in_sb3s_words():
    model = rw.load(OURS / "dqn-hindsight", replay_buffer_kwargs={"n_sampled_goal": 2})
    assert model.replay.hindsight.n_sampled_goal == 2


def test_system_info_names_both_systems(theirs, capsys):
    rw.load(theirs / "ppo", print_system_info=True, device="cpu", policy_kwargs=None)
    rw.load(OURS / "ppo", print_system_info=True, policy_kwargs=None)
    printed = capsys.readouterr().out
    assert f"Stable-Baselines3: {sb3.__version__}" in printed
    assert f"gymnasium {gymnasium.__version__}" in printed
    assert "Saved with: rollwright 0." in printed
