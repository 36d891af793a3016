"""Games of boxes on an 84×84 grid: as objects (a row, a column and an attribute), or as pixels."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, UInt8

from rollwright.envs.compiled import CompiledEnv, Outcome
from rollwright.settings import checks
from rollwright.settings.declaration import checked

_SIDE, _ZOOM = 84, 4
_DARK, _WHITE = 24, (240, 240, 240)
_GREY, _ORANGE, _BLUE = (110, 110, 120), (225, 130, 60), (90, 160, 230)

Colour = tuple[int, int, int]


def object_space(*count: int) -> spaces.Box:
    """Of one object, or of a group of `count`."""
    return spaces.Box(0, _SIDE, (*count, 3))


def as_object(corner: Any, size: Any, attribute: ArrayLike = 1.0) -> Float[Array, "*group 3"]:
    """The centres of boxes with these top-left corners, and their attributes."""
    centre = jnp.asarray(corner + np.asarray(size) / 2, jnp.float32)
    flags = jnp.broadcast_to(jnp.asarray(attribute, jnp.float32), centre.shape[:-1])
    return jnp.concatenate([centre, flags[..., None]], -1)


def overlap(corner: Any, size: Any, other: Any, other_size: Any) -> Bool[Array, "*group"]:
    """Whether boxes share more than an edge."""
    return ((corner < other + np.asarray(other_size)) & (other < corner + np.asarray(size))).all(-1)


def picture(layers: Iterable[tuple[Any, Any, Colour]]) -> Any:
    """Paint `(corners, sizes, colour)` in turn."""
    pixels = np.full((_SIDE * _ZOOM, _SIDE * _ZOOM, 3), _DARK, np.uint8)
    for corners, sizes, colour in layers:
        starts = np.reshape(corners, (-1, 2))
        for box in np.rint(np.c_[starts, starts + sizes] * _ZOOM).astype(int):
            pixels[box[0] : box[2], box[1] : box[3]] = colour
    return pixels


def screen(layers: Iterable[tuple[Any, Any, Colour]]) -> UInt8[Array, "84 84 3"]:
    """The same in JAX, with a pixel for each cell."""
    pixels, cells = jnp.full((_SIDE, _SIDE, 3), _DARK, jnp.uint8), np.arange(_SIDE)
    for corners, sizes, colour in layers:
        starts = jnp.rint(jnp.reshape(corners, (-1, 2)))
        spans = 1.0 * ((starts[..., None] <= cells) & (cells < (starts + sizes)[..., None]))
        is_covered = spans[:, 0].T @ spans[:, 1] > 0
        pixels = jnp.where(is_covered[..., None], np.array(colour, np.uint8), pixels)
    return pixels


_BALL, _PADDLE, _BLOCK = (2, 2), (2, 7), (2, 3)
_TOP, _BOTTOM, _LEFT, _RIGHT, _PADDLE_ROW = 8, 80, 12, 72, 71
_BLOCKS = np.array([(22 + 2 * row, 12 + 3 * column) for row in range(5) for column in range(20)])
_WALLS = np.array([(4, 8), (80, 8), (8, 8), (8, 72)])
_WALL_SIZES = np.array([(4, 68), (4, 68), (72, 4), (72, 4)])
_LIVES = np.array([(1, 8 + 3 * life) for life in range(5)])
_PADDLE_MOVES = np.array([0, 0, -1, 1])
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
        self.observation_space, self.action_space = self._observations(), spaces.Discrete(4)

    def _observations(self) -> spaces.Space[Any]:
        counts = {"Ball": (), "Paddle": (), "Block": (100,), "Wall": (4,)}
        return spaces.Dict({name: object_space(*count) for name, count in counts.items()})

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

        moved = state.paddle[1] + self.paddle_speed * jnp.asarray(_PADDLE_MOVES)[action]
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

    def observe(self, state: Board) -> Any:
        return {
            "Ball": as_object(state.ball, _BALL),
            "Paddle": as_object(state.paddle, _PADDLE),
            "Block": as_object(_BLOCKS, _BLOCK, state.blocks),
            "Wall": as_object(_WALLS, _WALL_SIZES),
        }

    def draw(self, state: Board) -> Any:
        return picture(
            [
                (_WALLS, _WALL_SIZES, _GREY),
                (_BLOCKS[state.blocks], np.subtract(_BLOCK, 0.25), _ORANGE),
                (state.paddle, _PADDLE, _BLUE),
                ([state.ball, *_LIVES[: state.lives]], _BALL, _WHITE),
            ]
        )


class PixelBreakout(ObjectBreakout):
    """The same game, seen as 84×84 colour frames, with the lives that are left above the board."""

    def _observations(self) -> spaces.Space[Any]:
        return spaces.Box(0, 255, (_SIDE, _SIDE, 3), np.uint8)

    def observe(self, state: Board) -> Any:
        return screen(
            [
                (_WALLS, _WALL_SIZES, _GREY),
                (_BLOCKS, state.blocks[:, None] * np.array(_BLOCK), _ORANGE),
                (state.paddle, np.array(_PADDLE), _BLUE),
                (state.ball, np.array(_BALL), _WHITE),
                (_LIVES, (np.arange(5) < state.lives)[:, None] * np.array(_BALL), _WHITE),
            ]
        )


_SIZE = (6, 6)
_FIRST, _LAST = 12, 66  # of the gripper's corner, on either axis
_LANE = 6  # the block keeps this far from the walls, so the gripper can always get behind it
_GRIPPER_MOVES = 2 * np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)])


class Floor(NamedTuple):
    """Top-left corners, as rows and columns."""

    gripper: Int[Array, "2"]
    block: Int[Array, "2"]
    target: Int[Array, "2"]


class ObjectPushing(CompiledEnv):
    """Rest, or move the gripper up, down, left or right. It pushes a block that is in its way.

    A step pays a hundredth for each cell that the block gains on the target. Coming within two
    cells of it, on both axes, pays 1 and ends the game.
    """

    max_episode_steps = 300

    def __init__(self, *, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space = self._observations()
        self.action_space = spaces.Discrete(len(_GRIPPER_MOVES))

    def _observations(self) -> spaces.Space[Any]:
        return spaces.Dict({name: object_space() for name in ("Gripper", "Block", "Target")})

    def initial(self, key: PRNGKeyArray) -> Floor:
        draws = jax.random.uniform(key, (3, 2))
        block = (18 * draws[0]).astype(int)
        away = np.array([5, 0]) + (np.array([9, 18]) * draws[1]).astype(int)
        gripper = jnp.array([_LAST, _FIRST + 2 * (28 * draws[2, 0]).astype(int)])
        return Floor(gripper, 22 + 2 * block, 22 + 2 * ((block + away) % 18))

    def advance(self, state: Floor, action: Array, key: PRNGKeyArray) -> Outcome:
        move = jnp.asarray(_GRIPPER_MOVES)[action]
        gripper = (state.gripper + move).clip(_FIRST, _LAST)
        pushed = state.block + move * overlap(gripper, _SIZE, state.block, _SIZE)
        block = pushed.clip(_FIRST + _LANE, _LAST - _LANE)
        gripper = jnp.where((block == pushed).all(), gripper, state.gripper)
        before, after = (jnp.abs(place - state.target) for place in (state.block, block))
        arrived = (after <= 2).all()
        reward = (before - after).sum() / 100 + arrived
        floor = Floor(gripper, block, state.target)
        return Outcome(floor, reward, arrived, info={"is_success": arrived})

    def observe(self, state: Floor) -> Any:
        return {name.title(): as_object(corner, _SIZE) for name, corner in state._asdict().items()}

    def draw(self, state: Floor) -> Any:
        return picture(_layers_of(state))


class PixelPushing(ObjectPushing):
    """The same game, seen as 84×84 colour frames."""

    def _observations(self) -> spaces.Space[Any]:
        return spaces.Box(0, 255, (_SIDE, _SIDE, 3), np.uint8)

    def observe(self, state: Floor) -> Any:
        return screen(_layers_of(state))


def _layers_of(state: Floor) -> list[tuple[Any, Any, Colour]]:
    return [
        (np.array([_FIRST, _FIRST]), _LAST - _FIRST + _SIZE[0], (60, 60, 68)),
        (state.target - 2, np.add(_SIZE, 4), (70, 150, 90)),
        (state.block, np.array(_SIZE), _ORANGE),
        (state.gripper, np.array(_SIZE), _BLUE),
    ]
