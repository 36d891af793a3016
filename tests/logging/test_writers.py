"""Writers leave other people's files and rows alone, and outlast a file that is in use."""

import csv
import errno
import json
import os
import shutil
from pathlib import Path

import pytest

import rollwright as rw
from rollwright.callbacks import CheckpointCallback, EvalCallback, StepTrace
from rollwright.sinks import CSV, EpisodeCSV
from rollwright.storage import atomic
from tests.instruments import Recorder
from tests.probes import Counter

LEARNER = Recorder(n_steps=4)


def agent(length=3):
    return rw.Agent(LEARNER, Counter(length), seed=0)


def resume(name, *callbacks, **arguments):
    rw.load(name, Counter(), learner=LEARNER).resume(list(callbacks), **arguments)


def column(path, name):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return [row[name] for row in csv.DictReader(file)]


def steps(path="log.csv"):
    return [int(step) for step in column(path, "time/total_timesteps")]


def noting(text, after=0, key="note"):
    def note(locals_, _):
        if locals_["self"].num_timesteps > after:
            locals_["self"].logger.record(key, text)

    return note


@pytest.mark.parametrize("writer", [CSV, EpisodeCSV, StepTrace])
@pytest.mark.parametrize(
    "content",
    [
        b'#{"t_start": 1.5, "env_id": "CartPole-v1"}\nr,l,t\r\n9.0,9,0.1\r\n',
        "time/total_timesteps,note\r\n4,café\r\n".encode("cp1252"),
        "step,env,return,length,note\r\n4,0,1,1,café".encode("cp1252") + b"\r\n",
        b"step;env;return;length\r\n3;0;3,5;3\r\n",
        "step,env,return,length\r\n".encode("utf-16"),
        b"x" * 200_000,
    ],
    ids=["monitor", "cp1252", "cp1252 episodes", "semicolons", "utf-16", "no table"],
)
def test_a_foreign_file_is_refused_and_left_as_it_is(writer, content):
    Path("file").write_bytes(content)
    argument = {"callback" if writer is StepTrace else "sinks": [writer("file")]}
    with pytest.raises(rw.RollwrightError, match=r"file is not a .* and is left as it is"):
        agent().learn(4, **argument)
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"file": content}


@pytest.mark.parametrize("length", [3, 2])
@pytest.mark.parametrize("checkpoint", [0, 4, 12])
def test_a_resume_takes_back_its_own_rows_and_no_others(length, checkpoint):
    def sinks():
        return [CSV("log.csv"), EpisodeCSV("episodes.csv")]

    saver = CheckpointCallback(4, ".", at_start=True)
    agent().learn(16, [StepTrace("trace"), saver], sinks=sinks())
    agent(length).learn(20, StepTrace("trace"), log_interval=5, sinks=sinks())  # at 3, equal rows
    with Path("episodes.csv").open("a") as file:
        file.write("99,0,1,1\nchecked by hand")
    for _ in range(2):
        resume(f"rl_model_{checkpoint}_steps", StepTrace("trace"), sinks=sinks())
        assert steps() == [*range(4, checkpoint + 1, 4), 20, *range(checkpoint + 4, 17, 4)]
        others = [*map(str, range(length, 21, length)), "99", "checked by hand"]
        assert column("episodes.csv", "step") == [
            *map(str, range(3, checkpoint + 1, 3)),
            *others,
            *map(str, range(checkpoint + 3, 17, 3)),
        ]
        traced = [json.loads(line)["step"] for line in Path("trace").read_text().splitlines()]
        assert traced == [*range(1, checkpoint + 1), *range(1, 21), *range(checkpoint + 1, 17)]


def test_a_resume_from_the_start_leaves_another_folders_log_of_the_same_name():
    agent().learn(4, CheckpointCallback(99, ".", at_start=True), sinks=[CSV("a/log.csv")])
    agent().learn(8, sinks=[CSV("b/log.csv")])
    resume("rl_model_0_steps", sinks=[CSV("b/log.csv")])
    assert steps("b/log.csv") == [4, 8, 4]


def test_a_log_that_was_copied_by_itself_repeats_no_row():
    agent().learn(12, CheckpointCallback(4, "."), sinks=[CSV("first/log.csv")])
    shutil.copy("first/log.csv", ".")
    for _ in range(2):
        resume("rl_model_4_steps", sinks=[CSV("log.csv")])
        assert steps() == [4, 8, 12]


