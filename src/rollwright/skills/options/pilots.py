"""Playing the game itself through a level, and the simple players that do so."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from rollwright.agents.policy import read_inputs, require_state
from rollwright.envs import values
from rollwright.envs.opening import EnvSpec
from rollwright.envs.traceable import Traceable
from rollwright.errors import SettingError
from rollwright.maths.layout import Spaces
from rollwright.maths.randomness import (
    Stream,
    base_keys,
    branch,
    keys_at,
    step_count_at,
)
from rollwright.maths.trees import where
from rollwright.skills.options.aims import Motion, at_random
from rollwright.skills.options.course import Controls, Course, Options
from rollwright.skills.options.levels import bound
from rollwright.skills.vision.tracker import Tracker
from rollwright.training.frozen import Player

_ACTIONS_HOLD = 4.0  # frames; long enough to see a delay out


class Wanderer(Player):
    """Chooses at random, and keeps each choice for `mean_hold` frames on average."""

    def __init__(self, space: Any, mean_hold: float) -> None:
        self.space, self.mean_hold = space, mean_hold

    @classmethod
    def of(cls, controls: Controls) -> "Wanderer":
        """For as long as these take to show an effect, but not so long as to live at the walls."""
        if not isinstance(controls, Options):
            return cls(controls.space, _ACTIONS_HOLD)
        aim, hold = controls.aim, float(controls.aim.patience)
        if isinstance(aim, Motion):
            scale = jax.device_get(aim.subject.scale)
            hold = float(np.clip((scale.spread / scale.unit)[:2].max() / 2, 1.5, hold))
        return cls(controls.space, hold)

    def blank_memory(self) -> tuple[Array, Array]:
        return at_random(self.space, jax.random.key(0)), jnp.array(True)

    def act(self, observation: Any, mask: Any, memory: Any, key: PRNGKeyArray) -> tuple[Any, Any]:
        is_over = memory[1] | (jax.random.uniform(key) * self.mean_hold < 1)
        choice = jnp.where(is_over, at_random(self.space, branch(key, 1)), memory[0])
        return choice, (choice, jnp.array(False))


class Roamer(Wanderer):
    """A wanderer among motions that turns back at the ends of its range, and so meets more.

    It observes a task whose top is the object that it moves.
    """

    def __init__(self, options: Options) -> None:
        assert isinstance(options.aim, Motion)
        super().__init__(options.space, Wanderer.of(options).mean_hold)
        scale, steps = options.aim.subject.scale, options.aim.modes.steps
        strides = (
            steps * (1 + options.aim.subject.delay / 2) / jnp.maximum(scale.spread, scale.unit)
        )
        moves = jnp.abs(steps) > options.aim.modes.tolerances
        self.strides = jnp.pad((strides * moves)[:, :2], ((0, len(options.triggers)), (0, 0)))

    def act(self, observation: Any, mask: Any, memory: Any, key: PRNGKeyArray) -> tuple[Any, Any]:
        choice, _ = super().act(observation, mask, memory, key)
        place = observation["position 0"][:2]
        is_open = ((place + self.strides / 2) * jnp.sign(self.strides) <= 1).all(1)
        other = jnp.where(is_open, jax.random.uniform(branch(key, 2), is_open.shape), -1).argmax()
        choice = jnp.where(is_open[choice], choice, other)
        return choice, (choice, jnp.array(False))


class Steady(Player):
    """Always makes one choice."""

    def __init__(self, choice: Any) -> None:
        self.choice = jax.device_put(choice)

    def act(self, observation: Any, mask: Any, memory: Any, key: PRNGKeyArray) -> tuple[Any, Any]:
        return self.choice, None


class _Playing(Traceable):
    """A player on a course, fed the frames of a game that something else steps."""

    def __init__(self, course: Course, player: Player) -> None:
        self.course, self.player = course, player

    def begin(self, frame: Array) -> Any:
        return self.course.begin(frame, jax.random.key(0)), self.player.blank_memory()

    def step(
        self, state: Any, frame: Array, starts: Array, key: PRNGKeyArray, repeats: Array
    ) -> Any:
        course = self.course
        followed = course.follow(state[0], frame, key).state, state[1]
        progress, memory = where(starts, self.begin(frame), followed)
        key = jax.lax.select(repeats, jax.random.fold_in(jax.random.key(0), progress.past.age), key)
        choice, memory = self.player.act(
            course.observe(progress), course.legal(progress), memory, key
        )
        action, progress = course.act(progress, choice, branch(key, 32))
        return action, (progress, memory)


def _step(
    playing: _Playing, state: Any, frames: Array, starts: Array, clock: Array, repeats: Array
) -> Any:
    keys = jax.random.split(keys_at(clock[:2], clock[2:]), len(frames))
    return jax.vmap(playing.step, (0, 0, 0, 0, None))(state, frames, starts, keys, repeats)


class Pilot:
    """A policy for the game. Its `state` carries the latest frames, and the options under way."""

    own_env: EnvSpec | None = None
    """The chain's id and its arguments, which hold when an evaluation names that id."""

    def __init__(self, course: Course, player: Player, spaces: Spaces, seed: int) -> None:
        self._playing, self._spaces = _Playing(course, player), spaces
        self._step = bound(_step, self._playing)
        self._origin, self._calls = base_keys(seed, Stream.PREDICT)[0], 0
        self._blanks: dict[int, Any] = {}

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
    ) -> tuple[Any, Any]:
        """The game's action for an observation, or a batch; and the history to pass back in."""
        seen, starts, is_batch = read_inputs(self._spaces, observation, episode_start, None)
        frames = self._playing.course.scene.frame(seen.observation, starts.shape)
        starts, blank = starts | (state is None), self._blank(frames)
        require_state(state, blank)
        self._calls += 1
        clock, state = (
            np.r_[self._origin, step_count_at(self._calls)],
            blank if state is None else state,
        )
        action, state = self._step(state, frames, starts, clock, bool(deterministic))
        action = values.action_for_environment(self._spaces.action, np.asarray(action))
        action = action if is_batch else values.take(self._spaces.action, action, 0)
        return action, jax.tree.map(np.asarray, state)

    def _blank(self, frames: Any) -> Any:
        if len(frames) not in self._blanks:
            shapes = jax.eval_shape(jax.vmap(self._playing.begin), frames)
            zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
            self._blanks[len(frames)] = zeros
        return self._blanks[len(frames)]


