"""The Breakout of Chuck, Chockchowwat and Niekum (2019), observed as objects."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from rollwright.envs.compiled import CompiledEnv, Outcome
from rollwright.envs.tasks.boxes import as_object, object_space, overlap, picture
from rollwright.settings import checks
from rollwright.settings.declaration import checked

_BALL, _PADDLE, _BLOCK = (2, 2), (2, 7), (2, 3)
_TOP, _BOTTOM, _LEFT, _RIGHT, _PADDLE_ROW = 8, 80, 12, 72, 71
_BLOCKS = np.array([(22 + 2 * row, 12 + 3 * column) for row in range(5) for column in range(20)])
_WALLS = np.array([(4, 8), (80, 8), (8, 8), (8, 72)])
_WALL_SIZES = np.array([(4, 68), (4, 68), (72, 4), (72, 4)])
_MOVES = np.array([0, 0, -1, 1])
_BOUNCES = np.array([(-1, -1), (-2, -1), (-2, 1), (-1, 1)])  # along the paddle, from its left


class Board(NamedTuple):
    """Positions are top-left corners, as rows and columns."""

    ball: Float[Array, "2"]
    velocity: Float[Array, "2"]
    paddle: Float[Array, "2"]
    blocks: Bool[Array, "100"]
    lives: Int[Array, ""]
    frame: Int[Array, ""]


class ObjectBreakout(CompiledEnv):
    """Actions 0 and 1 rest, and 2 and 3 move the paddle left and right. Each block pays 1.

    The fifth lost ball ends the game. A cleared board is set up anew, lives included, so scores
    can pass 100. `paddle_speed` is in cells a step, and `ball_speed` multiplies all of the ball's
    velocities.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 60}  # noqa: RUF012 - Gymnasium's
    max_episode_steps = 20_000

    def __init__(
        self, paddle_speed: float = 2, ball_speed: float = 1, *, render_mode: str | None = None
    ) -> None:
        super().__init__(render_mode)
        self.paddle_speed = checked("paddle_speed", paddle_speed, checks.number(0, 52))
        # Any faster, and the ball could pass through the paddle between frames.
        self.ball_speed = checked("ball_speed", ball_speed, checks.number(0, 1.75, above=True))
        counts = {"Ball": (), "Paddle": (), "Block": (100,), "Wall": (4,)}
        self.observation_space = spaces.Dict({k: object_space(*n) for k, n in counts.items()})
        self.action_space = spaces.Discrete(4)

    def initial(self, key: PRNGKeyArray) -> Board:
        paddle = jnp.array([_PADDLE_ROW, 42.0])
        return Board(*self._serve(key), paddle, jnp.ones(100, bool), jnp.int32(5), jnp.int32(0))

    def _serve(self, key: PRNGKeyArray) -> tuple[Array, Array]:
        side, column = jnp.divmod(jax.random.randint(key, (), 0, 32), 16)
        return jnp.array([46.0, 20 + column]), self.ball_speed * jnp.array([1.0, 2 * side - 1])

    def advance(self, state: Board, action: Array, key: PRNGKeyArray) -> Outcome:
        ball, velocity = state.ball, state.velocity
        row, column = ahead = ball + velocity
        touched = state.blocks & overlap(ahead, _BALL, _BLOCKS, _BLOCK)
        block = touched.argmax()
        depth = ball[0] - jnp.asarray(_BLOCKS[:, 0])[block]
        is_head_on = ((depth > -3) & (depth <= -2)) | (depth >= 2)
        quarter = ((column - state.paddle[1] + 1) // 2).clip(0, 3).astype(int)
        served, serve_velocity = self._serve(key)
        hits = (  # with the velocity that each leaves; only the first counts
            (
                overlap(ahead, _BALL, state.paddle, _PADDLE),
                jnp.asarray(self.ball_speed * _BOUNCES)[quarter],
            ),
            (touched.any(), velocity * jnp.array([jnp.where(is_head_on, -1, 1), 1])),
            (row < _TOP, velocity.at[0].apply(jnp.abs)),
            (row + _BALL[0] > _BOTTOM, serve_velocity),
            (column < _LEFT, velocity.at[1].apply(jnp.abs)),
            (column + _BALL[1] > _RIGHT, velocity.at[1].set(-jnp.abs(velocity[1]))),
            (True, velocity),
        )
        first = jnp.array([happens for happens, _ in hits]).argmax()
        velocity = jnp.stack([after for _, after in hits])[first]
        scores, is_lost = first == 1, first == 3

        moved = state.paddle[1] + self.paddle_speed * jnp.asarray(_MOVES)[action]
        board = Board(
            jnp.where(is_lost, served, ball) + velocity,
            velocity,
            state.paddle.at[1].set(moved.clip(_LEFT, _RIGHT - 1 - _PADDLE[1])),
            state.blocks & ~(scores & (np.arange(100) == block)),
            state.lives - is_lost,
            state.frame + 1,
        )
        is_over = board.lives == 0
        is_cleared = (board.frame % 100 == 0) & ~board.blocks.any() & ~is_over
        board = jax.tree.map(lambda *both: jnp.where(is_cleared, *both), self.initial(key), board)
        return Outcome(board, 1.0 * scores, is_over, info={"lives": board.lives})

    def observe(self, state: Board) -> dict[str, Array]:
        return {
            "Ball": as_object(state.ball, _BALL),
            "Paddle": as_object(state.paddle, _PADDLE),
            "Block": as_object(_BLOCKS, _BLOCK, state.blocks),
            "Wall": as_object(_WALLS, _WALL_SIZES),
        }

    def draw(self, state: Board) -> Any:
        lives = [(1, 8 + 3 * life) for life in range(state.lives)]
        return picture(
            [
                (_WALLS, _WALL_SIZES, (110, 110, 120)),
                (_BLOCKS[state.blocks], np.subtract(_BLOCK, 0.25), (225, 130, 60)),
                (state.paddle, _PADDLE, (90, 160, 230)),
                ([state.ball, *lives], _BALL, (240, 240, 240)),
            ]
        )
