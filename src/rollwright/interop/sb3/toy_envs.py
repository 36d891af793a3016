"""The small environments that the manuals of SB3 and sb3-contrib train on."""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rollwright.envs.values import OPTIONS, Array
from rollwright.errors import SettingError
from rollwright.maths.layout import Layout, flattened
from rollwright.settings import checks
from rollwright.settings.declaration import checked

Reset = tuple[Any, dict[str, Any]]
Step = tuple[Any, float, bool, bool, dict[str, Any]]

_SIDE = 36


class BitFlippingEnv(gymnasium.Env[Any, Any]):
    """Flip bits until all are 1. Each step costs 1, except the one that gets there.

    `rollwright/BitFlipping-v0` is a compiled task of this kind, with a new goal in each episode.

    Args:
        n_bits: How many there are.
        continuous: An action has a number for each bit, and flips those where it is above 0.
        max_steps: Of an episode; by default, `n_bits`.
        discrete_obs_space: Show the bits as one whole number.
        image_obs_space: Show them as the first pixels of a 36×36 image.
        channel_first: The order of that image's axes.
        render_mode: With `"human"`, `render` prints the bits; with `"rgb_array"`, it returns them.
    """

    def __init__(
        self,
        n_bits: int = 10,
        continuous: bool = False,
        max_steps: int | None = None,
        discrete_obs_space: bool = False,
        image_obs_space: bool = False,
        channel_first: bool = True,
        render_mode: str = "human",
    ) -> None:
        most = 30 if discrete_obs_space else _SIDE**2 if image_obs_space else 2**16
        n_bits = checked("n_bits", n_bits, checks.count(1, most))
        if discrete_obs_space and image_obs_space:
            raise SettingError("Give one of discrete_obs_space and image_obs_space.")
        self._shown: spaces.Space[Any] = spaces.MultiBinary(n_bits)
        if discrete_obs_space:
            self._shown = spaces.Discrete(2**n_bits)
        elif image_obs_space:
            shape = (1, _SIDE, _SIDE) if channel_first else (_SIDE, _SIDE, 1)
            self._shown = spaces.Box(0, 255, shape, np.uint8)
        names = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict(dict.fromkeys(names, self._shown))
        self.action_space = spaces.Box(-1, 1, (n_bits,)) if continuous else spaces.Discrete(n_bits)
        self.continuous, self.render_mode = continuous, render_mode
        self.max_steps = checked("max_steps", max_steps or n_bits, checks.count())
        self.state, self.current_step = np.zeros(n_bits, np.int8), 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        super().reset(seed=seed)
        self.state, self.current_step = (
            self.np_random.integers(2, size=len(self.state), dtype=np.int8),
            0,
        )
        return self._observation(), {}

    def step(self, action: Any) -> Step:
        self.state[np.asarray(action) > 0 if self.continuous else action] ^= 1
        self.current_step += 1
        is_there, is_late = bool(self.state.all()), self.current_step >= self.max_steps
        return self._observation(), is_there - 1.0, is_there, is_late, {"is_success": is_there}

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Array:
        """The reward of a step that ends at `achieved_goal`, for one goal or a batch."""
        same = np.equal(achieved_goal, desired_goal)
        return same.reshape(-1, math.prod(self._shown.shape or ())).all(1).astype(np.float32) - 1

    def render(self) -> Any:
        return self.state.copy() if self.render_mode == "rgb_array" else print(self.state)

    def _observation(self) -> dict[str, Any]:
        now, goal = self.state, np.ones_like(self.state)
        shown = {"observation": now, "achieved_goal": now, "desired_goal": goal}
        return {name: self._as_shown(bits) for name, bits in shown.items()}

    def _as_shown(self, bits: Array) -> Any:
        if isinstance(self._shown, spaces.Discrete):
            return int(bits @ 2 ** np.arange(len(bits)))
        if isinstance(self._shown, spaces.Box):
            pixels = np.pad(255 * bits.astype(np.uint8), (0, _SIDE**2 - len(bits)))
            return pixels.reshape(self._shown.shape)
        return bits.copy()


