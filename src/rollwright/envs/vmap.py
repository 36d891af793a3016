"""Many copies of a compiled environment, with time limits and automatic resets."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from rollwright.compilation import devices
from rollwright.compilation.graphs import Graph, Traced, Words
from rollwright.envs.compiled import CompiledEnv, Outcome, as_state
from rollwright.envs.traceable import Variables
from rollwright.envs.values import clip_action
from rollwright.errors import EnvError, SpaceError
from rollwright.maths.layout import Layout, Leaf, Spaces
from rollwright.maths.randomness import as_key
from rollwright.maths.trees import where_rows

_COSTLY_START = 400  # operations
_FEWEST_TOGETHER = 4


class Episodes(NamedTuple):
    """The episodes under way."""

    state: Any
    observation: Any
    action_mask: Bool[Array, "envs options"] | None
    reward: Float[Array, " envs"]
    length: Int[Array, " envs"]
    low_bits: Float[Array, " envs"]
    """What float32 has dropped from the sum of rewards, to add with the next (Kahan 1965)."""


class EnvInputs(NamedTuple):
    """What may change in an environment without compiling."""

    starting: Words
    stepping: Words
    variables: Variables


@dataclasses.dataclass(frozen=True)
class VmapEnv:
    """Pure functions over a batch of episodes. Equal ones compute the same from their `inputs`."""

    starting: Graph
    stepping: Graph
    spaces: Spaces
    inputs: EnvInputs = dataclasses.field(compare=False)
    """To pass to compiled code, which calls `given`."""

    @classmethod
    def of(
        cls,
        env: CompiledEnv,
        options: Mapping[str, Any] | None = None,
        episodes: Episodes | None = None,
    ) -> "VmapEnv":
        """Copies of `env` as it is now, which start episodes with these reset options.

        They can go on with any `episodes`, once those are `fitted`.
        """
        types = () if episodes is None else _dtypes(episodes.state)
        starting, stepping, spaces = env._current(_traced, dict(options or {}), types)
        inputs = EnvInputs(starting.words, stepping.words, env._variables())
        return cls(starting.graph, stepping.graph, spaces, inputs)

    def given(self, inputs: EnvInputs) -> "VmapEnv":
        """Inside compiled code: the same, with these inputs."""
        return dataclasses.replace(self, inputs=inputs)

    def fitted(self, episodes: Episodes) -> Episodes:
        """In the types that a step gives, which a change to the environment may have widened."""

        def fit(array: Array, like: Any) -> Array:
            if array.shape[1:] != like.shape:
                raise ValueError
            return array if array.dtype == like.dtype else array.astype(like.dtype)

        try:
            return jax.tree.map(fit, episodes, self.stepping.results.state)
        except ValueError:
            raise EnvError(
                "The environment was changed so that its open episodes no longer fit it",
                detail="To change the shape of its state, or to add a mask, pass it to set_env.",
            ) from None

    def start(self, keys: PRNGKeyArray) -> Episodes:
        """One new episode for each key."""
        words, _, variables = self.inputs
        return self.fitted(jax.vmap(lambda key: self.starting(words, variables, key))(keys))

    def step(self, episodes: Episodes, action: Any, keys: PRNGKeyArray, cut: ArrayLike) -> Outcome:
        """Step every copy with a policy's raw action. `cut` truncates all that go on.

        The outcome is a batch, and its state is the `Episodes` from before any reset.
        """
        _, words, variables = self.inputs

        def step_one(episode: Episodes, action: Any, key: PRNGKeyArray) -> Outcome:
            bounded = as_given(self.spaces.action, action)
            outcome = self.stepping(words, variables, episode, bounded, key)
            return outcome._replace(truncated=outcome.truncated | (cut & ~outcome.terminated))

        return jax.vmap(step_one)(episodes, action, keys)

    def renew(self, outcome: Outcome, keys: PRNGKeyArray) -> Episodes:
        """The episodes to go on with: new ones where the step ended them."""
        ended = jnp.logical_or(outcome.terminated, outcome.truncated)
        if self.starting.outline.size > _COSTLY_START and len(ended) >= 2 * _FEWEST_TOGETHER:
            return self._renew_few(ended, outcome.state, keys)

        def replace_ended() -> Episodes:
            return where_rows(ended, self.start(keys), outcome.state)

        if devices.on_accelerator():
            return replace_ended()
        return jax.lax.cond(ended.any(), replace_ended, lambda: outcome.state)

    def _renew_few(self, ended: Array, episodes: Episodes, keys: PRNGKeyArray) -> Episodes:
        """The same, a few at a time, so that no world is made for a copy that goes on."""
        count = len(ended)
        together = max(count // 32, _FEWEST_TOGETHER)

        def replace_some(now: tuple[Array, Episodes]) -> tuple[Array, Episodes]:
            (rows,) = jnp.nonzero(now[0], size=together, fill_value=count)
            new = jnp.array(False), self.start(keys[jnp.minimum(rows, count - 1)])
            return jax.tree.map(lambda old, part: old.at[rows].set(part, mode="drop"), now, new)

        return jax.lax.while_loop(lambda now: now[0].any(), replace_some, (ended, episodes))[1]


def _traced(
    env: CompiledEnv, options: Mapping[str, Any], types: tuple[Any, ...]
) -> tuple[Traced, Traced, Spaces]:
    spaces = Spaces.of(env.observation_space, env.action_space)
    key = jax.eval_shape(as_key, np.zeros(2, np.uint32))
    action = spaces.action.join(
        jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))
        for leaf in spaces.action.leaves
    )
    starting = env._trace(functools.partial(_start, spaces, options), key)
    episode = starting.graph.results
    shapes, structure = jax.tree.flatten(episode.state)
    if len(types) == len(shapes):
        widened = (
            jax.ShapeDtypeStruct(s.shape, _wider(s, t)) for s, t in zip(shapes, types, strict=True)
        )
        episode = episode._replace(state=jax.tree.unflatten(structure, widened))
    while True:  # a state of integers becomes one of floats if a step adds a fraction to it
        stepping = env._trace(functools.partial(_step, spaces), episode, action, key)
        earlier, episode = episode, stepping.graph.results.state
        if _dtypes(earlier) == _dtypes(episode):
            return starting, stepping, spaces


def _dtypes(tree: Any) -> tuple[Any, ...]:
    return tuple(array.dtype for array in jax.tree.leaves(tree))


def _start(
    spaces: Spaces, options: Mapping[str, Any], env: CompiledEnv, key: PRNGKeyArray
) -> Episodes:
    state = as_state(_call(env, "initial", key, **options))
    return _episode(spaces, env, state, jnp.float32(0), jnp.int32(0), jnp.float32(0))


def _step(
    spaces: Spaces, env: CompiledEnv, episode: Episodes, action: Any, key: PRNGKeyArray
) -> Outcome:
    outcome = _call(env, "advance", episode.state, action, key)
    if not isinstance(outcome, Outcome):
        raise EnvError(f"advance must return an Outcome, not a {type(outcome).__name__}")
    reward = _shaped("reward", outcome.reward, (), jnp.float32)
    terminated = _shaped("terminated", outcome.terminated, (), bool)
    truncated = _shaped("truncated", outcome.truncated, (), bool) | env._is_last(episode.length)
    state = jax.tree.map(_like, episode.state, outcome.state)
    owed = reward + episode.low_bits
    total = episode.reward + owed
    after = _episode(spaces, env, state, total, episode.length + 1, owed - (total - episode.reward))
    return Outcome(after, reward, terminated, truncated, dict(outcome.info))


def _episode(spaces: Spaces, env: CompiledEnv, state: Any, *counts: Array) -> Episodes:
    observation = as_seen(spaces.observation, _call(env, "observe", state))
    mask = _call(env, "legal_actions", state)
    if mask is not None:
        mask = _shaped("the action mask", jnp.ravel(mask), (sum(spaces.action.options),), bool)
    return Episodes(state, observation, mask, *counts)


def _call(env: CompiledEnv, method: str, /, *arguments: Any, **options: Any) -> Any:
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
        clip_action(_narrowed(leaf), _shaped(leaf.label, array, leaf.shape, None), jnp)
        for leaf, array in layout.pairs(action)
    )


def _narrowed(leaf: Leaf) -> Leaf:
    with np.errstate(over="ignore"):
        low, high = leaf.low.astype(np.float32), leaf.high.astype(np.float32)
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
    return dataclasses.replace(leaf, dtype=dtype, low=low, high=high)


def _like(earlier: Array, value: Any) -> Array:
    dtype = _wider(earlier, jnp.asarray(value))
    return _shaped("a leaf of the state", value, earlier.shape, dtype)


def _wider(array: Any, other: Any) -> Any:
    is_same = array.dtype == getattr(other, "dtype", other)
    return array.dtype if is_same else jnp.result_type(array, other)


def _shaped(label: str, value: Any, shape: tuple[int, ...], dtype: Any) -> Array:
    array = jnp.asarray(value)
    if array.shape != shape and not array.size == np.prod(shape) == 1:
        raise SpaceError(f"{label} has shape {array.shape}, but should have shape {shape}.")
    return jnp.asarray(array, dtype).reshape(shape)
