"""What reaches a learner, on both drivers."""

import traceback
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rollwright as rw
from rollwright.training.host.rows import Inbox
from rollwright.training.progress import Progress
from rollwright.transition import Episode
from tests.instruments import (
    CompiledCounter,
    Recorder,
    logged,
    recorded,
    same_bits,
    samples,
    small,
    small_ppo,
)
from tests.probes import Counter

BOTH_DRIVERS = pytest.mark.parametrize("counter", [Counter, CompiledCounter])


@BOTH_DRIVERS
@pytest.mark.parametrize("timeout", [False, True])
def test_successors_are_true_and_endings_are_told_apart(counter, timeout):
    rollout = recorded(counter(3, timeout), 7, record_info=["cost"])
    assert rollout["observation"].ravel().tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert rollout["next_observation"].ravel().tolist() == [1, 2, 3, 1, 2, 3, 1]
    assert rollout["cost"].ravel().tolist() == [10, 20, 30, 10, 20, 30, 10]
    assert np.flatnonzero(rollout["truncated" if timeout else "terminated"]).tolist() == [2, 5]
    assert not rollout["terminated" if timeout else "truncated"].any()


@BOTH_DRIVERS
def test_a_horizon_truncates_and_resets(counter):
    model = rw.Agent(Recorder(n_steps=8), counter(3), horizon=4)
    log, rollout = logged(model, 8), samples(model)
    assert rollout["observation"].ravel().tolist() == [0, 1, 2, 0] * 2
    assert np.flatnonzero(rollout["terminated"]).tolist() == [2, 6]
    assert np.flatnonzero(rollout["truncated"]).tolist() == [3, 7]
    assert [(episode.step, episode.length) for episode in log.episodes] == [
        (3, 3),
        (4, 1),
        (7, 3),
        (8, 1),
    ]


@BOTH_DRIVERS
def test_rewards_are_reshaped_for_the_learner_and_logged_raw(counter):
    def reward_fn(step):
        return step.reward - step.extras["cost"] + step.observation[0]

    settings = {"reward_fn": reward_fn, "record_info": "cost", "log_info": ["cost"]}
    model = rw.Agent(Recorder(n_steps=3), counter(3), **settings)
    (row,) = logged(model, 3).rows
    assert samples(model)["reward"].ravel().tolist() == [-9, -18, -27]
    assert [row[f"rollout/{key}"] for key in ("ep_rew_mean", "ep_cost_mean", "success_rate")] == [
        3,
        30,
        1,
    ]


@BOTH_DRIVERS
def test_normalisation(counter):
    model = rw.Agent(Recorder(n_steps=6, gamma=0.5), counter(3), normalize={"clip_obs": 2})
    assert logged(model, 12).column("rollout/ep_rew_mean") == [3, 3]
    rollout, scale = samples(model), np.std([0, 1, 2])
    np.testing.assert_allclose(
        rollout["observation"].ravel()[:3], [-1 / scale, 0, 1 / scale], atol=1e-5
    )
    assert rollout["next_observation"][2] == 2
    np.testing.assert_allclose(rollout["reward"], 1 / np.std([1, 1.5, 1.75]), rtol=1e-5)


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("reward", "reward is NaN in environment 0 at step 40"),
        ("observation", "observation is NaN in environment 0 at step 40"),
        ("mask", "action mask is empty: it allows no action in environment 0 at step 42"),
    ],
)
def test_a_fault_inside_compiled_code_leaves_the_last_good_state(field, message):
    def agent():
        return small_ppo(CompiledCounter(99, poison=field), n_envs=2, normalize=True)

    model = agent()
    with pytest.raises(rw.RollwrightError, match=message):
        model.learn(1000)
    assert model.num_timesteps == (40 if field == "mask" else 38)
    assert same_bits(model, agent().learn(32))
    model.save("after")
    assert same_bits(model, rw.load("after"))


@pytest.mark.parametrize("backend", ["compiled", "gymnasium"])
def test_a_non_finite_loss_is_discarded(backend):
    def agent():
        def objective(sample):
            return sample.ratio * sample.advantage / (sample.progress < 0.6)

        return small_ppo(objective=objective, backend=backend)

    model = agent()
    with pytest.raises(rw.RollwrightError, match=r"loss is (NaN|infinite).* at step 192"):
        model.learn(256)
    assert same_bits(model, agent().learn(256, rw.callbacks.StopAtStep(128)))


