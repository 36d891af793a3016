"""How fast a case could go: its matrix products at the cores' peak, and its bare environment.

`limits.py CASE...` prints, as JSON, the peak and each case's operations and seconds for one step.
"""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from trial import CASES

NATURE_CNN = [20 * 20 * 256 * 32, 9 * 9 * 512 * 64, 7 * 7 * 576 * 64, 3136 * 512]
LSTM = [4 * 1024, 256 * 1024]


def dense(*widths):
    """The multiplications of each layer, for one row."""
    return [inputs * outputs for inputs, outputs in itertools.pairwise(widths)]


def trained(layers):
    """Forwards, then back to every weight, and to every input but the first layer's."""
    return 3 * sum(layers) - layers[0]


def on_policy(*networks, epochs=10):
    """Each network sees a row once to act or to value it, and is trained on it in each epoch."""
    return sum(sum(layers) + epochs * trained(layers) for layers in networks)


def ppo(inputs, outputs, epochs=10):
    return on_policy(dense(inputs, 64, 64, outputs), dense(inputs, 64, 64, 1), epochs=epochs)


def dqn(layers):
    """Act; and at every fourth step, 32 rows pass through the target and train the network."""
    return sum(layers) + 32 / 4 * (sum(layers) + trained(layers))


def actor_critic(widths, outputs, *, batch=256, climbed=2, delay=1, values=1):
    """Act; two critics learn from their targets; then the actor climbs some of them."""
    actor, critic = dense(3, *widths, outputs), dense(4, *widths, values)
    of_critics = sum(actor) + 2 * sum(critic) + 2 * trained(critic)
    return sum(actor) + batch * (of_critics + (trained(actor) + 2 * climbed * sum(critic)) / delay)


def crossq(actor_widths, critic_widths, batch=256):
    """Two critics learn from both observations; the actor climbs them at every third step."""
    actor, critic = dense(3, *actor_widths, 2), dense(4, *critic_widths, 1)
    of_critics = sum(actor) + 4 * trained(critic)
    return sum(actor) + batch * (of_critics + (trained(actor) + 4 * sum(critic)) / 3)


def trpo(actor, critic):
    """One gradient, 15 Fisher products of four passes each, and one try of the line search."""
    return on_policy(critic) + 2 * sum(actor) + trained(actor) + 15 * 4 * sum(actor)


MULTIPLICATIONS = {  # for each step of an environment
    "cartpole": ppo(4, 2),
    "cartpole-host": ppo(4, 2),
    "callback": ppo(4, 2),
    "small-ppo": ppo(3, 1, epochs=2),
    "small-sac": actor_critic((64, 64), 2, batch=100),
    "halfcheetah": ppo(17, 6),
    "lstm": on_policy([*LSTM, *dense(256, 64, 64, 2)], [*LSTM, *dense(256, 64, 64, 1)]),
    "dqn": dqn(dense(4, 64, 64, 2)),
    "dqn-host": dqn(dense(4, 64, 64, 2)),
    "sac": actor_critic((256, 256), 2),
    "td3": actor_critic((400, 300), 1, climbed=1, delay=2),
    "tqc": actor_critic((256, 256), 2, values=25),
    "small-tqc": actor_critic((64, 64), 2, batch=100, values=25),
    "crossq": crossq((256, 256), (1024, 1024)),
    "small-crossq": crossq((64, 64), (64, 64), batch=100),
    "qrdqn": dqn(dense(4, 64, 64, 2 * 200)),
    "trpo": trpo(dense(4, 64, 64, 2), dense(4, 64, 64, 1)),
    "ars": sum(dense(3, 64, 64, 1)),
    "ppo-pong": on_policy([*NATURE_CNN, 512 * 7], epochs=4),
    "dqn-pong": dqn([*NATURE_CNN, 512 * 6]),
    "selfplay": ppo(12, 6) + sum(dense(12, 64, 64, 6)),  # the opponent acts too
    "job": ppo(4, 2, epochs=5),
}


def peak_rate():
    """Floating-point operations a second in a loop of fused multiply-adds on every core."""
    from rollwright.kernels import build

    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "peak")
        build.compile_to(program, [Path(__file__).with_name("peak.cpp")], "-march=native")
        command = [program, str(psutil.cpu_count())]
        return max(float(subprocess.check_output(command)) for _ in range(10))


def seconds_of(work, least_seconds=0.5):
    """The shortest time of a call, after a first one."""
    work()
    times = []
    while sum(times) < least_seconds:
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def host_step(env_id):
    """Seconds for a step with random actions, resets included, under no wrapper."""
    import gymnasium

    env = gymnasium.make(env_id).unwrapped
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(200)]

    def steps():
        for action in actions:
            if env.step(action)[2]:
                env.reset()

    return seconds_of(steps) / len(actions)


def pong_step(n_envs):
    """The same in ale-py's own vector, which prepares the frames in C++, on every core."""
    from ale_py.vector_env import AtariVectorEnv

    envs = AtariVectorEnv("pong", n_envs)
    envs.reset(seed=0)
    actions = [envs.action_space.sample() for _ in range(50)]
    return seconds_of(lambda: [envs.step(each)[1] for each in actions]) / (len(actions) * n_envs)


def compiled_step(env, n_envs):
    """The same for a compiled environment, in a scan."""
    import jax

    from rollwright.envs.vmap import VmapEnv

    copies, shape = VmapEnv.of(env), (1000, n_envs)
    draws = [env.action_space.sample() for _ in range(np.prod(shape))]
    actions = jax.tree.map(lambda *each: np.reshape(each, shape + np.shape(each[0])), *draws)
    keys = jax.random.split(jax.random.key(0), shape)

    def step(episodes, row):
        result = copies.step(episodes, *row, False)
        return copies.renew(result, row[1]), None

    steps = jax.jit(lambda *rows: jax.lax.scan(step, copies.start(rows[1][0]), rows)[0])
    return seconds_of(lambda: jax.block_until_ready(steps(actions, keys))) / np.prod(shape)


def bare_step(case):
    import rollwright as rw

    if case.policy == "CnnPolicy":
        return pong_step(case.n_envs)
    agent = getattr(rw, case.agent)(case.policy, case.env, backend=case.backend)
    if agent.backend != "compiled":
        return host_step(case.env)
    env = agent.training_envs.env
    return compiled_step(env.joint if case.agent == "SelfPlay" else env, case.n_envs)


def main():
    from rollwright.kernels import library

    limits, steps = {"peak": peak_rate(), "path": library.describe()}, {}
    for name in sys.argv[1:]:
        case = CASES["cartpole" if name == "job" else name]
        environment = case.env, case.n_envs, case.backend
        if environment not in steps:
            steps[environment] = bare_step(case)
        limits[name] = {"work": 2 * MULTIPLICATIONS[name], "step": steps[environment]}
    print(json.dumps(limits))


if __name__ == "__main__":
    main()
