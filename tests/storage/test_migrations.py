"""A made-up next format, to show that old files reach it; and what keeps the format still."""

import numpy as np
import pytest

import rollwright as rw
from rollwright.learners import update_rules
from rollwright.storage import checkpoint, migrations, trees
from tests.fixtures import facts

OLD = facts.FOLDER / f"format-{migrations.current_version()}"


def test_each_later_step_runs_once_in_order_and_reaches_inner_checkpoints(monkeypatch):
    seen = []

    def step(label):
        def double_the_bias(saved):
            seen.append((label, saved.manifest["algorithm"]))
            saved.parts["policy"]["networks.value_head.bias"] *= 2
            return saved

        return double_the_bias

    def biases(model):
        agents = model, model.adversary
        return np.array([each.get_parameters()["networks.value_head.bias"] for each in agents])

    original = biases(rw.load(OLD / "rarl.zip"))
    assert original.all()
    monkeypatch.setattr(migrations, "STEPS", [*migrations.STEPS, step("a")])
    rw.load(OLD / "rarl.zip").save("middle.zip")
    assert seen == [("a", "ppo"), ("a", "rarl")]
    migrations.STEPS.append(step("b"))
    for path, labels in ((OLD / "rarl.zip", "aabb"), ("middle.zip", "bb")):
        seen.clear()
        np.testing.assert_array_equal(biases(rw.load(path)), 4 * original)
        assert "".join(label for label, _ in seen) == labels
    del migrations.STEPS[-2:]
    with pytest.raises(rw.RollwrightError, match="newer than this rollwright's"):
        rw.load("middle.zip")


def test_a_step_can_change_a_replay_as_it_streams(monkeypatch):
    def negate_rewards(saved):
        def changed(shard):
            return {k: -v if k == "rows.reward" else v for k, v in shard.items()}

        return saved._replace(shards=map(changed, saved.shards))

    before = rw.replay.Buffer.load(OLD / "replay.zip").transitions().reward
    monkeypatch.setattr(migrations, "STEPS", [*migrations.STEPS, negate_rewards])
    after = rw.replay.Buffer.load(OLD / "replay.zip").transitions().reward
    assert after.tolist() == (-before).tolist() != before.tolist()


def test_an_optimisers_layout_in_memory_is_no_part_of_the_format(monkeypatch):
    saved = checkpoint.read(OLD / "ddpg.zip").parts["learner"]
    monkeypatch.setattr(update_rules, "_MOST_FLATTENED", 0)
    model = rw.load(
        OLD / "ddpg.zip",
        policy_kwargs={"optimizer_kwargs": {"weight_decay": 0.1}},
        with_replay=False,
    )
    (adam,) = model._engine.state.learner.optimizers.actor
    assert adam.mu.layers.output.bias == saved["state.optimizers.actor.mu"][-1] != 0
    model.save("again.zip")
    np.testing.assert_equal(checkpoint.read("again.zip").parts["learner"], saved)


def test_the_size_of_a_shard_is_no_part_of_the_format(monkeypatch):
    wanted = facts.of(rw.replay.Buffer.load(OLD / "replay.zip"))
    monkeypatch.setattr(trees, "_SHARD_BYTES", 80)
    assert facts.of(rw.replay.Buffer.load(OLD / "replay.zip")) == wanted
