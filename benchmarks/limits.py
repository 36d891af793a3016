"""How fast a case could go: its update's matrix products, and the bare environment's steps."""

import itertools
import time

import numpy as np

NATURE_CNN = [20 * 20 * 256 * 32, 9 * 9 * 512 * 64, 7 * 7 * 576 * 64, 3136 * 512]
LSTM = [4 * 1024, 256 * 1024]


def dense(*widths):
    """The multiplications of each layer, for one row."""
    return [inputs * outputs for inputs, outputs in itertools.pairwise(widths)]


def trained(layers):
    """Forwards, then back to every weight, and to every input but the first layer's."""
    return 3 * sum(layers) - layers[0]


def ppo(inputs, outputs):
    return 10 * (trained(dense(inputs, 64, 64, outputs)) + trained(dense(inputs, 64, 64, 1)))


def dqn(layers):
    return 32 / 4 * (sum(layers) + trained(layers))


def actor_critic(widths, outputs, *, climbed, delay):
    """Two critics learn from their targets; then the actor climbs some of them."""
    actor, critic = dense(3, *widths, outputs), dense(4, *widths, 1)
    of_critics = sum(actor) + 2 * sum(critic) + 2 * trained(critic)
    return 256 * (of_critics + (trained(actor) + 2 * climbed * sum(critic)) / delay)


MULTIPLICATIONS = {  # for each step of an environment
    "cartpole": ppo(4, 2),
    "halfcheetah": ppo(17, 6),
    "lstm": 10 * sum(trained([*LSTM, *dense(256, 64, 64, outputs)]) for outputs in (2, 1)),
    "dqn": dqn(dense(4, 64, 64, 2)),
    "sac": actor_critic((256, 256), 2, climbed=2, delay=1),
    "td3": actor_critic((400, 300), 1, climbed=1, delay=2),
    "ppo-pong": 4 * trained([*NATURE_CNN, 512 * 7]),
    "dqn-pong": dqn([*NATURE_CNN, 512 * 6]),
    "selfplay": ppo(12, 6),
}


def seconds_of(work, least_seconds=1.0):
    """The mean time of a call, after a first one."""
    work()
    began, calls = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < least_seconds:
        work()
        calls += 1
    return seconds / calls


def matrix_rate():
    """Floating-point operations a second in a large product, on every core."""
    import jax

    matrix, product = jax.device_put(np.ones((1024, 1024), np.float32)), jax.jit(jax.numpy.matmul)
    return 2 * 1024**3 / seconds_of(lambda: product(matrix, matrix).block_until_ready())


def host_step(env_id):
    """Seconds for a step with random actions, resets included."""
    from rollwright.envs import registry

    env = registry.make(registry.find_spec(env_id))
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(200)]

    def steps():
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()

    return seconds_of(steps) / len(actions)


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


def limit(name, case, *, on_host):
    """The matrix rate; and for one step, its update's operations and its environment's seconds."""
    import rollwright as rw

    agent = getattr(rw, case.agent)(case.policy, case.env, n_envs=case.n_envs, **case.settings)
    if on_host or agent.backend != "compiled":
        stepping = host_step(case.env)
    else:
        env = agent.training_envs.env
        stepping = compiled_step(env.joint if case.agent == "SelfPlay" else env, case.n_envs)
    return {"rate": matrix_rate(), "work": 2 * MULTIPLICATIONS[name], "step": stepping}