class SimpleMultiObsEnv(gymnasium.Env[Any, Any]):
    """Walk round the edge of a grid to its far corner, which pays 1. Other steps cost 0.1.

    Each row is shown as a random `vec`, and each column as a random `img`.

    Args:
        num_col: The grid's width.
        num_row: Its height.
        random_start: Start in any cell of the edge, not in the first corner.
        discrete_actions: Choose left, down, right or up; or else give a number for each.
        channel_last: The order of the image's axes.
    """

    _MOVES = ((0, -1), (1, 0), (0, 1), (-1, 0))
    max_count = 100

    def __init__(
        self,
        num_col: int = 4,
        num_row: int = 4,
        random_start: bool = True,
        discrete_actions: bool = True,
        channel_last: bool = True,
    ) -> None:
        sides = checks.count(2, 256)
        rows, columns = checked("num_row", num_row, sides), checked("num_col", num_col, sides)
        shape = (64, 64, 1) if channel_last else (1, 64, 64)
        vec, img = spaces.Box(0, 1, (5,), np.float64), spaces.Box(0, 255, shape, np.uint8)
        self.observation_space = spaces.Dict(vec=vec, img=img)
        self.action_space = spaces.Discrete(4) if discrete_actions else spaces.Box(0, 1, (4,))
        self.random_start, self.discrete_actions = random_start, discrete_actions
        signs = np.random.default_rng(0)  # the same in every copy, or no policy would carry over
        self._vectors = signs.random((rows, 5))
        self._images = signs.integers(256, size=(columns, *shape), dtype=np.uint8)
        self._edge = [
            (row, column)
            for row, column in np.ndindex(rows, columns)
            if row in (0, rows - 1) or column in (0, columns - 1)
        ]
        self._cell, self.count = self._edge[0], 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        super().reset(seed=seed)
        start = self.np_random.integers(len(self._edge) - 1) if self.random_start else 0
        self._cell, self.count = self._edge[start], 0
        return self._observation(), {}

    def step(self, action: Any) -> Step:
        down, right = self._MOVES[int(action if self.discrete_actions else np.argmax(action))]
        if (cell := (self._cell[0] + down, self._cell[1] + right)) in self._edge:
            self._cell = cell
        self.count += 1
        is_there, is_late = self._cell == self._edge[-1], self.count > self.max_count
        reward = 1.0 if is_there else -0.1
        return self._observation(), reward, is_there, is_late, {"got_to_end": is_there}

    def render(self) -> None:
        print("In row {}, column {}".format(*self._cell))

    def _observation(self) -> dict[str, Array]:
        row, column = self._cell
        return {"vec": self._vectors[row].copy(), "img": self._images[column].copy()}


class _InvalidActions(gymnasium.Env[Any, Any]):
    """Repeat the observation to earn 1. Some of the wrong options are masked, anew at each step."""

    def __init__(self, space: spaces.Space[Any], ep_length: int, n_invalid_actions: int) -> None:
        self.observation_space = self.action_space = space
        (self._leaf,) = Layout(space, "action").leaves
        wrong = checks.count(0, int(self._leaf.options.sum()) - self._leaf.size)
        self.n_invalid_actions = checked("n_invalid_actions", n_invalid_actions, wrong)
        self.ep_length = checked("ep_length", ep_length, checks.count())
        self.current_step = 0
        self._draw()

    def _draw(self) -> None:
        leaf, random = self._leaf, self.np_random
        self.state = random.integers(leaf.options).reshape(leaf.shape).astype(leaf.dtype)[()]
        wrong = np.flatnonzero(flattened(leaf, self.state) == 0)
        self.invalid_actions = random.choice(wrong, self.n_invalid_actions, replace=False).tolist()

    def reset(self, *, seed: int | None = None, options: Any = None) -> Reset:
        super().reset(seed=seed)
        self.current_step = 0
        self._draw()
        return self.state, {}

    def step(self, action: Any) -> Step:
        reward = float(np.all(self.state == action))
        self.current_step += 1
        self._draw()
        return self.state, reward, False, self.current_step >= self.ep_length, {}

    def action_masks(self) -> Array:
        """A flag for each option: whether it is legal now."""
        mask = np.ones(self._leaf.options.sum(), bool)
        mask[self.invalid_actions] = False
        return mask


class InvalidActionEnvDiscrete(_InvalidActions):
    """Repeat one of `dim` numbers to earn 1, while `n_invalid_actions` others are masked."""

    def __init__(
        self, dim: int | None = None, ep_length: int = 100, n_invalid_actions: int = 0
    ) -> None:
        space: Any = spaces.Discrete(checked("dim", 1 if dim is None else dim, OPTIONS))
        super().__init__(space, ep_length, n_invalid_actions)


class InvalidActionEnvMultiDiscrete(_InvalidActions):
    """The same, with a number below each of `dims`."""

    def __init__(
        self, dims: Sequence[int] | None = None, ep_length: int = 100, n_invalid_actions: int = 0
    ) -> None:
        counts = [checked("dims", each, OPTIONS) for each in ((1, 1) if dims is None else dims)]
        super().__init__(spaces.MultiDiscrete(counts), ep_length, n_invalid_actions)


class InvalidActionEnvMultiBinary(_InvalidActions):
    """The same, with `dims` bits."""

    def __init__(
        self, dims: int | None = None, ep_length: int = 100, n_invalid_actions: int = 0
    ) -> None:
        space = spaces.MultiBinary(checked("dims", 1 if dims is None else dims, OPTIONS))
        super().__init__(space, ep_length, n_invalid_actions)
