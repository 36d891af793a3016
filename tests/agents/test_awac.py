import csv
import signal
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
from scipy.special import softmax

import rollwright as rw
from rollwright.cli.main import main
from tests.instruments import Rows, logged, same_bits, small, stepped

FIELDS = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")


@pytest.fixture(scope="module")
def data():
    """Pendulum under a constant torque of 1.5, out of 2."""
    played = rw.collect(lambda _: [1.5], "Pendulum-v1", steps=250, seed=0)
    return {name: getattr(played, name) for name in FIELDS}


def awac(demonstrations, **changes):
    settings = {"buffer_size": 1000, "cloning_steps": 150, "offline_steps": 250, **changes}
    settings = {"learning_starts": 0, "learning_rate": 0.01, **settings}
    return small("AWAC", "Pendulum-v1", demonstrations=demonstrations, **settings)


def test_cloning_and_offline_learning_run_once_and_no_action_is_random(data, capsys):
    model = awac(data)
    log = logged(model, 0, progress_bar=True)
    assert log.column("time/pretraining_steps") == [100, 150, 250, 350, 400]
    assert [len(log.column(k)) for k in ("cloning/actor_loss", "offline/critic_loss")] == [2, 3]
    assert "cloning 150/150" in capsys.readouterr().out
    assert (model.num_timesteps, len(model.replay_buffer)) == (0, 250)  # the filled rows only
    actions, _ = model.predict(data["observations"], deterministic=True)
    assert np.median(actions) == pytest.approx(1.5, abs=0.2)  # in the environment's units

    model.save("agent", replay=True)
    for each in (model, rw.load("agent")):
        log = logged(each, 20)
        assert log.column("train/n_updates") == [420]
        assert not log.column("time/pretraining_steps")
        assert each.replay_buffer.transitions().action[250:].min() > 0.5


def test_the_losses_are_the_papers(data):
    model = awac(data)
    batch, networks = model.replay_buffer.sample(16), model.networks
    batch = batch._replace(action=np.linspace(-2, 2, 16, dtype=np.float32)[:, None])
    policy, unit = networks.actor(batch.observation), batch.action / 2
    log_prob = np.array(policy.log_prob(unit))
    assert np.isfinite(log_prob).all()  # at the bounds too
    cloning = stepped(model, batch, "clone").metrics["actor_loss"]
    assert cloning == pytest.approx(-log_prob.mean(), 1e-4)
    taken, own = (networks.q(batch.observation, a).min(0) for a in (unit, policy.mode()))
    weights = 16 * softmax(np.array(taken - own) / 0.05)
    metrics = stepped(
        model, batch._replace(discount=0 * batch.discount), learning_rate=0, awac_lambda=0.05
    ).metrics
    assert metrics["actor_loss"] == pytest.approx(-(weights * log_prob).mean(), 1e-3)
    errors = networks.q(batch.observation, unit) - batch.reward
    assert metrics["critic_loss"] == pytest.approx(float((errors**2).mean(1).sum()), 1e-4)


class InterruptAt(Rows):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def write(self, step, values):
        if values.get("time/pretraining_steps") == self.steps:
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("steps", [100, 350])
def test_a_phase_resumes_with_the_same_bits(data, steps):
    whole, broken = awac(data).learn(30), awac(data)
    saving = rw.callbacks.CheckpointCallback(every=10**6, save_path=".")
    with pytest.raises(KeyboardInterrupt):
        broken.learn(30, saving, sinks=[InterruptAt(steps)])
    assert same_bits(rw.load("rl_model_0_steps").resume(), whole)
    broken.save("bare")
    with pytest.raises(rw.RollwrightError, match=r"replay is empty.*demonstrations=\.\.\."):
        rw.load("bare").resume()
    assert same_bits(rw.load("bare", demonstrations=data).resume(), whole)


def test_going_online_asks_for_the_demonstrations_though_the_file_names_them(data):
    np.savez("data.npz", **data)
    awac("data.npz").learn(0).save("bare")
    rw.load("bare").save("bare", replay=True)
    with pytest.raises(rw.RollwrightError, match=r"Pass demonstrations='data\.npz' to load"):
        rw.load("bare").learn(5)
    model = rw.load("bare", demonstrations="data.npz")
    assert logged(model, 5).column("train/n_updates") == [405]
    assert len(model.replay_buffer) == 255


