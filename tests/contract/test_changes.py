"""A change to a user's code takes effect: at every extension point, for every agent and regime."""

import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rollwright as rw
from tests.contract import features, runs, subjects, world
from tests.contract.subjects import STEPS, Subject
from tests.instruments import compiling

SHIFT, PULL, CURVE, SCALE, SLOPE, TILT = 0.5, 0.5, 0.5, 0.5, 0.5, 0.5
HERE = sys.modules[__name__]


def shifted(transition):
    return transition.reward - SHIFT


def decay(networks, batch):
    weights = jax.tree.leaves(eqx.filter(networks, eqx.is_inexact_array))
    return PULL * sum(jnp.square(each).sum() for each in weights), {}


def curved(sample):
    return sample.gain - CURVE * sample.ratio**2


def leaky(features):
    return jnp.tanh(features) + SLOPE * features


class Encoder(eqx.Module):
    def __init__(self, space, *, key):
        pass

    def __call__(self, observation):
        return SCALE * jnp.concatenate(jax.tree.leaves(observation))


class Tilted(rw.replay.Uniform):
    def draw(self, state, size, batch_size, key):
        slots, weights = super().draw(state, size, batch_size, key)
        return (TILT * slots).astype(slots.dtype), weights


def points_of(subject):
    """Its settings; and by extension point, where a number is, and whether it changes for free."""
    settings = {"reward_fn": shifted}
    points = {"reward_fn": (HERE, "SHIFT", True), "environment": (world.World, "base", True)}
    if subject.name in subjects.LEARNERS:
        points["learner"] = (subjects.LEARNERS[subject.name][0], "critic_weight", False)
    else:
        networks = {"features_extractor_class": Encoder, "activation_fn": leaky, "net_arch": [2]}
        settings["policy_kwargs"] = networks
        points["encoder"], points["activation"] = (HERE, "SCALE", True), (HERE, "SLOPE", True)
    if runs.has(subject, "`extra_loss`"):
        settings["extra_loss"], points["extra_loss"] = decay, (HERE, "PULL", True)
    if runs.has(subject, "`objective`"):
        settings["objective"], points["objective"] = curved, (HERE, "CURVE", True)
    if subject.has_replay:
        settings["replay"], points["replay"] = Tilted(), (HERE, "TILT", False)
        settings |= {"prioritized": False} if subject.name == "Rainbow" else {}
    if subject.name == "SelfPlay":
        points["game"] = (world.Duel, "share", True)
    if subject.name == "RARL":
        points["disturbance"] = (world.Tax, "reach", True)
    return settings, points


def is_same(first, second):
    return all(np.array_equal(first[name], second[name]) for name in first)


VARIANTS = (
    *("RecurrentPPO", "A2C", "TRPO", "RL2", "Rainbow", "QRDQN", "OffPAC"),
    *("DDPG", "TD3", "Reptile", "TQC", "CrossQ", "RiskSAC", "AWAC", "IQL", "BC"),
)
"""These reach a user's code through the same lines as another subject."""
CASES = [
    pytest.param(name, "auto", marks=[pytest.mark.long] * (name in VARIANTS))
    for name in subjects.NAMES
]


@pytest.mark.parametrize(
    ("name", "backend"),
    [*CASES, ("PPO", "gymnasium"), pytest.param("SAC", "gymnasium", marks=pytest.mark.long)],
)
def test_a_change_between_two_agents_or_two_learns_takes_effect(name, backend, monkeypatch):
    subject = Subject(name)
    settings, points = points_of(subject)
    form = {"actions": "box" if runs.has(subject, features.BOX) else "discrete"}

    def trained():
        return subject.make(env_kwargs=form, backend=backend, **settings).learn(STEPS)

    def further(model):
        return model.learn(STEPS, reset_num_timesteps=False).get_parameters()

    model = trained()
    first, second = model.get_parameters(), further(model)
    earlier = {point: trained() for point in points}
    assert all(is_same(model.get_parameters(), first) for model in earlier.values())
    assert is_same(further(trained()), second)  # so any difference below comes of the change
    for point, (holder, attribute, is_free) in points.items():
        with monkeypatch.context() as patch, compiling() as compiled:
            patch.setattr(holder, attribute, 0.75)
            assert not is_same(trained().get_parameters(), first), point
            assert not is_same(further(earlier[point]), second), point
        assert not (is_free and compiled), point
    assert is_same(trained().get_parameters(), first)
