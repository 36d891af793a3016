"""Run by test_devices.py in a process with four CPU devices. It writes findings.json."""

import json
import math
import re
from pathlib import Path

import jax
import numpy as np

import rollwright as rw
from rollwright.compilation.devices import find_device
from rollwright.experiments import trained
from rollwright.experiments.config import Config
from rollwright.experiments.run_folder import RunFolder
from rollwright.experiments.sweeps import worker
from rollwright.experiments.sweeps.processes import Batch
from tests.instruments import program_text, small

N_ENVS, N_STEPS, BATCH, WIDTH, STEPS = 8, 9, 48, 7, 216  # sizes that tell arrays apart


def agent(n_devices, backend="auto"):
    return rw.PPO(
        "MlpPolicy",
        "CartPole-v1",
        n_envs=N_ENVS,
        n_steps=N_STEPS,
        batch_size=BATCH,
        n_epochs=2,
        learning_rate="lin_0.01",
        normalize=True,
        policy_kwargs={"net_arch": [WIDTH]},
        seed=0,
        backend=backend,
        n_devices=n_devices,
    )


def distance(first, second, ending=""):
    ours, theirs = first.get_parameters(), second.get_parameters()
    return max(
        float(np.abs(ours[name] - theirs[name]).max()) for name in ours if name.endswith(ending)
    )


single = agent(1).learn(STEPS)
with program_text("_advance") as programs:
    shared = agent(4).learn(STEPS)
agent(4).learn(STEPS, rw.callbacks.StopAtStep(104)).save("stopped.zip")
rollout = shared._engine.driver._collector.rollout.observation
hidden = re.findall(r"f32\[([\d,]+)\]\S* tanh\(", programs[0])


def elsewhere():
    """The devices that hold any array, once an agent on the third has trained and played."""
    held = {id(array) for array in jax.live_arrays()}
    seen = set()

    def note(*_):
        new = (each for each in jax.live_arrays() if id(each) not in held and each.size > 2)
        seen.update(device.id for array in new for device in array.devices())

    model = small("DQN", "CartPole-v1", device="cpu:2").learn(24)
    rw.evaluate_policy(model, rw.make_vec_env("CartPole-v1", 4), 2, callback=note)
    model.save_replay_buffer("replay.zip")
    model.replay_buffer = rw.replay.Buffer.load("replay.zip")
    return sorted(seen), len(model.learn(8).replay_buffer)


def resumed_on():
    settings = {"n_steps": N_STEPS, "batch_size": BATCH, "n_epochs": 2, "device": "cpu:3"}
    run = rw.train("ppo", "CartPole-v1", out="run", steps=72, eval_episodes=1, **settings)
    return trained.newest_checkpoint(RunFolder(run.path), run._config).device.id


def workers_devices(device):
    config = Config.resolve("ppo", "CartPole-v1", {"device": device})
    for seat in range(5):
        with jax.default_device(worker._device_for(Batch([], 1, False, seat, ""), config)):
            yield find_device(device).id


findings = {
    "elsewhere": elsewhere(),
    "resumed on": resumed_on(),
    "workers": [[*workers_devices(name)] for name in ("auto", "cpu", "cpu:1")],
    "moved": distance(single, agent(1), "weight"),
    "shared": distance(single, shared),
    "same episodes": list(single.ep_info_buffer) == list(shared.ep_info_buffer),
    "resumed": distance(shared, rw.load("stopped.zip").resume()),
    "resumed on one": distance(single, rw.load("stopped.zip", n_devices=1).resume()),
    "host": distance(agent(1, "gymnasium").learn(STEPS), agent(4, "gymnasium").learn(STEPS)),
    "rollout shards": [[each.device.id, *each.data.shape] for each in rollout.addressable_shards],
    "hidden rows": sorted({math.prod(map(int, shape.split(","))) / WIDTH for shape in hidden}),
    "sums across devices": "all-reduce" in programs[0],
}
Path("findings.json").write_text(json.dumps(findings))
