"""One small, real use of each extra. `installs.py` runs them in bare environments.

Usage: python uses.py EXTRA...   It prints, as JSON, each extra's refusal, or null if it worked.
"""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

import rollwright as rw

RUN = "runs/ppo-CartPole-v1-1"  # what the main job left


def command(line):
    program = Path(sys.executable).with_name("rollwright")
    done = subprocess.run([program, *line.split()], capture_output=True, text=True, check=False)
    if done.returncode == 2:
        raise rw.RollwrightError(done.stderr.strip())
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def play(env, shape, **options):
    seen = rw.collect("random", env, steps=8, seed=0, **options).observations
    assert seen.shape == (8, *shape), seen.shape
    assert (seen[0] != seen[-1]).any()


def use_mujoco():
    play("Hopper-v5", (11,))


def use_box2d():
    play("LunarLander-v3", (8,))


def use_atari():
    play("ALE/Pong-v5", (4, 84, 84))


def use_dm_control():
    play("dm_control/cartpole-swingup-v0", (5,))


def use_envpool():
    play("CartPole-v1", (4,), backend="envpool")


def use_gymnax():
    import gymnax

    play(gymnax.make("CartPole-v1"), (4,))


def use_brax():
    play("brax/inverted_pendulum", (4,))


def use_playground():
    play("playground/CartpoleBalance", (5,))


def use_jumanji():
    assert rw.evaluate("random", "jumanji/Game2048-v1", 2).mean > 100


def use_craftax():
    play("craftax/Craftax-Classic-Symbolic-v1", (1345,))


def use_pgx():
    assert len(rw.SelfPlay("MlpPolicy", "pgx/tic_tac_toe", seed=0).play("random", 2).scores) == 2


def use_jaxmarl():
    assert rw.evaluate(rw.MAPPO("MlpPolicy", "jaxmarl/MPE_simple_spread_v3"), episodes=2).mean < 0


def use_pettingzoo():
    assert rw.evaluate(rw.MAPPO("MlpPolicy", "mpe/simple_spread_v4"), episodes=2).mean < 0
    match = rw.SelfPlay("MlpPolicy", "classic/rps-v2", env_kwargs={"max_cycles": 3}, seed=0)
    assert len(match.play("random", 2).scores) == 2


def use_minari():
    agent = rw.AWAC("MlpPolicy", "Pendulum-v1", demonstrations="pendulum/tiny-v0", buffer_size=99)
    assert len(agent.replay_buffer) == 20


def use_skills():
    chain = rw.skills.Chain("rollwright/ObjectPushing-v0", max_frames=10_000, seed=0)
    lesson = {"learner": "cmaes", "rollout_frames": [10]}
    chain.learn_edge("Action", "Gripper", 500, lesson=lesson)
    assert chain.frames_used > 500


def use_sweeps():
    search = {"trials": 1, "space": {"gamma": {"low": 0.9, "high": 0.99}}}
    sweep = {"algorithms": "ppo", "environments": "CartPole-v1", "steps": 512, "search": search}
    Path("search.yaml").write_text(json.dumps(sweep))
    command("sweep search.yaml --dry-run")

    import distributed

    with distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    ) as cluster:
        command(f"sweep search.yaml --scheduler {cluster.scheduler_address}")
    assert list(Path("runs/search").rglob("best.yaml"))


def use_onnx():
    assert "none of the choices differ" in command(f"export {RUN}")


def use_sb3():
    theirs = np.load("sb3.npz")
    ours, _ = rw.load("sb3.zip").predict(theirs["observations"], deterministic=True)
    np.testing.assert_allclose(ours, theirs["actions"], atol=1e-4)


def use_video():
    command(f"record {RUN} --out video.mp4 --max-steps 5")
    assert Path("video.mp4").read_bytes()[4:8] == b"ftyp"


def refusal(extra):
    try:
        with contextlib.redirect_stdout(sys.stderr):
            globals()[f"use_{extra.replace('-', '_')}"]()
    except rw.RollwrightError as error:
        return str(error)
    return None


if __name__ == "__main__":
    print(json.dumps({extra: refusal(extra) for extra in sys.argv[1:]}))
