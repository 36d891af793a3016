"""Atari, dm_control and Catch."""

import importlib.util
import json
import os
import subprocess
import sys

import cv2
import gymnasium as gym
import imageio.v3 as imageio
import numpy as np
import psutil
import pytest
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

import rollwright as rw
from rollwright.cli.main import main
from rollwright.envs import registry
from rollwright.envs.host import spread
from rollwright.envs.suites import dm_control
from rollwright.envs.suites.dm_control import choose_renderer
from tests.instruments import logged, small


def test_atari_frames_are_the_emulators_pooled_and_resized():
    steady = {"repeat_action_probability": 0.0}
    data = rw.collect(lambda _: 2, "ALE/Pong-v5", steps=30, seed=0, env_kwargs=steady)
    bare = gym.make("ALE/Pong-v5", frameskip=1, obs_type="grayscale", **steady)
    bare.reset(seed=0)
    screens = np.array([bare.step(2)[0] for _ in range(120)])
    pooled = np.maximum(screens[2::4], screens[3::4])
    frames = [cv2.resize(each, (84, 84), interpolation=cv2.INTER_AREA) for each in pooled]
    assert (data.next_observations[-1] == frames[-4:]).all()


@pytest.mark.parametrize(
    ("env", "sticky", "first_frames", "ends"),
    [("SpaceInvadersNoFrameskip-v4", 0, range(5, 35), 3), ("ALE/SpaceInvaders-v5", 0.25, [0], 1)],
)
def test_atari_protocols_report_whole_unclipped_games(env, sticky, first_frames, ends):
    game = registry.make(registry.find_spec(env))
    assert game.reset(seed=0)[1]["episode_frame_number"] in first_frames
    assert game.unwrapped.ale.getFloat("repeat_action_probability") == sticky
    data = rw.collect("random", env, episodes=1, seed=0)
    assert (data.terminations.sum(), data.episodes.lengths) == (ends, len(data))
    assert set(data.rewards) == {0, 1}
    assert data.episodes.returns[0] >= 5 * data.rewards.sum()  # no invader is worth under 5


def atari(env_id, registration=None, **env_kwargs):
    spec = registry.find_spec(env_id)
    changes = dict(registration or {})
    limit = changes.pop("max_episode_steps", None)
    own = gym.envs.registration.EnvSpec(env_id, spec.entry_point, max_episode_steps=limit)
    own.kwargs = spec.kwargs | changes
    game = registry.make(own, **env_kwargs)
    game.reset(seed=0)
    return game


def frames_a_step(game):
    return set(np.diff([game.step(0)[4]["episode_frame_number"] for _ in range(30)]).tolist())


def test_an_atari_id_keeps_its_sticky_actions_and_frame_skip_unless_a_protocol_is_named():
    def chance(game):
        return game.unwrapped.ale.getFloat("repeat_action_probability")

    own, named = atari("Pong-v0"), atari("Pong-v0", protocol="classic")
    assert (chance(own), frames_a_step(own)) == (0.25, {2, 3, 4})
    assert (chance(named), frames_a_step(named)) == (0, {4})
    assert chance(atari("PongNoFrameskip-v0")) == 0.25
    assert frames_a_step(atari("ALE/Pong-v5", {"frameskip": 2})) == {2}


def test_an_atari_games_frames_have_the_size_asked_for():
    game = atari("ALE/Pong-v5", screen_size=52)
    assert game.step(0)[0].shape == game.observation_space.shape == (4, 52, 52)
    with pytest.raises(rw.RollwrightError, match="screen_size"):
        atari("ALE/Pong-v5", screen_size=10_000)


