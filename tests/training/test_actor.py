"""Acting by a tape gives the compiled program's decisions, and follows the user's code."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import rollwright as rw
from rollwright.envs import values
from rollwright.envs.base import Observed
from rollwright.kernels import library
from rollwright.training.host import actor as acting
from tests.instruments import small, small_ppo
from tests.probes import Strict

pytestmark = pytest.mark.skipif(library.load() is None, reason="needs the native library")

BOX, CHOICE = spaces.Box(-2, 3, (2, 3)), spaces.Discrete(5, start=-2)
MIXED = spaces.Dict(
    choices=spaces.MultiDiscrete([2, 3]), flags=spaces.MultiBinary(2), push=spaces.Box(-1, 1, (2,))
)
WIDE = spaces.Box(1e9, 1e9 + 1, (3,), np.float64)
NORMS = {"layer_norm": True, "activation_fn": "gelu"}
CASES = {
    "masks": ("PPO", BOX, CHOICE, {"normalize": {"clip_obs": 1}}),
    "nested spaces": ("PPO", MIXED, MIXED, {"policy": "MultiInputPolicy"}),
    "float64": ("PPO", WIDE, BOX, {"normalize": True}),
    "lasting noise": ("PPO", BOX, BOX, {"use_sde": True, "sde_sample_freq": 3}),
    "memory": ("PPO", BOX, CHOICE, {"policy": "MlpLstmPolicy"}),
    "epsilon": ("DQN", CHOICE, CHOICE, {"exploration_initial_eps": 0.5}),
    "noisy atoms": ("Rainbow", BOX, CHOICE, {}),
    "squashed": ("SAC", BOX, BOX, {"policy_kwargs": NORMS}),
    "action noise": ("TD3", BOX, BOX, {"action_noise": "ornstein-uhlenbeck"}),
}


def decisions(model, actor):
    """Eight steps of three environments, across a carry in the count and a new rollout."""
    engine, random = model._engine, np.random.default_rng(0)
    layout, made = engine.spaces.observation, []
    layout.space.seed(0)
    actor.step_count = 2**32 - 5
    for step in range(8):
        if step in (0, 6):
            actor.use(engine.functions, engine.policy, engine._row_now()[None])
            actor.rollout_step = 0
        seen = [values.read_observation(layout, layout.space.sample()) for _ in range(3)]
        mask = (random.random((3, 5)) < 0.5) | np.eye(3, 5, dtype=bool)
        mask = mask if model.action_space == CHOICE else None
        decided = actor(Observed(values.stack(layout, seen), mask), random.random(3) < 0.3)
        made += jax.tree.leaves((decided, actor.memory))
    return made


@pytest.mark.parametrize("case", CASES)
def test_a_tape_decides_as_the_compiled_program_does(monkeypatch, case):
    algorithm, observations, actions, settings = CASES[case]
    env = Strict(observations, actions)
    if algorithm == "PPO":
        model = small_ppo(env, batch_size=16, **settings)
    else:
        model = small(algorithm, env, learning_starts=2, **settings)
    random = np.random.default_rng(0)
    model.set_parameters(
        {
            name: array + random.uniform(-0.2, 0.2, array.shape).astype(array.dtype)
            for name, array in model.get_parameters().items()
        }
    )

    def actor(**options):
        return acting.LearnerActor(3, 7, model._engine.device, **options)

    for greedy in (False, True) if case in ("masks", "squashed") else (False,):
        found = decisions(model, taped := actor(deterministic=greedy))
        assert taped._runner is not None
        with monkeypatch.context() as patch:
            patch.setattr(acting, "_tape_of", lambda *_: None)
            wanted = decisions(model, actor(deterministic=greedy))
        for ours, theirs in zip(found, wanted, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


def pushing(how):
    class Pushing(rw.learners.PPO):
        def act(self, networks, situation, key):
            return rw.Decision(how(situation.observation))

    return rw.Agent(Pushing(), Strict(BOX, BOX), seed=0)


def test_an_act_that_no_tape_can_hold_is_compiled():
    seen = np.float32([[1, 0, -1], [0, 2, 1]])
    np.testing.assert_array_equal(pushing(jnp.sort).predict(seen)[0], np.sort(seen))


def test_a_tape_follows_changes_in_the_code_and_in_its_numbers():
    knobs, seen = {"scale": 0.5, "function": jnp.abs}, np.full((2, 3), -1, np.float32)
    model = pushing(lambda observation: knobs["scale"] * knobs["function"](observation))
    assert all((model.predict(seen)[0] == 0.5).all() for _ in range(20))  # by now under a watch
    knobs["scale"] = 2.0
    assert (model.predict(seen)[0] == 2).all()
    knobs["function"] = jnp.sign
    assert (model.predict(seen)[0] == -2).all()


def test_a_tape_follows_the_numbers_of_a_hook():
    knobs, seen = {"scale": 0.0}, np.ones((2, 3), np.float32)
    options = {"net_arch": [4], "activation_fn": lambda features: knobs["scale"] * features}
    model = small_ppo(Strict(BOX, BOX), batch_size=16, policy_kwargs=options)
    actions = []
    for knobs["scale"] in (0.0, 1.0, 3.0):
        actions.append(model.predict(seen, deterministic=True)[0])
    assert not actions[0].any()
    assert actions[1].all()
    np.testing.assert_allclose(actions[2], 3 * actions[1], rtol=1e-5)


def test_jaxs_older_draws_are_followed():
    def draw(observation):
        key = jax.random.wrap_key_data(observation[0, :2].astype(jnp.uint32))
        return jax.random.uniform(key, (2, 3))

    seen = np.ones((2, 3), np.float32)
    with jax.threefry_partitionable(False):
        np.testing.assert_array_equal(pushing(draw).predict(seen)[0], draw(seen))


def test_threads_that_predict_at_once_each_get_their_own_action():
    model = small_ppo(Strict(BOX, BOX), batch_size=16)
    seen = np.random.default_rng(0).normal(size=(2000, 2, 3)).astype(np.float32)
    predict = functools.partial(model.predict, deterministic=True)
    with ThreadPoolExecutor(4) as pool:
        found = [action for action, _ in pool.map(predict, seen)]
    np.testing.assert_allclose(found, predict(seen)[0], atol=1e-6)


def test_a_change_to_a_reward_does_not_trace_acting_again():
    knobs, seen = {"bonus": 0.0}, np.ones((2, 3), np.float32)
    model = small_ppo(Strict(BOX, BOX), batch_size=16, reward_fn=lambda _: knobs["bonus"])
    model.predict(seen)
    trace, knobs["bonus"] = model._predictor._actor._trace, 1.0
    model.predict(seen)
    assert model._predictor._actor._trace is trace
