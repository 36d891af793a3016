"""Skill discovery on Breakout, its disguises and the pushing game; and flat learners beside it."""

import time
from statistics import median

import numpy as np
from jobs import listing, run_all, run_parts, table

FRAMES, SEEDS, GAMES = 150_000, range(10), 10
BREAKOUT, PUSHING = "rollwright/ObjectBreakout-v0", "rollwright/ObjectPushing-v0"
NAMES = {"Wall": "Paddle", "Paddle": "q", "Block": "Ball", "Ball": "a"}
CHANGES = ("disguised", "faster", "slower", "distractor", "disconnected")


def breakout_with(change):
    """*Disguised* has its objects renamed and shuffled, actions permuted and axes swapped."""
    import jax
    import jax.numpy as jnp
    from gymnasium import spaces

    from rollwright.envs import CompiledEnv, ObjectBreakout

    game = ObjectBreakout(*{"faster": (3, 1.5), "slower": (1, 0.5)}.get(change, ()))

    class Changed(CompiledEnv):
        action_space, max_episode_steps = game.action_space, game.max_episode_steps

        def __init__(self):
            super().__init__()
            own = dict(game.observation_space)
            if change == "disguised":
                own = {new: own[old] for old, new in NAMES.items()}
            if change == "distractor":
                own["Distractor"] = own["Ball"]
            self.observation_space = spaces.Dict(list(own.items()))

        def initial(self, key):
            return game.initial(key), jnp.array([60.0, 40.0]), jnp.zeros(2), jnp.int32(0)

        def advance(self, state, action, key):
            """The distractor wanders about the paddle's rows, and a loose paddle does too."""
            board, place, velocity, own = state
            draws = jax.random.uniform(jax.random.fold_in(key, 1), (4,))
            velocity = jnp.where(draws[0] < 0.1, jnp.floor(3 * draws[1:3]) - 1, velocity)
            own = jnp.where(draws[0] < 0.15, (4 * draws[3]).astype(int), own)
            place = (place + velocity).clip(np.array([55, 12]), np.array([78, 70]))
            if change == "disguised":
                action = jnp.array([3, 0, 2, 1])[action]
            outcome = game.advance(board, own if change == "disconnected" else action, key)
            return outcome._replace(state=(outcome.state, place, velocity, own))

        def observe(self, state):
            seen = game.observe(state[0])
            if change == "disguised":
                seen["Block"] = seen["Block"][np.random.default_rng(0).permutation(100)]
                return {new: seen[old][..., np.array([1, 0, 2])] for old, new in NAMES.items()}
            return seen | (
                {"Distractor": jnp.append(state[1], 1)} if change == "distractor" else {}
            )

    return Changed()


def discovery(game, seed):
    """Its edges, frames and seconds, and the scores of whole games."""
    began = time.perf_counter()
    import rollwright as rw
    from rollwright.errors import DiscoveryError

    env = {"breakout": BREAKOUT, "pushing": PUSHING}.get(game) or breakout_with(game)
    chain = rw.skills.Chain(env, max_frames=FRAMES, seed=seed)
    try:
        chain.resume()
    except DiscoveryError:
        return "none", chain.frames_used, time.perf_counter() - began, []
    seconds = time.perf_counter() - began
    back = {new: old for old, new in NAMES.items()} if game == "disguised" else {}
    edges = ", ".join(" → ".join(back.get(name, name) for name in edge) for edge in chain.edges)
    if game in CHANGES:
        return edges, chain.frames_used, seconds, []
    scores = rw.evaluate(chain, chain._game.env, GAMES if game == "breakout" else 100, seed=0)
    figure = np.median(scores.returns) if game == "breakout" else 100 * scores.success_rate
    return edges, chain.frames_used, seconds, [float(figure)]


def discoveries(games, seeds, out):
    found, rows = run_all(discovery, [(game, seed) for seed in seeds for game in games], out), []
    for game in games:
        edges, frames, seconds, scores = zip(*(found[game, seed] for seed in seeds), strict=True)
        graphs = "; ".join(f"{each} ({edges.count(each)})" for each in dict.fromkeys(edges))
        scores = [score for each in scores for score in each]
        played = f"{median(scores):.0f} ({listing(scores)})" if scores else ""
        rows.append(
            (
                game,
                graphs,
                f"{max(frames):,}",
                f"{median(seconds):.0f} ({max(seconds):.0f})",
                played,
            )
        )
    table(
        "Game | Edges (seeds) | Most frames | Median seconds (most) | Median score (each seed)",
        rows,
    )


def breakout(out):
    discoveries(["breakout"], SEEDS, out)


def pushing(out):
    discoveries(["pushing"], SEEDS, out)


def changed(out):
    discoveries(CHANGES, SEEDS[:3], out)


def flat_score(learner, seed):
    """Primitive actions on the task policy's features. The better of greedy and sampled play."""
    import rollwright as rw
    from rollwright.settings.skills import Lesson
    from rollwright.skills.hypotheses.proposing import hypotheses
    from rollwright.skills.learning import lessons
    from rollwright.skills.options.aims import Subject, Task
    from rollwright.skills.options.course import Course
    from rollwright.skills.options.pilots import Pilot, Wanderer

    chain = rw.skills.Chain(BREAKOUT)
    game, graph, subject = chain._game, chain._graph, None
    bare = graph.bare_course("Action")
    played = game.explore(Pilot(bare, Wanderer.of(bare.controls), game.spaces, 0), 2000, 0)
    names = ("Paddle", "Ball")
    found = hypotheses(rw.skills.Recording.of(played), "Action", None, names)
    found = {each.target: each for each in found}
    for name in names:
        subject = Subject(found[name], graph.scene, subject)
    course = Course(graph.scene, Task(graph.scene, subject, whole_groups=False), bare.controls)
    settings = {"rainbow": {"gradient_steps": 1, "learning_rate": "lin_1e-3", "min_v": 0}}
    lesson = Lesson(learner=learner, learner_kwargs=settings.get(learner))
    agent = lessons.trained(game, course, lesson, FRAMES, seed)
    each = (
        rw.evaluate(agent, game.level(course), GAMES, seed=0, deterministic=is_greedy).returns
        for is_greedy in (True, False)
    )
    return max(float(np.median(returns)) for returns in each)


def flat(out):
    learners = ("ppo", "cmaes", "rainbow")
    found = run_all(flat_score, [(name, seed) for seed in SEEDS for name in learners], out)
    scores = {name: [found[name, seed] for seed in SEEDS] for name in learners}
    table(
        "Flat learner | Median score (each seed)",
        [(k, f"{median(v):.0f} ({listing(v)})") for k, v in scores.items()],
    )


if __name__ == "__main__":
    run_parts((breakout, pushing, changed, flat), __doc__, "runs/benchmarks/skills")
