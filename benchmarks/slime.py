"""SlimeVolley against the original's physics, and the self-play preset against its opponent."""

import argparse
import time
from pathlib import Path

import numpy as np
from jobs import build, table
from judge import Original, advance, is_over, original

GAME = "rollwright/SlimeVolley-v0"


def court_of(game):
    """Their state, in the layout of ours."""
    sides, ball = (game.agent_left, game.agent_right), game.ball
    players = [[each.x * each.dir, each.y, each.vx * each.dir, each.vy] for each in sides]
    lives = [each.life for each in sides]
    return players, [ball.x, ball.y, ball.vx, ball.vy], lives, game.delayScreen.life


def physics(out, steps=200_000):
    """From each of their states, take the same step in ours. Their players are partly random."""
    import jax

    import rollwright as rw
    from rollwright.envs.games.slime_volley import Court

    random, rows, game = np.random.default_rng(0), [], None
    for _ in range(steps):
        if game is None or is_over(game):
            game, noise = original.Game(random), random.choice([0.0, 0.2, 1.0])
            minds = {
                side: original.BaselinePolicy() for side in (game.agent_left, game.agent_right)
            }
        chosen = [mind.predict(side.getObservation()) for side, mind in minds.items()]
        actions = np.where(random.random((2, 1)) < noise, random.integers(2, size=(2, 3)), chosen)
        before, reward = court_of(game), advance(game, *actions)
        views = [side.getObservation() for side in minds]
        rows.append((*before, actions, reward, *court_of(game), views))
    *before, actions, rewards, players, ball, lives, wait, views = map(
        np.array, zip(*rows, strict=True)
    )

    def step(court, actions):
        outcome = ours.advance(court, tuple(actions), jax.random.key(0))
        return outcome, [ours.observe(outcome.state, player) for player in (0, 1)]

    ours = rw.envs.SlimeVolleyGame()
    outcome, seen = jax.device_get(jax.jit(jax.vmap(step))(Court(*before), actions))
    going = rewards == 0  # after a point, the serves are random and their observations are stale
    after = outcome.state
    errors = np.max(
        [
            np.abs(after.players - players).max((1, 2)),
            going * np.abs(after.ball - ball).max(1),
            going * np.abs(np.stack(seen, 1) - views).max((1, 2)),
        ],
        0,
    )
    counts_differ = (outcome.reward[:, 1] != rewards) | (after.lives != lives).any(1)
    bounces = going & (np.abs(ball[:, 2:] - before[1][:, 2:]).max(1) > 2)
    # Where a stride ends exactly on a limit, the last bit of their sum says if it was blocked.
    gaps = np.abs(players[..., 0, None] - [2, 22.5]).min(-1)
    ties = ((gaps > 0) & (gaps < 1e-9) & (players[..., 2] != 0)).any(1)
    close = errors < 1e-3
    counts = {
        "Steps": steps,
        "Bounces": bounces.sum(),
        "Points": (~going).sum(),
        "Rewards, lives or serves that differ": (counts_differ | (after.wait != wait)).sum(),
        "Ties at a limit that fall the other way": (~close & ties).sum(),
        "Other steps that differ by over 0.001": (~close & ~ties).sum(),
    }
    rows = [(name, f"{count:,}") for name, count in counts.items()]
    table("Physics | ", [*rows, ("Largest error in the rest", f"{errors[close].max():.1e}")])


def judged(policy):
    """Mean scores over 200 games of the original: against random play, and its own opponent."""
    import rollwright as rw

    random = np.random.default_rng(0)
    opponents = (lambda observation: random.integers(2, size=3), None)
    results = [
        rw.evaluate(policy, Original, 200, n_envs=200, env_kwargs={"opponent": each}, seed=1)
        for each in opponents
    ]
    return [f"{result.mean:+.2f} ± {result.std:.2f}" for result in results]


def preset(out, seed=0):
    import rollwright as rw

    began = time.perf_counter()
    model, steps = build("selfplay", GAME, seed)
    out.mkdir(parents=True, exist_ok=True)
    model.learn(steps, log_every=10**6, sinks=[rw.sinks.CSV(out / f"{seed}.csv")])
    model.save(out / f"{seed}.zip")
    minutes = (time.perf_counter() - began) / 60
    table(
        "Seed | Steps | Minutes | Against random play | Against the original's opponent",
        [(seed, f"{steps:,}", f"{minutes:.1f}", *judged(model))],
    )


def main():
    parts = {"physics": physics, "preset": preset}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/slime"))
    options = parser.parse_args()
    for name in options.only:
        parts[name](options.out)


if __name__ == "__main__":
    main()
