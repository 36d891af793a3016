import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rollwright as rw

BREAKOUT, PUSHING = rw.envs.ObjectBreakout(), rw.envs.ObjectPushing()
KEY = jax.random.key(0)
advance, push = jax.jit(BREAKOUT.advance), jax.jit(PUSHING.advance)


def board(ball, velocity, **changes):
    moving = {"ball": jnp.array(ball, float), "velocity": jnp.array(velocity, float)}
    return jax.jit(BREAKOUT.initial)(KEY)._replace(**moving, **changes)


@pytest.mark.parametrize(
    ("ball", "velocity", "after"),
    [
        *[((69, 41 + offset), (1, 1), (-1, -1)) for offset in (-1, 0)],
        *[((69, 41 + offset), (1, 1), (-2, -1)) for offset in (1, 2)],
        *[((69, 41 + offset), (1, 1), (-2, 1)) for offset in (3, 4)],
        *[((69, 41 + offset), (1, 1), (-1, 1)) for offset in (5, 6)],
        ((69, 48), (1, 1), (1, 1)),  # touching edges do not overlap
        ((8, 30), (-1, 1), (1, 1)),
        ((50, 12), (1, -1), (1, 1)),
        ((50, 70), (-2, 1), (-2, -1)),
        ((8, 12), (-1, -1), (1, -1)),  # only the first hit counts
    ],
)
def test_the_ball_bounces(ball, velocity, after):
    outcome = advance(board(ball, velocity), 0, KEY)
    assert outcome.state.velocity.tolist() == list(after)
    assert outcome.state.ball.tolist() == np.add(ball, after).tolist()
    assert not outcome.reward


@pytest.mark.parametrize(("row", "velocity", "after"), [(32, -1, 1), (20, 1, -1), (19, 2, 2)])
def test_one_block_breaks_and_only_a_square_hit_turns_the_ball(row, velocity, after):
    outcome = advance(board((row, 13), (velocity, 1)), 0, KEY)
    assert (outcome.reward, outcome.state.blocks.sum()) == (1, 99)
    assert outcome.state.velocity.tolist() == [after, 1]


def test_the_fifth_lost_ball_ends_the_game_and_a_cleared_board_returns():
    lost = [advance(board((78, 20), (1, 1), lives=jnp.int32(n)), 0, KEY) for n in (2, 1)]
    assert [bool(each.terminated) for each in lost] == [False, True]
    assert lost[0].state.ball[0] == 47
    cleared = {"blocks": jnp.zeros(100, bool), "lives": jnp.int32(2)}
    later = [
        advance(board((50, 30), (1, 1), frame=jnp.int32(n), **cleared), 0, KEY) for n in (98, 99)
    ]
    assert [(each.state.blocks.sum(), each.state.lives) for each in later] == [(0, 2), (100, 5)]


def test_breakout_shows_centres_and_random_play_breaks_about_one_block():
    env = gymnasium.make("rollwright/ObjectBreakout-v0", render_mode="rgb_array")
    seen, _ = env.reset(seed=0)
    assert seen["Paddle"].tolist() == [72, 45.5, 1]
    assert seen["Block"][21].tolist() == [25, 16.5, 1]
    assert [env.step(action)[0]["Paddle"][1] for action in (0, 1, 2, 3)] == [45.5, 45.5, 43.5, 45.5]
    assert env.render()[72 * 4, 45 * 4].tolist() == [90, 160, 230]
    assert rw.evaluate("random", BREAKOUT, 256, seed=0).mean == pytest.approx(1.1, abs=0.25)


@pytest.mark.parametrize(
    ("gripper", "block", "action", "after", "reward"),
    [
        ((30, 24), (30, 30), 4, [[30, 26], [30, 32]], 0.02),
        ((36, 34), (30, 30), 1, [[34, 34], [28, 30]], -0.02),
        ((36, 24), (30, 30), 4, [[36, 26], [30, 30]], 0),  # it slides past
        ((30, 24), (30, 18), 3, [[30, 24], [30, 18]], 0),  # the block keeps off the wall
        ((30, 40), (30, 46), 4, [[30, 42], [30, 48]], 1.02),
    ],
)
def test_pushing(gripper, block, action, after, reward):
    kind = type(jax.eval_shape(PUSHING.initial, KEY))
    outcome = push(kind(*np.array([gripper, block, (30, 50)])), action, KEY)
    assert np.array(outcome.state[:2]).tolist() == after
    assert (outcome.reward, outcome.terminated) == (pytest.approx(reward), reward > 1)
