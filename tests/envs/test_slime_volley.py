import jax
import numpy as np
import pytest

import rollwright as rw
from rollwright.envs.games.slime_volley import Court

GAME = rw.envs.SlimeVolleyGame()
STANDING, IDLE = [12, 1.5, 0, 0], [0, 0, 0]
_advance = jax.jit(GAME.advance)


def step(ball, right=STANDING, actions=(IDLE, IDLE), lives=(5, 5), wait=0):
    court = Court(np.float32([STANDING, right]), np.float32(ball), np.int32(lives), np.int32(wait))
    return jax.device_get(_advance(court, tuple(np.int8(actions)), jax.random.key(0)))


@pytest.mark.parametrize(
    ("ball", "after"),
    [
        ([5, 10, 3, 0.98], [5.1, 10, 3, 0]),
        ([5, 10, 30, 40.98], [5.45, 10.6, 13.5, 18]),  # the speed is capped
        ([23.4, 10, 6, 0.98], [23.5 - 1 / 300, 10, -6, 0]),
        ([5, 47.4, 0, 6.98], [5, 47.5 - 1 / 300, 0, -6]),
        ([-1.1, 2.5, 6, 0.98], [-1 - 1 / 300, 2.5, -6, 0]),  # the net's side
        ([0, 4.55, 0, -5.02], [0, 4.55, 0, 6]),  # its cap, and two nudges
        ([12, 3.55, 0, -8.02], [12, 3.55, 0, 9]),  # a player, and three
    ],
)
def test_the_ball_flies_and_bounces(ball, after):
    np.testing.assert_allclose(step(ball).state.ball, after, atol=1e-5)


def test_players_run_jump_and_are_blocked_while_the_serve_is_held():
    court = step([0, 12, 1, 2], [2.2, 3, 0, 0], ([0, 1, 1], [1, 0, 1]), wait=1).state
    expected = [[12 + 17.5 / 30, 1.95, 17.5, 13.5], [2, 3 - 0.98 / 30, 0, -0.98]]
    np.testing.assert_allclose(court.players, expected, 1e-6)
    assert (court.ball.tolist(), court.wait) == ([0, 12, 1, 2], 0)
    np.testing.assert_allclose(
        GAME.observe(court, 0) * 10, np.r_[expected[0], 0, 12, -1, 2, expected[1]], 1e-5
    )


def test_a_point_costs_a_life_and_the_observation_shows_the_new_serve():
    outcome = step([-6, 2.01, 0, -1], lives=(1, 3))
    assert (outcome.reward.tolist(), outcome.state.lives.tolist()) == ([-1, 1], [0, 3])
    assert outcome.terminated
    assert outcome.state.wait == 30
    np.testing.assert_allclose(GAME.observe(outcome.state, 1)[4:6], [0, 1.2])


@pytest.mark.parametrize("discrete", [False, True])
def test_the_scripted_opponent_beats_random_play(discrete):
    played = rw.collect(
        "random", rw.envs.SlimeVolley(discrete=discrete), episodes=8, n_envs=8, seed=0
    )
    assert played.episodes.mean < -4
