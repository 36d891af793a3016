import csv
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import rollwright as rw
from rollwright.cli.main import main
from rollwright.learners.off_policy import OffPolicyLearner
from tests.instruments import CompiledCounter, Recorder, same_bits, samples, small
from tests.probes import Counter


class Summing(OffPolicyLearner):
    """Its one parameter gains the learning rate. It notes each step's rate and observations."""

    def init(self, observation_space, action_space, key):
        return jnp.zeros(()), jnp.zeros((3, 9))

    def act(self, networks, situation, key):
        return rw.Decision(0)

    def update(self, networks, notes, batch, key, progress):
        note = jnp.append(batch.observation, self.learning_rate)
        notes = jnp.vstack([notes[1:], note])
        return rw.Update(networks + self.learning_rate, notes, {"notes": notes})


def summing(**changes):
    settings = {"replay": "reservoir", "buffer_size": 4, "batch_size": 8, "gradient_steps": 3}
    learner = Summing(learning_starts=200, learning_rate=1.0, **settings, **changes)
    return rw.Agent(learner, CompiledCounter(999), n_envs=2, seed=0).learn(200)


def test_every_batch_has_the_newest_transitions_though_the_reservoir_refused_them():
    model = summing(include_newest=True).learn(2, reset_num_timesteps=False)
    assert 100 not in model.replay_buffer.transitions().observation
    assert ((samples(model)["notes"][:, :8] == 100) == (np.arange(8) < 2)).all()


def test_meta_experience_replay_boosts_one_random_step_and_keeps_part_of_the_change():
    model, positions = summing(mer={"meta_rate": 0.25}), []
    for newest in range(100, 130):
        notes = samples(model.learn(2, reset_num_timesteps=False))["notes"]
        assert sorted(notes[:, 8]) == [1, 1, 5]
        positions.append(notes[:, 8].argmax())
        assert (notes[positions[-1], :8] == newest).all()
    assert set(positions) == {0, 1, 2}
    assert model.networks == 30 * 0.25 * 7


@pytest.mark.parametrize(("algorithm", "env"), [("SAC", "Pendulum-v1"), ("DQN", "CartPole-v1")])
def test_the_meta_step_covers_targets_and_temperature(algorithm, env):
    def change(rate):
        settings = {"mer": {"meta_rate": rate}, "gradient_steps": 2, "train_freq": 4}
        model = small(algorithm, env, replay=["reservoir", "prioritized"], **settings)
        before = model.get_parameters()
        return {k: v - before[k] for k, v in model.learn(24).get_parameters().items()}

    whole, part = change(1), change(0.3)
    assert sum(map(np.any, whole.values())) >= (len(whole) if algorithm == "SAC" else 4)
    for name in whole:
        np.testing.assert_allclose(part[name], 0.3 * whole[name], atol=2e-7)


def test_set_env_keeps_networks_replay_and_count_and_may_reset_the_optimiser():
    model = small("DQN", CompiledCounter(99), replay="reservoir", buffer_size=20).learn(60)
    before = model.get_parameters()
    for resets in (False, True):
        model.set_env(CompiledCounter(99), reset_optimizer=resets)
        assert model._engine.state.learner.optimizer[0].count == (0 if resets else 10)
    np.testing.assert_equal(model.get_parameters(), before)
    assert model.learn(8, reset_num_timesteps=False).replay_buffer.offered == 68
    model.replay = "oldest_first"
    rows = model.learn(20, reset_num_timesteps=False).replay_buffer.transitions()
    assert rows.observation.ravel().tolist() == list(range(8, 28))


def test_a_sequence_scores_every_task_after_every_task_even_in_objects():
    tasks = {"three": Counter(3), "five": Counter(5)}
    sequence = rw.callbacks.TaskSequence(tasks, 30, n_eval_episodes=2)
    model = small("DQN", Counter(7), gradient_steps=0).learn(sequence.total_steps, sequence)
    assert sequence.scores.tolist() == [[3, 5], [3, 5]]
    assert (sequence.initial_scores.tolist(), sequence.forgetting.tolist()) == ([3, 5], [0, 0])
    seen = model.replay_buffer.transitions().observation.ravel().tolist()
    assert seen == [0, 1, 2] * 10 + [0, 1, 2, 3, 4] * 6


def test_a_sequence_on_the_command_line_resumes_with_the_same_bits():
    flags = "--steps 200 --learning-starts 20 --batch-size 16 --buffer-size 50 --eval-episodes 4"
    command = ["train", "sac", "rollwright/Forgetting-v0", "--policy-kwargs", "{net_arch: [16]}"]
    main([*command, *flags.split(), "--keep-checkpoints", "99", "--out", "run"])
    whole, table = rw.load("run/model.zip"), Path("run/tasks.csv").read_text()
    assert [row[0] for row in csv.reader(table.splitlines())] == [
        "after",
        "nothing",
        "task=A",
        "task=B",
    ]
    assert Path("run/tasks.png").exists()
    for step in (140, 100):
        for path in Path("run/checkpoints").iterdir():
            if int(path.name.split("_")[1]) > step:
                path.unlink()
        Path("run/model.zip").unlink()
        main(["resume", "run"])
        assert same_bits(rw.load("run/model.zip"), whole)
        assert Path("run/tasks.csv").read_text() == table


def test_misfits_are_refused_before_any_step():
    model = small("DQN", "CartPole-v1")
    with pytest.raises(rw.RollwrightError, match="observation space"):
        model.learn(99, rw.callbacks.TaskSequence(["CartPole-v1", "Acrobot-v1"], 50))
    assert model.num_timesteps == 0
    with pytest.raises(rw.RollwrightError, match="gradient_steps must be at least 2"):
        small("SAC", "Pendulum-v1", mer=True)
    with pytest.raises(rw.RollwrightError, match="Raise batch_size"):
        small("DQN", "CartPole-v1", include_newest=True, n_envs=16)


def test_the_hooks_that_subclasses_of_built_in_callbacks_override_are_called():
    calls = []

    class Sequence(rw.callbacks.TaskSequence):
        def _on_step(self):
            calls.append(self.num_timesteps)
            return super()._on_step()

    class Evaluating(rw.callbacks.EvalCallback):
        def _on_period(self):
            calls.append("evaluation")

    sequence = Sequence([CompiledCounter(2)], every=4, n_eval_episodes=1)
    rw.Agent(Recorder(n_steps=4), CompiledCounter(2)).learn(4, [sequence, Evaluating(every=4)])
    assert (calls, sequence.scores.tolist()) == ([1, 2, 3, 4, "evaluation"], [[2]])
