"""Slime volleyball, with the rules and constants of David Ha's game (2020)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Float, Int, PRNGKeyArray

from rollwright.envs.compiled import CompiledEnv, Outcome
from rollwright.envs.games.compiled import CompiledGame
from rollwright.settings import checks
from rollwright.settings.declaration import checked

DT, GRAVITY = 1 / 30, -29.4
WALL, FLOOR, CEILING = 24.0, 1.5, 48.0
NET_TOP, NET_RADIUS, PLAYER_RADIUS, BALL_RADIUS = 3.5, 0.5, 1.5, 0.5
RUN_SPEED, JUMP_SPEED, BALL_SPEED = 17.5, 13.5, 22.5
LIVES, SERVE_WAIT = 5, 30
_NUDGE = 0.1
_CLEARANCE = _NUDGE * DT
_BUTTONS = np.array([[0, 0, 0], [1, 0, 0], [1, 0, 1], [0, 0, 1], [0, 1, 1], [0, 1, 0]], np.int8)
_MIRRORS = np.array([[-1, 1, -1, 1], [1, 1, 1, 1]], np.float32)  # from each side's frame and back

Body = Float[Array, "4"]
"""x, y, vx and vy."""


class Court(NamedTuple):
    players: Float[Array, "2 4"]
    """Left and right. Each one's x is measured outward from the net."""
    ball: Body
    lives: Int[Array, "2"]
    wait: Int[Array, ""]
    """Steps for which the serve is still held."""


