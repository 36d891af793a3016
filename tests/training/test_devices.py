import json

import pytest

import rollwright as rw
from tests.instruments import run_module


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("devices")
    variables = {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    run_module("tests.training.on_forced_devices", cwd=folder, **variables)
    return folder


@pytest.fixture(scope="module")
def findings(folder):
    return json.loads((folder / "findings.json").read_text())


def test_four_devices_give_the_result_of_one(findings):
    assert findings["moved"] > 0.01
    assert findings["shared"] < 1e-4
    assert findings["host"] < 1e-4
    assert findings["same episodes"]


def test_each_device_does_a_quarter_of_the_work(findings):
    assert findings["rollout shards"] == [[device, 9, 8 // 4, 4] for device in range(4)]
    # Acting; the rollout's 72 steps, of which 48 and then 24 are a minibatch.
    assert findings["hidden rows"] == [8 // 4, 24 // 4, 48 // 4, 72 // 4]
    assert findings["sums across devices"]


def test_a_run_goes_on_from_inside_a_rollout_on_any_count_of_devices(findings):
    assert findings["resumed"] == 0
    assert findings["resumed on one"] < 1e-4


def test_an_agent_keeps_to_its_device_and_brings_a_buffer_there(findings):
    assert findings["elsewhere"] == [[2], 32]
    assert findings["resumed on"] == 3


def test_workers_take_the_devices_of_a_platform_in_turn(findings):
    assert findings["workers"] == [[0, 1, 2, 3, 0], [0, 1, 2, 3, 0], [1] * 5]


def test_on_a_smaller_machine_it_acts_and_says_how_to_train(folder):
    model = rw.load(folder / "stopped.zip", "CartPole-v1")
    assert model.predict([0.0] * 4)[0] in (0, 1)
    for train in (model.resume, lambda: model.learn(100)):
        with pytest.raises(rw.RollwrightError, match="n_devices is 4, but JAX has 1"):
            train()
        assert model.num_timesteps == 104


@pytest.mark.parametrize(
    ("agent", "settings", "message"),
    [
        (rw.PPO, {"n_envs": 3}, r"n_envs \(3\) must be a multiple of n_devices \(2\)"),
        (rw.PPO, {"n_envs": 2, "batch_size": 63}, r"batch_size \(63\) must be a multiple"),
        (rw.RecurrentPPO, {"n_envs": 2}, r"128-step sequences in batch_size \(1\) must be"),
        (rw.DQN, {"n_envs": 2}, "but DQN cannot"),
        (rw.PPO, {"n_envs": 2}, "set JAX_NUM_CPU_DEVICES=2"),
    ],
)
def test_what_cannot_be_shared_is_refused_at_construction(agent, settings, message):
    policy = "MlpLstmPolicy" if agent is rw.RecurrentPPO else "MlpPolicy"
    with pytest.raises(rw.RollwrightError, match=message):
        agent(policy, "CartPole-v1", n_devices=2, **settings)
