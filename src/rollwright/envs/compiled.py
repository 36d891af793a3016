"""Environments written as pure JAX functions."""

import abc
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from rollwright.compilation.graphs import Graph, Traced
from rollwright.compilation.sharing import shared
from rollwright.envs.traceable import Traceable
from rollwright.errors import EnvError
from rollwright.maths.layout import Layout
from rollwright.maths.randomness import as_key, random_words


class Outcome(NamedTuple):
    """The result of one step. The time limit is added for you."""

    state: Any
    """After the step, with the structure and shapes that `initial` gave."""
    reward: ArrayLike
    """One number; in a game, one for each player."""
    terminated: ArrayLike = False
    """Whether the episode is over, with nothing more to earn."""
    truncated: ArrayLike = False
    """Whether it is cut short, so that its value is still estimated."""
    info: Mapping[str, Any] = {}
    """Arrays by name, with the same names and shapes at every step."""


class _Episode(NamedTuple):
    state: Any
    steps: int


class CompiledEnv(gymnasium.Env[Any, Any], Traceable, abc.ABC):
    """One copy of an environment, as pure functions of a state, which is any pytree of arrays.

    Set `observation_space`, `action_space` and `max_episode_steps`, and write `initial`,
    `advance` and `observe`. Agents compile those together with their updates. `reset`, `step`
    and `render` come for free, so this is an ordinary Gymnasium environment too.

    For hindsight, also write `compute_reward(achieved_goal, desired_goal, info)` for one pair of
    goals, and `compute_terminated` with the same arguments if reaching a goal ends the episode.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012 - Gymnasium's
    observation_space: gymnasium.Space[Any]
    """What `observe` gives."""
    action_space: gymnasium.Space[Any]
    """What `advance` takes."""
    max_episode_steps: int | None = None
    """Episodes are truncated after this many steps."""
    critic_only: tuple[str, ...] = ()
    """Keys of the observation that a new agent shows only to its critic."""
    _episode: _Episode | None = None

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode

    @abc.abstractmethod
    def initial(self, key: PRNGKeyArray) -> Any:
        """The state at the start of an episode. Reset options arrive as keyword arguments."""

    @abc.abstractmethod
    def advance(self, state: Any, action: Any, key: PRNGKeyArray) -> Outcome:
        """Take one step from `state`. The `action` is within its space, and `key` is for chance."""

    @abc.abstractmethod
    def observe(self, state: Any) -> Any:
        """What the agent sees of `state`, nested like the observation space."""

    def legal_actions(self, state: Any) -> Array | None:
        """An action mask with one flag for each option, or None if all are always legal."""
        return None

    def draw(self, state: Any) -> Any:
        """An RGB picture of a state, which arrives as NumPy arrays. This is not compiled."""
        raise EnvError(f"{type(self).__name__} cannot be rendered: it has no draw method")

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Gymnasium's `reset`. The `options` go to `initial`."""
        super().reset(seed=seed)
        self._episode = None
        state, observation, info = self._by_hand(_reset, options or {})
        self._episode = _Episode(state, 0)
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Gymnasium's `step`. Any action mask is in the info."""
        state, steps = self._open_episode()
        if self.action_space.shape is not None:
            action = np.asarray(action)
        outcome, observation, info = self._by_hand(
            _step, {}, state, jax.tree.map(np.asarray, action)
        )
        self._episode = _Episode(outcome.state, steps + 1)
        ends = bool(outcome.terminated), bool(outcome.truncated) or self._is_last(steps)
        return observation, float(np.asarray(outcome.reward).item()), *ends, info

    def render(self) -> Any:
        """Gymnasium's `render`: what `draw` makes of the current state."""
        return self.draw(jax.device_get(self._open_episode().state))

    def _is_last(self, steps: Any) -> Any:
        """Whether the step after these reaches the limit. As in Gymnasium, −1 is none."""
        limit = self.max_episode_steps
        if limit is None or limit == -1 or (limit > 2**31 and not isinstance(steps, int)):
            return False  # compiled code counts in 32 bits
        return steps >= int(limit) - 1

    def _go_on_from(self, state: Any, steps: int) -> None:
        """Have `step` continue an episode that is this many steps old."""
        self._episode = _Episode(state, steps)

    def _open_episode(self) -> _Episode:
        if self._episode is None:
            raise gymnasium.error.ResetNeeded("Call reset() first.")
        return self._episode

    def _by_hand(self, function: Any, options: Any, *arguments: Any) -> tuple[Any, Any, Any]:
        """A compiled call, whose observation and info become NumPy's."""
        arguments += (random_words(self.np_random),)
        arrays, structure = jax.tree.flatten(arguments)
        shapes = [jax.ShapeDtypeStruct(kind.shape, kind.dtype) for kind in map(jax.typeof, arrays)]
        (graph, words), layout = self._current(_traced, function, options, structure, shapes)
        result, observation, info = _run(graph, words, self._variables(), *arguments)
        seen = (np.array(array, leaf.dtype)[()] for leaf, array in layout.pairs(observation))
        return result, layout.join(seen), jax.tree.map(lambda array: np.array(array)[()], info)


class Forwarded:
    """An attribute that is read from an environment within, until it is assigned."""

    def __init__(self, inner: str) -> None:
        self._inner = inner

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, env: Any, owner: type) -> Any:
        return self if env is None else getattr(getattr(env, self._inner), self._name)


def as_state(state: Any) -> Any:
    """With arrays of definite types in place of Python's numbers."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), state)


def _traced(
    env: CompiledEnv, function: Any, options: Any, structure: Any, shapes: Any
) -> tuple[Traced, Layout]:
    traced = env._trace(functools.partial(function, options), *structure.unflatten(shapes))
    return traced, Layout(env.observation_space, "observation")


@shared()
def _run(graph: Graph, *arguments: Any) -> Any:
    return graph(*arguments)


def _mask_info(env: CompiledEnv, state: Any) -> dict[str, Any]:
    mask = env.legal_actions(state)
    return {} if mask is None else {"action_mask": jnp.asarray(mask, jnp.int8)}


def _reset(options: Mapping[str, Any], env: CompiledEnv, words: Array) -> Any:
    state = as_state(env.initial(as_key(words), **options))
    return state, env.observe(state), _mask_info(env, state)


def _step(
    options: Mapping[str, Any], env: CompiledEnv, state: Any, action: Any, words: Array
) -> Any:
    outcome = env.advance(state, action, as_key(words))
    state = as_state(outcome.state)
    info = {**outcome.info, **_mask_info(env, state)}
    return outcome._replace(state=state, info={}), env.observe(state), info
