"""What SB3's scripts pass, assign and read takes effect, or is refused with what to use."""

import copy
import functools
import inspect
import io
import multiprocessing
import pickle
import pydoc
import threading

import gymnasium
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3

import rollwright as rw
from tests.contract import world
from tests.contract.subjects import Subject
from tests.instruments import Rows, same_bits

TASKS = {"PPO": "CartPole-v1", "DQN": "CartPole-v1", "SAC": "Pendulum-v1", "TD3": "Pendulum-v1"}


def refused(match):
    return pytest.raises(rw.RollwrightError, match=match)


def small(name="PPO", **settings):
    form = {"actions": "discrete"} if name == "DQN" else {}
    return Subject(name).make(**{"env_kwargs": form, **settings})


@pytest.mark.parametrize("name", TASKS)
def test_sb3s_defaults_are_taken_and_each_of_its_attributes_is_there_or_explained(name):
    theirs = getattr(sb3, name)("MlpPolicy", TASKS[name])
    arguments = [*inspect.signature(type(theirs)).parameters.values()][2:]
    defaults = {each.name: each.default for each in arguments}
    ours = getattr(rw, name)(theirs.policy_class, TASKS[name], **defaults)
    assert ours.lr_schedule(0.5) == theirs.lr_schedule(0.5)
    bare = []
    for own, other in ((ours, theirs), (ours.policy, theirs.policy)):
        for attribute in (each for each in dir(other) if not each.startswith("_")):
            try:
                getattr(own, attribute)
            except AttributeError as error:
                bare += [attribute] * ("'. " not in str(error))
    assert not bare


def test_values_that_switch_a_thing_off_are_taken():
    unbounded = small(max_grad_norm=np.inf, verbose=False).learn(16)
    assert same_bits(unbounded, small(max_grad_norm=1e9).learn(16))
    assert not same_bits(unbounded, small().learn(16))
    assert small(policy_kwargs={"squash_output": False}).policy_kwargs == small().policy_kwargs
    with refused("squash_output can only be False"):
        small(policy_kwargs={"squash_output": True})
    unbounded.save("agent")
    assert rw.load("agent").max_grad_norm == np.inf
    with pytest.warns(UserWarning, match="no device 'cuda', so this runs on the CPU"):
        assert small(device="cuda").device.platform == "cpu"


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("policy", None, "set_parameters"),
        ("rollout_buffer", None, "last_rollout"),
        ("num_timesteps", 0, "reset_num_timesteps"),
        ("n_envs", 4, "n_envs is fixed"),
        ("_logger", None, "set_logger"),
        ("learning_rte", 0.1, "Did you mean learning_rate"),
        ("_update_learning_rate", print, "Assign model.learning_rate"),
    ],
)
def test_an_assignment_that_would_do_nothing_names_what_to_use(name, value, advice):
    with refused(advice):
        setattr(small(), name, value)


def test_so_does_an_override_or_a_policy_class():
    with refused("never calls Mine._store_transition. Pass reward_fn="):
        type("Mine", (rw.DQN,), {"_store_transition": print})("MlpPolicy", "CartPole-v1")
    with refused("Mine cannot be the policy. .*features_extractor_class"):
        rw.PPO(type("Mine", (sb3.ppo.MlpPolicy,), {}), "CartPole-v1")
    with refused("optimizer cannot be assigned. Assign model.learning_rate"):
        small().policy.optimizer = None
    assert "three pure functions" in pydoc.plain(pydoc.render_doc(rw.Learner))


@pytest.mark.parametrize(
    ("agent", "name", "value"),
    [("PPO", "n_epochs", 2), ("DQN", "gradient_steps", 2), ("PPO", "seed", 5)],
)
def test_an_assigned_count_or_seed_trains_as_one_that_was_given(agent, name, value):
    start = small(agent).get_parameters()
    assigned, given = small(agent), small(agent, **{name: value})
    setattr(assigned, name, value)
    given.set_parameters(start)
    assert same_bits(assigned.learn(32), given.learn(32))
    assert not same_bits(assigned, small(agent).learn(32))


