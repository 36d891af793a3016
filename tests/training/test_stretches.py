"""Callbacks at every step get what chunks of one step would give them, for far fewer calls."""

import io
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np
import pytest

import rollwright as rw
from rollwright.compilation.sharing import Bound
from rollwright.compilation.watch import Watch
from rollwright.errors import DivergenceError, EnvError
from rollwright.training.engine import Engine
from tests.compilation import test_changes as changes
from tests.instruments import CompiledCounter, Recorder, logged, samples, small, small_ppo

CALLS = 96
MOMENTS = {7, 21, 22, 48, 75}  # in and at the end of rollouts, and twice in a row
DRIVERS = pytest.mark.parametrize("backend", ["compiled", "gymnasium"])


def dqn(**settings):
    return small("DQN", "CartPole-v1", **settings)


class Meddler(rw.callbacks.BaseCallback):
    """Keeps all that it is shown, and what `meddle` gives at some moments."""

    def __init__(self, meddle):
        super().__init__()
        self.meddle, self.seen = meddle, []

    def _on_training_start(self):
        self.buffer = self.model.replay_buffer

    def _on_step(self):
        answer = self.meddle(self) if self.n_calls in MOMENTS else None
        infos = [{**info, "episode": info.get("episode", {}).get("r")} for info in self.infos]
        shown = {**self.locals, "infos": infos, "self": None}
        counts = self.num_timesteps, self.model.num_episodes, self.model.rollout_step
        self.seen.append(jax.tree.map(np.array, (shown, counts, answer)))
        return answer is not False

    @property
    def infos(self):
        return self.locals["infos"]


def history(model, meddle):
    meddler = Meddler(meddle)
    log = logged(model, CALLS * model.n_envs, callback=meddler)
    while not model.is_finished:
        model.resume()
    rows = [{key: row[key] for key in row if not key.startswith("time/")} for row in log.rows]
    replay = model.has_replay and model.replay_buffer.transitions()
    return meddler.seen, rows, log.episodes, replay, model.get_parameters()


def assert_as_in_single_steps(make, meddle):
    with mock.patch.object(Engine, "start_stretch", return_value=None):
        expected = history(make(), meddle)
    np.testing.assert_equal(history(make(), meddle), expected)


def reads(it):
    jax.make_jaxpr(lambda: it.model.policy_state)()
    return it.model.get_parameters(), it.model.last_samples(), it.model.last_step()


def writes_rewards(it):
    it.model.last_step()
    it.locals["rewards"] += 3
    it.locals["dones"][0] = True


def writes_observations(it):
    it.locals["new_obs"] *= 0.5


def writes_and_saves(it):
    it.locals["rewards"] += 3
    with ThreadPoolExecutor(1) as pool:
        pool.submit(it.model.save, file := io.BytesIO(), replay=True).result()
    it.locals["rewards"] *= 2
    return rw.load(file).get_parameters()


def stops(it):
    return False


def assigns(it):
    it.model.learning_rate = 1e-4 * it.n_calls
    it.model.total_timesteps += it.model.n_envs


def sets_parameters(it):
    it.model.set_parameters({name: 0.9 * each for name, each in it.model.get_parameters().items()})


def sets_a_constant(it):
    it.training_env.set_attr("force_mag", float(it.n_calls))


def moves_a_cart(it):
    states = np.array(it.training_env.get_attr("state"))
    it.training_env.set_attr("state", states[0] / 2, indices=0)
    return states


def holds_an_original(it):
    if not hasattr(it, "original"):
        it.original = it.training_env.get_attr("unwrapped")[0]
    return np.array(it.original.state)


def resets(it):
    return it.training_env.reset()


def evaluates(it):
    return rw.evaluate(it.model, it.training_env, episodes=1, horizon=5).returns


def sets_env(it):
    it.model.set_env("CartPole-v1", backend=it.model.backend)


def reads_the_replay_that_it_holds(it):
    return it.buffer.transitions()