def test_an_atari_ids_obs_type_holds():
    assert atari("ALE/Pong-v5", {"obs_type": "ram"}).step(0)[0].shape == (128,)
    colour = atari("ALE/Pong-v5", obs_type="rgb")
    frames = [colour.step(0)[0] for _ in range(30)][-1]
    assert frames.shape == (12, 84, 84)
    assert frames[-3:, 40, 20].tolist() == colour.unwrapped.ale.getScreenRGB()[100, 38].tolist()
    with pytest.raises(rw.RollwrightError, match="needs protocol=None"):
        atari("ALE/Pong-v5", obs_type="ram", protocol="classic")


@pytest.mark.parametrize(
    ("registration", "given", "ends"),
    [
        ({"max_episode_steps": 5}, {}, [5]),
        ({"max_num_frames_per_episode": 12}, {}, [3]),
        ({"max_episode_steps": 5}, {"max_episode_steps": -1}, []),
        ({}, {"max_episode_steps": 2**31}, []),
    ],
)
def test_an_atari_ids_limit_holds(registration, given, ends):
    game = atari("ALE/Pong-v5", registration, **given)
    assert [step for step in range(1, 9) if game.step(0)[3]][:1] == ends


def test_the_atari_step_limit_is_a_truncation():
    data = rw.collect("random", "ALE/Pong-v5", steps=9, env_kwargs={"max_episode_steps": 4})
    assert (np.flatnonzero(data.truncations).tolist(), data.terminations.any()) == ([3, 7], False)


@pytest.mark.parametrize("source", ["id", "sb3", "ale"])
def test_atari_is_stored_a_frame_at_a_time_and_logged_by_whole_games(source):
    env = {
        "id": lambda: "BreakoutNoFrameskip-v4",
        "sb3": lambda: VecFrameStack(make_atari_env("ale_py:BreakoutNoFrameskip-v4", seed=0), 4),
        "ale": lambda: gym.make_vec("ale_py:ALE/Breakout-v5", 1),
    }[source]()
    policy = "CnnPolicy" if source == "id" else "MlpPolicy"  # which compiles sooner
    model = small("DQN", env, policy=policy, buffer_size=2000, learning_starts=396)
    log = logged(model, 400)
    rows = model.replay_buffer.transitions()
    assert model.replay_buffer.nbytes / 2000 < 7500
    assert log.column("train/n_updates")[-1] == 1
    assert log.episodes
    if source != "ale":
        assert 5 * len(log.episodes) <= rows.terminated.sum() < 5 * len(log.episodes) + 5


def test_atari_games_that_are_spread_over_processes_are_those_of_one(monkeypatch):
    def played(cores):
        monkeypatch.setenv("ROLLWRIGHT_THREADS", cores)
        monkeypatch.setattr(spread, "_LEAST_SHARE", 1)
        before = len(psutil.Process().children())
        envs = rw.make_vec_env("Breakout-v0", 3, seed=0, env_kwargs={"max_episode_steps": 50})
        assert len(psutil.Process().children()) - before == int(cores) - 1
        seen = [envs.reset(), *(envs.step(np.arange(3) + step % 2) for step in range(60))]
        with pytest.raises(rw.RollwrightError, match="no attribute 'lifes' in environment 0"):
            envs.get_attr("lifes")
        envs.get_attr("ale")[2].setRAM(57, 3)  # the lives
        envs.get_attr("unwrapped")[1]._frameskip = 1
        seen += [envs.step(np.ones(3, int)), [each.lives() for each in envs.get_attr("ale")]]
        with pytest.raises(rw.RollwrightError, match=r"IndexError.* in environment 2"):
            envs.step(np.array([0, 0, 99]))
        envs.close()
        for info in (info for step in seen[1:-1] for info in step[3]):
            info.get("episode", {}).pop("t", None)  # the clock's
        return seen

    apart, together = played("2"), played("1")
    np.testing.assert_equal(apart, together)
    assert apart[-1][2] == 3
    assert apart[50][2].all()


