"""What an agent needs in order to act travels with it: masks, statistics and `env_kwargs`."""

import json
from pathlib import Path

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import rollwright as rw
from rollwright.callbacks import StopAtStep
from rollwright.cli.main import main
from rollwright.interop.onnx.export import open_session
from rollwright.storage import checkpoint, migrations
from tests.instruments import CompiledCounter, Recorder, recorded, small, small_ppo

BOTH_CURES = r"action_masks= to predict, or train with action_masks=False"


class OnlyTheLast(CompiledCounter):
    def legal_actions(self, state):
        return jnp.array([False, True])


def run_file(path, **inputs):
    return open_session(Path(path).read_bytes()).run(None, inputs)[0]


# Masks


@pytest.mark.parametrize("backend", ["compiled", "gymnasium"])
def test_masks_are_needed_exactly_if_training_had_them(backend):
    assert "action_mask" in recorded(OnlyTheLast(), 5, backend=backend)
    assert "action_mask" not in recorded(OnlyTheLast(), 5, backend=backend, action_masks=False)
    for obeys in (True, False):
        model = rw.Agent(Recorder(n_steps=5), OnlyTheLast(), backend=backend, action_masks=obeys)
        model.learn(5).save("model")
        for each in (model, rw.load("model", learner=Recorder)):
            if obeys:
                with pytest.raises(rw.RollwrightError, match=BOTH_CURES):
                    each.predict([0])
                with pytest.raises(rw.RollwrightError, match="environment that gives action_masks"):
                    rw.evaluate(each, CompiledCounter(), 1, backend="gymnasium")
            else:
                assert each.predict([0])[0] == 0
                assert not rw.collect(each, OnlyTheLast(), steps=2, backend="gymnasium").extras


@pytest.mark.parametrize("backend", ["compiled", "gymnasium"])
def test_without_masks_illegal_actions_are_taken_and_predict_still_obeys_given_ones(backend):
    settings = {"backend": backend, "learning_starts": 100}
    masked = small("DQN", OnlyTheLast(), **settings).learn(40)
    assert set(masked.replay_buffer.transitions().action) == {1}
    masked.save("model")
    free = rw.load("model", OnlyTheLast(), action_masks=False, backend=backend).learn(40)
    assert set(free.replay_buffer.transitions().action) == {0, 1}
    assert [free.predict([0], action_masks=mask)[0] for mask in np.eye(2, dtype=bool)] == [0, 1]
    assert free.predict([0])[0] in (0, 1)


@pytest.mark.parametrize(
    ("backend", "steps", "shown"),
    [("compiled", 5, True), ("gymnasium", 3, True), ("gymnasium", 5, None)],
)
def test_format_1_shows_masks_only_through_its_stored_steps(backend, steps, shown, monkeypatch):
    model = rw.Agent(Recorder(n_steps=5), OnlyTheLast(), backend=backend)
    saved = model.learn(5, StopAtStep(steps)).to_checkpoint(replay=False)
    del saved.manifest["inputs"], saved.parts["statistics"]
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "STEPS", [])
        checkpoint.write("old", saved)
    assert checkpoint.read("old").manifest["inputs"]["masks"] is shown


def test_a_loaded_agent_is_exported_with_its_masks():
    small("DQN", OnlyTheLast(), learning_starts=100).learn(8).save("model")
    main(["export", "model.zip"])
    actions = run_file(
        "model.onnx", observation=np.zeros((2, 1), np.float32), action_masks=np.eye(2, dtype=bool)
    )
    assert actions.tolist() == [0, 1]
    with pytest.raises(rw.RollwrightError, match="let the file take action_masks"):
        rw.export(rw.load("model"), "bare.onnx", masks=False)


# A wrapper's statistics


class Far(gym.Env):
    """Shows 1000 ± 5 in a fixed order, and pays the action."""

    observation_space = spaces.Box(0, 2000, (1,))
    action_space = spaces.Box(-99, 99, (1,))
    SHOWN = (995.0, 1005.0, 1002.0)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.float32(self.SHOWN[:1]), {}

    def step(self, action):
        self.count += 1
        seen = np.float32([self.SHOWN[self.count % 3]])
        return seen, float(action[0]), self.count == 3, False, {}


class Echo(Recorder):
    def act(self, networks, situation, key):
        return rw.Decision(networks + situation.observation[:1])


def vec_normalize(**options):
    return VecNormalize(DummyVecEnv([Far, Far]), **options)


def echoed(mean, variance, clip=np.inf):
    return np.clip((np.array(Far.SHOWN) - mean) / np.sqrt(variance + 1e-8), -clip, clip)


