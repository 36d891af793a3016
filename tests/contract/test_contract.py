"""What every agent and regime promises. Each has all the features that it can have at once.

All the tests of one subject run one compiled program.
"""

import collections
import copy
import functools
import io
import pickle
import sys

import jax
import numpy as np
import pytest

import rollwright as rw
from rollwright.callbacks import CheckpointCallback, EvalCallback, StopAtStep
from rollwright.storage import checkpoint
from tests.contract import features, runs, subjects, world
from tests.contract.subjects import N_ENVS, ROLLOUT, STEPS, Subject
from tests.instruments import Rows, run_module, same_bits

pytestmark = pytest.mark.filterwarnings("ignore:Returns pile up", "error:The replay is empty")
STOP = 42  # inside a rollout
SUBJECTS = {name: Subject(name) for name in subjects.NAMES}
SUBJECTS["MedianSAC"] = Subject("SAC", subclass=subjects.MedianSAC)


def falling(remaining):
    return 1e-3 * remaining**1.7 + 1e-4


class Contractor:
    """One subject, with an unbroken run and a stopped one that the tests only read."""

    def __init__(self, name):
        self.run = runs.run_of(SUBJECTS[name], features.COMPILED)
        self.form = self.run.form
        self.number = {"ARS": "delta_std", "BC": "max_grad_norm"}.get(name, "gamma")
        """A hyperparameter that it has, and that may be 0.5 but not −1."""

    def make(self, **changes):
        return self.run.make(**{"learning_rate": falling, **changes})

    def learn(self, model, *callbacks):
        """Train, and return the log."""
        log = Rows()
        assert model.learn(STEPS, list(callbacks), sinks=[log], log_every=ROLLOUT) is model
        return log

    @functools.cached_property
    def unbroken(self):
        model = self.make()
        return model, self.learn(model)

    @functools.cached_property
    def stopped(self):
        model, file = self.make(), io.BytesIO()
        log = self.learn(model, StopAtStep(STOP))
        model.save(file, replay=True)
        return model, log, file

    def code(self, model=None, *, to_train=True):
        """What `load` must be given again."""
        model = model or self.unbroken[0]
        encoder = {"policy_kwargs": {"features_extractor_class": features.Encoder}}
        code = encoder if model.algorithm else {"learner": model.get_learner()}
        if (subclass := self.run.subject.subclass) is not None:
            code = {**encoder, "learner": subclass}
        for name in ("extra_loss", "reward_fn", "disturbance") if to_train else ():
            code |= {name: getattr(model, name)} if hasattr(model, name) else {}
        return code

    def halfway(self):
        return rw.load(self.stopped[2], **self.code())

    def assert_unbroken(self, model):
        whole = self.unbroken[0]
        assert same_bits(model, whole)
        assert not isinstance(model, rw.RARL) or same_bits(model.adversary, whole.adversary)
        assert (model.num_timesteps, model.num_episodes) == (STEPS, whole.num_episodes)
        assert list(model.ep_info_buffer) == list(whole.ep_info_buffer)

    def observations(self, count=None):
        """`predict`'s arguments for one observation, or for a batch that starts with it."""
        space = world.OBSERVATIONS[self.form["observations"]]
        space.seed(0)
        rows = [space.sample() for _ in range(count or 1)]
        seen = jax.tree.map(lambda *each: np.stack(each), *rows) if count else rows[0]
        masks = np.tile([False, True, True], (count, 1) if count else 1)
        given = {"observation": seen, "action_masks": masks if "masks" in self.form else None}
        return {name: self.run.subject.as_given(value) for name, value in given.items()}


@pytest.fixture(scope="module", params=SUBJECTS)
def it(request):
    return Contractor(request.param)


def refused(match):
    return pytest.raises(rw.RollwrightError, match=match)


def test_each_of_its_features_has_its_effect(it):
    it.run.check()


