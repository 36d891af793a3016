from pathlib import Path

import numpy as np
import pytest

import rollwright as rw
from rollwright.cli.main import main
from rollwright.regimes.reptile import Budget
from rollwright.storage import checkpoint
from rollwright.storage.trees import to_named
from tests.instruments import compiling, logged, same_bits

FAMILY, TASK = "rollwright/PointNavigation-v0", rw.envs.PointNavigation((1, 0))


def reptile(**changes):
    settings = {"inner_steps": 50, "learning_starts": 10, "buffer_size": 200, "batch_size": 16}
    settings |= {"policy_kwargs": {"net_arch": [16]}, "seed": 0, **changes}
    return rw.Reptile("MlpPolicy", FAMILY, **settings)


def test_theta_moves_towards_the_mean_of_the_adapted_parameters():
    model, adapted = reptile(meta_batch_size=2, meta_learning_rate=0.25), []
    start, restart = model.get_parameters(), model.restart

    def noting(policy):
        adapted.append(to_named(model.training_policy))
        restart(policy)

    model.restart = noting
    model.learn(100, rw.callbacks.StopAtStep(90))
    np.testing.assert_equal(model.get_parameters(), start)  # what users see is θ, not a task's φ
    assert len(model.replay_buffer) == 40  # the first task's rows are gone
    after = model.resume().get_parameters()
    for name in (name for name in start if "target" not in name):
        change = (adapted[1][name] + adapted[2][name]) / 2 - start[name]
        assert change.any()  # in every layer
        np.testing.assert_allclose(after[name], start[name] + 0.25 * change, atol=1e-6)
        np.testing.assert_equal(after[name.replace("networks.", "networks.target_")], after[name])


def test_each_task_is_new_with_its_own_warm_up_and_nothing_compiles_again():
    model = reptile(inner_episodes=2)
    model.learn(40)
    with compiling() as compiled:
        log = logged(model, 160, log_interval=1)
    assert "jit(advance)" not in compiled
    assert log.steps_with("meta/test_return") == [40, 80, 120, 160]
    assert np.diff(log.column("train/n_updates")).tolist() == [20, 10, 20, 10, 20, 10, 20]
    assert log.column("meta/rate") == [0.5, 0.375, 0.25, 0.125]
    assert len(set(log.column("meta/test_return"))) == 4


@pytest.mark.filterwarnings("error:The replay is empty")
@pytest.mark.parametrize("stop", [100, 173])
def test_resume_has_the_same_bits(stop):
    whole = reptile(meta_batch_size=3).learn(300)
    reptile(meta_batch_size=3).learn(300, rw.callbacks.StopAtStep(stop)).save("half", replay=True)
    assert same_bits(rw.load("half").resume(), whole)


def test_a_save_from_a_callback_at_a_tasks_end_resumes_with_its_meta_step():
    def save(scope, _):
        if scope["self"].num_timesteps == 50:
            scope["self"].save("half", replay=True)

    whole = reptile().learn(100, save)
    assert same_bits(rw.load("half").resume(), whole)
    assert same_bits(rw.load("half").resume(lambda *_: True), whole)


def test_a_budget_within_the_warm_up_is_learned_from_at_its_end():
    model = reptile(learning_starts=20)
    agent = model.adapt(TASK, steps=20)
    agent.save("adapted")
    assert checkpoint.read("adapted.zip").parts["learner"]["state.optimizers.critics.count"] == 20
    assert len(agent.replay_buffer) == 20
    assert not same_bits(reptile(learning_starts=20, inner_episodes=1).learn(40), model)


def test_a_run_shorter_than_one_task_moves_theta_as_a_task_of_its_length_would():
    short = reptile().learn(30)
    assert short.tasks_done == 1
    assert same_bits(short, reptile(inner_steps=30).learn(30))
    assert not same_bits(short, reptile())


def test_a_budget_of_episodes_ends_even_if_they_do_not():
    assert [Budget(None, 2).due_in(steps, 0, 1) for steps in (199_999, 200_000)] == [1, 0]


def test_the_inner_loop_starts_from_given_parameters_and_leaves_theta_alone():
    model = reptile()
    theta = model.get_parameters()
    halved = {name: array / (1 if "target" in name else 2) for name, array in theta.items()}
    start = model.adapt(TASK, steps=0, parameters=halved).get_parameters()
    assert all((start[name] == theta[name] / 2).all() for name in theta)  # targets are synchronised

    result = model.inner_loop(TASK, halved, episodes=3)
    agent = model.adapt(TASK, steps=999, episodes=3, parameters=halved)
    assert type(agent) is rw.TD3
    np.testing.assert_equal(result.parameters, agent.get_parameters())
    assert (len(result.train), len(result.test)) == (60, 20)
    assert result.test_return == pytest.approx(result.test.transitions().reward.sum(), 1e-5)
    assert len(model.inner_loop(TASK).train) == 50
    np.testing.assert_equal(model.get_parameters(), theta)


def test_the_command_line_takes_another_learner():
    flags = "--learner risk_sac --steps 60 --inner-steps 30 --learning-starts 10 --batch-size 8"
    flags += " --buffer-size 99 --support-dim 11 --eval-episodes 1 --out run"
    main(["train", "reptile", FAMILY, "--policy-kwargs", "{net_arch: []}", *flags.split()])
    Path("run/model.zip").unlink()
    main(["resume", "run"])
    model = rw.load("run/model.zip")
    assert model.tasks_done == 2
    assert type(model.adapt(TASK, steps=0)) is rw.RiskSAC


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learner": "awac"}, "AWAC cannot learn from demonstrations"),
        ({"inner_steps": 10}, "above learning_starts"),
    ],
)
def test_what_makes_no_sense_is_refused(settings, message):
    with pytest.raises(rw.RollwrightError, match=message):
        reptile(**settings)