def test_a_policy_that_someone_keeps_outlives_updates_in_place():
    kept = []

    class Keeping(rw.callbacks.BaseCallback):
        def _on_step(self):
            if self.num_timesteps % 12 == 0:
                policy = self.model.policy_state
                kept.append((policy, jax.tree.map(np.array, policy)))
            return True

    watched, alone = (small("DQN", "CartPole-v1", backend="gymnasium") for _ in range(2))
    assert same_bits(watched.learn(60, Keeping()), alone.learn(60))
    for policy, copy in kept:
        np.testing.assert_equal(jax.tree.leaves(jax.device_get(policy)), jax.tree.leaves(copy))
    first, last = (jax.tree.leaves(kept[index][1])[0] for index in (0, -1))
    assert (first != last).any()


def test_an_inbox_gives_the_numbers_of_each_call_whatever_their_shapes_and_types():
    inbox, doubled = (
        Inbox(jax.devices()[0]),
        jax.jit(lambda tree: jax.tree.map(jnp.add, tree, tree)),
    )
    kinds = [(3, "f"), (3, "f"), (3, "i"), (1, "i"), (1, "d"), (2**15, "f"), (3, "f")]
    for start, (size, dtype) in enumerate(kinds):
        numbers = np.arange(start, start + size, dtype=dtype)
        np.testing.assert_equal(jax.device_get(doubled(inbox({"x": numbers}))), {"x": 2 * numbers})


def test_a_learner_that_changes_a_plain_number_is_told():
    class Counting(Recorder):
        def init(self, *arguments):
            return super().init(*arguments)[0], 0

        def update(self, networks, state, rollout, key, progress):
            return rw.Update(networks, state + 1, {})

    with pytest.raises(rw.RollwrightError, match="must be an array from the start"):
        rw.Agent(Counting(n_steps=2), CompiledCounter()).learn(4)


@BOTH_DRIVERS
def test_recorded_info_cannot_replace_what_the_policy_keeps(counter):
    class Keeping(Recorder):
        def act(self, networks, situation, key):
            return rw.Decision(networks, extras={"cost": 0.0})

    with pytest.raises(rw.RollwrightError, match="record_info cannot take 'cost'"):
        rw.Agent(Keeping(n_steps=7), counter(), record_info=["cost"]).learn(1)


def test_collecting_keeps_the_mask_that_a_timeout_ended_in():
    env = CompiledCounter(3, timeout=True)
    env.legal_actions = lambda state: jnp.array([True, state < 3])
    rows = rw.collect(lambda observation: np.zeros(len(observation), int), env, steps=3)
    assert rows.extras["next_action_mask"].reshape(3, 2)[:, 1].tolist() == [True, True, False]


def test_a_mean_stays_in_the_log_when_the_latest_episode_lacks_it():
    run = Progress()
    for info in ({"is_success": 1.0}, {}):
        run.add(Episode(1, 0, 2.0, 3, info), window=10)
    assert run.means()["rollout/success_rate"] == 1


@pytest.mark.parametrize("backend", ["compiled", "gymnasium"])
def test_a_reader_crosses_at_most_ten_files_from_learn_to_ppos_loss(backend):
    stacks = []

    class Watched(rw.learners.PPO):
        def policy_loss(self, sample):
            stacks.append([Path(frame.filename) for frame in traceback.extract_stack()])
            return super().policy_loss(sample)

    learner = Watched(n_steps=16, batch_size=32, n_epochs=2)
    rw.Agent(learner, "CartPole-v1", n_envs=4, backend=backend).learn(1)
    package = Path(rw.__file__).parent
    from_learn = stacks[0][stacks[0].index(Path(__file__)) :]
    files = {str(f.relative_to(package)) for f in from_learn if f.is_relative_to(package)}
    assert {"agent.py", "optimizer.py"} <= {Path(file).name for file in files}
    assert len(files) <= 10, files
