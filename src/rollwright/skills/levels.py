"""A level of a chain as an ordinary environment. One of its steps is one frame of the game."""

import functools
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray

from rollwright.envs.compiled import CompiledEnv, Outcome
from rollwright.envs.rules import Rules
from rollwright.maths.randomness import as_key, branch, random_words
from rollwright.settings.static import Static
from rollwright.skills.aims import Aim, Features, Place, at_random
from rollwright.skills.controls import Controls
from rollwright.skills.scene import Scene
from rollwright.skills.subjects import Past
from rollwright.skills.task import Task

_OWN_KEYS = 2**12  # far from any branch that the game takes


class Progress(NamedTuple):
    past: Past
    running: Any
    goal: Array


class Course(Rules):
    """A level without its game: pure functions that both kinds of level share with `predict`."""

    def __init__(self, scene: Scene, aim: Aim, controls: Controls, horizon: int = 0) -> None:
        self.scene, self.aim, self.controls = scene, aim, controls
        self.horizon = jax.device_put(np.int32(horizon))

    def observation_space(self) -> spaces.Dict:
        frame = jax.ShapeDtypeStruct((sum(self.scene.counts), 3), jnp.float32)
        shapes = jax.eval_shape(lambda it: self.observe(self.begin(it, jax.random.key(0))), frame)
        return spaces.Dict({k: spaces.Box(-np.inf, np.inf, v.shape) for k, v in shapes.items()})

    def begin(self, frame: Array, key: PRNGKeyArray) -> Progress:
        return Progress(Past.begun(frame), self.controls.blank(), at_random(self.aim.space, key))

    def observe(self, progress: Progress) -> Features:
        return self.aim.observe(progress.past, progress.goal)

    def legal(self, progress: Progress) -> Array | None:
        return self.controls.legal(progress.running)

    def act(self, progress: Progress, choice: Array, key: PRNGKeyArray) -> tuple[Array, Progress]:
        """The primitive action."""
        action, running = self.controls.act(progress.past, progress.running, choice, key)
        return action, progress._replace(running=running)

    def follow(self, progress: Progress, frame: Array, key: PRNGKeyArray) -> Outcome:
        """Take in the frame that the action led to, and now and then draw another goal."""
        aim, past = self.aim, progress.past.then(frame)
        verdict, option = aim.judge(past, progress.goal), aim.option(progress.goal)
        is_over = jax.random.uniform(key) * aim.patience < 1
        is_over |= aim.ends_when_met & verdict.met[option]
        goal = jnp.where(is_over, at_random(aim.space, branch(key, 1)), progress.goal)
        after = Progress(past, self.controls.settle(past, progress.running), goal)
        info = {"option": option, "met": verdict.met, "occurred": verdict.occurred}
        return Outcome(after, verdict.reward, truncated=past.age == self.horizon, info=info)

    def with_game(self, own: Any, game: Any) -> Outcome:
        """Nothing of the game's step gets through but its end; and for the task, what it scored."""
        own = own._replace(truncated=own.truncated | game.truncated)
        if not isinstance(self.aim, Task):  # a true end would be a way out of an option's costs
            return own._replace(truncated=own.truncated | game.terminated)
        scored = {key: value for key, value in game.info.items() if key == "is_success"}
        return own._replace(reward=game.reward, terminated=game.terminated, info=scored)


class CompiledLevel(CompiledEnv):
    """On a compiled game."""

    def __init__(self, game: CompiledEnv, course: Course) -> None:
        super().__init__()
        self.game, self.course = game, course
        self.metadata, self.max_episode_steps = game.metadata, game.max_episode_steps
        self.observation_space, self.action_space = (
            course.observation_space(),
            course.controls.space,
        )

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
        self.observation_space, self.action_space = (
            course.observation_space(),
            course.controls.space,
        )
        self._rules = course.frozen(), course.variables()
        self._aim = course.aim.given(jax.device_get(course.aim.variables()))  # free of JAX calls
        self._progress: Progress | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        frame = self.course.scene.frame(self.game.reset(seed=seed, options=options)[0])
        self._progress, seen = _begin(*self._rules, frame, random_words(self.np_random))
        return jax.device_get(seen)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._progress is None:
            raise gymnasium.error.ResetNeeded("Call reset() first.")
        choice = np.asarray(action, np.float32 if self.action_space.shape else np.int32)
        primitive, progress = _act(
            *self._rules, self._progress, choice, random_words(self.np_random)
        )
        game = Outcome._make(self.game.step(int(primitive)))
        frame = self.course.scene.frame(game.state)
        self._progress, *results = _follow(
            *self._rules, progress, frame, random_words(self.np_random)
        )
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


@functools.partial(jax.jit, static_argnums=0)
def _begin(rules: Static[Course], variables: Any, frame: Array, words: Array) -> Any:
    course = rules.value.given(variables)
    progress = course.begin(frame, as_key(words))
    return progress, _seen(course, progress)


@functools.partial(jax.jit, static_argnums=0)
def _act(
    rules: Static[Course], variables: Any, progress: Progress, choice: Any, words: Array
) -> Any:
    return rules.value.given(variables).act(progress, choice, as_key(words))


@functools.partial(jax.jit, static_argnums=0)
def _follow(
    rules: Static[Course], variables: Any, progress: Progress, frame: Array, words: Array
) -> Any:
    course = rules.value.given(variables)
    outcome = course.follow(progress, frame, as_key(words))
    return outcome.state, outcome._replace(state=None), _seen(course, outcome.state)
