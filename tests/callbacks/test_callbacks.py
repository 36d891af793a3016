import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from matplotlib import image
from stable_baselines3.common import callbacks as sb3

import rollwright as rw
from rollwright import callbacks
from tests.instruments import CompiledCounter, Recorder, logged, same_bits, samples, small_ppo
from tests.probes import Counter

BOTH_BACKENDS = pytest.mark.parametrize("backend", ["compiled", "gymnasium"])


class Witness(callbacks.BaseCallback):
    def __init__(self, stop_at=None):
        super().__init__()
        self.events, self.steps, self.stop_at = [], [], stop_at

    def _on_training_start(self):
        self.events.append("start")

    def _on_rollout_start(self):
        self.events.append("(")

    def _on_step(self):
        self.events.append(self.num_timesteps)
        self.steps.append(dict(self.locals))
        self.logger.record("custom/calls", self.n_calls)
        self.logger.record_mean("custom/mean", self.n_calls)
        return self.num_timesteps != self.stop_at

    def _on_rollout_end(self):
        self.events.append(")")

    def _on_training_end(self):
        self.events.append("end")


@pytest.mark.parametrize("counter", [Counter, CompiledCounter])
def test_a_users_callback_sees_every_step_as_in_sb3(counter):
    witness, model = Witness(), rw.Agent(Recorder(n_steps=2), lambda: counter(3, True), n_envs=2)
    log = logged(model, 8, callback=witness)
    assert witness.events == ["start", "(", 2, 4, ")", "(", 6, 8, ")", "end"]
    assert [step["new_obs"][1, 0] for step in witness.steps] == [1, 2, 0, 1]
    assert [step["dones"].tolist() for step in witness.steps][1:3] == [[False] * 2, [True] * 2]
    last = witness.steps[2]
    assert (last["rewards"].tolist(), last["actions"].tolist()) == ([1, 1], [0, 0])
    info = last["infos"][1]
    assert (info["terminal_observation"], info["TimeLimit.truncated"], info["cost"]) == (
        3,
        True,
        30,
    )
    assert (info["episode"]["r"], info["episode"]["l"]) == (3, 3)
    assert (log.column("custom/calls"), log.column("custom/mean")) == ([2, 4], [1.5, 3.5])


@pytest.mark.parametrize("counter", [Counter, CompiledCounter])
def test_a_stop_loses_no_transition(counter):
    model = rw.Agent(Recorder(n_steps=5), counter(9)).learn(5, Witness(stop_at=3))
    assert model.num_timesteps == 3
    rollout = samples(model.resume())
    assert rollout["observation"].ravel().tolist() == [0, 1, 2, 3, 4]
    assert not rollout["truncated"].any()


@BOTH_BACKENDS
def test_callbacks_do_not_change_results(backend):
    def meddle(locals_, _):
        if locals_["self"].num_timesteps == 100:
            rw.collect(locals_["self"], steps=5)
        locals_["self"].predict(np.zeros(4))

    built_in = [
        callbacks.EvalCallback(every=90, n_eval_episodes=2, deterministic=False),
        callbacks.CheckpointCallback(7, "saved"),
        callbacks.SampleDump("samples"),
    ]
    plain, *others = (
        small_ppo(backend=backend, normalize=True, learning_rate="lin_1e-3").learn(320, each)
        for each in (None, built_in, [*built_in, meddle])
    )
    assert all(same_bits(plain, other) for other in others)


@pytest.mark.parametrize(
    ("n_envs", "interval", "steps"),
    [
        (1, {"every": 2000}, [2000, 4000, 6000]),
        (4, {"every": 2000}, [2000, 4000, 6000]),
        (3, {"every": 2000}, [2001, 4002, 6000]),
        (4, {"eval_freq": 700}, [2800, 5600]),
    ],
)
def test_intervals(n_envs, interval, steps):
    model = rw.Agent(Recorder(n_steps=500), CompiledCounter(), n_envs=n_envs)
    log = logged(model, 6000, callback=callbacks.EvalCallback(Counter(), **interval))
    assert log.steps_with("eval/mean_reward") == steps
    assert log.column("eval/success_rate") == [1] * len(steps)
    all_steps = log.column("time/total_timesteps")
    assert all_steps == sorted(set(all_steps))


class Scripted(Counter):
    """Each episode has the next length, and the next match score."""

    def __init__(self):
        super().__init__()
        self.script = iter([(2, 1), (5, 0), (3, 7), (4, 2)])

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.length, self.score = next(self.script)
        return super().reset()

    def step(self, action):
        return *super().step(action)[:4], {"score": self.score}


