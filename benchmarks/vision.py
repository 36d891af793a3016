"""Skill discovery from pixels, and from the memory of Atari games; the tracker; flat learners."""

import functools
import time
from statistics import median

import numpy as np
from jobs import listing, run_all, run_parts, table

STEPS, SEEDS, GAMES = 100_000, range(5), 5
UNSEEN = ("Freeway", "SpaceInvaders", "Boxing")  # no setting was chosen with these in view
OURS = {"Breakout": 55_500, "Pushing": 150_000}


def opened(game, source):
    """The environment and its arguments. Only a `source` that says so has sticky actions."""
    from consoles import FromMemory

    if source == "ours":
        return f"rollwright/Pixel{game}-v0", {}
    if source == "memory":
        return functools.partial(FromMemory, game), {}
    return f"ALE/{game}-v5", {"repeat_action_probability": 0.25 * (source == "sticky")}


def discovery(game, source, seed):
    """Its edges, stages, processor time and score; for our Breakout, also with no task policy."""
    began = time.process_time()
    import rollwright as rw

    env, env_kwargs = opened(game, source)
    frames = OURS[game] if source == "ours" else STEPS
    chain = rw.skills.Chain(env, env_kwargs=env_kwargs, max_frames=frames, seed=seed)
    try:
        chain.resume()
    except rw.errors.DiscoveryError as error:
        return {"edges": "none", "stages": str(error), "seconds": 0, "scores": []}
    found = {"stages": str(chain), "seconds": time.process_time() - began}
    found["edges"] = ", ".join(" → ".join(edge) for edge in chain.edges)

    def score():
        count = 100 if game == "Pushing" else GAMES
        copies = GAMES if source == "ours" else 1  # copies would all wait for the longest game
        played = rw.evaluate(chain, env, count, seed=0, n_envs=copies, deterministic=False)
        return 100 * played.success_rate if game == "Pushing" else float(np.median(played.returns))

    found["scores"] = [score()]
    if (game, source) == ("Breakout", "ours"):
        chain._stages, chain._pilot = [e for e in chain._stages if e.name != "task"], None
        found["scores"].append(score())
    return found


def discoveries(rows, seeds, out):
    found = run_all(discovery, [(*row, seed) for seed in seeds for row in rows], out)

    def cells(row):
        runs = [found[(*row, seed)] for seed in seeds]
        edges, scores = [run["edges"] for run in runs], [run["scores"] for run in runs]
        columns = zip(*filter(None, scores), strict=True)
        return (
            ", ".join(row),
            "; ".join(f"{each} ({edges.count(each)})" for each in dict.fromkeys(edges)),
            f"{max(run['seconds'] for run in runs):.0f}",
            "; ".join(f"{median(each):.0f} ({listing(each)})" for each in columns),
        )

    table("Game | Edges (seeds) | Most seconds | Median score (each seed)", map(cells, rows))


def pixels(out):
    discoveries([("Breakout", "pixels"), ("Pong", "pixels")], SEEDS, out)


def memory(out):
    discoveries([("Breakout", "memory"), ("Pong", "memory")], SEEDS, out)


def ours(out):
    discoveries([(game, "ours") for game in OURS], SEEDS, out)


def sticky(out):
    discoveries([("Breakout", "sticky")], SEEDS, out)


def unseen(out):
    discoveries([(game, "pixels") for game in UNSEEN], SEEDS[:1], out)


def accuracy(game, source, seed):
    """For each true object, under a policy that follows the ball half of the time: the share of
    its visible positions that a tracked one has within two pixels, after a constant offset."""
    import gymnasium
    from consoles import objects_in

    import rollwright as rw
    from rollwright.skills.vision.wrapper import watch

    env_id, env_kwargs = opened(game, source)
    env = gymnasium.make(env_id if source == "ours" else f"ale_py:{env_id}", **env_kwargs)
    env, random = rw.skills.TrackObjects(env, watch(env, seed)), np.random.default_rng(seed)
    twin = getattr(rw.envs, f"Object{game}")() if source == "ours" else None

    def truth():
        if twin is None:
            return objects_in(game, env.unwrapped.ale.getRAM())
        objects = twin.observe(env.unwrapped._episode.state)
        return {name: np.array(each) for name, each in objects.items() if each.ndim == 1}

    seen, wanted, action = [env.reset(seed=seed + 1000)[0]], [truth()], 0
    for step in range(6000):
        action = random.integers(env.action_space.n) if step % 4 == 0 else action
        if step // 1000 % 2 and game != "Pushing" and wanted[-1]["Ball"][2]:
            gap = (wanted[-1]["Ball"] - wanted[-1]["Paddle"])[int(game == "Breakout")]
            gap *= -1 if (game, source) == ("Breakout", "pixels") else 1
            action = 0 if abs(gap) < (1 if source == "ours" else 4) else 2 + int(gap > 0)
        observation, _, *ends, _ = env.step(action)
        seen.append(env.reset()[0] if any(ends) else observation)
        wanted.append(truth())

    def share(true, track):
        is_visible = true[:, 2] > 0
        if (game, source) == ("Breakout", "pixels"):
            is_visible &= true[:, 0] < 196  # below that, the console draws no ball
        errors, is_found = (track - true)[is_visible, :2], track[is_visible, 2] > 0
        offset = np.median(errors[is_found], 0) if is_found.any() else 0
        return 100 * float((is_found & (np.abs(errors - offset).max(1) <= 2)).mean())

    tracks = [np.array([e[name] for e in seen]) for name in seen[0] if seen[0][name].ndim == 1]
    truths = {name: np.array([each[name] for each in wanted]) for name in wanted[0]}
    return {name: max(share(true, each) for each in tracks) for name, true in truths.items()}


def tracker(out):
    rows = [("Breakout", "pixels"), ("Pong", "pixels"), *((game, "ours") for game in OURS)]
    found = run_all(accuracy, [(*row, seed) for row in rows for seed in SEEDS], out)
    table(
        "Game | Object | Percent within 2 pixels, each seed",
        [
            (", ".join(row), name, listing([found[(*row, seed)][name] for seed in SEEDS], 1))
            for row in rows
            for name in found[(*row, 0)]
        ],
    )


def flat_score(algorithm, game):
    """With its Atari preset, under the classic protocol. The better of greedy and sampled play."""
    from jobs import build

    import rollwright as rw

    model, _ = build(algorithm, f"{game}NoFrameskip-v4", 0, steps=STEPS)
    model.learn(STEPS)
    each = (
        rw.evaluate(model, None, GAMES, seed=0, deterministic=d, horizon=5000)
        for d in (True, False)
    )
    return max(float(np.median(played.returns)) for played in each)


def flat(out):
    jobs = [(algorithm, game) for algorithm in ("ppo", "rainbow") for game in ("Breakout", "Pong")]
    found = run_all(flat_score, jobs, out)
    table("Flat learner | Game | Score", [(*job, f"{found[job]:.0f}") for job in jobs])


if __name__ == "__main__":
    parts = (tracker, pixels, memory, ours, sticky, unseen, flat)
    run_parts(parts, __doc__, "runs/benchmarks/vision")
