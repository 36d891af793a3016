"""Many copies of a compiled environment, with time limits and automatic resets."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from rollwright.envs.compiled import CompiledEnv, Outcome, as_state
from rollwright.envs.rules import Variables
from rollwright.errors import EnvError, SpaceError
from rollwright.maths.layout import Layout, Leaf, Spaces
from rollwright.maths.trees import where_rows
from rollwright.settings.static import Static


class Episodes(NamedTuple):
    """The episodes under way."""

    state: Any
    observation: Any
    action_mask: Bool[Array, "envs options"] | None
    reward: Float[Array, " envs"]
    length: Int[Array, " envs"]


class Result(NamedTuple):
    """One step of every copy, before any reset."""

    episodes: Episodes
    reward: Float[Array, " envs"]
    terminated: Bool[Array, " envs"]
    truncated: Bool[Array, " envs"]
    info: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Copies:
    """Pure functions over a batch of episodes. Hashable, so it can key a compiled program."""

    rules: Static[CompiledEnv]
    spaces: Spaces
    options: Static[Mapping[str, Any]]
    inputs: Any = dataclasses.field(compare=False)
    """The environment's arrays, to pass to compiled code, which calls `given`."""

    @classmethod
    def of(
        cls,
        env: CompiledEnv,
        options: Mapping[str, Any] | None = None,
        episodes: Episodes | None = None,
    ) -> "Copies":
        """Copies of `env` as it is now, which start episodes with these reset options."""
        spaces = Spaces.of(env.observation_space, env.action_space)
        return cls(env._frozen(), spaces, Static(dict(options or {})), env._variables())

    def given(self, variables: Variables) -> "Copies":
        """Inside compiled code: the same, with these arrays of the environment."""
        return dataclasses.replace(self, rules=Static(self.rules.value._given(variables)))

    def fitted(self, episodes: Episodes) -> Episodes:
        """The episodes that `of` was given, as these copies take them."""
        return episodes

    def start(self, keys: PRNGKeyArray) -> Episodes:
        """One new episode for each key."""

        def start_one(key: PRNGKeyArray) -> Episodes:
            state = as_state(self._call("initial", key, **self.options.value))
            return self._seen(state, jnp.float32(0), jnp.int32(0))

        return jax.vmap(start_one)(keys)

    def step(self, episodes: Episodes, action: Any, keys: PRNGKeyArray, cut: ArrayLike) -> Result:
        """Step every copy with a policy's raw action. `cut` truncates all that go on."""
        limit = self.rules.value.max_episode_steps

        def step_one(episode: Episodes, action: Any, key: PRNGKeyArray) -> Result:
            bounded = as_given(self.spaces.action, action)
            outcome = self._call("advance", episode.state, bounded, key)
            if not isinstance(outcome, Outcome):
                raise EnvError(f"advance must return an Outcome, not a {type(outcome).__name__}")
            reward = _shaped("reward", outcome.reward, (), jnp.float32)
            terminated = _shaped("terminated", outcome.terminated, (), bool)
            truncated = _shaped("truncated", outcome.truncated, (), bool) | (cut & ~terminated)
            if limit is not None:
                truncated |= episode.length + 1 >= limit
            state = jax.tree.map(_like, episode.state, outcome.state)
            after = self._seen(state, episode.reward + reward, episode.length + 1)
            return Result(after, reward, terminated, truncated, dict(outcome.info))

        return jax.vmap(step_one)(episodes, action, keys)

    def renew(self, result: Result, keys: PRNGKeyArray) -> Episodes:
        """The episodes to go on with: new ones where the step ended them."""
        ended = result.terminated | result.truncated

        def replace_ended() -> Episodes:
            return where_rows(ended, self.start(keys), result.episodes)

        return jax.lax.cond(ended.any(), replace_ended, lambda: result.episodes)

    def _seen(self, state: Any, reward: Array, length: Array) -> Episodes:
        observation = as_seen(self.spaces.observation, self._call("observe", state))
        mask = self._call("legal_actions", state)
        if mask is not None:
            mask = _shaped(
                "the action mask", jnp.ravel(mask), (sum(self.spaces.action.options),), bool
            )
        return Episodes(state, observation, mask, reward, length)

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        env = self.rules.value
        try:
            return getattr(env, method)(*arguments, **options)
        except Exception as error:
            problem = f"{type(env).__name__}.{method} failed to compile"
            raise EnvError(problem, detail=f"{type(error).__name__}: {error}") from error


def as_seen(layout: Layout, observation: Any) -> Any:
    """One observation, in the shapes and types that policies take."""
    return layout.join(
        _shaped(leaf.label, array, leaf.shape, leaf.stored_dtype)
        for leaf, array in layout.pairs(observation)
    )


def as_given(layout: Layout, action: Any) -> Any:
    """One action, within its bounds and of its declared shapes and types."""
    return layout.join(
        _bounded(leaf, _shaped(leaf.label, array, leaf.shape, None))
        for leaf, array in layout.pairs(action)
    )


def _bounded(leaf: Leaf, array: Array) -> Array:
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
    if leaf.discrete:
        return array.astype(dtype)
    if leaf.dtype.kind != "f":
        array = jnp.round(array)
    with np.errstate(over="ignore"):
        low, high = leaf.low.astype(np.float32), leaf.high.astype(np.float32)
    return jnp.clip(array, low, high).astype(dtype)


def _like(earlier: Array, value: Any) -> Array:
    return _shaped("a leaf of the state", value, earlier.shape, earlier.dtype)


def _shaped(label: str, value: Any, shape: tuple[int, ...], dtype: Any) -> Array:
    array = jnp.asarray(value)
    if array.shape != shape and not array.size == np.prod(shape) == 1:
        raise SpaceError(f"{label} has shape {array.shape}, but should have shape {shape}.")
    return jnp.asarray(array, dtype).reshape(shape)
