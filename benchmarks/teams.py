"""MAPPO and IPPO on simple_spread, between random and scripted play; and MAPPO's speed."""

import itertools
import time
from statistics import median

import numpy as np
from jobs import build, listing, run_all, run_parts, table

HOST, COMPILED = "mpe/simple_spread_v4", "jaxmarl/MPE_simple_spread_v3"
SEEDS = range(3)
_PUSHES = np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])


def scripted(observations):
    """The players share out the landmarks by the least total distance, and brake in time."""
    views = np.array([*observations.values()])
    towards = views[:, 4:10].reshape(3, 3, 2)
    distances = np.linalg.norm(towards, axis=-1)
    shares = min(itertools.permutations(range(3)), key=lambda each: distances[range(3), each].sum())
    rests = 0.4 * (views[:, None, :2] + 0.5 * _PUSHES)  # how far each push would let it glide
    misses = np.linalg.norm(towards[range(3), shares][:, None] - rests, axis=-1)
    return dict(zip(observations, misses.argmin(-1), strict=True))


def team_return(policy, episodes=500):
    """In the game itself, stepped as its own manual shows."""
    import mpe2  # noqa: F401 - it registers its games
    import pettingzoo

    game, total = pettingzoo.make("parallel", HOST), 0.0
    for episode in range(episodes):
        observations, _ = game.reset(seed=10_000 + episode)
        while game.agents:
            observations, rewards, *_ = game.step(policy(observations))
            total += sum(rewards.values())
    return total / episodes


def spread_score(name, seed, env=HOST, **flags):
    if name == "scripted":
        return team_return(scripted)
    if name == "random":
        random = np.random.default_rng(seed)
        return team_return(lambda seen: {player: random.integers(5) for player in seen})
    model, steps = build("mappo", env, seed, central_critic=name == "MAPPO", **flags)
    model.learn(steps)
    return team_return(lambda seen: model.predict(seen, deterministic=True)[0])


def spread(out):
    names, ends = ("MAPPO", "IPPO"), [("random", 0), ("scripted", 0)]
    found = run_all(spread_score, [*itertools.product(names, SEEDS), *ends], out)
    low, high = map(found.get, ends)
    rows = [("random", f"{low:.1f}", "0%"), ("scripted", f"{high:.1f}", "100%")]
    for name in names:
        scores = [found[name, seed] for seed in SEEDS]
        rows.append((name, listing(scores, 1), f"{(median(scores) - low) / (high - low):.0%}"))
    table("Policy | The team's return, each seed | Gap closed", rows)


# Speed, under the hyperparameters of JaxMARL's IPPO

ENVS, STEPS, EPOCHS, MINIBATCHES, RATE, UPDATES = 16, 128, 4, 4, 2.5e-4, 100
ROWS = 3 * ENVS * STEPS


def plain_ippo():
    """One compiled scan of updates, with no logging, as such loops are usually written."""
    import jax
    import jax.numpy as jnp
    import jaxmarl
    import optax

    game = jaxmarl.make(COMPILED.partition("/")[2])
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(RATE, eps=1e-5))

    def layers(key, *widths):
        shapes = zip(jax.random.split(key, 3), itertools.pairwise(widths), strict=True)
        return [(jax.nn.initializers.orthogonal()(k, s), jnp.zeros(s[1])) for k, s in shapes]

    def forwards(network, rows):
        for weights, bias in network[:-1]:
            rows = jnp.tanh(rows @ weights + bias)
        return rows @ network[-1][0] + network[-1][1]

    def judged(networks, seen):
        return jax.nn.log_softmax(forwards(networks[0], seen)), forwards(networks[1], seen)[:, 0]

    def joined(by_player):
        return jnp.concatenate([by_player[player] for player in game.agents])

    def loss(networks, seen, action, old, advantage, target):
        logits, value = judged(networks, seen)
        ratio = jnp.exp(jnp.take_along_axis(logits, action[:, None], 1)[:, 0] - old)
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
        entropy = -(jnp.exp(logits) * logits).sum(-1)
        return (0.5 * (value - target) ** 2 - gain - 0.01 * entropy).mean()

    def descend(learner, batch):
        change, moments = optimizer.update(jax.grad(loss)(learner[0], *batch), learner[1])
        return (optax.apply_updates(learner[0], change), moments), None

    def update(carried, key):
        learner, playing = carried

        def step(playing, key):
            seen, keys = joined(playing[0]), jax.random.split(key, ENVS + 1)
            logits, value = judged(learner[0], seen)
            action = jax.random.categorical(keys[0], logits)
            actions = dict(zip(game.agents, action.reshape(3, ENVS), strict=True))
            *playing, rewards, dones, _ = jax.vmap(game.step)(keys[1:], playing[1], actions)
            chance = jnp.take_along_axis(logits, action[:, None], 1)[:, 0]
            return tuple(playing), (seen, action, chance, value, joined(rewards), joined(dones))

        def backwards(later, row):
            (advantage, next_value), (value, reward, done) = later, row
            advantage = reward - value + 0.99 * (1 - done) * (next_value + 0.95 * advantage)
            return (advantage, value), advantage

        def epoch(learner, key):
            order = jax.random.permutation(key, ROWS).reshape(MINIBATCHES, -1)
            batches = [each.reshape(ROWS, *each.shape[2:])[order] for each in data]
            return jax.lax.scan(descend, learner, batches)

        keys = jax.random.split(key, STEPS + EPOCHS)
        playing, rows = jax.lax.scan(step, playing, keys[:STEPS])
        last = judged(learner[0], joined(playing[0]))[1]
        advantages = jax.lax.scan(backwards, (0 * last, last), rows[3:], reverse=True)[1]
        data = *rows[:3], advantages, advantages + rows[3]
        return (jax.lax.scan(epoch, learner, keys[STEPS:])[0], playing), None

    keys = jax.random.split(jax.random.PRNGKey(0), UPDATES)
    networks = layers(keys[0], 18, 64, 64, 5), layers(keys[1], 18, 64, 64, 1)
    start = (networks, optimizer.init(networks)), jax.vmap(game.reset)(keys[:ENVS])
    run = jax.jit(lambda start: jax.lax.scan(update, start, keys)[0])

    def rate():
        began = time.perf_counter()
        jax.block_until_ready(run(start))
        return UPDATES * ENVS * STEPS / (time.perf_counter() - began)

    return rate


def ours(central_critic):
    import rollwright as rw

    sizes = {"n_envs": ENVS, "n_steps": STEPS, "batch_size": ROWS // MINIBATCHES}
    settings = {"n_epochs": EPOCHS, "learning_rate": RATE, "ent_coef": 0.01, **sizes}
    model = rw.MAPPO("MlpPolicy", COMPILED, central_critic=central_critic, seed=0, **settings)
    times = {}

    class Clock(rw.sinks.Sink):
        def write(self, step, values):
            times[step] = time.perf_counter()

    def rate():
        """From a first row of the log, since each `learn` begins by tracing the game."""
        half = UPDATES * ENVS * STEPS
        model.learn(2 * half, sinks=[Clock()], log_every=half)
        return half / (times[2 * half] - times[half])

    return rate


def speed(out):
    runs = {"a plain IPPO loop": plain_ippo(), "IPPO": ours(False), "MAPPO": ours(True)}
    rates = {name: [] for name in runs}
    for _, (name, run) in itertools.product(range(4), runs.items()):
        rates[name].append(run())
    table("Loop | Steps a second, each round", [(n, listing(r[1:])) for n, r in rates.items()])


if __name__ == "__main__":
    run_parts((spread, speed), __doc__, "runs/benchmarks/teams")
