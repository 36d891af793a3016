"""A gripper pushes a block to a target, observed as objects."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Int, PRNGKeyArray

from rollwright.envs.compiled import CompiledEnv, Outcome
from rollwright.envs.tasks.boxes import as_object, object_space, overlap, picture

_SIZE = (6, 6)
_FIRST, _LAST = 12, 66  # of the gripper's corner, on either axis
_LANE = 6  # the block keeps this far from the walls, so the gripper can always get behind it
_MOVES = 2 * np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)])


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
        names = ("Gripper", "Block", "Target")
        self.observation_space = spaces.Dict({name: object_space() for name in names})
        self.action_space = spaces.Discrete(len(_MOVES))

    def initial(self, key: PRNGKeyArray) -> Floor:
        draws = jax.random.uniform(key, (3, 2))
        block = (18 * draws[0]).astype(int)
        away = np.array([5, 0]) + (np.array([9, 18]) * draws[1]).astype(int)
        gripper = jnp.array([_LAST, _FIRST + 2 * (28 * draws[2, 0]).astype(int)])
        return Floor(gripper, 22 + 2 * block, 22 + 2 * ((block + away) % 18))

    def advance(self, state: Floor, action: Array, key: PRNGKeyArray) -> Outcome:
        move = jnp.asarray(_MOVES)[action]
        gripper = (state.gripper + move).clip(_FIRST, _LAST)
        pushed = state.block + move * overlap(gripper, _SIZE, state.block, _SIZE)
        block = pushed.clip(_FIRST + _LANE, _LAST - _LANE)
        gripper = jnp.where((block == pushed).all(), gripper, state.gripper)
        before, after = (jnp.abs(place - state.target) for place in (state.block, block))
        arrived = (after <= 2).all()
        reward = (before - after).sum() / 100 + arrived
        floor = Floor(gripper, block, state.target)
        return Outcome(floor, reward, arrived, info={"is_success": arrived})

    def observe(self, state: Floor) -> dict[str, Array]:
        return {name.title(): as_object(corner, _SIZE) for name, corner in state._asdict().items()}

    def draw(self, state: Floor) -> Any:
        return picture(
            [
                ((_FIRST, _FIRST), _LAST - _FIRST + _SIZE[0], (60, 60, 68)),
                (state.target - 2, np.add(_SIZE, 4), (70, 150, 90)),
                (state.block, _SIZE, (225, 130, 60)),
                (state.gripper, _SIZE, (90, 160, 230)),
            ]
        )
