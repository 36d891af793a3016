"""Playing the game itself through a level: a policy for that level, behind `predict`."""

import functools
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
from rollwright.settings.static import Static
from rollwright.skills.aims import Motion, at_random
from rollwright.skills.controls import Controls, Options
from rollwright.skills.levels import Course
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


class _Flight(Rules):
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


@functools.partial(jax.jit, static_argnums=0)
def _step(
    rules: Static[_Flight],
    variables: Any,
    state: Any,
    frames: Array,
    starts: Array,
    clock: Array,
    repeats: Array,
) -> Any:
    flight = rules.value.given(variables)
    keys = jax.random.split(keys_at(clock[:2], clock[2:]), len(frames))
    return jax.vmap(flight.step, (0, 0, 0, 0, None))(state, frames, starts, keys, repeats)


class Pilot:
    """Its `state` carries the latest frames, and the options that are under way."""

    def __init__(self, course: Course, player: Player, spaces: Spaces, seed: int) -> None:
        self._flight, self._spaces = _Flight(course, player), spaces
        self._rules = self._flight.frozen(), self._flight.variables()
        self._origin, self._calls = origins(seed, Stream.PREDICT)[0], 0
        self._blanks: dict[int, Any] = {}

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
    ) -> tuple[Any, Any]:
        """As a chain's."""
        seen, starts, is_batch = read_inputs(self._spaces, observation, episode_start, None)
        frames = self._flight.course.scene.frame(seen.observation, starts.shape)
        starts, blank = starts | (state is None), self._blank(frames)
        require_state(state, blank)
        self._calls += 1
        clock, state = np.r_[self._origin, clock_at(self._calls)], blank if state is None else state
        action, state = _step(*self._rules, state, frames, starts, clock, bool(deterministic))
        action = values.action_for_environment(self._spaces.action, np.asarray(action))
        action = action if is_batch else values.take(self._spaces.action, action, 0)
        return action, jax.tree.map(np.asarray, state)

    def _blank(self, frames: Any) -> Any:
        if len(frames) not in self._blanks:
            shapes = jax.eval_shape(jax.vmap(self._flight.begin), frames)
            zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
            self._blanks[len(frames)] = zeros
        return self._blanks[len(frames)]