def test_a_seed_decides_everything_and_without_one_the_checkpoint_does(it):
    other = it.make(seed=1)
    assert it.learn(other).episodes != it.unbroken[1].episodes
    assert not same_bits(other, it.unbroken[0])

    unseeded = it.make(seed=None, learning_rate=1e-3)
    assert unseeded.seed is None
    assert not same_bits(unseeded, it.make(seed=None))
    unseeded.save("start", replay=True)
    assert same_bits(rw.load("start", **it.code(unseeded)).learn(STEPS), unseeded.learn(STEPS))


def test_predict_takes_one_observation_or_a_batch(it):
    model, of_one = it.unbroken[0], it.run.subject.of_one
    space = of_one(model.action_space)
    action, state = model.predict(**it.observations(), deterministic=True)
    batch, states = model.predict(**it.observations(3), deterministic=True)
    action, actions = of_one(action), of_one(batch)
    assert (action.shape, action.dtype) == (space.shape, space.dtype)
    assert (actions.shape, actions.dtype) == ((3, *space.shape), space.dtype)
    assert all(map(space.contains, actions))
    np.testing.assert_allclose(actions[0], action, atol=1e-5)
    assert (state is None) == (states is None) == ("recurrent policies" not in it.run.rows)
    anew = model.predict(**it.observations(3), state=states, episode_start=True, deterministic=True)
    np.testing.assert_equal(anew, (batch, states))
    assert space.contains(of_one(model.predict(**it.observations())[0]))


def test_a_copy_trains_on_as_the_original_would_and_leaves_it_alone(it):
    original = it.stopped[0]
    is_pickled = len(it.run.subject.name) % 2
    other = pickle.loads(pickle.dumps(original)) if is_pickled else copy.deepcopy(original)
    assert type(other) is type(original)
    it.assert_unbroken(other.resume())
    assert original.num_timesteps == STOP


def test_its_policy_can_be_saved_alone(it):
    model = it.unbroken[0]
    model.policy.save("policy")
    loaded = rw.load("policy", **it.code(to_train=False))
    assert loaded.get_env() is None
    np.testing.assert_equal(loaded.get_parameters(), model.get_parameters())
    assert not any(name.startswith("state") for name in checkpoint.read("policy").parts["learner"])


def test_a_checkpoint_needs_only_the_code_of_its_networks_to_predict(it):
    model = it.unbroken[0]
    model.save("agent")
    with refused(r"To open this agent, pass .*extractor_class'\] \(Encoder|learner=(Own|Median)"):
        rw.load("agent")
    loaded = rw.load("agent.zip", **it.code(to_train=False))
    assert type(loaded) is type(model)
    assert same_bits(loaded, model)
    for name in (
        "num_timesteps",
        "n_envs",
        "backend",
        "observation_space",
        it.number,
        "env_kwargs",
    ):
        assert getattr(loaded, name) == getattr(model, name)
    assert repr(loaded) == f"<{type(model).__name__} on {world.ID} at step {STEPS}>"
    predictions = (
        each.predict(**it.observations(), deterministic=True) for each in (model, loaded)
    )
    np.testing.assert_equal(*predictions)
    assert loaded.get_env().num_envs == N_ENVS
    with refused(r"pass these to load\(\) again: .*reward_fn \(Souring\)"):
        loaded.learn(STEPS)

    changed = type(model).load("agent", custom_objects={it.number: 0.5}, **it.code())
    assert getattr(changed, it.number) == 0.5
    with refused("Open it with rw.load"):
        (rw.A2C if type(model) is rw.PPO else rw.PPO).load("agent")


def test_a_checkpoint_with_no_code_opens_by_its_path_alone(it):
    model = it.run.subject.make(env_kwargs={"actions": it.run.actions})
    model.save("plain")
    learner = {} if model.algorithm else {"learner": model.get_learner()}
    assert same_bits(rw.load("plain", **learner), model)


