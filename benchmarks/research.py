"""AWAC, RiskSAC, OffPAC and continual learning, each preset from five seeds."""

import functools
import time
from statistics import median

import numpy as np
from jobs import build, listing, run_all, run_parts, table

SEEDS = range(5)
ATTITUDES = {(1, 0): "gamble", (0.3, 0): "bonus", (1, 1): "fork", (0.3, 1): "safe"}
CAUTIOUS = {
    "SAC": ("sac", {}),
    "RiskSAC, α 0.1": ("risk_sac", {}),
    "RiskSAC, α 1, β 0.2": ("risk_sac", {"cvar_alpha": 1, "cmv_beta": 0.2}),
}
MEMORIES = {
    "reservoir": {},
    "oldest first": {"replay": "oldest_first"},
    "reservoir, newest in each batch": {"include_newest": True},
    "reservoir, meta-experience replay": {"mer": True, "gradient_steps": 3},
}
LOSSES = ("gradient", "kl", "earth_mover", "mse")
DATA = ("mixed", "random", "expert")
THRESHOLD, EVERY = -200, 250


def route(alpha, beta, seed):
    import rollwright as rw

    model, steps = build("risk_sac", "rollwright/Routes-v0", seed, cvar_alpha=alpha, cmv_beta=beta)
    action, _ = model.learn(steps).predict(np.eye(6)[0], deterministic=True)
    return rw.envs.Routes.names[action.argmax()]


def routes(out):
    found = run_all(route, [(*pair, seed) for pair in ATTITUDES for seed in SEEDS], out)
    rows = [(*p, right, ", ".join(found[*p, s] for s in SEEDS)) for p, right in ATTITUDES.items()]
    table("α | β | Right route | Each seed's", rows)


def shortcuts_taken(index, seed):
    algorithm, flags = list(CAUTIOUS.values())[index]
    model, steps = build(algorithm, "rollwright/Shortcuts-v0", seed, **flags)
    actions, _ = model.learn(steps).predict(np.eye(9)[::3], deterministic=True)
    return int((actions > 0).sum())


def shortcuts(out):
    import rollwright as rw
    from rollwright.maths.risk import cvar

    found = run_all(shortcuts_taken, [(i, s) for i in range(len(CAUTIOUS)) for s in SEEDS], out)
    exact = [rw.envs.Shortcuts().returns(count) for count in range(4)]
    means, tails = (np.array([cvar(*each, alpha) for each in exact]) for alpha in (1, 0.1))
    counts = {"mean-optimal": [means.argmax()], "safe": [0]}
    counts |= {name: [found[index, s] for s in SEEDS] for index, name in enumerate(CAUTIOUS)}
    worst = tails[means.argmax()]
    rows = [
        (name, listing(each), f"{means[each].mean():.2f}", f"{tails[each].mean():.2f}", closed)
        for name, each in counts.items()
        for closed in [f"{(tails[each].mean() - worst) / (tails[0] - worst):.0%}"]
    ]
    table("Policy | Shortcuts of each seed | Mean | CVaR at 0.1 | Gap closed", rows)


@functools.cache
def demonstrations():
    """Each data set, with the mean returns of its parts.

    The mixed one has twenty episodes each of random play, and of SAC after 2,000 and 8,000 steps.
    """
    import rollwright as rw

    model, _ = build("sac", "Pendulum-v1", 100, learning_rate=2e-3)
    found = {name: (model.replay_buffer.fresh(12_000), []) for name in DATA}

    def add(name, policy, episodes, seed):
        data = rw.collect(policy, "Pendulum-v1", episodes=episodes, seed=seed, into=found[name][0])
        found[name][1].append(data.episodes.mean)

    for index, steps in enumerate((0, 2000, 6000)):
        add(
            "mixed", model.learn(steps, reset_num_timesteps=False) if steps else "random", 20, index
        )
    add("random", "random", 60, 3)
    add("expert", model, 20, 4)
    return found


def score(model):
    import rollwright as rw

    return rw.evaluate(model, episodes=50, n_envs=50, backend="compiled", seed=10_000).mean


def offline_score(name, awac_lambda, seed):
    import rollwright as rw

    data, returns = demonstrations()[name]
    settings = rw.preset("awac", "Pendulum-v1") | {"seed": seed, "awac_lambda": awac_lambda}
    return np.mean(returns), score(rw.AWAC("MlpPolicy", "Pendulum-v1", data, **settings).learn(0))


def awac_data(out):
    cases, seeds = [(name, each) for name in DATA for each in (2, 0.3)], SEEDS[:3]
    found = run_all(offline_score, [(*case, seed) for case in cases for seed in seeds], out)
    rows = [
        (name, listing(found[name, each, 0][:1]), each, listing(scores), listing([median(scores)]))
        for name, each in cases
        for scores in [[found[name, each, seed][1] for seed in seeds]]
    ]
    table("Data | Its return | `awac_lambda` | Return after the offline phase | Median", rows)


