"""A pixel game that trains in a minute."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Int, PRNGKeyArray

from rollwright.envs.compiled import CompiledEnv, Outcome
from rollwright.settings import checks
from rollwright.settings.declaration import checked

_CELLS, _CELL = 9, 4  # of a side, and a cell's pixels: the CNN's strides crop none of 36


class Court(NamedTuple):
    ball: Int[Array, "2"]
    """Its row and column."""
    paddle: Int[Array, ""]


class Catch(CompiledEnv):
    """Move left, stay or move right, to be under a falling ball.

    A catch pays 1 and a miss −1. Both start in random columns, and the ball is always in reach.
    Random play catches one in nine. Pictures are 36×36×1, or with `channels_first` 1×36×36.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012 - Gymnasium's

    def __init__(self, *, channels_first: bool = False, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        side, channels_first = (
            _CELLS * _CELL,
            checked("channels_first", channels_first, checks.flag),
        )
        shape = (1, side, side) if channels_first else (side, side, 1)
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)
        self.action_space = spaces.Discrete(3)

    def initial(self, key: PRNGKeyArray) -> Court:
        ball, paddle = jax.random.randint(key, (2,), 0, _CELLS)
        return Court(jnp.array([0, ball]), paddle)

    def advance(self, state: Court, action: Array, key: PRNGKeyArray) -> Outcome:
        court = Court(state.ball.at[0].add(1), jnp.clip(state.paddle + action - 1, 0, _CELLS - 1))
        landed = court.ball[0] == _CELLS - 1
        caught = landed & (court.ball[1] == court.paddle)
        return Outcome(court, 2.0 * caught - landed, landed, info={"is_success": caught})

    def observe(self, state: Court) -> Array:
        rows, columns = np.indices((_CELLS * _CELL,) * 2) // _CELL
        ball = (rows == state.ball[0]) & (columns == state.ball[1])
        paddle = (rows == _CELLS - 1) & (columns == state.paddle)
        picture = jnp.where(ball, 255, jnp.where(paddle, 160, 0)).astype(jnp.uint8)
        return picture.reshape(self.observation_space.shape)

    def draw(self, state: Court) -> Any:
        grey = np.asarray(self.observe(state)).squeeze()
        return np.kron(grey[..., None], np.ones((8, 8, 3), np.uint8))
