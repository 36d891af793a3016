"""Run by test_devices.py in a process with four CPU devices. It writes findings.json."""

import json
import math
import re
from pathlib import Path

import numpy as np

import rollwright as rw
from tests.instruments import program_text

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
findings = {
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