@pytest.mark.parametrize(
    ("make", "backend", "meddle"),
    [
        *((small_ppo, "compiled", each) for each in (writes_rewards, writes_observations)),
        *((small_ppo, "compiled", each) for each in (sets_a_constant, moves_a_cart, evaluates)),
        *((small_ppo, "compiled", each) for each in (holds_an_original, sets_env)),
        *((dqn, "compiled", each) for each in (reads, writes_rewards, writes_and_saves, stops)),
        *((dqn, "compiled", each) for each in (assigns, sets_parameters, resets)),
        *((dqn, "gymnasium", each) for each in (reads, writes_and_saves, assigns, resets)),
        (small_ppo, "gymnasium", sets_parameters),
    ],
)
def test_whatever_a_callback_does_holds_as_in_single_steps(make, backend, meddle):
    assert_as_in_single_steps(lambda: make(backend=backend), meddle)


def test_a_full_replay_is_taken_back_for_a_callback_that_holds_it():
    assert_as_in_single_steps(lambda: dqn().learn(220), reads_the_replay_that_it_holds)


def test_each_step_has_its_own_info():
    costs = []
    model = rw.Agent(Recorder(n_steps=6), CompiledCounter())
    model.learn(60, lambda values, _: costs.append(values["infos"][0]["cost"]))
    assert costs == [10, 20, 30] * 20


@DRIVERS
@pytest.mark.parametrize("make", [small_ppo, dqn])
def test_reading_needs_no_compiled_call_for_each_step(make, backend):
    model, counts = make(backend=backend), []
    for callback in (None, lambda values, _: values["rewards"].sum()):
        with mock.patch.object(
            Bound, "__call__", autospec=True, side_effect=Bound.__call__
        ) as call:
            model.learn(256 * model.n_envs, callback)
        counts.append(call.call_count)
    assert counts[1] < counts[0] + 40


@pytest.mark.parametrize(
    "place", [changes.a_global, changes.a_nested_attribute, changes.an_array_in_place]
)
@pytest.mark.parametrize("use", ["environment", "reward_fn"])
def test_a_value_that_a_callback_changes_holds_from_the_next_step(place, use, monkeypatch):
    read, change = place(monkeypatch)
    change(1.0)
    hooks = {"reward_fn": lambda transition: read()} if use == "reward_fn" else {}
    model = changes.recorder(changes.Wage(read) if not hooks else changes.Wage(), **hooks)

    def raise_the_pay(values, _):
        if model.num_timesteps == 9:
            change(2.0)
        return model.num_timesteps < 10

    model.learn(40, raise_the_pay)
    assert samples(model)["reward"].ravel().tolist() == ([2, 2] if hooks else [1, 2])


def test_a_watch_minds_only_what_the_code_reads():
    class Shaping:
        weight, calls = 1.0, 0

        def reward(self, transition):
            return self.weight * limits.most[0]

    shaping, limits = Shaping(), types.SimpleNamespace(most=[1.0])
    watch = Watch([shaping.reward])
    shaping.calls, limits.most[0] = 7, float("1")
    assert not watch.has_changed
    shaping.weight = 2.0
    assert watch.has_changed


def test_an_environment_with_side_effects_takes_each_step_once():
    def pay():
        jax.debug.callback(lambda: calls.append(1))
        return 1.0

    calls, counts = [], []
    model = changes.recorder(changes.Wage(pay))
    model.learn(12, lambda *_: counts.append(len(calls)))
    assert counts == [*range(1, 13)]


def test_a_fault_ahead_is_raised_only_at_its_step():
    model = rw.Agent(Recorder(n_steps=6), CompiledCounter(50, poison="reward", poison_at=10))
    steps = []
    with pytest.raises(EnvError, match=r"reward is NaN .* step 10"):
        model.learn(60, lambda *_: steps.append(model.num_timesteps))
    assert steps == [*range(1, 10)]


def test_a_divergence_ahead_is_raised_only_at_its_update():
    def broken(callback):
        with pytest.raises(DivergenceError) as raised:
            (model := dqn(learning_rate=3e38)).learn(100, callback)
        return str(raised.value), model.num_timesteps, model.replay_buffer.transitions()

    np.testing.assert_equal(broken(lambda *_: True), broken(None))
