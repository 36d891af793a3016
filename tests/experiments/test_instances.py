"""A learner that is given as an instance."""

from pathlib import Path

import rollwright as rw
from rollwright.experiments.config import Config


class Variant(rw.learners.PPO):
    pass


def test_a_value_that_was_set_beats_the_preset_even_if_it_is_the_default():
    preset = rw.preset("ppo", "CartPole-v1")
    assert preset["n_epochs"] != 10
    assert preset["n_steps"] != 2048
    for learner in (Variant(n_epochs=10), Variant().replace(n_epochs=10)):
        settings = Config.resolve(learner, "CartPole-v1", {}).settings
        assert (settings["n_epochs"], settings["n_steps"]) == (10, preset["n_steps"])


def test_a_variant_logs_under_its_learners_name():
    learner = Variant(n_steps=16, batch_size=32, n_epochs=2)
    rw.Agent(learner, "CartPole-v1", n_envs=4, tensorboard_log="logs").learn(64)
    assert [each.name for each in Path("logs").iterdir()] == ["Variant_1"]
