"""One compiled program that acts, steps and updates, for a number of steps given at run time."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from rollwright.envs.vmap import EnvInputs
from rollwright.maths.trees import written, zeros
from rollwright.replay.store import Contents
from rollwright.training.compiled.collector import CollectorState, CompiledCollector
from rollwright.training.functions import (
    ActingInput,
    AgentFunctions,
    Policy,
    Row,
    State,
    UpdateMetrics,
)
from rollwright.transition import Decision


class Endings(NamedTuple):
    """The episodes that each step of a chunk finished. The length is 0 where none did."""

    length: Int[Array, "steps envs"]
    reward: Float[Array, "steps envs"]
    info: dict[str, Float[Array, "steps envs"]]


class LoopInput(NamedTuple):
    """A `ChunkInput` and the driver's state, as arrays."""

    hyperparameters: Float[Array, "updates hyperparameters"]
    state: State
    replay: Contents | None
    collector: CollectorState
    acting_keys: UInt32[Array, "2 envs 2"]
    update_key: UInt32[Array, "2"]
    env_inputs: EnvInputs
    steps: Int[Array, ""]
    hold_last_update: Bool[Array, ""]


class LoopOutput(NamedTuple):
    """What the loop carries from step to step, of which the driver makes a `ChunkOutput`."""

    state: State
    replay: Contents | None
    collector: CollectorState
    steps: Int[Array, ""]
    endings: Endings
    last_info: dict[str, Any]
    step_is_finite: Bool[Array, ""]
    updates: Int[Array, ""]
    metrics: UpdateMetrics
    """A column for each scalar. The rest is of the latest update."""

    @property
    def finite(self) -> Bool[Array, ""]:
        return self.step_is_finite & self.metrics.finite


DONATED = (LoopInput._fields.index("replay"), LoopInput._fields.index("collector"))
"""The arguments of `CompiledLoop.advance` that it updates in place."""


@dataclasses.dataclass(frozen=True)
class CompiledLoop:
    """An agent with its compiled environments. A fault ends the loops with the state intact."""

    functions: AgentFunctions
    collector: CompiledCollector
    max_steps: int

    def start(
        self, row: Row, policy: Policy, now: CollectorState, keys: Array, env_inputs: EnvInputs
    ) -> CollectorState:
        """Fill in new episodes, a blank memory and an empty rollout."""
        collector = self.collector.given(env_inputs)
        episodes = collector.start(now)
        memory = self.functions.blank_memory(row, policy, len(episodes.reward))
        now = now._replace(episodes=episodes, memory=memory)
        step, _ = jax.eval_shape(lambda: collector.act(now, self._decide(row, policy, keys, now)))
        return now._replace(rollout=zeros(step, collector.spec.n_steps))

    def advance(self, *fields: Any) -> LoopOutput:
        """Take `steps` steps in each environment, updating whenever the rollout is full.

        It takes fewer if the replay needs to grow. The `fields` are those of a `LoopInput`, apart
        so that some can be donated.
        """
        given, n_steps = LoopInput(*fields), self.collector.spec.n_steps
        table, inputs = given.hyperparameters, (given.acting_keys, given.env_inputs)
        # Compiled functions, so that finding their shapes does not trace them a second time.
        step, update = (jax.jit(functools.partial(f)) for f in (self._step, self.functions.update))

        def update_is_due(now: LoopOutput) -> Array:
            held = given.hold_last_update & (now.steps == given.steps)
            return (now.collector.cursor == n_steps) & ~held

        def unfinished(now: LoopOutput) -> Array:
            has_work = (now.steps < given.steps) | update_is_due(now)
            has_room = self.functions.has_room(now.replay, now.collector.rollout.reward.size)
            return has_work & has_room & now.finite

        def can_step(now: LoopOutput) -> Array:
            return (now.steps < given.steps) & (now.collector.cursor < n_steps) & now.step_is_finite

        def collect(row: Row, now: LoopOutput) -> LoopOutput:
            collector, ending, info, finite = step(row, now.state.policy, now.collector, *inputs)
            return now._replace(
                collector=collector,
                steps=now.steps + finite,
                endings=written(now.endings, now.steps, ending),
                last_info=info,
                step_is_finite=finite,
            )

        def learn(row: Row, now: LoopOutput) -> LoopOutput:
            key = given.update_key + now.collector.step_count
            state, replay, metrics = update(row, now.state, now.replay, now.collector.rollout, key)
            scalars = written(now.metrics.scalars, now.updates, metrics.scalars)
            finite = self.collector.agreed(metrics.finite)
            metrics = UpdateMetrics(scalars, metrics.samples, finite)
            return now._replace(
                state=state, replay=replay, updates=now.updates + finite, metrics=metrics
            )

        def rollout(now: LoopOutput) -> LoopOutput:
            # JAX leaves out of a loop or a branch whatever that passes on unchanged.
            row = table[now.updates]
            now = jax.lax.while_loop(can_step, functools.partial(collect, row), now)
            due = update_is_due(now)
            now = jax.lax.cond(due, functools.partial(learn, row), lambda same: same, now)
            cursor = jnp.where(due & now.metrics.finite, 0, now.collector.cursor)
            return now._replace(collector=now.collector._replace(cursor=cursor))

        state, replay, collector = given.state, given.replay, given.collector
        _, ending, info, _ = jax.eval_shape(step, table[0], state.policy, collector, *inputs)
        *_, shapes = jax.eval_shape(
            update, table[0], state, replay, collector.rollout, given.update_key
        )
        zero, true = jnp.int32(0), jnp.array(True)
        endings = zeros(ending, self.max_steps)
        metrics = UpdateMetrics(zeros(shapes.scalars, len(table)), zeros(shapes.samples), true)
        blank = LoopOutput(
            state, replay, collector, zero, endings, zeros(info), true, zero, metrics
        )
        return jax.lax.while_loop(unfinished, rollout, blank)

    def _decide(self, row: Row, policy: Policy, keys: Array, now: CollectorState) -> Decision:
        mask = now.episodes.action_mask if self.collector.spec.masks else None
        given = ActingInput(now.episodes.observation, mask, now.memory, now.step_count, now.cursor)
        return self.functions.decide(row, policy, given, keys)

    def _step(
        self, row: Row, policy: Policy, now: CollectorState, keys: Array, env_inputs: EnvInputs
    ) -> tuple[CollectorState, Endings, dict[str, Any], Array]:
        blank = self.functions.blank_memory(row, policy, len(now.episodes.reward))
        decision = self._decide(row, policy, keys, now)
        now, outcome, finite = self.collector.given(env_inputs).step(now, decision, blank)
        episodes, ended = outcome.state, jnp.logical_or(outcome.terminated, outcome.truncated)
        logged = {
            name: jnp.float32(value).reshape(ended.shape)
            for name, value in self.collector.spec.logged(outcome.info).items()
        }
        ending = Endings(jnp.where(ended, episodes.length, 0), episodes.reward, logged)
        return now, ending, dict(outcome.info), finite
