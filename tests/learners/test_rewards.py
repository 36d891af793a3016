"""Rewards with a state: what they are shown and when, what is saved, and RND."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import rollwright as rw
from rollwright.training.executors import run_together
from tests.agents.test_replay import Tally
from tests.instruments import (
    CompiledCounter,
    Recorder,
    compiling,
    logged,
    same_bits,
    samples,
    small,
    small_ppo,
)
from tests.probes import Counter

DRIVERS = pytest.mark.parametrize("env", [CompiledCounter, Counter], ids=["compiled", "host"])


class Counting(rw.rewards.Reward):
    """Pays a hundred for each update so far, and one for each step that it has observed."""

    weight: float = 1.0

    def init(self, observation_space, action_space, key):
        return {"steps": jnp.zeros((), int), "updates": jnp.zeros((), int), "not an array": "kept"}

    def reward(self, state, transition):
        return self.weight * (100 * state["updates"] + state["steps"])

    def observe(self, state, rollout):
        state = {**state, "steps": state["steps"] + rollout.reward.size}
        return state, {"steps": state["steps"], "raw": rollout.reward.mean()}

    def update(self, state, batch, key):
        seen = {"rows": len(batch.reward), "raw": batch.reward.mean()}
        seen["stride"] = (batch.next_observation - batch.observation).mean()
        return {**state, "updates": state["updates"] + 1}, seen


def recording(reward_fn, env=CompiledCounter, **settings):
    return rw.Agent(Recorder(n_steps=4), env, n_envs=2, reward_fn=reward_fn, seed=0, **settings)


@DRIVERS
def test_a_rollout_is_observed_then_rewarded_then_trained_on(env):
    model = recording(Counting(weight=lambda remaining: 2 - remaining), env)
    log = logged(model, 24)
    assert (samples(model)["reward"] == 2 * (100 * 2 + 24)).all()
    assert log.column("rollout/reward_steps") == [8, 16, 24]
    assert log.column("train/reward_rows") == [8] * 3
    assert log.column("rollout/reward_raw") == log.column("train/reward_raw") == [1] * 3
    assert log.column("rollout/ep_rew_mean") == [3] * 3


@DRIVERS
def test_replay_rewards_each_of_n_steps_anew_and_trains_on_single_raw_steps(env):
    learner = Tally(buffer_size=100, learning_starts=8, batch_size=64, n_steps=2, gamma=0.5)
    learner = learner.replace(train_freq=3, gradient_steps=2)
    model = rw.Agent(learner, env, n_envs=2, reward_fn=Counting(), seed=0)
    log, batch = logged(model, 24, log_every=6), samples(model)
    # The last of six gradient steps. An episode's third step has no successor.
    paid = (100 * 5 + 24) * np.where(batch["seen"][:, 0] == 2, 1, 1.5)
    np.testing.assert_array_equal(batch["paid"], paid)
    assert set(model.replay_buffer.transitions().reward) == {1}
    assert log.column("rollout/reward_steps") == [6, 12, 18, 24]  # in the warm-up too
    assert log.column("train/reward_rows") == [64] * 3
    assert log.column("train/reward_stride") == log.column("train/reward_raw") == [1] * 3


def test_a_part_sees_raw_rows_and_its_reward_is_normalised_as_a_functions_is():
    class Position(rw.rewards.Reward):
        scale: float = 3.0

        def reward(self, state, transition):
            return self.scale * transition.next_observation[0]

    part = recording(Position(), normalize=True).learn(16)
    function = recording(lambda step: 3 * step.next_observation[0], normalize=True).learn(16)
    np.testing.assert_array_equal(samples(part)["reward"], samples(function)["reward"])
    with compiling() as programs:
        recording(Position(scale=5), normalize=True).learn(16)
    assert not programs


RND = {"name": "rnd", "width": 8, "features": 4, "batch_size": 32, "coef": "lin_0.5"}


@pytest.mark.parametrize("make", [small_ppo, lambda **rest: small("DQN", "CartPole-v1", **rest)])
def test_rnd_changes_what_is_learned_and_resumes_exactly_with_no_code_passed(make):
    whole = make(reward_fn=RND).learn(256)
    make(reward_fn=RND).learn(256, rw.callbacks.StopAtStep(140)).save("half", replay=True)
    assert same_bits(rw.load("half").resume(), whole)
    assert not same_bits(make(reward_fn=RND | {"coef": 0}).learn(256), whole)
    with pytest.raises(rw.RollwrightError, match=r"saved state of RND does not fit.*shape"):
        rw.load("half", reward_fn=rw.rewards.RND(width=9))


def test_a_users_state_outlives_a_load_without_its_code_and_another_class_starts_anew():
    class Other(Counting):
        pass

    def loaded(path, **settings):
        return rw.load(path, CompiledCounter, learner=Recorder, **settings)

    recording(Counting()).learn(16).save("first")
    with pytest.raises(rw.RollwrightError, match=r"reward_fn \(Counting\)"):
        loaded("first").learn(8)
    loaded("first").save("second")
    assert samples(loaded("second", reward_fn=Counting(weight=2)).learn(8))["reward"].min() == 448
    assert samples(loaded("second", reward_fn=Other()).learn(8))["reward"].max() == 8
    assert samples(loaded("second", reward_fn=None).learn(8))["reward"].max() == 1
    recording(None).save("plain")
    assert loaded("plain", reward_fn=rw.rewards.RND(width=256)).reward_fn.width == 256


@pytest.mark.parametrize("vectorised", [False, True])
def test_mapped_runs_each_have_their_own_state_and_hyperparameters(vectorised):
    models = [recording(Counting(weight=weight)) for weight in (1, 3)]

    def job(model):
        return lambda executor: (model.use_executor(executor), model.learn(16))

    run_together([job(model) for model in models], 2, vectorised=vectorised)
    assert [samples(model)["reward"].max() for model in models] == [116, 348]


def test_reptile_starts_a_part_anew_for_each_task():
    settings = {"inner_steps": 24, "learning_starts": 8, "batch_size": 16, "buffer_size": 200}
    settings |= {"policy_kwargs": {"net_arch": [16]}, "reward_fn": Counting(), "seed": 0}
    model = rw.Reptile("MlpPolicy", "rollwright/PointNavigation-v0", **settings)
    assert logged(model, 48, log_every=12).column("rollout/reward_steps") == [12, 24, 12, 24]


def test_a_state_that_is_not_finite_is_discarded_with_its_update():
    class Exploding(rw.rewards.Reward):
        def init(self, observation_space, action_space, key):
            return jnp.float32(1)

        def reward(self, state, transition):
            return jnp.log10(state)

        def update(self, state, batch, key):
            return state * 1e15, {}

    model = recording(Exploding())
    with pytest.raises(rw.errors.DivergenceError, match="update at step 24"):
        model.learn(80)
    assert list(model.to_checkpoint().parts["reward"].values()) == [pytest.approx(1e30)]


def faulty(**methods):
    return type("Mine", (Counting,), methods)()


@pytest.mark.parametrize(
    ("reward_fn", "message"),
    [
        (Counting, r"takes an instance: write Counting\(\)"),
        ("rdn", "reward_fn 'rdn'"),
        (3, "reward_fn must be a function, an instance of rw.rewards.Reward"),
        (rw.replay.Uniform(), "not a Uniform"),
        (faulty(init=lambda *_: 1 / 0), "Mine.init raised ZeroDivisionError"),
        (faulty(reward=lambda _, state, step: step.observation), "Mine must give one reward"),
        (faulty(reward=lambda _, state, step: None), "Mine must give one reward"),
        (faulty(reward=lambda _, state, step: step.extras["x"]), "Mine.reward raised KeyError"),
        (faulty(observe=lambda _, state, rows: state), "Mine.observe must return its state and"),
        (faulty(observe=lambda _, state, rows: (state, {"r": rows.reward})), "r has shape"),
        (faulty(update=lambda *_: (None, {})), "Mine.update must return values like those from"),
        (
            faulty(update=lambda _, state, rows, key: (state | {"steps": rows.reward}, {})),
            r"Mine.update .* int32\[\] became float32\[8\]",
        ),
    ],
)
def test_a_wrong_part_gets_one_error_that_names_it(reward_fn, message):
    with pytest.raises(rw.RollwrightError, match=message):
        recording(reward_fn).learn(8)


def image(side):
    return spaces.Box(0, 255, (side, side, 1), np.uint8)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(1000, 1001, (3,)),
        spaces.Dict(small=image(5), large=image(36), cell=spaces.Tuple([spaces.Discrete(9)])),
    ],
    ids=["vector", "nested images"],
)
def test_rnd_pays_more_for_observations_that_it_has_not_trained_on(space):
    space.seed(0)
    seen = jax.tree.map(lambda *each: np.stack(each), *(space.sample() for _ in range(8)))
    zeros = np.zeros(8, np.float32)
    rows = rw.Transition(seen, zeros, zeros + 5, seen, zeros > 0, zeros > 0, {})
    part, key = rw.rewards.RND(coef=2, extrinsic_coef=0.2), jax.random.key(0)

    @eqx.filter_jit
    def rewards(state):
        state, _ = part.observe(
            state, jax.tree.map(lambda each: each.reshape(4, 2, *each.shape[1:]), rows)
        )
        familiar = jax.tree.map(lambda each: each[:4], rows)
        trained = jax.lax.fori_loop(0, 150, lambda _, at: part.update(at, familiar, key)[0], state)
        return state, part.rewards(state, rows), part.rewards(trained, rows)

    state, before, after = rewards(part.init(space, spaces.Discrete(2), key))
    assert np.sqrt(np.mean((before - 1) ** 2)) == pytest.approx(2, 1e-3)
    assert 5 * (after[:4] - 1).max() < (after[4:] - 1).mean()
    part_seen = jax.tree.leaves(seen)[-1].reshape(8, -1).astype(float)
    np.testing.assert_allclose(state.observations[-1].variance, part_seen.var(0), 1e-2)