class SlimeVolleyGame(CompiledGame):
    """Player 0 is on the left. Each sees itself, the ball and the other as if from the right.

    The buttons are towards the net, away from it, and jump; `discrete` gives their six useful
    combinations instead. A point pays 1 to one side and −1 to the other.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (12,))
    max_episode_steps = 3000

    def __init__(self, *, discrete: bool = False) -> None:
        self.discrete = checked("discrete", discrete, checks.flag)
        self.action_space = spaces.Discrete(6) if discrete else spaces.MultiBinary(3)

    def initial(self, key: PRNGKeyArray) -> Court:
        players = jnp.array([[WALL / 2, FLOOR, 0, 0]] * 2)
        return Court(players, _serve(key), jnp.full(2, LIVES), jnp.int32(SERVE_WAIT))

    def advance(self, state: Court, actions: tuple[Any, Any], key: PRNGKeyArray) -> Outcome:
        buttons = jnp.stack(actions)
        players = _run(
            state.players, (jnp.asarray(_BUTTONS)[buttons] if self.discrete else buttons)
        )
        ball = jnp.where(state.wait > 0, state.ball, _fly(state.ball))
        for player in players * _MIRRORS:
            ball = _bounce(ball, player, PLAYER_RADIUS)
        ball = _reflect(_bounce(ball, jnp.array([0, NET_TOP, 0, 0]), NET_RADIUS), state.ball[0])

        landed = ball[1] <= FLOOR + BALL_RADIUS
        lost = (landed & ((ball[0] <= 0) == np.array([True, False]))).astype(jnp.int32)
        court = Court(
            players,
            jnp.where(landed, _serve(key), ball),
            state.lives - lost,
            jnp.where(landed, SERVE_WAIT, jnp.maximum(state.wait - 1, 0)),
        )
        return Outcome(court, lost[::-1] - lost, terminated=(court.lives == 0).any())

    def observe(self, state: Court, player: int) -> Array:
        bodies = state.players[player], state.ball * _MIRRORS[player], state.players[1 - player]
        return jnp.concatenate(bodies) / 10

    def scripted(self, observation: Array) -> Array:
        """Stand a little behind where the ball will come down, and jump as it arrives."""
        x, _, _, _, ball_x, ball_y, ball_vx, ball_vy = 10 * observation[:8]
        height = jnp.maximum(ball_y - (FLOOR + PLAYER_RADIUS + 1), 0)
        seconds = (ball_vy + jnp.sqrt(ball_vy**2 - 2 * GRAVITY * height)) / -GRAVITY
        landing, edge = ball_x + ball_vx * seconds, WALL - BALL_RADIUS
        landing = jnp.where(landing > edge, 2 * edge - landing, landing)
        offset = jnp.where(landing > 0, landing + 0.6, WALL / 3) - x
        jumps = (landing > 0) & (seconds < 0.1)
        buttons = jnp.array([offset < -0.3, offset > 0.3, jumps], jnp.int8)
        return (buttons == _BUTTONS).all(-1).argmax() if self.discrete else buttons

    def draw(self, state: Court) -> Any:
        y, x = np.mgrid[WALL:0:288j, -WALL:WALL:576j]
        picture = np.full((*x.shape, 3), (236, 242, 248), np.uint8)

        def disc(centre_x: Any, centre_y: Any, radius: float) -> Any:
            return (x - centre_x) ** 2 + (y - centre_y) ** 2 <= radius**2

        colours = ((214, 96, 77), (67, 127, 195))
        for side, colour, player, lives in zip(
            (-1, 1), colours, state.players, state.lives, strict=True
        ):
            middle, foot = side * player[0], player[1]
            picture[disc(middle, foot, PLAYER_RADIUS) & (y >= foot)] = colour
            picture[disc(middle - side * 0.6, foot + 0.8, 0.25)] = 255
            for life in range(lives):
                picture[disc(side * (WALL - 1.5 - 1.2 * life), WALL - 1.5, 0.4)] = colour
        picture[(np.abs(x) <= NET_RADIUS) & (y <= NET_TOP) | disc(0, NET_TOP, NET_RADIUS)] = 110
        picture[y < FLOOR] = (196, 178, 140)
        picture[disc(state.ball[0], state.ball[1], BALL_RADIUS)] = 40
        return picture


class SlimeVolley(CompiledEnv):
    """The game for one player, on the right, against its scripted opponent.

    Observations, rewards and `discrete` are as in `SlimeVolleyGame`.
    """

    def __init__(self, *, discrete: bool = False, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.game = game = SlimeVolleyGame(discrete=discrete)
        self.observation_space, self.action_space = game.observation_space, game.action_space
        self.max_episode_steps = game.max_episode_steps

    def initial(self, key: PRNGKeyArray) -> Court:
        return self.game.initial(key)

    def advance(self, state: Court, action: Array, key: PRNGKeyArray) -> Outcome:
        actions = self.game.scripted(self.game.observe(state, 0)), action
        outcome: Any = self.game.advance(state, actions, key)
        return outcome._replace(reward=outcome.reward[1])

    def observe(self, state: Court) -> Array:
        return self.game.observe(state, 1)

    def draw(self, state: Court) -> Any:
        return self.game.draw(state)


def _serve(key: PRNGKeyArray) -> Body:
    velocity = jax.random.uniform(key, (2,), minval=np.array([-20, 10]), maxval=np.array([20, 25]))
    return jnp.concatenate([jnp.array([0.0, 12.0]), velocity])


def _run(players: Float[Array, "2 4"], buttons: Int[Array, "2 3"]) -> Float[Array, "2 4"]:
    x, y, _, vy = players.T
    towards, away, jump = (buttons.T > 0).astype(jnp.float32)
    vx = RUN_SPEED * (away - towards)
    vy = jnp.where(y <= FLOOR + _CLEARANCE, JUMP_SPEED * jump, vy + GRAVITY * DT)
    x, y = x + vx * DT, y + vy * DT
    near, far = NET_RADIUS + PLAYER_RADIUS, WALL - PLAYER_RADIUS
    # Whole strides from a limit lead exactly back to it, and rounding must not decide that tie.
    blocked = (x <= near + 1e-4) | (x >= far - 1e-4)
    vx, vy = jnp.where(blocked, 0.0, vx), jnp.where(y <= FLOOR, 0.0, vy)
    return jnp.stack([jnp.clip(x, near, far), jnp.maximum(y, FLOOR), vx, vy], -1)


def _fly(ball: Body) -> Body:
    x, y, vx, vy = ball
    vy += GRAVITY * DT
    slowing = jnp.minimum(BALL_SPEED * jax.lax.rsqrt(vx**2 + vy**2), 1.0)
    vx, vy = vx * slowing, vy * slowing
    return jnp.stack([x + vx * DT, y + vy * DT, vx, vy])


def _bounce(ball: Body, obstacle: Body, radius: float) -> Body:
    """Push an overlapping ball out in whole nudges, and mirror its relative velocity."""
    dx, dy, dvx, dvy = ball - obstacle
    distance = jnp.maximum(jnp.sqrt(dx**2 + dy**2), 1e-9)
    overlap, nx, ny = radius + BALL_RADIUS - distance, dx / distance, dy / distance
    push, kick = _NUDGE * jnp.ceil(overlap / _NUDGE), -2 * (dvx * nx + dvy * ny)
    return jnp.where(
        overlap > 0, ball + jnp.stack([push * nx, push * ny, kick * nx, kick * ny]), ball
    )


def _reflect(ball: Body, earlier_x: Array) -> Body:
    """Off the walls, the ceiling and the sides of the net."""
    x, y, vx, vy = ball
    wall, top, net = WALL - BALL_RADIUS, CEILING - BALL_RADIUS, NET_RADIUS + BALL_RADIUS
    side = jnp.sign(earlier_x)
    at_wall, at_top = jnp.abs(x) >= wall, y >= top
    is_low = (y <= NET_TOP) & (y > FLOOR + BALL_RADIUS)
    at_net = (side * earlier_x > net) & (side * x <= net) & is_low
    x = jnp.where(at_wall, jnp.sign(x) * (wall - _CLEARANCE), x)
    x = jnp.where(at_net, side * (net + _CLEARANCE), x)
    y = jnp.where(at_top, top - _CLEARANCE, y)
    return jnp.stack([x, y, jnp.where(at_wall | at_net, -vx, vx), jnp.where(at_top, -vy, vy)])