def test_frozen_statistics_stay_while_the_networks_learn():
    def changed(model):
        before = model.get_parameters()
        after = model.learn(16).get_parameters()
        return {name.split(".")[0] for name in before if (before[name] != after[name]).any()}

    model = small(normalize=True)
    assert changed(model) == {"networks", "normalizer"}
    model.save("agent")
    model.freeze_normalization = True
    assert changed(model) == changed(rw.load("agent", freeze_normalization=True)) == {"networks"}
    model.freeze_normalization = False
    assert changed(model) == {"networks", "normalizer"}
    with refused("needs normalize=True"):
        small().freeze_normalization = True


def test_sequences_that_do_not_divide_the_rollout_cover_every_step():
    def seen(networks, batch):
        counts = batch.observation["achieved_goal"][..., 0]
        return 0.0, {"first": counts[0].mean(), "rows": counts.size}

    form = {"observations": "goals"}
    model = small("RecurrentPPO", env_kwargs=form, policy="MultiInputPolicy", batch_size=3,
                  extra_loss=seen)  # fmt: skip
    model.learn(8, sinks=[log := Rows()])
    # Of steps 0 to 3, the sequences are 0 to 2, and 1 to 3.
    assert [log.column(f"train/{name}") for name in ("first", "rows")] == [[0.5], [3]]


def test_maskable_ppo_needs_masks_unless_it_is_told_not_to_use_them():
    def maskable(masks):
        settings = {"n_steps": 4, "batch_size": 8, "n_epochs": 1, "n_envs": 2}
        form = {"actions": "discrete", "masks": masks}
        policy = sb3_contrib.ppo_mask.MlpPolicy
        return rw.MaskablePPO(policy, world.ID, env_kwargs=form, seed=0, **settings)

    with refused("gives no action masks"):
        maskable(masks=False).learn(8)
    assert maskable(masks=True).learn(32).last_rollout().action.min() == 0
    assert maskable(masks=True).learn(32, use_masking=False).last_rollout().action.min() == -1


def test_train_takes_a_batch_size_for_that_call_alone():
    model, other = (small("DQN").learn(8) for _ in range(2))
    model.train(1, batch_size=4)
    other.batch_size = 4
    other.train(1)
    assert same_bits(model, other)
    assert (model.batch_size, same_bits(model, small("DQN").learn(8))) == (8, False)


def test_save_takes_sb3s_include_and_exclude():
    model = small("DQN").learn(16)
    model.save("agent", ["env", "my_socket"], ["replay_buffer"])
    assert len(rw.load("agent").replay_buffer) == 16
    with refused("my_table cannot be included"):
        model.save(io.BytesIO(), include=["my_table"])
    with refused("gamma cannot be excluded"):
        model.save(io.BytesIO(), exclude=["gamma"])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_its_own_environment_and_the_users_attributes(duplicate):
    env = gymnasium.make("CartPole-v1")
    model = rw.PPO("MlpPolicy", env, learning_rate=lambda remaining: remaining**2)
    env.unwrapped.gravity, env.unwrapped.rival, model.notes = 3.0, model, [1]
    other = duplicate(model)
    other.notes.append(2)
    assert other.env.get_attr("gravity") == [3.0]
    other.env.set_attr("gravity", 4.0)
    assert (env.unwrapped.gravity, model.notes, other.learning_rate(0.5)) == (3.0, [1], 0.25)

    env.unwrapped.lock = threading.Lock()
    with refused("has no environment"):
        duplicate(model).learn(1)
    made = rw.PPO("MlpPolicy", functools.partial(gymnasium.make, "CartPole-v1"), n_envs=2)
    made.env.set_attr("gravity", 5.0, indices=1)
    assert duplicate(made).env.get_attr("gravity") == [9.8, 5.0]


def test_an_agent_can_be_sent_to_a_worker():
    model, seen = rw.SAC("MlpPolicy", "Pendulum-v1"), np.float32([0.6, 0.8, -1])
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        action, _ = pool.apply(rw.SAC.predict, (model, seen, None, None, True))
    np.testing.assert_allclose(action, model.predict(seen, deterministic=True)[0], atol=1e-6)