def test_a_new_column_keeps_those_of_a_user_and_of_an_agent_that_writes_meanwhile():
    def interlude(locals_, _):
        if locals_["self"].num_timesteps == 5:
            agent().learn(4, noting("inner", key="other"), sinks=[CSV("log.csv")])

    Path("log.csv").write_text("time/total_timesteps,mine,empty\n1,=A2*2 é,", "utf-8-sig")
    agent().learn(12, [interlude, noting("outer", after=8)], sinks=[CSV("log.csv")])
    assert steps() == [1, 4, 4, 8, 12]
    assert column("log.csv", "mine") == ["=A2*2 é", "", "", "", ""]
    assert column("log.csv", "other") == ["", "", "inner", "", ""]
    assert column("log.csv", "note") == ["", "", "", "", "outer"]
    assert Path("log.csv").read_bytes().startswith(b"\xef\xbb\xbftime/total_timesteps,mine,empty,")


def test_text_stays_text_in_a_spreadsheet():
    notes = [noting(text, key=key) for key, text in {"a": "=1+1", "@b": " -x", "c": -1e-9}.items()]
    agent().learn(4, notes, sinks=[CSV("log.csv")])
    assert [column("log.csv", key)[0] for key in ("a", "'@b", "c")] == ["'=1+1", "' -x", "-1e-09"]
    sequence = rw.callbacks.TaskSequence({"=cmd": Counter}, 4, n_eval_episodes=1)
    agent().learn(4, sequence)
    sequence.save_csv("tasks.csv")
    assert Path("tasks.csv").read_text() == "after,'=cmd\nnothing,3.0\n'=cmd,3.0\n"


def test_pruning_spares_the_checkpoints_of_other_runs():
    Path("saved").mkdir()
    for name in ("rl_model_2_steps.zip", "rl_model_vecnormalize_2_steps.pkl"):
        Path("saved", name).touch()
    agent().learn(16, [CheckpointCallback(4, "saved", keep=2), rw.callbacks.StopAtStep(12)])
    resume("saved/rl_model_12_steps", CheckpointCallback(4, "saved", keep=2))
    names = {path.stem.removeprefix("rl_model_") for path in Path("saved").iterdir()}
    assert names == {"2_steps", "vecnormalize_2_steps", "12_steps", "16_steps"}


@pytest.fixture
def refuse(monkeypatch):
    """Has Windows' way with files that another program holds, whenever `is_held(name)`."""
    monkeypatch.setattr(atomic, "_PAUSES", (0, 0))

    def install(is_held):
        def guarded(method):
            def guard(path, *arguments, **keywords):
                target = arguments[0] if method == "replace" else path
                if (method != "open" or arguments == ("ab",)) and is_held(Path(target).name):
                    raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
                return real(path, *arguments, **keywords)

            real = getattr(Path, method)
            return guard

        for method in ("replace", "open", "unlink"):
            monkeypatch.setattr(Path, method, guarded(method))

    return install


def learn_with_every_writer(model):
    callbacks = [
        noting("late", after=4),
        EvalCallback(Counter(), eval_freq=4, log_path=".", best_model_save_path="."),
        CheckpointCallback(4, "saved", keep=1),
    ]
    model.learn(16, callbacks, sinks=[CSV("log.csv"), rw.sinks.TensorBoard("board")])


def test_a_run_goes_on_when_every_other_write_is_refused(refuse):
    tries = []
    refuse(lambda name: name[0] != "." and (tries.append(name) or len(tries) % 2))
    learn_with_every_writer(agent())
    assert {"log.csv", "evaluations.npz", "best_model.zip", "rl_model_4_steps.zip"} <= {*tries}
    assert column("log.csv", "note") == ["", "late", "late", "late"]
    assert [path.name for path in Path("saved").iterdir()] == ["rl_model_16_steps.zip"]


def test_a_resume_that_is_refused_its_log_can_be_tried_again(refuse):
    agent().learn(12, CheckpointCallback(4, "."), sinks=[CSV("log.csv")])
    held = {"log.csv"}
    refuse(held.__contains__)
    with pytest.raises(rw.RollwrightError, match=r"Cannot write log\.csv: Permission denied"):
        resume("rl_model_4_steps", sinks=[CSV("log.csv")])
    held.clear()
    resume("rl_model_4_steps", sinks=[CSV("log.csv")])
    assert steps() == [4, 8, 12]


@pytest.mark.parametrize("until", [12, 99])
def test_a_run_loses_nothing_while_a_spreadsheet_holds_its_files(refuse, until):
    model, held = agent(), ("log.csv", "evaluations.npz", "rl_model_4_steps.zip")
    refuse(lambda name: name in held and 4 < model.num_timesteps <= until)
    with pytest.warns(UserWarning, match=r"Cannot write .*unwritten"):
        learn_with_every_writer(model)
    left = {path.name for path in (*Path().glob("*.unwritten.*"), *Path("saved").glob("*_4_*"))}
    if until == 12:
        assert (steps(), left) == ([4, 8, 12, 16], set())
    else:
        assert (steps(), steps("log.unwritten.csv")) == ([4], [8, 12, 16])
        assert left == {"log.unwritten.csv", "evaluations.unwritten.npz", "rl_model_4_steps.zip"}
