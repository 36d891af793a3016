"""What callbacks write into a step, on both drivers."""

import io

import numpy as np
import pytest

import rollwright as rw
from tests.instruments import CompiledCounter, Recorder, logged, samples, small

pytestmark = pytest.mark.parametrize("backend", ["compiled", "gymnasium"])


def learnt(backend, write, **env):
    """Six steps of episodes that count 0, 1, 2, 3."""
    model = rw.Agent(Recorder(n_steps=6), CompiledCounter(**env), backend=backend)
    model.learn(6, lambda values, _: write(values, model.num_timesteps))
    return {name: np.ravel(rows).tolist() for name, rows in samples(model).items()}


def test_rewards_and_actions_are_learnt_from_as_written(backend):
    def write(values, step):
        values["rewards"] += step
        values["actions"][0] = step % 2

    rows = learnt(backend, write)
    assert (rows["reward"], rows["action"]) == ([2, 3, 4, 5, 6, 7], [1, 0, 1, 0, 1, 0])


def test_a_written_observation_is_the_successor_and_is_acted_on(backend):
    def write(values, step):
        values["new_obs"] += 100
        if step == 6:
            values["infos"][0]["terminal_observation"] = np.array([50.0])

    rows = learnt(backend, write)
    assert rows["observation"] == [0, 101, 102, 100, 101, 102]
    assert rows["next_observation"] == [101, 102, 3, 101, 102, 50]


def test_a_copy_that_goes_on_takes_its_written_observation_beside_one_that_ends(backend):
    def write(values, _):
        values["new_obs"] += 100

    model = rw.Agent(Recorder(n_steps=6), "CartPole-v1", n_envs=2, backend=backend, seed=0)
    model.learn(12).get_env().set_attr("state", np.zeros(4), indices=0)
    model.get_env().set_attr("state", np.array([3.0, 0, 0, 0]), indices=1)
    rows = samples(model.learn(12, write, reset_num_timesteps=False))
    assert rows["next_observation"][0, :, 0].tolist() == [100, 3]


def test_written_endings_decide_what_is_bootstrapped(backend):
    def write(values, step):
        if step == 1:
            values["dones"][0] = True
        if step == 3:
            values["infos"][0]["TimeLimit.truncated"] = False
        if step == 6:
            values["dones"][0] = False  # the environment is reset all the same

    rows = learnt(backend, write, timeout=True)
    assert (rows["terminated"], rows["truncated"]) == ([1, 0, 1, 0, 0, 0], [0, 0, 0, 0, 0, 1])


@pytest.mark.parametrize("looks_first", [False, True])
def test_a_replay_stores_the_written_reward_and_the_log_keeps_the_true_one(backend, looks_first):
    def add_ten(values, _):
        if looks_first:
            assert len(model.replay_buffer) == model.num_timesteps - 1  # as in SB3
        values["rewards"] += 10

    model = small("DQN", "CartPole-v1", backend=backend)
    episodes = logged(model, 48, callback=add_ten).episodes
    assert model.replay_buffer.sample(256).reward.tolist() == [11] * 256
    assert [each.reward for each in episodes] == [each.length for each in episodes] != []


def test_a_checkpoint_from_a_callback_holds_what_was_written(backend):
    def write(values, _):
        values["rewards"] += 10
        model.save(file)
        return False

    model, file = rw.Agent(Recorder(n_steps=6), CompiledCounter(), backend=backend), io.BytesIO()
    model.learn(6, write)
    loaded = rw.load(io.BytesIO(file.getvalue()), CompiledCounter(), learner=Recorder)
    assert samples(loaded.resume())["reward"].ravel().tolist() == [11, 1, 1, 1, 1, 1]
