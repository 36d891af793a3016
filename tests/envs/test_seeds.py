"""A seed reaches every source of randomness, and nobody else's steps reach an agent."""

import functools
import random

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common import vec_env

import rollwright as rw
from tests.instruments import Recorder, samples, small
from tests.probes import Careless, Counter

pytestmark = pytest.mark.filterwarnings("ignore:os.fork")

SOURCES = {
    "factory": lambda: (Careless, {"n_envs": 2}),
    "workers": lambda: (Careless, {"n_envs": 2, "backend": "subprocess"}),
    "wrapped": lambda: (vec_env.VecMonitor(vec_env.DummyVecEnv([lambda: Careless(0)] * 2)), {}),
    "async": lambda: (gym.vector.AsyncVectorEnv([lambda: Careless(0)] * 2), {}),
    "subproc": lambda: (vec_env.SubprocVecEnv([lambda: Careless(0)] * 2, "fork"), {}),
}


def drawn(env, seed=1, callback=None, **settings):
    model = rw.Agent(Recorder(n_steps=4), env, seed=seed, **settings).learn(16, callback)
    model.close()
    return samples(model)["observation"]


@pytest.mark.parametrize("source", SOURCES)
def test_a_seed_fixes_the_global_generators_and_the_spaces(source):
    def run(seed):
        np.random.seed(), random.seed()
        env, settings = SOURCES[source]()
        return drawn(env, seed, **settings)

    first = run(1)
    np.testing.assert_array_equal(first, run(1))
    assert (first[:, 0, :3] != first[:, 1, :3]).all()
    if source == "factory":
        assert (first != run(2)).all()


def test_neither_the_program_nor_an_evaluation_shares_the_draws_of_training():
    def evaluating(local, _):
        return rw.evaluate("random", Careless, episodes=1).mean > 0

    np.random.seed(0), random.seed(0)
    np.testing.assert_array_equal(
        drawn(Careless, n_envs=2), drawn(Careless, 1, evaluating, n_envs=2)
    )
    assert np.random.rand() == np.random.RandomState(0).rand()
    assert random.random() == random.Random(0).random()


@pytest.mark.parametrize("backend", ["compiled", "gymnasium"])
def test_a_seed_fixes_samples_of_the_agents_action_space(backend):
    model = rw.Agent(Recorder(n_steps=4), "Pendulum-v1", backend=backend, seed=1)
    assert model.action_space.sample() == gym.spaces.Box(-2, 2, (1,), seed=1).sample()


class Noting(Counter):
    def __init__(self):
        super().__init__()
        self.resets = []

    def reset(self, *, seed=None, options=None):
        self.resets.append((seed, options))
        return super().reset(seed=seed, options=options)


@pytest.mark.parametrize("wrap", [lambda envs: envs, vec_env.VecMonitor])
@pytest.mark.parametrize(("seed", "late", "first"), [(None, 0, 5), (1, 0, 1), (1, 1, 5)])
def test_a_vec_envs_own_seed_and_options_hold_as_in_sb3(wrap, seed, late, first):
    envs = wrap(vec_env.DummyVecEnv([Noting] * 2))
    envs.seed(5)
    envs.set_options([{"start": 1}, {"start": 2}])
    model = rw.Agent(Recorder(n_steps=4), envs, seed=seed)
    if late:
        envs.seed(5)
    model.learn(1)
    assert [resets[:2] for resets in envs.get_attr("resets")] == [
        [(first + i, {"start": i + 1}), (None, None)] for i in range(2)
    ]


LONG = functools.partial(Counter, 100)
OBJECTS = {
    "bare": LONG,
    "wrapped": lambda: gym.Wrapper(LONG()),
    "sync": lambda: gym.vector.SyncVectorEnv([LONG]),
    "async": lambda: gym.vector.AsyncVectorEnv([LONG]),
    "dummy": lambda: vec_env.DummyVecEnv([LONG]),
    "monitored": lambda: vec_env.VecMonitor(vec_env.DummyVecEnv([LONG])),
    "ours": lambda: rw.make_vec_env(LONG),
}


@pytest.mark.parametrize("kind", OBJECTS)
@pytest.mark.parametrize("intruder", ["nobody", "agent", "step", "reset"])
def test_a_replay_holds_only_what_happened(kind, intruder):
    env = OBJECTS[kind]()
    model = small("DQN", env).learn(4)
    if intruder == "agent":
        small("DQN", env).learn(8)
    elif intruder == "reset" or (intruder, kind) == ("step", "ours"):
        env.reset()
    if intruder == "step":
        env.step(np.zeros(1, int))
    rows = model.learn(4, reset_num_timesteps=False).replay_buffer.transitions()
    is_whole = intruder == "nobody"
    assert rows.observation.ravel().tolist() == ([*range(8)] if is_whole else [*range(4)] * 2)
    np.testing.assert_array_equal(rows.next_observation, rows.observation + 1)
    assert np.flatnonzero(rows.truncated).tolist() == ([] if is_whole else [3])
    model.close()


def test_agents_that_take_turns_leave_no_trace_that_grows():
    envs = OBJECTS["monitored"]()
    models = [rw.Agent(Recorder(n_steps=4), envs) for _ in range(2)]
    for model in models * 3:
        model.learn(1, reset_num_timesteps=False)
    assert vars(envs.venv)["step"]._hidden is None