@pytest.mark.parametrize(("best_by", "step"), [(None, 8), ("score", 12)])
def test_the_best_model_is_chosen_by_return_or_by_an_info_number(best_by, step):
    evaluator = callbacks.EvalCallback(
        Scripted(),
        n_eval_episodes=1,
        every=4,
        best_by=best_by,
        best_model_save_path="best",
        log_path="log",
    )
    learner = Recorder(n_steps=4)
    rw.Agent(learner, Counter()).learn(16, evaluator)
    assert rw.load("best/best_model.zip", learner=learner).num_timesteps == step
    assert (evaluator.best_mean_reward, evaluator.last_mean_reward) == (5, 4)
    assert np.load("log/evaluations.npz")["results"].ravel().tolist() == [2, 5, 3, 4]


def test_a_best_model_from_after_the_checkpoint_is_not_replaced_by_a_worse_one():
    def evaluator(env):
        return callbacks.EvalCallback(
            env, n_eval_episodes=1, every=4, best_model_save_path="best.zip"
        )

    learner = Recorder(n_steps=4)
    rw.Agent(learner, Counter()).learn(
        16, [evaluator(Scripted()), callbacks.CheckpointCallback(4, ".")]
    )
    rw.load("rl_model_4_steps", Counter(), learner=learner).resume(evaluator(Counter(3)))
    assert rw.load("best", learner=learner).num_timesteps == 8


def test_a_resumed_run_stops_at_the_best_model_that_a_killed_one_had_saved():
    def evaluator(env):
        stop = callbacks.StopTrainingOnRewardThreshold(4.5)
        return callbacks.EvalCallback(
            env, stop, n_eval_episodes=1, every=4, best_model_save_path="best.zip"
        )

    learner = Recorder(n_steps=4)
    saver = callbacks.CheckpointCallback(4, ".")
    rw.Agent(learner, Counter()).learn(99, [evaluator(Scripted()), saver])
    model = rw.load("rl_model_4_steps", Counter(), learner=learner)
    assert model.resume(evaluator(Counter(5))).num_timesteps == 8


def test_stopping_on_a_reward_threshold():
    stop = callbacks.StopTrainingOnRewardThreshold(4.5)
    evaluator = callbacks.EvalCallback(
        Scripted(), callback_on_new_best=stop, n_eval_episodes=1, every=4
    )
    assert rw.Agent(Recorder(n_steps=4), Counter()).learn(99, evaluator).num_timesteps == 8
    with pytest.raises(rw.RollwrightError, match="needs evaluations"):
        small_ppo().learn(1, callbacks.StopTrainingOnRewardThreshold(1))


@pytest.mark.parametrize("library", [callbacks, sb3])
def test_stopping_on_episodes_as_sb3s_own_callback_does(library):
    model = rw.Agent(Recorder(n_steps=500), CompiledCounter(3), n_envs=4)
    assert model.learn(9999, library.StopTrainingOnMaxEpisodes(7)).num_timesteps == 7 * 3 * 4


def test_a_subclass_of_a_built_in_callback_is_called_at_every_step():
    class Reporting(callbacks.EvalCallback):
        def _on_step(self):
            going = super()._on_step()
            reports.append(self.last_mean_reward)
            return going

    reports = []
    rw.Agent(Recorder(n_steps=4), CompiledCounter()).learn(4, Reporting(eval_freq=3))
    assert reports == [-np.inf, -np.inf, 3, 3]


def test_only_the_newest_checkpoints_are_kept():
    small_ppo().learn(320, callbacks.CheckpointCallback(save_path="saved", every=50, keep=2))
    names = sorted(path.name for path in Path("saved").iterdir())
    assert names == ["rl_model_252_steps.zip", "rl_model_300_steps.zip"]


def test_evaluating_in_the_training_environment_makes_no_false_transition():
    env = Counter(9)
    evaluator = callbacks.EvalCallback(env, n_eval_episodes=1, eval_freq=3)
    rollout = samples(rw.Agent(Recorder(n_steps=5), env).learn(5, evaluator))
    assert (evaluator.last_mean_reward, env.total) == (9, 5 + 9)
    assert rollout["observation"].ravel().tolist() == [0, 1, 2, 0, 1]
    assert rollout["next_observation"].ravel().tolist() == [1, 2, 3, 1, 2]
    assert np.flatnonzero(rollout["truncated"]).tolist() == [2]


