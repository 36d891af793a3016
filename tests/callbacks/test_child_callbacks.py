"""Our callbacks as the children of ours and of SB3's."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3
from stable_baselines3.common import callbacks as sb3
from stable_baselines3.common.monitor import Monitor

import rollwright as rw
from rollwright import callbacks
from tests.instruments import CompiledCounter, Recorder
from tests.probes import Counter


class Improving(Counter):
    """Its evaluations score 2, 5, 3, 7, 1 and 1."""

    def __init__(self):
        super().__init__()
        self.lengths = iter([2, 5, 3, 7, 1, 1])

    def step(self, action):
        if not self.count:
            self.length = next(self.lengths)
        return super().step(action)


def evaluator(library, **children):
    return library.EvalCallback(Monitor(Improving()), n_eval_episodes=1, eval_freq=2, **children)


PARENTS = {
    "every": lambda library, child: sb3.EveryNTimesteps(6, child),
    "best": lambda library, child: evaluator(library, callback_on_new_best=child),
    "after": lambda library, child: evaluator(library, callback_after_eval=child),
}


def agent(counter=CompiledCounter):
    return rw.Agent(Recorder(n_steps=4), counter, n_envs=2, seed=0)


def numbers(folder):
    """In the names of its files."""
    return sorted(int("".join(filter(str.isdigit, path.name))) for path in Path(folder).iterdir())


@pytest.mark.filterwarnings("ignore:Training and eval env")
@pytest.mark.parametrize("parent", PARENTS)
@pytest.mark.parametrize("save_freq", [1, 2])
def test_checkpoints_are_those_that_sb3_saves(parent, save_freq):
    envs = stable_baselines3.common.vec_env.DummyVecEnv([Counter] * 2)
    theirs = PARENTS[parent](sb3, sb3.CheckpointCallback(save_freq, "sb3"))
    stable_baselines3.A2C("MlpPolicy", envs, n_steps=4).learn(24, theirs)
    assert numbers("sb3")
    lists = [lambda one: one[0], sb3.CallbackList, callbacks.CallbackList]
    for number, (library, listed) in enumerate((a, b) for a in (sb3, callbacks) for b in lists):
        child = listed([callbacks.CheckpointCallback(save_freq, str(number))])
        agent([Counter, CompiledCounter][number % 2]).learn(24, [PARENTS[parent](library, child)])
        assert numbers(str(number)) == numbers("sb3"), (library, listed)


@pytest.mark.parametrize("counter", [Counter, CompiledCounter])
@pytest.mark.parametrize(("parent", "calls"), [("every", [6, 12, 18, 24]), ("best", [4, 8, 16])])
def test_every_callback_that_writes_does_so_as_a_child(counter, parent, calls):
    children = [
        callbacks.CheckpointCallback(save_path="saved", every=10),
        callbacks.EvalCallback(Counter(), eval_freq=1, log_path="log", at_end=True),
        callbacks.SampleDump("dumps"),
        callbacks.StepTrace("trace"),
    ]
    agent(counter).learn(24, PARENTS[parent](callbacks, callbacks.CallbackList(children)))
    assert numbers("saved") == {"every": [12, 24], "best": [16]}[parent]
    assert np.load("log/evaluations.npz")["timesteps"].tolist() == sorted({*calls, 24})
    assert numbers("dumps") == sorted({-(-step // 8) * 8 for step in calls})  # the next updates
    lines = map(json.loads, Path("trace").read_text().splitlines())
    assert [(line["step"], line["next_observation"]) for line in lines if line["env"]] == [
        (step, [(step // 2 - 1) % 3 + 1]) for step in calls
    ]


@pytest.mark.filterwarnings("ignore:Training and eval env")
@pytest.mark.parametrize("library", [callbacks, sb3])
@pytest.mark.parametrize(
    ("stop", "step"),
    [
        (lambda: callbacks.StopAtStep(9), 16),
        (lambda: callbacks.StopTrainingOnMaxEpisodes(1), 8),
        (lambda: callbacks.StopTrainingOnRewardThreshold(6), 16),
    ],
)
def test_every_callback_that_stops_does_so_as_a_child(library, stop, step):
    parent = PARENTS["best"](library, sb3.CallbackList([stop()]))
    assert agent().learn(24, parent).num_timesteps == step


def test_a_plain_list_and_a_function_can_be_children():
    seen = []
    child = [lambda locals_, _: seen.append(locals_["self"].num_timesteps)]
    agent().learn(24, PARENTS["best"](callbacks, child))
    assert seen == [4, 8, 16]


def test_children_of_sb3s_parents_save_on_a_signal_and_get_their_state_back():
    def press(locals_, _):
        if locals_["self"].num_timesteps == 10:
            os.kill(os.getpid(), signal.SIGINT)

    def parent():
        judge = callbacks.EvalCallback(Counter(), eval_freq=1, log_path=".")
        return sb3.EveryNTimesteps(
            6, callbacks.CallbackList([judge, callbacks.CheckpointCallback(9, ".")])
        )

    with pytest.raises(KeyboardInterrupt):
        agent().learn(16, [press, parent()])
    rw.load("rl_model_10_steps", CompiledCounter, learner=Recorder(n_steps=4)).resume(parent())
    assert np.load("evaluations.npz")["timesteps"].tolist() == [6, 12]
