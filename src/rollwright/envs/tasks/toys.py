"""Small tasks that each test one ability: hindsight, vision, memory, risk or adaptation."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from rollwright.envs import values
from rollwright.envs.compiled import CompiledEnv, Outcome
from rollwright.envs.values import Array as NumpyArray
from rollwright.errors import SettingError
from rollwright.settings import checks
from rollwright.settings.declaration import checked


class BitFlipping(CompiledEnv):
    """Flip one bit a step to turn a random string into another, within `n_bits` steps.

    Every step costs 1, except the one that gets there. The state is both strings.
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


# For each state: its two payouts, and the chance of the second.
_PAYOUTS = np.array([[0, 0, 0], [-2, 10, 0.5], [2, 7, 0.1], [0, 0, 0], [1, 1, 0], [6, 6, 0]])
_FORK, _FORK_OTHER_WAY = 3, 5
_BENDS, _BEND_LENGTH, _PRIZE = 3, 3, 10.0


class Routes(CompiledEnv):
    """The first action's largest coordinate picks a route, which pays at the second step.

    Gamble pays −2 or 10, evenly. Bonus pays 2, or 7 one time in ten. Fork shows which of 0 and 6
    it will pay, after a fair coin. Safe pays 1. Observations are one-hot.
    """

    metadata = {"render_modes": []}  # noqa: RUF012 - Gymnasium's
    names: ClassVar = ("gamble", "bonus", "fork", "safe")
    """Of the routes, in the order of the action's coordinates."""
    observation_space = spaces.Box(0, 1, (len(_PAYOUTS),))
    action_space = spaces.Box(-1, 1, (len(names),))

    def initial(self, key: PRNGKeyArray) -> Array:
        return jnp.int32(0)

    def advance(self, state: Array, action: Array, key: PRNGKeyArray) -> Outcome:
        luck, route = jax.random.uniform(key), 1 + action.argmax()
        route = jnp.where((route == _FORK) & (luck < 0.5), _FORK_OTHER_WAY, route)
        usual, other, chance = jnp.asarray(_PAYOUTS)[state]
        reward = jnp.where(luck < chance, other, usual)
        return Outcome(jnp.where(state == 0, route, state), reward, terminated=state > 0)

    def observe(self, state: Array) -> Array:
        return jax.nn.one_hot(state, len(_PAYOUTS))


class Shortcuts(CompiledEnv):
    """A road with three bends. At each, a positive action takes the shortcut.

    Every step costs 1, and the end pays 10. A bend takes three steps. Its shortcut takes one, but
    with probability `chance` it costs `loss` more. The position is observed one-hot.
    """

    metadata = {"render_modes": []}  # noqa: RUF012 - Gymnasium's
    observation_space = spaces.Box(0, 1, (_BENDS * _BEND_LENGTH,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, *, chance: float = 0.05, loss: float = 20.0) -> None:
        super().__init__()
        self.chance = checked("chance", chance, checks.number(0, 1))
        self.loss = checked("loss", loss, checks.number(0))

    def initial(self, key: PRNGKeyArray) -> Array:
        return jnp.int32(0)

    def advance(self, state: Array, action: Array, key: PRNGKeyArray) -> Outcome:
        cuts = (state % _BEND_LENGTH == 0) & (action[0] > 0)
        falls = cuts & (jax.random.uniform(key) < self.chance)
        state += jnp.where(cuts, _BEND_LENGTH, 1)
        arrived = state == _BENDS * _BEND_LENGTH
        return Outcome(state, _PRIZE * arrived - 1 - self.loss * falls, arrived)

    def observe(self, state: Array) -> Array:
        return jax.nn.one_hot(state, _BENDS * _BEND_LENGTH)

    def returns(self, shortcuts: int) -> tuple[NumpyArray, NumpyArray]:
        """The possible returns of taking this many shortcuts, rising, and their probabilities."""
        falls = np.arange(shortcuts, -1, -1)
        steps = shortcuts + (_BENDS - shortcuts) * _BEND_LENGTH
        ways = np.array([math.comb(shortcuts, count) for count in falls])
        probs = ways * self.chance**falls * (1 - self.chance) ** (shortcuts - falls)
        return _PRIZE - steps - self.loss * falls, probs


def _vector(name: str, value: Any, length: int | None, wanted: str) -> Array:
    """It may be traced, so only its shape is looked at."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        array = jnp.asarray(value, jnp.float32)
        if array.shape == (length or max(array.size, 1),):
            return array
    raise SettingError(f"{name} must be {wanted}, got {value!r:.60}.")


class Bandit(CompiledEnv):
    """An episode is one pull of an arm, which pays 1 with that arm's chance, and otherwise 0.

    In the family, every chance is uniform from 0 to 1. Without `chances`, they rise evenly over
    the `arms`, of which there are five by default.
    """

    metadata = {"render_modes": []}  # noqa: RUF012 - Gymnasium's
    observation_space = spaces.Box(0, 1, (1,))

    def __init__(
        self, chances: Sequence[float] | Array | None = None, *, arms: int | None = None
    ) -> None:
        super().__init__()
        arms = checked("arms", arms, checks.optional(values.OPTIONS))
        evenly = np.linspace(0, 1, (arms or 5) + 2)[1:-1]
        given = evenly if chances is None else chances
        self.chances = _vector("chances", given, arms, "one number for each arm")
        self.action_space = spaces.Discrete(len(self.chances))

    def sample_task(self, key: PRNGKeyArray) -> "Bandit":
        """A bandit with as many arms, and random chances."""
        return self._given({"chances": jax.random.uniform(key, self.chances.shape)})

    def initial(self, key: PRNGKeyArray) -> None:
        return None

    def advance(self, state: None, action: Array, key: PRNGKeyArray) -> Outcome:
        return Outcome(None, jax.random.uniform(key) < self.chances[action], terminated=True)

    def observe(self, state: None) -> Array:
        return jnp.zeros(1)


class PointNavigation(CompiledEnv):
    """Steer a point from the origin to a `goal` that it cannot see, by up to 0.1 on each axis.

    Each of 20 steps costs the distance that is left. In the family, goals lie on the upper half
    of the unit circle.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012 - Gymnasium's
    observation_space = spaces.Box(-2, 2, (2,))
    action_space = spaces.Box(-1, 1, (2,))
    max_episode_steps = 20

    def __init__(self, goal: Any = (0.0, 1.0), *, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.goal = _vector("goal", goal, 2, "two numbers")

    def sample_task(self, key: PRNGKeyArray) -> "PointNavigation":
        """The same task with a random goal."""
        angle = jax.random.uniform(key, maxval=np.pi)
        return self._given({"goal": jnp.stack([jnp.cos(angle), jnp.sin(angle)])})

    def initial(self, key: PRNGKeyArray) -> Array:
        return jnp.zeros(2)

    def advance(self, state: Array, action: Array, key: PRNGKeyArray) -> Outcome:
        position = jnp.clip(state + 0.1 * action, -2, 2)
        return Outcome(position, -jnp.linalg.norm(position - self.goal))

    def observe(self, state: Array) -> Array:
        return state

    def draw(self, state: Any) -> Any:
        y, x = np.mgrid[1.5:-1.5:256j, -1.5:1.5:256j]
        picture = np.full((256, 256, 3), 245, np.uint8)
        picture[(np.abs(np.hypot(x, y) - 1) < 0.01) & (y >= 0)] = 190
        for centre, radius, colour in ((self.goal, 0.1, (90, 170, 100)), (state, 0.06, 40)):
            picture[np.hypot(x - float(centre[0]), y - float(centre[1])) < radius] = colour
        return picture