def test_the_normaliser_takes_the_demonstrations_in(data):
    mean = awac(data, normalize=True).get_parameters()["normalizer.observations.0.mean"]
    np.testing.assert_allclose(mean, data["observations"].mean(0), 1e-4)


@pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:.*eval_env")
def test_every_source_gives_the_same_rows(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))
    with minari.DataCollector(gym.make("Pendulum-v1", max_episode_steps=20)) as env:
        played = rw.collect("random", env, episodes=3, seed=0)
        dataset = env.create_dataset("pendulum/mine-v0")
    fields = {name: getattr(played, name) for name in FIELDS}
    np.savez("data.npz", **fields)
    d4rl = dict(zip((*FIELDS[:4], "terminals", "timeouts"), fields.values(), strict=True))
    buffer = awac(played).replay_buffer
    buffer.save("replay")
    assert buffer.transitions().truncated.nonzero()[0].tolist() == [19, 39, 59]
    sources = (fields, d4rl, Path("data.npz"), "replay.zip", "replay", buffer, dataset)
    for source in (*sources, "pendulum/mine-v0", Path.cwd() / "pendulum/mine-v0"):
        np.testing.assert_equal(awac(source).replay_buffer.transitions(), buffer.transitions())


def spoilt(array, row, value):
    rows = array.tolist()
    rows[row] = value
    return rows


@pytest.mark.parametrize(
    ("field", "spoil", "message"),
    [
        ("rewards", lambda rows: rows[:0], "rewards is empty"),
        ("rewards", lambda rows: spoilt(rows, 7, np.nan), "rewards, row 7.*NaN"),
        ("observations", lambda rows: spoilt(rows, 3, [1, 2]), "observations, row 3.*shape"),
        ("next_observations", lambda rows: spoilt(rows, 9, [0, np.inf, 0]), "next_obs.*row 9"),
        ("actions", lambda rows: rows[:-1], r"actions.*\(249, 1\)"),
        ("actions", lambda rows: spoilt(rows, 5, [2.5]), "actions, row 5.*outside"),
    ],
)
def test_bad_data_is_refused_by_field_and_row(data, field, spoil, message):
    with pytest.raises(rw.RollwrightError, match=message):
        awac(data | {field: spoil(data[field])})


def test_bad_sources_are_refused(data, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))
    np.savez("pickled.npz", **data | {"actions": np.array([[1], [1, 2]], object)})
    Path("text.npz").write_text("rewards")
    empty = awac(data).replay_buffer.fresh()
    for source, settings, message in [
        (None, {}, "needs demonstrations"),
        (empty, {}, "no transitions"),
        ("pickled.npz", {}, "actions is ragged or holds Python objects"),
        ("text.npz", {}, "not a usable .npz"),
        ("absent.npz", {}, "no file"),
        ("absent/data-v0", {}, "minari download absent/data-v0"),
        (data, {"buffer_size": 100}, "250 transitions, but buffer_size is 100"),
        (data, {"record_info": "cost"}, "'cost', which the data lacks"),
    ]:
        with pytest.raises(rw.RollwrightError, match=message):
            awac(source, **settings)


def test_the_command_line_trains_offline_and_resumes_without_repeating_a_row(data, capsys):
    np.savez("data.npz", **data)
    flags = "--steps 0 --cloning-steps 150 --offline-steps 250 --buffer-size 1000 --batch-size 16"
    flags += (
        " --preset none --eval-every 1000 --eval-episodes 1 --demonstrations data.npz --out run"
    )
    main(["train", "awac", "Pendulum-v1", "--policy-kwargs", "{net_arch: [16]}", *flags.split()])
    Path("run/model.zip").unlink()
    main(["resume", "run"])
    with Path("run/progress.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["time/pretraining_steps"] for row in rows if row["eval/mean_reward"]] == [
        "150",
        "400",
    ]
    main(["evaluate", "run", "--episodes", "2", "--cvar", "0.5", "--plot", "returns.png"])
    assert "CVaR at 0.5" in capsys.readouterr().out
    assert Path("returns.png").stat().st_size > 1000
