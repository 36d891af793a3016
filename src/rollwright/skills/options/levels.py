"""A level of a chain as an ordinary environment."""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from rollwright.compilation.sharing import shared
from rollwright.envs.compiled import CompiledEnv, Outcome
from rollwright.envs.traceable import Traceable
from rollwright.maths.randomness import (
    as_key,
    branch,
    random_words,
)
from rollwright.settings.hyperparameters import Static
from rollwright.skills.options.aims import Features, Place
from rollwright.skills.options.course import Course, Progress


def bound(function: Callable[..., Any], rules: Traceable) -> Callable[..., Any]:
    """`function`, with these rules as its first argument. Equal rules share its compiled code."""
    # Flattened once here: walking the options' networks would cost more than running them.
    arrays, structure = jax.tree.flatten(rules._variables())
    return functools.partial(_call.of(function, rules._frozen(), structure), arrays)


@shared(3)
def _call(
    function: Callable[..., Any],
    rules: Static[Traceable],
    structure: Any,
    arrays: Any,
    *arguments: Any,
) -> Any:
    return function(rules.value._given(structure.unflatten(arrays)), *arguments)


_OWN_KEYS = 2**12  # far from any branch that the game takes


class CompiledLevel(CompiledEnv):
    """On a compiled game."""

    def __init__(self, game: CompiledEnv, course: Course) -> None:
        super().__init__()
        self.game, self.course = game, course
        self.metadata, self.max_episode_steps = game.metadata, game.max_episode_steps
        self.observation_space = course.observation_space()
        self.action_space = course.controls.space

    def initial(self, key: PRNGKeyArray, **options: Any) -> tuple[Any, Progress]:
        state = self.game.initial(key, **options)
        return state, self.course.begin(self._frame(state), branch(key, _OWN_KEYS))

    def advance(self, state: tuple[Any, Progress], action: Array, key: PRNGKeyArray) -> Outcome:
        primitive, progress = self.course.act(state[1], action, branch(key, _OWN_KEYS))
        game = self.game.advance(state[0], primitive, key)
        own = self.course.follow(progress, self._frame(game.state), branch(key, 2 * _OWN_KEYS))
        return self.course.with_game(own, game)._replace(state=(game.state, own.state))

    def _frame(self, state: Any) -> Array:
        return jnp.asarray(self.course.scene.frame(self.game.observe(state)))

    def observe(self, state: tuple[Any, Progress]) -> Features:
        return self.course.observe(state[1])

    def legal_actions(self, state: tuple[Any, Progress]) -> Array | None:
        return self.course.legal(state[1])

    def draw(self, state: tuple[Any, Progress]) -> Any:
        return self.game.draw(state[0])

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        """For hindsight, where the option takes a parameter."""
        assert isinstance(self.course.aim, Place)
        return self.course.aim.compute_reward(achieved_goal, desired_goal)


class HostLevel(gymnasium.Env[Any, Any]):
    """On a game that Python steps."""

    def __init__(self, game: gymnasium.Env[Any, Any], course: Course) -> None:
        self.game, self.course = game, course
        self.metadata, self.render_mode = game.metadata, game.render_mode
        self.observation_space = course.observation_space()
        self.action_space = course.controls.space
        self._begin, self._act, self._follow = (bound(f, course) for f in (_begin, _act, _follow))
        self._aim = course.aim._given(jax.device_get(course.aim._variables()))  # free of JAX calls
        self._progress: Progress | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        frame = self.course.scene.frame(self.game.reset(seed=seed, options=options)[0])
        self._progress, seen = self._begin(frame, random_words(self.np_random))
        return jax.device_get(seen)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._progress is None:
            raise gymnasium.error.ResetNeeded("Call reset() first.")
        choice = np.asarray(action, np.float32 if self.action_space.shape else np.int32)
        primitive, progress = self._act(self._progress, choice, random_words(self.np_random))
        game = Outcome._make(self.game.step(int(primitive)))
        frame = self.course.scene.frame(game.state)
        self._progress, *results = self._follow(progress, frame, random_words(self.np_random))
        own, (observation, mask) = jax.tree.map(np.array, results)
        _, reward, terminated, truncated, info = self.course.with_game(own, game)
        return (
            observation,
            np.asarray(reward).item(),
            bool(terminated),
            bool(truncated),
            {**info, **mask},
        )

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        """For hindsight, where the option takes a parameter."""
        assert isinstance(self._aim, Place)
        return self._aim.compute_reward(achieved_goal, desired_goal)


def _seen(course: Course, progress: Progress) -> tuple[Features, dict[str, Array]]:
    mask = course.legal(progress)
    return course.observe(progress), {} if mask is None else {"action_mask": mask.astype(jnp.int8)}


def _begin(course: Course, frame: Array, words: Array) -> Any:
    progress = course.begin(frame, as_key(words))
    return progress, _seen(course, progress)


def _act(course: Course, progress: Progress, choice: Any, words: Array) -> Any:
    return course.act(progress, choice, as_key(words))


def _follow(course: Course, progress: Progress, frame: Array, words: Array) -> Any:
    outcome = course.follow(progress, frame, as_key(words))
    return outcome.state, outcome._replace(state=None), _seen(course, outcome.state)