def test_vec_normalizes_statistics_travel_and_are_applied_once():
    env = vec_normalize(clip_obs=0.9)
    model = rw.Agent(Echo(n_steps=5), env).learn(60)
    wanted = echoed(env.obs_rms.mean, env.obs_rms.var, 0.9)
    model.save("model")
    rw.load("model", learner=Echo).save("model")
    for each in (model, rw.load("model", learner=Echo), rw.load("model", Far, learner=Echo)):
        for stage in (Far, env, vec_normalize(clip_obs=0.9)):
            assert rw.evaluate(each, stage, 2).mean == pytest.approx(wanted.sum(), abs=1e-4)
        assert each.predict([0.25])[0] == 0.25  # it takes what the wrapper gives
    rw.export(each, "model.onnx")
    actions = run_file("model.onnx", observation=np.float32(Far.SHOWN)[:, None])
    assert actions.ravel() == pytest.approx(wanted, abs=1e-4)

    with pytest.raises(rw.RollwrightError, match="trained under VecNormalize"):
        each.learn(10)
    rw.load("model", new := vec_normalize(), learner=Echo)
    for name in ("mean", "var", "count"):
        assert getattr(new.obs_rms, name) == pytest.approx(getattr(env.obs_rms, name))


def test_a_checkpoint_from_a_callback_has_the_statistics_of_its_step():
    model = rw.Agent(Echo(n_steps=5), vec_normalize())

    def save_once(*_):
        if model.num_timesteps == 4:
            model.save("early")

    model.learn(60, save_once)
    seen = np.array(Far.SHOWN)  # in each copy; the wrapper starts from 1e-4 of a unit normal
    mean = 2 * seen.sum() / 6.0001
    variance = (2 * ((seen - mean) ** 2).sum() + 1e-4 * (1 + mean**2)) / 6.0001
    played = rw.collect(rw.load("early", learner=Echo), Far, episodes=1, n_envs=1)
    assert played.actions.ravel() == pytest.approx(echoed(mean, variance), abs=1e-3)


def test_statistics_that_cannot_be_applied_are_not_left_out():
    model = rw.Agent(Echo(n_steps=5), VecFrameStack(vec_normalize(), 2)).learn(10)
    with pytest.raises(rw.RollwrightError, match="a later wrapper reshaped"):
        rw.export(model, "model.onnx")
    with pytest.raises(rw.RollwrightError, match="a later wrapper reshaped"):
        rw.evaluate(model, VecFrameStack(DummyVecEnv([Far]), 2), 1)


@pytest.mark.parametrize("in_each_copy", [True, False])
def test_gymnasiums_statistics_travel_too(in_each_copy):
    if in_each_copy:
        made = []

        def env():
            made.append(gym.wrappers.NormalizeObservation(Far()))
            return made[-1]

    else:
        env = gym.wrappers.vector.NormalizeObservation(gym.vector.SyncVectorEnv([Far, Far]))
        made = [env]
    model = rw.Agent(Echo(n_steps=5), env, n_envs=2).learn(60)
    wanted = echoed(made[0].obs_rms.mean, made[0].obs_rms.var).sum()
    model.save("model")
    loaded = rw.load("model", learner=Echo)
    for stage in (Far, lambda: gym.wrappers.NormalizeObservation(Far())):
        assert rw.evaluate(loaded, stage, 2).mean == pytest.approx(wanted, abs=1e-3)


# The environment's arguments


def test_naming_the_saved_id_keeps_the_saved_arguments(capsys):
    model = small_ppo("Pendulum-v1", env_kwargs={"g": 2.0, "max_episode_steps": 7})
    model.learn(64, StopAtStep(4)).save("g.zip")

    def by_hand(**env_kwargs):
        return rw.evaluate(model, lambda: gym.make("Pendulum-v1", **env_kwargs), 1).mean

    for flags, g in ([], 2), (["--env-kwargs", "{g: 5}"], 5):
        main(["evaluate", "g.zip", "--env", "Pendulum-v1", "--episodes", "1", "--json", *flags])
        assert json.loads(capsys.readouterr().out)["mean"] == by_hand(g=g, max_episode_steps=7)
    main(["record", "g.zip", "--env", "Pendulum-v1", "--out", "g.gif"])
    wanted = by_hand(g=2, max_episode_steps=7)
    assert f"return {wanted:.2f}" in capsys.readouterr().out
    assert rw.evaluate(rw.load("g.zip"), "Pendulum-v1", 1).mean == wanted
    assert rw.evaluate(model, "Pendulum-v1", 1, env_kwargs={}).mean == by_hand()