def pendulum(agent, seed):
    """Scores on 50 episodes: for AWAC offline, then online until the threshold is reached."""
    import rollwright as rw

    result = {}
    if agent == "sac":
        model, steps = build("sac", "Pendulum-v1", seed)
    else:
        data, result["data"] = demonstrations()["mixed"]
        settings = rw.preset("awac", "Pendulum-v1") | {"seed": seed}
        cloner = rw.AWAC(
            "MlpPolicy", "Pendulum-v1", data, cloning_steps=11_000, offline_steps=0, **settings
        )
        model, steps = rw.AWAC("MlpPolicy", "Pendulum-v1", data, **settings), 5000
        result |= {"cloning": score(cloner.learn(0)), "offline": score(model.learn(0))}
    scores = [score(model)]
    model.learn(steps, rw.callbacks.StopAtStep(EVERY))
    while scores.append(score(model)) or (max(scores) < THRESHOLD and model.num_timesteps < steps):
        model.resume(rw.callbacks.StopAtStep(model.num_timesteps + EVERY))
    reached = np.flatnonzero(np.array(scores) >= THRESHOLD)
    result["steps"] = EVERY * int(reached[0]) if len(reached) else float("inf")
    return result | {"online": score(model.resume([])) if agent == "awac" else None}


def awac(out):
    found = run_all(pendulum, [(agent, seed) for agent in ("awac", "sac") for seed in SEEDS], out)
    data = found["awac", 0]["data"]
    print(f"\nThe data's thirds average {listing(data)}, and all of it {np.mean(data):,.0f}.")
    measures = {
        "Return after cloning alone": ("awac", "cloning"),
        "Return after AWAC's offline phase": ("awac", "offline"),
        "Return after 5,000 steps online": ("awac", "online"),
        f"AWAC's steps to {THRESHOLD}": ("awac", "steps"),
        f"SAC's steps to {THRESHOLD}": ("sac", "steps"),
    }
    columns = {name: [found[a, s][key] for s in SEEDS] for name, (a, key) in measures.items()}
    rows = [(name, listing(each), listing([median(each)])) for name, each in columns.items()]
    table("Pendulum-v1 | Each seed | Median", rows)


def offpac_score(env, loss, seed):
    import rollwright as rw

    model, steps = build("offpac", env, seed, policy_loss=loss)
    return rw.evaluate(model.learn(steps), env, 100, seed=10_000).mean


def offpac(out):
    cases = [(env, loss) for env in ("CartPole-v1", "Acrobot-v1") for loss in LOSSES]
    found = run_all(offpac_score, [(*case, seed) for case in cases for seed in SEEDS], out)
    columns = {case: [found[*case, seed] for seed in SEEDS] for case in cases}
    rows = [(*case, listing(each), listing([median(each)])) for case, each in columns.items()]
    table("Task | `policy_loss` | Score of each seed | Median", rows)


def forgetting_scores(index, seed):
    import rollwright as rw

    model, steps = build("sac", "rollwright/Forgetting-v0", seed, **list(MEMORIES.values())[index])
    tasks = [{"task": "A"}, {"task": "B"}]
    sequence = rw.callbacks.TaskSequence(tasks, steps // 2, n_eval_episodes=1000)
    model.learn(steps, sequence)
    return sequence.scores[-1].tolist()


def forgetting(out):
    found = run_all(forgetting_scores, [(i, s) for i in range(len(MEMORIES)) for s in SEEDS], out)
    rows = [
        (name, *(listing([found[index, s][task] for s in SEEDS], 3) for task in (0, 1)))
        for index, name in enumerate(MEMORIES)
    ]
    table("Replay | Task A in the end, each seed | Task B", rows)


def update_cost(out):
    """Seconds for each sample learned from, less those of collecting. Needs an idle machine."""
    import rollwright as rw

    class Lengths(rw.sinks.Sink):
        def write(self, step, values):
            self.latest = values.get("train/trajectory_length", 16)

    def make(agent, **settings):
        model = agent("MlpPolicy", "CartPole-v1", n_envs=16, seed=0, **settings)
        return model.learn(50_000)

    def seconds(model, rounds=2000):
        began, lengths = time.perf_counter(), Lengths()
        model.learn(rounds * 256, reset_num_timesteps=False, sinks=[lengths], log_every=10**5)
        return (time.perf_counter() - began) / rounds, 16 * lengths.latest

    shared = {"train_freq": 16, "batch_size": 16, "learning_starts": 0}
    a2c, idle = make(rw.A2C, n_steps=16), make(rw.OffPAC, **shared, gradient_steps=0)
    rows = []
    for loss in LOSSES:
        model, ratios = make(rw.OffPAC, **shared, policy_loss=loss), []
        for _ in range(3):
            (bare, _), (theirs, count), (ours, real) = map(seconds, (idle, a2c, model))
            ratios.append((ours - bare) / real / ((theirs - bare) / count))
        rows.append((loss, f"{median(ratios):.1f}× ({listing(ratios, 1)})"))
    table("`policy_loss` | Update cost a sample, against A2C's", rows)


if __name__ == "__main__":
    parts = routes, shortcuts, awac, awac_data, offpac, forgetting, update_cost
    run_parts(parts, __doc__, "runs/benchmarks/research")