class SightedPilot(Pilot):
    """Its `state` also carries a tracker's memory for each environment."""

    def __init__(
        self, course: Course, player: Player, spaces: Spaces, seed: int, tracker: Tracker
    ) -> None:
        objects = Spaces.of(tracker.observation_space, spaces.action.space)
        super().__init__(course, player, objects, seed)
        self._of_frames, self._tracker = spaces, tracker

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
    ) -> tuple[Any, Any]:
        seen, starts, is_batch = read_inputs(self._of_frames, observation, episode_start, None)
        memories, below = [None] * len(starts), None
        if state is not None:
            is_pair = isinstance(state, tuple) and len(state) == 2
            if not (is_pair and isinstance(state[0], np.ndarray) and len(state[0]) == len(starts)):
                raise SettingError("state must be None, or what predict returned for such a batch.")
            memories, below = state
        tracked = [
            self._tracker.track(frame, None if is_new else memory)
            for frame, memory, is_new in zip(seen.observation, memories, starts, strict=True)
        ]
        objects = values.stack(self._spaces.observation, [each for each, _ in tracked])
        action, below = super().predict(objects, below, starts, deterministic)
        action = action if is_batch else values.take(self._spaces.action, action, 0)
        return action, (np.stack([memory for _, memory in tracked]), below)
