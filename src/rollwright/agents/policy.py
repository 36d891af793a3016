"""An agent's policy outside training: for `predict`, and as a pure function."""

import threading
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rollwright.envs import values
from rollwright.envs.base import Observed
from rollwright.errors import EnvError, SpaceError
from rollwright.learners.base import Learner
from rollwright.maths.layout import Layout, Leaf, Spaces
from rollwright.maths.randomness import Stream, derived_seed
from rollwright.team import GLOBAL_STATE, team_of
from rollwright.training.engine import Engine
from rollwright.training.functions import ActingInput, AgentFunctions
from rollwright.training.host.actor import LearnerActor
from rollwright.transition import Decision

PurePolicy = Callable[[Any, Any, Any], Decision]
"""(observation, action_masks, memory) → a decision; each with a leading axis of environments."""


def deterministic_policy(engine: Engine) -> tuple[PurePolicy, Any]:
    """The present policy's likeliest actions, and one environment's blank memory."""
    functions, (row,) = outside_training(engine)
    policy, zero = engine.policy, np.zeros(2, np.uint32)

    def act(observation: Any, action_masks: Any, memory: Any) -> Decision:
        seen = ActingInput(observation, action_masks, memory, jnp.asarray(zero), jnp.int32(0))
        keys = jnp.broadcast_to(zero, (2, jax.tree.leaves(observation)[0].shape[0], 2))
        return functions.decide(row, policy, seen, keys, deterministic=True)

    return act, jax.tree.map(lambda rows: rows[0], functions.blank_memory(row, policy, 1))


class Predictor:
    """Draws from a random stream of its own, so predicting never changes training."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._calls = 0
        self._lock = threading.RLock()  # an actor serves one thread at a time
        self._made_for: tuple[Any, ...] = (None, None, None)
        self._actor: LearnerActor
        self._functions: AgentFunctions
        self._blank: Any

    def __call__(
        self, observation: Any, state: Any, episode_start: Any, deterministic: bool, masks: Any
    ) -> tuple[Any, Any]:
        hidden = unread_keys(self._engine.learner, spaces := self._engine.spaces)
        seen, starts, is_batch = read_inputs(spaces, observation, episode_start, masks, hidden)
        with self._lock:
            actor, blank = self._actor_for(len(starts), bool(deterministic)), self._blank
            require_state(state, blank)
            self._calls += 1
            actor.step_count, actor.rollout_step = self._calls, 0
            actor.memory = blank if state is None else jax.tree.map(_typed_as, blank, state)
            raw, _ = actor(seen, starts)
            memory = actor.memory
        action = values.action_for_environment(spaces.action, raw)
        if not is_batch:
            action = values.take(spaces.action, action, 0)
        return action, None if memory is None else jax.tree.map(np.array, memory)

    def _actor_for(self, count: int, deterministic: bool) -> LearnerActor:
        engine, policy, kind = self._engine, self._engine.policy, (count, deterministic)
        held, functions, made = self._made_for
        is_fit = functions is engine.functions and made == (*kind, engine.seed)
        if is_fit and held is policy:
            return self._actor
        acting, rows = outside_training(engine)
        if not is_fit:
            seed = derived_seed(engine.seed, Stream.PREDICT)
            self._actor = LearnerActor(count, seed, engine.device, deterministic=deterministic)
            self._functions = acting
        self._made_for, self._actor.memory = (None, None, None), None
        self._actor.use(self._functions, policy, rows)
        self._blank = self._actor.memory
        self._made_for = (policy, engine.functions, (*kind, engine.seed))
        return self._actor


def unread_keys(learner: Learner, spaces: Spaces) -> tuple[str, ...]:
    """Those of an observation that acting does not need."""
    of_team = (GLOBAL_STATE,) if team_of(spaces.observation.space) else ()
    return (*learner.critic_only, *of_team)


def outside_training(engine: Engine) -> tuple[AgentFunctions, values.Array]:
    """The functions that act outside training, and their row of hyperparameters as it is now."""
    return engine.outside_training(float(engine.run.remaining_at(engine.run.num_timesteps)))


def _typed_as(model: Any, array: Any) -> values.Array:
    return np.asarray(array, model.dtype)


def read_inputs(
    spaces: Spaces, observation: Any, episode_start: Any, masks: Any, optional: Collection[str] = ()
) -> tuple[Observed, values.Array, bool]:
    """A checked batch, which of it start episodes, and whether it came as a batch.

    The observation may lack the `optional` keys, which then get stand-ins.
    """
    try:
        observation = completed(spaces.observation, observation, optional)
        batch = batch_shape(spaces.observation, observation)
        observation = values.read_observation(spaces.observation, observation, batch)
        if not batch:
            observation = values.stack(spaces.observation, [observation])
        values.check_observation(spaces.observation, observation)
        if masks is not None:
            masks = np.atleast_2d(values.read_mask(spaces.action, masks, batch))
            values.check_mask(spaces.action, masks)
    except (SpaceError, EnvError) as error:
        problem = error.problem if isinstance(error, EnvError) else error
        raise SpaceError(f"Cannot predict: {problem}.") from None
    count = batch[0] if batch else 1
    starts = np.asarray(False if episode_start is None else episode_start, bool).ravel()
    if len(starts) not in (1, count):
        raise SpaceError(f"episode_start has {len(starts)} entries for {count} observations.")
    return (
        Observed(observation, masks),
        starts if len(starts) == count else starts.repeat(count),
        bool(batch),
    )


def require_state(state: Any, blank: Any) -> None:
    """Refuse a memory of another shape."""
    if state is not None and jax.tree.map(np.shape, state) != jax.tree.map(np.shape, blank):
        raise SpaceError("state must be None, or what predict returned for as many observations.")


def completed(layout: Layout, observation: Any, optional: Collection[str]) -> Any:
    """With stand-ins for any `optional` keys that it lacks."""
    if not optional:
        return observation
    batch = batch_shape(layout, observation, optional)

    def part(leaf: Leaf) -> Any:
        try:
            return leaf.pick(observation)
        except SpaceError:
            if not leaf.lies_under(optional):
                raise
            return leaf.stand_in(batch)

    return layout.join(map(part, layout.leaves))


def batch_shape(
    layout: Layout, observation: Any, optional: Collection[str] = ()
) -> tuple[int, ...]:
    """The leading axis of a batch of observations, or none for a single one."""
    leaf = next(each for each in layout.leaves if not each.lies_under(optional))
    try:
        shape = np.shape(leaf.pick(observation))
    except ValueError:
        return ()  # reading it will say what is wrong
    return shape[:1] if len(shape) == len(leaf.shape) + 1 else ()
