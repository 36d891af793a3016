"""One task of each compiled suite under its preset, and what each adapter costs."""

import time
from statistics import median

from jobs import build, listing, run_all, run_parts, table

TASKS = {
    "brax/inverted_pendulum": "ppo",
    "playground/CartpoleBalance": "ppo",
    "jumanji/Snake-v1": "ppo",
    "craftax/Craftax-Classic-Symbolic-v1": "ppo",
    "pgx/connect_four": "selfplay",
    "jaxmarl/MPE_simple_spread_v3": "mappo",
}


def score(suite, seed, **flags):
    """Steps, minutes of one core, and the returns of the trained and the untrained policy."""
    import rollwright as rw

    began, task = time.process_time(), next(name for name in TASKS if name.startswith(suite))
    model, steps = build(TASKS[task], task, seed, **flags)
    minutes = model.learn(steps) and (time.process_time() - began) / 60
    stage = model.evaluation_env(None, {}, None).env if TASKS[task] != "ppo" else task
    trained, random = (
        rw.evaluate(policy, stage, 100, n_envs=100, seed=10_000, deterministic=False).mean
        for policy in (model, "random")
    )
    return steps, minutes, trained, random


def scores(out):
    found = run_all(score, [(task.partition("/")[0], 0) for task in TASKS], out)
    rows = [
        (task, f"{steps:,}", *(f"{each:.1f}" for each in rest))
        for task, (steps, *rest) in zip(TASKS, found.values(), strict=True)
    ]
    table("Task | Steps | Minutes | Return | Random play", rows)


def steppers(task):
    """Functions of a state and a key: the suite's own step that never resets, and our adapter's.

    Each gives the next state, and all that an agent would read.
    """
    import jax
    import jax.numpy as jnp

    from rollwright.envs.suites import catalogue

    ours, raw = catalogue.make(task), jax.random.key_data
    env, players = ours.env, getattr(ours, "players", ())

    def draw(key):
        if task.startswith(("brax", "playground")):
            return jax.random.uniform(key, (1,), minval=-1)
        return jax.random.randint(key, (len(players),) if players else (), 0, 4)

    def bare(state, key):
        match task.partition("/")[0]:
            case "brax" | "playground":
                state = env.step(state, draw(key))
                return state, (state.obs, state.reward, state.done)
            case "jumanji":
                state, step = env.step(state, draw(key))
                return state, (step.observation, step.reward, step.step_type)
            case "craftax":
                seen, state, *rest, _ = env.step_env(raw(key), state, draw(key), ours.params)
                return state, (seen, rest)
            case "pgx":
                state = env.step(state, draw(key)[0], raw(key))
                return state, (state.observation, state.rewards, state.legal_action_mask)
        actions = dict(zip(players, draw(key), strict=True))
        seen, state, *rest, _ = env.step_env(raw(key), state, actions)
        return state, (seen, rest)

    def adapted(state, key):
        state, *rest, _ = ours.advance(state, tuple(draw(key)) if players else draw(key), key)
        whose = [(player,) for player in players] or [()]
        views = [(ours.observe(state, *one), ours.legal_actions(state, *one)) for one in whose]
        return state, (views, rest)

    def bare_start(key):
        if task.startswith("pgx"):
            return env.init(raw(key))
        return state[0] if isinstance(state := ours.initial(key), tuple) else state

    def compiled(start, step):
        keys = jax.random.split(jax.random.key(0), (64, 64))
        first = jax.tree.map(jnp.asarray, jax.jit(jax.vmap(start))(keys[0]))
        run = jax.jit(lambda states: jax.lax.scan(jax.vmap(step), states, keys))
        return lambda: jax.block_until_ready(run(first))

    return compiled(bare_start, bare), compiled(ours.initial, adapted)


def cost(task):
    """Microseconds for a bare step, and the adapter's time over that, in each of 15 rounds."""
    from limits import seconds_of

    runs = steppers(task)
    rounds = [[seconds_of(run, 0.3) for run in runs] for _ in range(15)]
    return median(bare for bare, _ in rounds) / 64**2 * 1e6, [ours / bare for bare, ours in rounds]


def costs(out):
    rows = [(task, *cost(task)) for task in TASKS]
    rows = [(task, f"{step:.2f}", f"{median(r):.2f}× ({listing(r, 2)})") for task, step, r in rows]
    table("Task | µs a bare step | Through the adapter", rows)


if __name__ == "__main__":
    run_parts((scores, costs), __doc__, "runs/benchmarks/suites")
