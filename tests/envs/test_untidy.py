"""An untidy environment gives the same result as a tidy one, or a clear error."""

import functools
import os
import sys
import time

import gymnasium as gym
import numpy as np
import pytest

import rollwright as rw
from tests.instruments import Recorder, recorded, same_bits, small_ppo
from tests.probes import Counter, Faulty, Reusing


class Sloppy(Counter):
    def __init__(self, convert):
        super().__init__()
        self.convert = convert

    def observe(self):
        return self.convert(self.count)

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, np.array([reward], int), int(terminated), np.array([truncated]), info


class ReusingInfo(Reusing):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"cost": self.buffer}


@pytest.mark.parametrize(
    "env",
    [Reusing(), Sloppy(int), Sloppy(float), Sloppy(lambda n: [n]), Sloppy(lambda n: np.array([n]))],
)
def test_the_transitions_are_those_of_a_tidy_environment(env):
    np.testing.assert_equal(recorded(env, 7), recorded(Counter(), 7))


def test_a_reused_info_array_is_copied_before_the_reset():
    assert recorded(ReusingInfo(), 4, record_info=["cost"])["cost"].ravel().tolist() == [1, 2, 3, 1]


def test_an_environment_that_overwrites_its_action_changes_nothing():
    class Overwriting(gym.Wrapper):
        def step(self, action):
            result = self.env.step(action.copy())
            action[:] = 99
            return result

    tidy, untidy = (
        small_ppo(wrap(gym.make("Pendulum-v1"))).learn(32) for wrap in (gym.Wrapper, Overwriting)
    )
    assert same_bits(tidy, untidy)


def explode(*result):
    raise KeyError("the wheels came off")


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda o, r, *rest: (o, np.nan, *rest), "reward is NaN"),
        (lambda o, r, *rest: (o, -np.inf, *rest), "reward is infinite"),
        (lambda o, r, *rest: (o, 1e300, *rest), "reward is infinite"),
        (lambda o, r, *rest: (o, None, *rest), "reward is not numeric: None"),
        (
            lambda o, r, *rest: (o, [1, 2], *rest),
            r"reward has shape \(2,\), but should have shape \(\)",
        ),
        (lambda o, *rest: (o * np.nan, *rest), "observation is NaN"),
        (lambda o, r, _, *rest: (o * np.inf, r, True, *rest), "observation is infinite"),
        (
            lambda o, *rest: (np.zeros(3), *rest),
            r"observation has shape \(3,\), but should have shape \(1,\)",
        ),
        (lambda o, *rest: ("far", *rest), "observation is not numeric: 'far'"),
        (lambda o, r, done, _, info: (o, r, done, info), "step must return .* requires"),
        (explode, "KeyError: 'the wheels came off'"),
    ],
)
def test_a_fault_names_the_field_environment_and_step_and_reaches_nothing(fault, message):
    def agent(at):
        envs = gym.vector.SyncVectorEnv([lambda: Counter(7), lambda: Faulty(fault, at)])
        return small_ppo(envs, normalize=True)

    model = agent(20)
    with pytest.raises(rw.RollwrightError, match=f"{message} in environment 1 at step 40"):
        model.learn(100)
    assert model.num_timesteps == 38
    assert same_bits(model, agent(None).learn(32))
    assert model.resume().num_timesteps == 128


def test_a_discrete_observation_outside_its_space_is_refused():
    env = Sloppy(int)
    env.observation_space = gym.spaces.Discrete(3)
    with pytest.raises(rw.RollwrightError, match="observation is 3, outside its space"):
        recorded(env, 4)


def test_a_missing_info_key_is_named():
    with pytest.raises(rw.RollwrightError, match=r"asks for 'cots'.*step 1\..*Did you mean 'cost'"):
        recorded(Counter(), 4, record_info=["cots"])


def test_workers_give_the_same_bits_as_one_process():
    apart, together = (small_ppo(backend=kind).learn(200) for kind in ("subprocess", "gymnasium"))
    apart.close()
    assert same_bits(apart, together)


def test_workers_take_closures_and_may_print_and_never_import_jax():
    class Chatty(Counter):
        def step(self, action):
            print("hello", flush=True)
            os.write(1, b"from C")
            return super().step(action)

        def has_jax(self):
            return "jax" in sys.modules

    model = rw.Agent(Recorder(n_steps=4), lambda: Chatty(2), n_envs=2, backend="subprocess").learn(
        1
    )
    assert model.get_env().get_attr("total") == [4, 4]
    assert model.get_env().env_method("has_jax") == [False, False]
    model.close()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            lambda *_: 1 / 0,
            r"(?s)ZeroDivisionError.* in environment 1 at step 60.*Traceback.*probes\.py",
        ),
        (lambda *_: os._exit(3), "exited with status 3 in environment 1 at step 60"),
        (lambda *_: os.kill(os.getpid(), 9), "exited with status -9 in environment 1 at step 60"),
    ],
)
def test_a_failed_worker_is_reported_at_once_and_no_process_is_left(fault, message):
    class Traceable(Faulty):
        pid = staticmethod(os.getpid)

    make = functools.partial(Traceable, fault, at=None)
    model = rw.Agent(Recorder(n_steps=32), make, n_envs=3, backend="subprocess")
    model.get_env().set_attr("at", 20, indices=1)
    pids, began = model.get_env().env_method("pid"), time.monotonic()
    with pytest.raises(rw.RollwrightError, match=message):
        model.learn(1000)
    assert time.monotonic() - began < 30
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(rw.RollwrightError, match=r"pip install .*\[envpool\]"):
        small_ppo(backend="envpool")
    monkeypatch.setitem(sys.modules, "gymnasium.envs.mujoco.hopper_v5", None)
    with pytest.raises(rw.RollwrightError, match=r"Hopper-v5 needs .*pip install .*\[mujoco\]"):
        small_ppo("Hopper-v5")
