"""What users of SB3 and RL Zoo type is taken, or answered with what to type."""

from pathlib import Path

import pytest

import rollwright as rw
from rollwright.experiments import launching, runs
from tests.experiments.test_own_code import PPO, refusal, run


class Slow(rw.learners.PPO):
    lr: float = 0.5


@pytest.fixture
def asked(monkeypatch):
    """The config that a `train` command comes to."""

    def config_of(arguments):
        started = []
        monkeypatch.setattr(launching, "start", lambda config, *_, **__: started.append(config))
        run(f"train {arguments}")
        return started[0].described()

    return config_of


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-n 500 --lr 0.01 --num-envs 2", "--steps 500 --learning-rate 0.01 --n-envs 2"),
        ("--normalize -n=500 -tb logs", "--steps 500 --normalize --tensorboard-log logs"),
        ("--total_timesteps 5e2 --n-eval-episodes 2", "--steps 500 --eval-episodes 2"),
        ("--eval-freq -1 --save-freq -1", "--eval-every 0 --checkpoint-every 0"),
        ("--eval-freq 0 --save-freq 9", "--eval-every 0 --checkpoint-every 9"),
        ("-n -1 --log-interval -1 -P --save-replay-buffer -i ''", ""),
        ("--vec-env subproc", "--backend subprocess"),
        ("--env-kwargs a:True b:\"'x y'\" c:[1,2]", "--env-kwargs '{a: true, b: x y, c: [1, 2]}'"),
        (
            "-params gamma:0.5 learning_rate:\"'lin_0.1'\" n_timesteps:7 frame_stack:2",
            "--gamma 0.5 --learning-rate lin_0.1 --steps 7 --env-kwargs '{frame_stack: 2}'",
        ),
        (
            "--hyperparams 'policy_kwargs:dict(net_arch=[8], activation_fn=nn.ELU)'",
            "--policy-kwargs '{net_arch: [8], activation_fn: elu}'",
        ),
        ("--policy-kwargs 'dict(net_arch=[8, 8])'", "--policy-kwargs '{net_arch: [8, 8]}'"),
    ],
)
def test_zoos_flags_give_the_same_run_as_ours(theirs, ours, asked):
    assert asked(f"{theirs} --env CartPole-v1 --algo ppo") == asked(f"ppo CartPole-v1 {ours}")


def test_either_of_algo_and_env_may_be_a_flag(asked):
    usual = asked("a2c CartPole-v1")
    assert asked("a2c --env=CartPole-v1") == asked("CartPole-v1 --algo a2c") == usual


def test_an_id_with_no_version_is_the_latest_with_its_preset(asked):
    assert asked("ppo CartPole") == asked("ppo CartPole-v1")


def test_seed_minus_one_is_any_seed(asked):
    assert len({asked("ppo CartPole-v1 --seed -1")["seed"] for _ in range(3)}) > 1


def test_hyperparams_change_a_row_before_it_is_read(asked):
    Path("td3.yml").write_text("Pendulum-v1: {n_timesteps: 9, noise_type: normal, noise_std: 0.1}")
    config = asked("td3 Pendulum-v1 -conf td3.yml -params noise_std:0.3")
    assert (config["steps"], config["action_noise"]["sigma"]) == (9, 0.3)


def test_a_learners_own_name_is_left_alone(asked):
    config = asked(f"{__name__}:Slow CartPole-v1 --preset none --lr 0.25")
    assert (config["lr"], config["learning_rate"]) == (0.25, 3e-4)


def test_runs_are_numbered_in_the_log_folder_and_may_skip_checkpoints(monkeypatch, capsys):
    monkeypatch.setattr(runs, "plot_curve", lambda *_: None)
    run(f"train ppo CartPole-v1 {PPO} -n 128 -f logs --save-freq -1")
    folder = Path("logs/ppo-CartPole-v1-1")
    assert [each.name for each in folder.glob("checkpoints/*")] == ["model_0_steps.zip"]
    assert "use resume --steps" in refusal(f"resume {folder} --code '{{steps: 5}}'", capsys)
    assert "no code for trust" in refusal(f"resume {folder} --code '{{trust: 1}}'", capsys)
    said = refusal(f"evaluate {folder}/model.zip --code '{{with_replay: 1}}'", capsys)
    assert "--code is for code" in said


@pytest.mark.parametrize(
    ("command", "hint"),
    [
        ("train ppo CartPole-v1 -n 5 --steps 6", "Two flags give steps"),
        ("train ppo CartPole-v1 --lr 1 -params learning_rate:2", "--hyperparams give learning_r"),
        ("train ppo CartPole-v1 -params gamma=0.9", "takes pairs such as gamma:0.9"),
        ("train ppo CartPole-v1 -params \"gamma:open('made','w')\"", "is code"),
        ("train ppo CartPole-v1 -params lr:0.1", "Did you mean 'learning_rate'?"),
        ("train ppo CartPole-v1 -f logs --out run", "Give one of --out"),
        ("train ppo CartPole-v1 -optimize --n-trials 9", "`rollwright sweep`"),
        ("train ppo CartPole-v1 --track -tags a b", "rw.sinks.WeightsAndBiases"),
        ("train ppo CartPole-v1 --n-eval-envs 2", "chooses how many copies"),
        ("train ppo CartPole-v1 --vec-env threads", "Choose from: dummy, subproc"),
        ("train ppo CartPole-v1 -conf ppo.py", "ppo.py is code"),
        ("train ppo CartPole-v1 --env-wrapper a.b.Flat", "as in a.b:Flat"),
        ("train ppo Grid-v0 --gym-packages no_such_package", "there is no module no_such_package"),
        ("train --env CartPole-v1", "rollwright train ppo CartPole-v1"),
        ("train --algo --env CartPole-v1", "--algo needs a value"),
        ("train ppo_mask CartPole-v1", "Use ppo, which obeys action masks"),
        ("train her CartPole-v1", "--replay hindsight"),
        ("--algo ppo --env CartPole-v1", "rollwright train --algo"),
        ("enjoy --algo ppo", "Use evaluate for scores, or record"),
        ("evaluate --algo ppo --env CartPole-v1", "rollwright evaluate runs/"),
        ("evaluate run --load-best", "Use --best"),
        ("record run -n 100", "Use --max-steps"),
        ("resume run -n 100", "Use --steps"),
    ],
)
def test_the_rest_get_the_right_hint(command, hint, capsys):
    assert hint in refusal(command, capsys)
    assert not any(Path().iterdir())
