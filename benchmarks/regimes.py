"""The presets of RARL, RL² and Reptile, each beside what it should beat."""

from statistics import mean

import numpy as np
from jobs import build, listing, run_all, run_parts, table

SEEDS = {"CartPole-v1": 5, "Pendulum-v1": 5, "Hopper-v5": 3}
TRIALS, GOALS, NAVIGATION = 10_000, range(20), "rollwright/PointNavigation-v0"


def robustness_of(env, agent, seed):
    """Plain PPO has the protagonist's settings, and as many steps as both players together."""
    import rollwright as rw

    rarl, steps = build("rarl", env, seed, undisturbed_share=0.5 if "half" in agent else 0)
    alone = {"disturbance": None, "adversary_kwargs": {}, "protagonist_updates": 1}
    plain, together = (
        build("rarl", env, seed, **alone)[0],
        steps + steps // rarl.protagonist_updates,
    )
    model = plain.learn(together) if agent == "PPO" else rarl.learn(steps)
    found = rw.robustness(model, disturbance=rarl.disturbance, seed=seed)
    return found.nominal, found.mean, found.learned_attack, found.constant_attack


def rarl(out):
    cases = [(env, agent) for env in SEEDS for agent in ("PPO", "RARL")]
    cases.insert(4, ("Pendulum-v1", "RARL, half undisturbed"))
    jobs = [(env, agent, seed) for env, agent in cases for seed in range(SEEDS[env])]
    found, rows = run_all(robustness_of, jobs, out), []
    for case in cases:
        columns = zip(*(found[job] for job in jobs if job[:2] == case), strict=True)
        rows.append((*case, *(f"{mean(each):,.0f} ({listing(each)})" for each in columns)))
    table("Task | Agent | Nominal | Over the sweep | Learned attack | Constant push", rows)


def summary(returns):
    return f"{returns.mean():.2f} ± {returns.std() / len(returns) ** 0.5:.2f}"


def thompson(pulls):
    random, trial = np.random.default_rng(0), np.arange(TRIALS)
    chances, counts = random.random((TRIALS, 5)), np.ones((2, TRIALS, 5))
    for _ in range(pulls):
        arms = random.beta(counts[1], counts[0]).argmax(1)
        counts[(random.random(TRIALS) < chances[trial, arms]).astype(int), trial, arms] += 1
    return (counts[1] - 1).sum(1)


def bandit(pulls, seed):
    import rollwright as rw

    preset = "bandit-100" if pulls == 100 else None
    model, steps = build("rl2", "rollwright/Bandit-v0", seed, preset)
    returns = rw.evaluate(model.learn(steps), episodes=TRIALS, n_envs=2000).returns
    return f"{steps:,}", summary(returns), summary(thompson(pulls))


def rl2(out):
    found = run_all(bandit, [(100, 0), (100, 1), (100, 2), (10, 0), (10, 1), (10, 2)], out)
    rows = [(*job, *found[job]) for job in sorted(found)]
    table("Pulls | Seed | Steps | RL² | Thompson sampling", rows)


def adaptation(start, steps):
    """The return on each held-out goal before and after adapting. Schedules span the adaptation."""
    import jax

    import rollwright as rw

    model, meta_steps = build("reptile", NAVIGATION, 0)
    if start == "Reptile":
        model.learn(meta_steps)
    scores = []
    for goal in GOALS:
        task = rw.envs.PointNavigation().sample_task(jax.random.key(10**9 + goal))
        learner = model if start == "Reptile" else build("reptile", NAVIGATION, goal)[0]
        agents = (learner.adapt(task, budget, seed=goal) for budget in (0, steps))
        scores.append([rw.evaluate(agent, task, 1).mean for agent in agents])
    return scores


def reptile(out):
    jobs = [("Reptile", 1000), ("random", 5000), ("random", 1000)]
    found, rows = run_all(adaptation, jobs, out), []
    for job in jobs:
        before, after = np.array(found[job]).T
        rows.append((*job, summary(before), summary(after), f"{after.min():.2f}"))
    table("Start | Steps on the goal | Unadapted | Adapted | Worst goal", rows)


if __name__ == "__main__":
    parts = rarl, rl2, reptile
    run_parts(parts, __doc__, "runs/benchmarks/regimes")
