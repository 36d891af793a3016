"""`rollwright play`, with keys that are posted to a real pygame window."""

import signal
from pathlib import Path

import gymnasium
import numpy as np
import pygame
import pytest
from gymnasium import spaces

import rollwright as rw
from rollwright.cli.main import main
from tests.fixtures import facts


@pytest.fixture
def typing(monkeypatch):
    """Each frame that is shown takes the next of a script: "+key", "-key", "", or a function."""

    def play(script, *arguments):
        left, flip = list(script), pygame.display.flip

        def flip_and_type():
            flip()
            entry = left.pop(0) if left else "close"
            if callable(entry):
                entry = entry() or ""
            for word in entry.split():
                kind = {"+": pygame.KEYDOWN, "-": pygame.KEYUP}.get(word[0], pygame.QUIT)
                key = {} if kind == pygame.QUIT else {"key": pygame.key.key_code(word[1:])}
                pygame.event.post(pygame.event.Event(kind, **key))

        with monkeypatch.context() as patch:
            patch.setattr(pygame.display, "flip", flip_and_type)
            main(["play", *arguments, "--out", "keys.npz", "--fps", "1000", "--seed", "0"])
        return dict(np.load("keys.npz")) if Path("keys.npz").exists() else None

    return play


def test_keys_become_demonstrations_and_a_second_session_adds_to_them(typing, capsys):
    data = typing(["", "", "+left", "", "-left +right -right", "", "+0"], "MountainCar-v0")
    assert data["actions"].tolist() == [0, 0, 2, 1, 0]  # it waited for the first key
    assert data["truncations"].tolist() == [False] * 4 + [True]
    env = gymnasium.make("MountainCar-v0")
    env.reset(seed=0)
    np.testing.assert_allclose(data["next_observations"], [env.step(a)[0] for a in data["actions"]])
    assert "Added 5 steps" in capsys.readouterr().out

    data = typing(["+2", "", "+1"], "MountainCar-v0", "--turns")
    assert data["actions"].tolist()[4:] == [0, 2, 1]
    model = rw.DQN("MlpPolicy", "MountainCar-v0", demonstrations="keys.npz")
    assert len(model.learn(0).replay_buffer) == 7
    with pytest.raises(SystemExit):
        typing(["+left"], "CartPole-v1")
    assert "holds other data, and is left as it is" in capsys.readouterr().err
    assert len(np.load("keys.npz")["actions"]) == 7


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_loses_no_step(typing, number):
    data = typing(["+right", "-right +left", lambda: signal.raise_signal(number)], "Pendulum-v1")
    assert data["actions"].tolist() == [[2], [-2]]


class Brittle(gymnasium.Env):
    observation_space = spaces.Dict({"age": spaces.Box(0, 9, ())})
    action_space = spaces.MultiBinary(2)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return {"age": 0}, {}

    def step(self, action):
        self.age += 1
        return {"age": self.age}, 1 / (3 - self.age), False, False, {}

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)


def test_nor_does_a_fault_of_the_game_and_any_space_takes_keys(typing, capsys):
    gymnasium.register("Brittle-v0", Brittle)
    keys = "{a: [1, 0], a+b: [1, 1], none: [0, 0]}"
    with pytest.raises(SystemExit):
        typing(["+a", "+b", ""], "Brittle-v0", "--keys", keys)
    data = np.load("keys.npz")
    assert (data["actions"].tolist(), data["observations/age"].tolist()) == (
        [[1, 0], [1, 1]],
        [0, 1],
    )
    for flags, message in {
        (): "no usual keys",
        ("--keys", "{a: [2, 0]}"): "For the key a, action is [2, 0], outside",
        ("--keys", "{lefft: [1, 0]}"): "no key 'lefft'",
    }.items():
        with pytest.raises(SystemExit):
            typing([], "Brittle-v0", *flags)
        assert message in capsys.readouterr().err


def test_atari_has_a_joystick(typing):
    data = typing(["+space", "+left", "-space", "-left"], "ALE/Pong-v5")
    assert data["actions"].tolist() == [1, 5, 3, 0]


def test_a_level_of_a_chain_takes_its_options(typing, capsys):
    path = facts.FOLDER / "format-1/chain.zip"
    chain = rw.load(path)
    data = typing(["+0", "", "-0 +2"], chain.env_id, "--chain", str(path))
    assert data["actions"].tolist() == [0, 0, 2]
    assert f"Action 0 is {chain.edges[-1][1]}'s step" in capsys.readouterr().out
    buffer = rw.DQN("MlpPolicy", chain.level(), demonstrations="keys.npz").learn(0).replay_buffer
    assert len(buffer) == 3