def test_a_stop_resumes_with_the_bits_and_the_log_of_an_unbroken_run(it):
    (stopped, first, _), whole, second = it.stopped, it.unbroken[1], Rows()
    assert stopped.num_timesteps == STOP
    it.halfway().save("passed-on", replay=True)  # without ever making its environments
    resumed = rw.load("passed-on", **it.code()).resume(sinks=[second])
    it.assert_unbroken(resumed)
    it.assert_unbroken(resumed.resume())
    assert first.episodes + second.episodes == whole.episodes
    for key in {key for row in whole.rows for key in row} - {"time/fps", "time/time_elapsed"}:
        np.testing.assert_equal(first.column(key) + second.column(key), whole.column(key), key)
    if it.run.subject.has_replay:
        kept = (each.replay_buffer.transitions() for each in (resumed, it.unbroken[0]))
        np.testing.assert_equal(*kept)


def test_checkpoints_evaluations_and_predictions_leave_training_as_it_was(it):
    model, saving = it.make(), CheckpointCallback(every=56, save_path=".")  # at a rollout's end
    judging = EvalCallback(every=48, n_eval_episodes=1, best_model_save_path="best", verbose=0)
    log = it.learn(model, judging, saving, StopAtStep(60))
    model.predict(**it.observations())
    assert rw.evaluate(model, episodes=1).mean > 0
    it.assert_unbroken(model.resume([judging, saving]))
    assert log.steps_with("eval/mean_reward") == [48, 96]
    assert rw.load("best/best_model", **it.code()).num_timesteps in (48, 96)
    it.assert_unbroken(rw.load("rl_model_56_steps", **it.code()).resume())


@pytest.mark.parametrize("name", [pytest.param("PPO", marks=pytest.mark.long), "DQN"])
def test_it_resumes_exactly_with_the_optimisations_that_users_have(name):
    """The other tests compile with few, which changes how operations are fused and rounded."""
    variables = {"XLA_FLAGS": "", "JAX_DISABLE_MOST_OPTIMIZATIONS": "False"}
    assert run_module("tests.contract.test_contract", name, **variables).split() == [name]


class Witness(rw.callbacks.BaseCallback):
    def __init__(self, stop=None):
        super().__init__()
        self.stop, self.counts, self.transitions = stop, collections.Counter(), []

    def _on_training_start(self):
        self.counts["start"] += 1
        with refused("already training"):
            self.model.learn(1)

    def _on_step(self):
        for name in ("actions", "rewards", "dones", "infos", "new_obs"):
            rows = self.locals[name] if name == "infos" else jax.tree.leaves(self.locals[name])[0]
            assert len(rows) == N_ENVS
        self.transitions.append(self.locals["transition"])
        return self.num_timesteps != self.stop

    def _on_rollout_end(self):
        self.counts["rollout"] += 1

    def _on_training_end(self):
        self.counts["end"] += 1