@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_a_whole_state(number, ending, capsys):
    def send(locals_, _):
        if locals_["self"].num_timesteps == 100:
            os.kill(os.getpid(), number)

    handler = signal.getsignal(number)
    with pytest.raises(ending):
        small_ppo().learn(320, [send, callbacks.CheckpointCallback(save_path=".", every=9999)])
    assert signal.getsignal(number) == handler
    assert "saved to rl_model_100_steps.zip" in capsys.readouterr().err
    assert same_bits(rw.load("rl_model_100_steps").resume(), small_ppo().learn(320))


def test_a_hyperparameter_can_be_assigned_but_a_shape_cannot():
    def cool(locals_, _):
        if locals_["self"].num_timesteps == 68:
            locals_["self"].learning_rate = lambda left: left

    model = small_ppo(learning_rate=0.125)
    assert logged(model, 256, callback=cool).column("train/learning_rate") == [0.125, 0.5, 0.25, 0]
    with pytest.raises(rw.RollwrightError, match="n_steps is fixed"):
        model.n_steps = 5


def test_the_step_trace_repeats_nothing_after_a_resume():
    learner = Recorder(n_steps=4)
    rw.Agent(learner, CompiledCounter()).learn(
        4, [callbacks.StepTrace("trace"), callbacks.CheckpointCallback(3, ".")]
    )
    rw.load("rl_model_3_steps", CompiledCounter(), learner=learner).resume(
        callbacks.StepTrace("trace")
    )
    lines = list(map(json.loads, Path("trace").read_text().splitlines()))
    assert [(line["step"], line["next_observation"], line["terminated"]) for line in lines] == [
        (1, [1], False),
        (2, [2], False),
        (3, [3], True),
        (4, [1], False),
    ]


def test_dumped_samples_describe_the_policy_after_the_update():
    model = small_ppo(learning_rate=0.01)
    before = model.networks
    log = logged(model, 64, callback=[callbacks.SampleDump("."), callbacks.RolloutPlot(".")])
    dump, rollout = np.load("samples_64.npz"), model._engine.attached.last_rollout()
    old, new = (
        np.float64(each.distribution(rollout.observation).discrete.probs[:, :, 0])
        for each in (before, model.networks)
    )
    ratios = np.take_along_axis(new / old, rollout.action[..., None], -1)[..., 0]
    np.testing.assert_allclose(dump["ratios"], ratios, rtol=1e-4)
    np.testing.assert_allclose(dump["kls"], (old * np.log(old / new)).sum(-1), atol=1e-5)
    np.testing.assert_allclose(dump["returns"] - dump["values"], dump["advantages"], atol=1e-5)
    np.testing.assert_allclose(dump["clip_lows"], 0.8)
    assert log.column("train/max_kl") == [dump["kls"].max()]
    assert log.column("train/clip_fraction") == [np.mean(np.abs(ratios - 1) > 0.2)]
    assert image.imread("rollout_64.png").shape[:2] == (1050, 1000)  # seven panels


class Halving(callbacks.PeriodicCallback):
    def __init__(self, **period):
        super().__init__(**period)
        self.steps = []

    def _on_period(self):
        self.steps.append(self.num_timesteps)
        self.model.learning_rate /= 2
        return len(self.steps) < 3


@pytest.mark.parametrize(
    ("period", "steps"), [({"every": 90}, [92, 180, 272]), ({"every_calls": 20}, [80, 160, 240])]
)
def test_a_users_periodic_callback_acts_on_time_with_no_call_at_each_step(period, steps):
    model = small_ppo(learning_rate=0.008).learn(640, halving := Halving(**period))
    assert (halving.steps, model.num_timesteps, model.learning_rate) == (steps, steps[-1], 0.001)
    assert "new_obs" not in dict(halving.locals)  # which only single steps fill


@pytest.mark.parametrize(
    ("steps", "message"), [(0, "keeps returning 0"), (None, "must return a count, got None")]
)
def test_a_callback_that_would_never_let_training_step_is_named(steps, message, monkeypatch):
    class Stuck(callbacks.PeriodicCallback):
        def due_in(self):
            return steps

    monkeypatch.setattr("rollwright.training.callbacks._MOST_CALLS_IN_A_ROW", 5)
    with pytest.raises(rw.RollwrightError, match=f"Stuck.due_in {message}"):
        small_ppo().learn(64, Stuck())


def test_a_periodic_callback_with_a_hook_for_rollouts_gets_that_too():
    class Both(Halving):
        def _on_rollout_end(self):
            ends.append(self.model.num_timesteps)

    ends = []
    small_ppo().learn(128, both := Both(every=90))
    assert (ends, both.steps) == ([64, 128], [92])


def test_a_periodic_callback_needs_its_period():
    with pytest.raises(rw.RollwrightError, match="Give one of every="):
        Halving()
