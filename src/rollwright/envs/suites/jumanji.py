"""Jumanji's environments as compiled environments."""

import copy
import math
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray

from rollwright.envs.compiled import CompiledEnv, Outcome
from rollwright.envs.suites.common import (
    NO_LIMIT,
    Importer,
    as_limit,
    boxes_like,
    numbers_in,
    raw,
    refuse_wrappers,
    shapes_from,
    with_attribute,
)

_MASK = "action_mask"


class Jumanji(CompiledEnv):
    """The state is Jumanji's own, with the latest observation as a dictionary.

    Where the mask is over combinations of an action's parts, the action is one Discrete, which
    counts through those. Several agents' rewards are added up.
    """

    def __init__(self, env: Any) -> None:
        super().__init__()
        refuse_wrappers(env, "_env", "AutoReset", "Vmap")
        self.env, self._limit = env, None
        _, seen = shapes_from(self.initial)
        self.observation_space = boxes_like(_without_mask(seen))
        self.action_space, self.combined = _action_space(env.action_spec), ()
        mask = seen.get(_MASK) if isinstance(seen, Mapping) else None
        if mask is not None and isinstance(self.action_space, spaces.MultiDiscrete):
            counts = tuple(self.action_space.nvec.ravel().tolist())
            if mask.shape == counts:
                self.action_space, self.combined = spaces.Discrete(math.prod(counts)), counts
            elif mask.shape[:-1] == self.action_space.shape:  # some specs have an option too many
                self.action_space = spaces.MultiDiscrete(np.full(mask.shape[:-1], mask.shape[-1]))

    @property
    def max_episode_steps(self) -> int | None:
        """The task's `time_limit`, if it has one."""
        return getattr(self.env, "time_limit", self._limit)

    @max_episode_steps.setter
    def max_episode_steps(self, limit: int | None) -> None:
        if not hasattr(self.env, "time_limit"):
            self._limit = limit  # type: ignore[assignment]
        elif limit != self.env.time_limit:
            self.env = with_attribute(self.env, "_env", "time_limit", as_limit(limit))

    def initial(self, key: PRNGKeyArray) -> Any:
        state, first = self.env.reset(raw(key))
        return state, _nested(first.observation)

    def advance(self, state: Any, action: Any, key: PRNGKeyArray) -> Outcome:
        if self.combined:
            action = jnp.stack(jnp.unravel_index(action, self.combined))
        action = jnp.asarray(action, self.env.action_spec.dtype)
        after, step = self.env.step(state[0], action)
        # Most tasks report their limit as a termination, so ask again without one. Only the ending
        # is taken from there, since some rewards depend on the time that is left.
        ending = step
        if hasattr(self.env, "time_limit"):
            endless = with_attribute(self.env, "_env", "time_limit", NO_LIMIT)
            _, ending = endless.step(state[0], action)
        is_over = ending.last() & jnp.all(ending.discount == 0)
        reward, info = jnp.sum(step.reward), numbers_in(step.extras or {})
        state = after, _nested(step.observation)
        return Outcome(state, reward, is_over, ending.last() & ~is_over, info)

    def observe(self, state: Any) -> Any:
        return _without_mask(state[1])

    def legal_actions(self, state: Any) -> Array | None:
        if not isinstance(state[1], Mapping) or (mask := state[1].get(_MASK)) is None:
            return None
        rows = jnp.reshape(mask, (math.prod(self.action_space.shape or ()), -1)).astype(bool)
        return rows | ~rows.any(-1, keepdims=True)  # a task may go on when nothing is legal

    def draw(self, state: Any) -> Any:
        held = vars(self.env.unwrapped)
        name = next(name for name in held if hasattr(held[name], "_display_rgb_array"))
        viewer, state = copy.copy(held[name]), jax.tree.map(jnp.asarray, state)
        frames = []  # since some tasks' `render` returns nothing
        viewer._display = lambda figure: frames.append(viewer._display_rgb_array(figure))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*cannot be shown")
            with_attribute(self.env, "_env", name, viewer).render(state[0])
        return np.array(frames[0][..., :3])


def _nested(observation: Any) -> Any:
    """Named tuples and dataclasses as dictionaries."""
    if hasattr(observation, "_asdict"):
        observation = observation._asdict()
    elif hasattr(observation, "__dataclass_fields__"):
        observation = vars(observation)
    if not isinstance(observation, Mapping):
        return observation
    return {name: _nested(part) for name, part in observation.items() if part is not None}


def _without_mask(seen: Any) -> Any:
    if not isinstance(seen, Mapping):
        return seen
    return {name: part for name, part in seen.items() if name != _MASK}


def _action_space(spec: Any) -> spaces.Space[Any]:
    low, high = (np.broadcast_to(end, spec.shape) for end in (spec.minimum, spec.maximum))
    if not np.issubdtype(spec.dtype, np.integer):
        return spaces.Box(np.float32(low), np.float32(high))
    if spec.shape:
        return spaces.MultiDiscrete(high - low + 1, start=low)
    return spaces.Discrete(int(high - low + 1), start=int(low))


adapt = Jumanji


def load(importer: Importer) -> None:
    importer("jumanji")


def names() -> list[str]:
    import jumanji

    return sorted(jumanji.registered_environments())


def make(name: str, **env_kwargs: Any) -> Jumanji:
    import jumanji

    return Jumanji(jumanji.make(name, **env_kwargs))
