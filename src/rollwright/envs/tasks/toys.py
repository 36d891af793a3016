"""Small tasks that each test one ability: hindsight, vision, and remembering an earlier task."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from rollwright.envs import values
from rollwright.envs.compiled import CompiledEnv, Outcome
from rollwright.settings import checks
from rollwright.settings.declaration import checked


class BitFlipping(CompiledEnv):
    """Flip one bit a step to turn a random string into another, within `n_bits` steps.

    Every step costs 1, but for the one that gets there. The state is both strings.
    """

    metadata = {"render_modes": []}  # noqa: RUF012 - Gymnasium's

    def __init__(self, n_bits: int = 15) -> None:
        super().__init__()
        self._n_bits = self.max_episode_steps = n_bits = checked("n_bits", n_bits, values.OPTIONS)
        names = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict({name: spaces.MultiBinary(n_bits) for name in names})
        self.action_space = spaces.Discrete(n_bits)

    def initial(self, key: PRNGKeyArray) -> Bool[Array, "2 bits"]:
        bits, goal = jax.random.bernoulli(key, shape=(2, self._n_bits))
        return jnp.stack([bits, goal.at[0].set(goal[0] ^ (bits == goal).all())])

    def advance(self, state: Array, action: Array, key: PRNGKeyArray) -> Outcome:
        state = state.at[0, action].set(~state[0, action])
        done = self.compute_terminated(state[0], state[1], {})
        return Outcome(state, done - 1.0, done, info={"is_success": done})

    def observe(self, state: Array) -> dict[str, Array]:
        return {"observation": state[0], "achieved_goal": state[0], "desired_goal": state[1]}

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        """The reward of a step that ends at `achieved_goal`."""
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        """Whether such a step ends the episode."""
        return (achieved_goal == desired_goal).all(-1)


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


_FLAG_AND_SLOPE = {"A": (0.0, 0.8), "B": (0.25, -0.8)}


class Forgetting(CompiledEnv):
    """One step: see x and the task's flag, and pay the squared distance from 0.8x (A) or −0.8x (B).

    `task` is `"A"` or `"B"`. The best return is 0. Either task's best policy scores −0.853 on
    the other.
    """

    metadata = {"render_modes": []}  # noqa: RUF012 - Gymnasium's
    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, task: str = "A") -> None:
        super().__init__()
        task = checked("task", task, checks.choice("task", list(_FLAG_AND_SLOPE)))
        self._flag, self._slope = _FLAG_AND_SLOPE[task]

    def initial(self, key: PRNGKeyArray) -> Array:
        return jax.random.uniform(key, minval=-1.0)

    def advance(self, state: Array, action: Array, key: PRNGKeyArray) -> Outcome:
        return Outcome(state, -((action[0] - self._slope * state) ** 2), terminated=True)

    def observe(self, state: Array) -> Array:
        return jnp.array([state, self._flag])