def test_the_command_line_names_the_protocol(capsys):
    flags = "--out run --steps 8 --buffer-size 99 --policy MlpPolicy --eval-every 0 --env-kwargs"
    main(["train", "dqn", "ALE/Pong-v5", *flags.split(), "{max_episode_steps: 9}"])
    assert "under the dopamine Atari protocol" in capsys.readouterr().out
    main(["evaluate", "run", "--episodes", "1", "--json"])
    assert json.loads(capsys.readouterr().out)["protocol"] == "dopamine"


def test_catch_can_be_won_from_its_pixels_but_not_by_chance():
    def follow(picture):
        ball, paddle = (np.nonzero(picture == shade)[1][0] for shade in (255, 160))
        return 1 + np.sign(ball - paddle)

    assert rw.evaluate(follow, "rollwright/Catch-v0", 50).mean == 1
    assert rw.evaluate("random", rw.envs.Catch(), 500).success_rate == pytest.approx(
        1 / 9, abs=0.04
    )


needs_dm_control = pytest.mark.skipif(
    importlib.util.find_spec("dm_control") is None, reason="dm_control is not installed"
)


def in_a_new_process(code):
    """MuJoCo chooses its renderer when imported, which other tests may have done."""
    environment = dict(os.environ)
    dm_control.choose_renderer()
    can_render = "MUJOCO_GL" in os.environ or "DISPLAY" in os.environ or sys.platform != "linux"
    if not can_render:
        pytest.skip("no screen, and neither libosmesa6 nor EGL to render without one")
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr


@needs_dm_control
def test_dm_control_from_states():
    env = "dm_control/cartpole-balance-v0"
    single, repeated = (
        rw.collect(lambda _: [0.01], env, episodes=1, seed=0, env_kwargs={"action_repeat": count})
        for count in (1, 8)
    )
    assert (repeated.next_observations == single.next_observations[7::8]).all()
    np.testing.assert_allclose(repeated.rewards, single.rewards.reshape(125, 8).sum(1), 1e-5)
    assert (repeated.truncations.sum(), repeated.terminations.sum()) == (1, 0)
    assert rw.collect("random", "dm_control/RodentRunGaps-v0", steps=2).observations.ndim == 2
    with pytest.raises(rw.RollwrightError, match=r"Unknown camera 'sid'\. Did you mean 'side'"):
        rw.SAC("CnnPolicy", "dm_control/cheetah-run-v0", env_kwargs={"pixels": 1, "camera": "sid"})


@needs_dm_control
@pytest.mark.long
def test_dm_control_from_pixels_with_a_video_from_another_camera():
    in_a_new_process("""
import numpy as np, rollwright as rw
view = dict(pixels=True, camera="lookatcart", action_repeat=200, video_camera="fixed")
model = rw.DDPG("MlpPolicy", "dm_control/cartpole-swingup-v0", env_kwargs=view, buffer_size=500,
                policy_kwargs=dict(net_arch=[]))
model.learn(6, rw.callbacks.EvalCallback(every=6, n_eval_episodes=1, video_folder="videos"))
buffer = model.replay_buffer
np.savez("seen", rows=buffer.transitions().next_observation, size=buffer.nbytes)
""")
    seen, video = np.load("seen.npz"), imageio.imread("videos/6.mp4")
    assert (seen["rows"].shape, video.shape) == ((6, 9, 100, 100), (5, 448, 448, 3))
    assert (seen["rows"][1, 3:6] == seen["rows"][0, 6:]).all()
    assert seen["rows"][0].std() > 10
    assert seen["size"] / 500 < 1.2 * 3 * 100 * 100


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere MuJoCo needs no choice")
@pytest.mark.parametrize(
    ("own", "chosen"),
    [({}, "osmesa"), ({"MUJOCO_GL": "glfw"}, "glfw"), ({"PYOPENGL_PLATFORM": "egl"}, "egl")],
)
def test_the_renderer_gives_way_to_the_users_choice(own, chosen, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(own))
    monkeypatch.setattr("ctypes.util.find_library", str)  # both are installed
    choose_renderer()
    assert os.environ["MUJOCO_GL"] == chosen
