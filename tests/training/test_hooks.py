"""What a user's replay learner can do with the hooks that shipped ones use."""

import jax.numpy as jnp
import numpy as np
import pytest

import rollwright as rw
from rollwright.learners import Phase
from tests.agents.test_replay import Tally
from tests.instruments import CompiledCounter, logged, samples, small

SMALL = {"buffer_size": 100, "learning_starts": 0, "batch_size": 64}


@pytest.fixture(scope="module")
def data():
    return rw.collect("random", CompiledCounter(), steps=9, seed=0)


class Offline(Tally):
    @property
    def phases(self):
        return Phase("tens", 3, "add_ten"), Phase("ones", 2)

    def add_ten(self, networks, state, batch, key, progress):
        return rw.Update(networks + 10, state, {"paid": batch.reward.mean()})


def test_any_replay_learner_runs_its_phases_once_on_its_demonstrations(data):
    model = rw.Agent(Offline(demonstrations=data, **SMALL), CompiledCounter(), seed=0)
    assert logged(model, 0).column("tens/paid") == [1]
    assert model.networks == 32
    assert model.learn(4).networks == 36
    assert len(model.replay_buffer) == 13

    model.save("bare")
    with pytest.raises(rw.RollwrightError, match="Offline learns from its demonstrations"):
        rw.load("bare", CompiledCounter(), learner=Offline).learn(4)
    again = rw.load("bare", CompiledCounter(), learner=Offline, demonstrations=data)
    assert len(again.replay_buffer) == 9
    with pytest.raises(rw.RollwrightError, match="Offline needs demonstrations"):
        rw.Agent(Offline(**SMALL), CompiledCounter())


def test_dqn_starts_from_demonstrations_with_their_masks():
    env = CompiledCounter(poison="mask")
    played = rw.collect("random", env, steps=9, seed=0)
    rows = small("DQN", env, demonstrations=played).learn(4).replay_buffer.transitions()
    assert rows.action[:9].tolist() == played.actions.tolist()
    assert rows.extras["action_mask"].shape == (13, 2)


def test_a_learner_chooses_each_steps_batch_and_rate_and_what_a_round_keeps():
    class Own(Tally):
        rate: float = 1.0

        def before_update(self, batch, round):
            is_last = round.step == round.steps - 1
            return self.with_traced(rate=jnp.where(is_last, 10, self.rate)), round.newest()

        def update(self, networks, state, batch, key, progress):
            return rw.Update(networks + self.rate, state, {"seen": batch.observation})

        def after_round(self, networks, state, progress, start):
            return (start + networks) / 2, state

    model = rw.Agent(Own(gradient_steps=3, **SMALL), CompiledCounter(99), seed=0).learn(5)
    assert model.networks == 5 * (1 + 1 + 10) / 2
    assert np.unique(samples(model)["seen"]) == [4]


def test_each_call_of_train_draws_other_batches(data):
    class Slots(Tally):
        def update(self, networks, state, batch, key, progress):
            return rw.Update(batch.slot @ jnp.arange(64.0), state, {})

    model = rw.Agent(Slots(demonstrations=data, **SMALL), CompiledCounter(), seed=0)
    drawn = set()
    for _ in range(3):
        model.train(1)
        drawn.add(float(model.networks))
    assert len(drawn) == 3


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"phases": ("offline", 3)}, "Mine.phases must be a property that gives a tuple of"),
        ({"phases": (Phase("a", 1), Phase("a", 2))}, "must have different names"),
        ({"phases": (Phase("a", 1.5),)}, "'a' needs a count of steps"),
        ({"phases": (Phase("a", 1, "clone"),)}, "'clone' is not the name of a method"),
        ({"before_update": lambda _, batch, round: batch}, "Mine.before_update must return"),
        ({"after_round": lambda _, a, b, c, d: a}, "Mine.after_round must return"),
        ({"update": lambda _, a, b, *rest: (a, b)}, "Mine.update must return Update"),
        ({"forgets": lambda _, state: jnp.ones(2, bool)}, "Mine.forgets must return one flag"),
    ],
)
def test_a_wrong_hook_gets_one_error_that_names_it(members, message, data):
    learner = type("Mine", (Tally,), members)(demonstrations=data, **SMALL)
    with pytest.raises(rw.RollwrightError, match=message):
        rw.Agent(learner, CompiledCounter()).learn(1)