def test_a_callback_sees_every_step_and_may_stop_at_any(it):
    model, witness = it.make(), Witness(stop=STOP)
    it.learn(model, witness)
    assert (model.num_timesteps, witness.n_calls) == (STOP, STOP // N_ENVS)
    assert same_bits(model, it.stopped[0])
    it.assert_unbroken(model.resume())
    assert witness.n_calls == STEPS // N_ENVS
    assert witness.counts == {"start": 2, "rollout": STEPS // ROLLOUT, "end": 2}


def test_learning_more_counts_on_or_anew_with_the_numbers_that_were_assigned(it):
    model, log = it.halfway().resume(), Rows()
    model.learning_rate = 0.25e-3
    model.learn(2 * ROLLOUT - 1, reset_num_timesteps=False, sinks=[log], log_every=ROLLOUT)
    assert log.column("time/total_timesteps") == [STEPS + ROLLOUT, STEPS + 2 * ROLLOUT]
    assert log.column("train/learning_rate") == pytest.approx([model.learning_rate] * 2)
    assert model.learn(ROLLOUT).num_timesteps == ROLLOUT


def test_set_env_starts_new_episodes_and_keeps_the_rest(it):
    model, witness = it.halfway(), Witness()
    form = {**it.form, "wage": 1.0}
    model.set_env(world.ID, env_kwargs=form)
    assert same_bits(model, it.stopped[0])
    assert (model.num_timesteps, model.n_envs, model.env_kwargs) == (STOP, N_ENVS, form)
    assert STEPS <= model.resume(witness).num_timesteps < STEPS + ROLLOUT
    seen = it.run.subject.of_one(witness.transitions[0].observation)
    assert not seen.get("observation", seen)["achieved_goal"].any()  # it counts an episode's steps
    model.set_env(world.ID, n_envs=3, backend="gymnasium", env_kwargs=it.form)
    assert (model.n_envs, model.get_env().num_envs, model.backend) == (3, 3, "gymnasium")


def test_parameters_move_between_agents(it):
    source, target = it.unbroken[0], it.make(seed=1)
    target.predict(**it.observations(), deterministic=True)
    target.set_parameters(parameters := source.get_parameters())
    assert same_bits(target, source)
    predictions = (
        each.predict(**it.observations(), deterministic=True) for each in (source, target)
    )
    np.testing.assert_equal(*predictions)

    name = next(name for name in parameters if name.endswith("weight"))
    parameters[name] += 1  # which is a copy
    target.set_parameters({name: parameters[name]}, exact_match=False)
    np.testing.assert_equal(target.get_parameters(), parameters)
    assert not same_bits(target, source)
    target.set_parameters(it.stopped[2])
    assert same_bits(target, it.stopped[0])


def test_a_mistake_is_named_and_leaves_no_trace(it):
    model, arguments = it.halfway(), it.observations()
    parameters = model.get_parameters()
    name = next(name for name in parameters if name.endswith("weight"))
    poisoned = jax.tree.map(lambda leaf: leaf * np.nan, arguments["observation"])
    for mistake, message in [
        (lambda: it.make(normalise=True), "Did you mean 'normalize'"),
        (lambda: it.make(**{it.number: -1}), f"{it.number} must be a"),
        (lambda: it.make(n_envs=0), "n_envs must be a whole number"),
        (lambda: it.make(env="ContractWorl-v0"), f"Did you mean '{world.ID}'"),
        (lambda: rw.load(it.stopped[2], sed=1, **it.code()), "Did you mean 'seed'"),
        (lambda: model.learn(-1), "total_timesteps must be"),
        (lambda: model.learn(8, calback=None), "Did you mean 'callback'"),
        (lambda: model.learn(8, callback=3), "callback must be"),
        (lambda: model.learn(8, sinks=3), "sinks must hold"),
        (lambda: model.learn(8, log_interval=2, log_every=2), "Give one of"),
        (lambda: model.resume(sink=[]), "Did you mean 'sinks'"),
        (lambda: model.predict(**arguments, determinstic=True), "Did you mean 'deterministic'"),
        (lambda: model.predict(**arguments | {"observation": np.zeros(5)}), "Cannot predict"),
        (lambda: model.predict(**arguments | {"observation": poisoned}), "Cannot predict"),
        (lambda: model.predict(**arguments, state=np.zeros(9)), "state must be|needs the last"),
        (lambda: model.set_env(world.ID), "observation space"),
        (lambda: model.set_env(None), "needs an environment"),
        (lambda: model.set_env(world.ID, env_kwarg={}), "Did you mean 'env_kwargs'"),
        (lambda: model.set_parameters({name: parameters[name]}), "is missing"),
        (lambda: model.set_parameters({**parameters, name: [1.0] * 99}), "do not fit"),
        (lambda: model.set_parameters({**parameters, name: np.nan * parameters[name]}), "finite"),
        (lambda: model.set_parameters("absent.zip"), "absent.zip"),
        (lambda: model.save("agent", replays=True), "Did you mean 'replay'"),
        (lambda: setattr(model, "n_steps", 2), "n_steps is fixed|takes no n_steps"),
        (lambda: setattr(model, it.number, -1), f"{it.number} must be"),
    ]:
        with refused(message):
            mistake()
    it.assert_unbroken(model.resume())


if __name__ == "__main__":
    for subject in sys.argv[1:]:
        test_a_stop_resumes_with_the_bits_and_the_log_of_an_unbroken_run(Contractor(subject))
        print(subject, flush=True)
