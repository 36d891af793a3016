import csv
from pathlib import Path

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rollwright as rw
from tests.instruments import CompiledCounter, Recorder, Rows, logged, samples, small_ppo
from tests.probes import Counter


def table(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def scalars(folder, tag):
    return [
        (event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars(tag)
    ]


def test_rows_within_a_chunk_use_only_the_episodes_before_them():
    log = logged(small_ppo(stats_window_size=5), 3000)
    for row in log.rows[1:]:
        returns = [e.reward for e in log.episodes if e.step <= row["time/total_timesteps"]][-5:]
        assert row["rollout/ep_rew_mean"] == pytest.approx(sum(returns) / len(returns))
    assert log.column("time/iterations") == list(range(1, 48))
    assert log.column("time/time_elapsed") == sorted(log.column("time/time_elapsed"))


def test_log_interval_and_the_last_row():
    assert logged(small_ppo(), 320, log_interval=2).column("time/total_timesteps") == [
        128,
        256,
        320,
    ]
    assert logged(small_ppo(), 320, log_interval=None).rows == []


def test_csv_gains_columns_and_tensorboard_reads_the_same_numbers():
    def note(locals_, _):
        if locals_["self"].num_timesteps > 100:
            locals_["self"].logger.record("custom/text", 'a, "b"')
            locals_["self"].logger.record("custom/secret", 1, exclude="csv")

    model = small_ppo(tensorboard_log="board", learning_rate=lambda left: left / 8)
    model.learn(256, note, sinks=[rw.sinks.CSV("log.csv")])
    rows = table("log.csv")
    assert [row["custom/text"] for row in rows] == ["", *['a, "b"'] * 3]
    assert "custom/secret" not in rows[0]
    rates = [(int(row["time/total_timesteps"]), float(row["train/learning_rate"])) for row in rows]
    assert rates == scalars("board/PPO_1", "train/learning_rate")
    assert rates == [(64, 3 / 32), (128, 2 / 32), (192, 1 / 32), (256, 0)]
    model.learn(64).learn(64, reset_num_timesteps=False)
    assert [step for step, _ in scalars("board/PPO_2", "train/loss")] == [64, 128]


def test_a_resumed_run_repeats_no_row():
    def sinks():
        return [
            rw.sinks.CSV("log.csv"),
            rw.sinks.EpisodeCSV("episodes.csv"),
            rw.sinks.TensorBoard("board"),
        ]

    def files():
        rows = [
            {k: v for k, v in row.items() if k not in ("time/fps", "time/time_elapsed")}
            for row in table("log.csv")
        ]
        return rows, table("episodes.csv"), scalars("board", "train/loss")

    def evaluator():
        return rw.callbacks.EvalCallback(
            eval_freq=32, n_eval_episodes=1, best_model_save_path="best.zip"
        )

    saver = rw.callbacks.CheckpointCallback(save_path=".", every=128, at_start=True)
    small_ppo().learn(448, [saver, evaluator()], sinks=sinks())
    unbroken = files()
    for name in ("best", "rl_model_128_steps", "rl_model_0_steps"):
        with Path("log.csv").open("a") as file:
            file.write("999,a torn li")
        rw.load(name).resume(evaluator(), sinks=sinks())
        assert files() == unbroken, name


def test_a_resume_never_cuts_another_runs_file():
    small_ppo().learn(128, rw.callbacks.CheckpointCallback(16, "."), sinks=[rw.sinks.CSV("a.csv")])
    small_ppo(seed=1).learn(320, sinks=[rw.sinks.CSV("b.csv")])
    rw.load("rl_model_64_steps").resume(sinks=[rw.sinks.CSV("b.csv")])
    assert len(table("b.csv")) == 5 + 1


def test_a_users_sink_and_callback_get_their_state_back():
    class Counting(Rows):
        def open(self, state):
            self.earlier = state

        def state(self):
            return {"rows": len(self.rows), "worst": -float("inf")}

    small_ppo().learn(
        320, [rw.callbacks.BaseCallback(), rw.callbacks.StopAtStep(140)], sinks=[Counting()]
    ).save("half")
    sink, callback = Counting(), rw.callbacks.BaseCallback()
    rw.load("half").resume(callback, sinks=[sink])
    assert (sink.earlier, callback.n_calls) == ({"rows": 2, "worst": -float("inf")}, 80)


def test_the_console_gets_plain_lines_when_it_is_no_terminal(capsys):
    small_ppo().learn(64)
    assert capsys.readouterr().out == ""
    small_ppo(verbose=1).learn(640, progress_bar=True)
    out = capsys.readouterr().out
    assert out.count("|    value_loss ") == 10
    assert "640/640" in out
    assert "steps/s  0:00:00 left" in out
    assert "\x1b" not in out


def test_a_terminal_gets_a_live_bar(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    small_ppo().learn(640, progress_bar=True)
    out = capsys.readouterr().out
    assert all(piece in out for piece in ("\x1b", "640/640", "steps/s", "left"))


def test_other_numbers_seeds_and_horizons_compile_nothing(caplog):
    small_ppo().learn(200)
    with jax.log_compiles():
        small_ppo(learning_rate=lambda left: left, gamma=0.5, clip_range="lin_0.3", seed=3).learn(
            5000
        )
        assert not [text for text in caplog.messages if "Compiling" in text]
        small_ppo(n_epochs=7).learn(1)
        assert [text for text in caplog.messages if "advance" in text]


def test_counters_and_schedules_hold_past_32_bits():
    model = rw.Agent(Recorder(n_steps=4), CompiledCounter())
    model._engine.run.num_timesteps = 2**33
    log, sinks = (
        Rows(),
        [rw.sinks.CSV("log"), rw.sinks.EpisodeCSV("ends"), rw.sinks.TensorBoard(".")],
    )
    callbacks = [
        rw.callbacks.StopAtStep(2**33 + 8),
        rw.callbacks.EvalCallback(Counter(), every=2**33 + 5, n_eval_episodes=1, log_path="."),
        rw.callbacks.CheckpointCallback(save_path="saved", every=3, keep=2),
    ]
    model.learn(2**33, callbacks, reset_num_timesteps=False, sinks=[log, *sinks])
    assert [int(row["time/total_timesteps"]) - 2**33 for row in table("log")] == [4, 5, 8]
    assert [int(row["step"]) - 2**33 for row in table("ends")] == [3, 6]
    assert scalars(".", "eval/mean_reward") == [(2**33 + 5, 3)]
    assert np.load("evaluations.npz")["timesteps"].tolist() == [2**33 + 5]
    saved = sorted(path.name for path in Path("saved").iterdir())
    assert saved == [f"rl_model_{2**33 + later}_steps.zip" for later in (4, 7)]
    assert log.steps_with("train/progress") == [2**33 + 4, 2**33 + 8]
    assert log.column("train/progress") == [0.5, 0.5]
    assert samples(model)["observation"].ravel().tolist() == [1, 2, 0, 1]
