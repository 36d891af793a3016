"""Long runs, without waiting for them: nothing piles up, and counts pass 32 bits."""

import collections
import csv
import gc
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import rollwright as rw
from rollwright.training.driver import Snapshot
from rollwright.training.normalizer import Moments
from tests.instruments import CompiledCounter, Rows, compiling, same_bits, small, small_ppo
from tests.probes import Counter

AGENTS = {
    "compiled": (small_ppo, 1024),
    "host": (lambda: small_ppo(backend="gymnasium"), 256),
    "frames of short episodes": (lambda: small("DQN", "rollwright/Catch-v0", n_steps=2), 40),
}


def items_within(*roots):
    """How many entries the containers have that the library's objects lead to."""
    seen, waiting, count = set(), list(roots), 0
    while waiting:
        if id(each := waiting.pop()) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, list | tuple | set | dict | collections.deque | bytearray):
            count += len(each)
            waiting += each.values() if isinstance(each, dict) else each
        elif type(each).__module__.startswith("rollwright."):
            waiting += getattr(each, "__dict__", {}).values()
    return count


@pytest.fixture
def compilations():
    with compiling() as names:
        yield names


@pytest.mark.parametrize(("make", "period"), AGENTS.values(), ids=AGENTS)
def test_nothing_compiles_or_piles_up_after_the_first_evaluation(make, period, compilations):
    model, marks = make(), []
    companions = [
        rw.callbacks.EvalCallback(every=period, best_model_save_path=".", verbose=0),
        rw.callbacks.CheckpointCallback(every=period, save_path=".", keep=2),
        rw.sinks.CSV("progress.csv"),
        rw.sinks.EpisodeCSV("episodes.csv"),
        rw.sinks.TensorBoard("."),
    ]
    model._engine.settings = model._engine.settings.replace(stats_window_size=2)

    class Census(Rows):
        def tick(self, step, total):
            if step % period == 0 and step >= 2 * period:
                model.to_checkpoint()  # or the companions' kept states differ after a new best
                gc.collect(1)
                held = items_within(model, *companions), len(jax.live_arrays())
                marks.append((len(compilations), *held))

    model.learn(10 * period, companions[:2], sinks=[*companions[2:], Census()])
    assert len(marks) == 9
    assert compilations[marks[0][0] :] == []
    assert (np.min(marks[-3:], 0) <= np.max(marks[:3], 0)).all()  # an unwritten row comes and goes


def aged(model, steps):
    """As if it had taken so many steps, in each environment too."""
    engine = model._engine
    engine.run.num_timesteps = steps
    engine.attached.restore(Snapshot(steps, None, {}))
    return model


@pytest.mark.parametrize("edge", [2**31, 2**32])
@pytest.mark.parametrize("backend", ["compiled", "gymnasium"])
def test_logs_schedules_and_callbacks_are_exact_past_32_bits(backend, edge):
    start, total = edge - 192, edge + 320
    model = aged(small_ppo(backend=backend, learning_rate=lambda left: left), start)
    callbacks = [
        rw.callbacks.EvalCallback(every=256, verbose=0),
        rw.callbacks.CheckpointCallback(every=256, save_path="."),
    ]
    sinks = [log := Rows(), rw.sinks.EpisodeCSV("episodes.csv")]
    model.learn(512, callbacks, sinks=sinks, reset_num_timesteps=False)
    updates = range(start + 64, total + 1, 64)
    assert log.steps_with("train/learning_rate") == list(updates)
    expected = [(total - step) / total for step in updates]
    assert log.column("train/learning_rate") == pytest.approx(expected, 1e-6, 0)
    assert log.steps_with("eval/mean_reward") == [edge, edge + 256]
    assert rw.load(f"rl_model_{edge + 256}_steps").num_timesteps == edge + 256

    with Path("episodes.csv").open() as file:
        episodes = list(csv.DictReader(file))
    reached = [start] * 4
    for episode in episodes:
        reached[int(episode["env"])] += 4 * int(episode["length"])
        assert int(episode["step"]) == reached[int(episode["env"])]
    assert min(reached) > edge


@pytest.mark.parametrize("edge", [2**31, 2**32])
def test_a_run_resumes_across_32_bits_with_the_bits_of_an_unbroken_one(edge):
    whole, broken = (aged(small_ppo(), edge - 40) for _ in range(2))
    whole.learn(384, reset_num_timesteps=False)
    broken.learn(384, rw.callbacks.StopAtStep(edge + 140), reset_num_timesteps=False).save("half")
    assert same_bits(rw.load("half").resume(), whole)


def test_keys_do_not_repeat_after_32_bits_and_both_drivers_draw_the_same():
    def actions(env, start):
        settings = {"exploration_fraction": 0.5, "exploration_final_eps": 1, "gradient_steps": 0}
        model = aged(small("DQN", env, **settings), start).learn(128, reset_num_timesteps=False)
        return model.replay_buffer.transitions().action

    compiled, host = CompiledCounter(4), lambda: Counter(4)
    for edge in (2**31, 2**32):
        assert (actions(compiled, edge - 64) == actions(host, edge - 64)).all()
    assert 0.3 < (actions(compiled, 2**32) == actions(compiled, 0)).mean() < 0.7


def test_updates_and_target_copies_go_on_alike_when_the_optimisers_count_is_full():
    def trained(start):
        settings = {"learning_starts": 0, "target_update_interval": 20, "learning_rate": 0.01}
        model = small("DQN", "CartPole-v1", exploration_final_eps=1, **settings)
        engine = model._engine
        optimizer = optax.tree.set(engine.state.learner.optimizer, count=np.int32(start))
        engine.put(
            engine.state._replace(learner=engine.state.learner._replace(optimizer=optimizer))
        )
        engine.run.num_timesteps = engine.run.n_updates = start
        rows = Rows()
        model.learn(60, sinks=[rows], reset_num_timesteps=False)
        assert rows.column("train/n_updates")[-1] == start + 15
        return model

    assert same_bits(trained(2**31 - 8), trained(2**20))


@pytest.mark.parametrize("seen", [2**24, 2**32])
def test_the_normaliser_takes_in_single_samples_after_many(seen):
    samples = np.random.default_rng(0).normal(1003, 2, (2**14, 1)).astype(np.float32)
    start = Moments(*np.float32([1000, 1, seen]))

    def take(carry, sample):
        return carry[0].including(sample, carry[1]), None

    (moments, rounding), _ = jax.lax.scan(take, (start, Moments(*np.zeros(3, "f"))), samples)
    share, shift = len(samples) / (seen + len(samples)), samples.mean(dtype=float) - 1000
    spread = (1 - share) * shift**2 + samples.var(dtype=float) - 1
    changes = np.float64(moments) + np.float64(rounding) - np.float64(start)
    np.testing.assert_allclose(changes, [share * shift, share * spread, len(samples)], 1e-3)
    assert float(moments.seen) == seen + len(samples)
