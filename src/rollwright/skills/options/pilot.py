"""Playing the game itself through a level: a policy for that level, behind `predict`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from rollwright.agents.prediction import read_inputs, require_state
from rollwright.envs import values
from rollwright.envs.rules import Rules
from rollwright.maths.layout import Spaces
from rollwright.maths.randomness import Stream, branch, clock_at, keys_at, origins
from rollwright.maths.trees import where
from rollwright.skills.options.aims import Motion, at_random
from rollwright.skills.options.binding import bound
from rollwright.skills.options.controls import Controls, Options
from rollwright.skills.options.course import Course
from rollwright.training.frozen import Player


class Wanderer(Player):
    """Chooses at random, and keeps each choice for `mean_hold` frames on average."""

    def __init__(self, space: Any, mean_hold: float) -> None:
        self.space, self.mean_hold = space, mean_hold

    @classmethod
    def of(cls, controls: Controls) -> "Wanderer":
        """For as long as these take to show an effect."""
        return cls(
            controls.space, (controls.aim if isinstance(controls, Options) else Motion).patience
        )

    def blank_memory(self) -> tuple[Array, Array]:
        return at_random(self.space, jax.random.key(0)), jnp.array(True)

    def act(self, observation: Any, mask: Any, memory: Any, key: PRNGKeyArray) -> tuple[Any, Any]:
        is_over = memory[1] | (jax.random.uniform(key) * self.mean_hold < 1)
        choice = jnp.where(is_over, at_random(self.space, branch(key, 1)), memory[0])
        return choice, (choice, jnp.array(False))


class Steady(Player):
    """Always makes one choice."""

    def __init__(self, choice: Any) -> None:
        self.choice = jax.device_put(choice)

    def act(self, observation: Any, mask: Any, memory: Any, key: PRNGKeyArray) -> tuple[Any, Any]:
        return self.choice, None


class _Playing(Rules):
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

    def __init__(self, course: Course, player: Player, spaces: Spaces, seed: int) -> None:
        self._playing, self._spaces = _Playing(course, player), spaces
        self._step = bound(_step, self._playing)
        self._origin, self._calls = origins(seed, Stream.PREDICT)[0], 0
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
        clock, state = np.r_[self._origin, clock_at(self._calls)], blank if state is None else state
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
