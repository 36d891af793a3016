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
from rollwright.training.compiled.collector import Collector, CompiledCollector
from rollwright.training.functions import (
    AgentFunctions,
    Numbers,
    Policy,
    State,
    UpdateMetrics,
    View,
)
from rollwright.transition import Decision, Transition


class Givens(NamedTuple):
    """Where the keys for acting and for updates start, and the environment's inputs."""

    acting: UInt32[Array, "2 envs 2"]
    update: UInt32[Array, "2"]
    variables: EnvInputs


class Endings(NamedTuple):
    """The episodes that each step of a chunk finished. The length is 0 where none did."""

    length: Int[Array, "steps envs"]
    reward: Float[Array, "steps envs"]
    info: dict[str, Float[Array, "steps envs"]]


class Collected(NamedTuple):
    """The steps of a chunk so far."""

    collector: Collector
    steps: Int[Array, ""]
    endings: Endings
    last_info: dict[str, Any]
    sound: Bool[Array, ""]


class Updated(NamedTuple):
    """The updates of a chunk so far."""

    state: State
    replay: Contents | None
    done: Int[Array, ""]
    scalars: dict[str, Float[Array, " updates"]]
    samples: dict[str, Array]
    sound: Bool[Array, ""]


class Call(NamedTuple):
    """The arguments of `CompiledLoop.advance`."""

    table: Any
    state: State
    replay: Contents | None
    collector: Collector
    givens: Givens
    steps: Any
    hold_last_update: Any


DONATED = (Call._fields.index("replay"), Call._fields.index("collector"))
"""The arguments of `CompiledLoop.advance` that it updates in place."""


@dataclasses.dataclass(frozen=True)
class CompiledLoop:
    """A program with its compiled environments. A fault ends the loops with the state intact."""

    program: AgentFunctions
    collecting: CompiledCollector
    max_steps: int

    def start(
        self, numbers: Numbers, policy: Policy, collector: Collector, givens: Givens
    ) -> Collector:
        """Fill in new episodes, a blank memory and an empty rollout."""
        collecting = self.collecting.given(givens.variables)
        episodes = collecting.start(collector.origins, collector.clock)
        memory = self.program.blank_memory(numbers, policy, len(episodes.reward))
        collector = collector._replace(episodes=episodes, memory=memory)
        row, _ = jax.eval_shape(
            lambda: collecting.act(collector, self._decide(numbers, policy, givens, collector))
        )
        return collector._replace(rollout=zeros(row, self.collecting.plan.n_steps))

    def advance(
        self,
        table: Float[Array, "updates hyperparameters"],
        state: State,
        replay: Contents | None,
        collector: Collector,
        givens: Givens,
        steps: Int[Array, ""],
        hold_last_update: Bool[Array, ""],
    ) -> tuple[Collected, Updated]:
        """Take `steps` steps in each environment, updating whenever the rollout is full.

        It takes fewer if the replay needs to grow.
        """
        n_steps, store = self.collecting.plan.n_steps, self.program.store
        # Compiled functions, so that finding their shapes does not trace them a second time.
        step, update = (jax.jit(functools.partial(f)) for f in (self._step, self.program.update))

        def update_is_due(collected: Collected) -> Array:
            held = hold_last_update & (collected.steps == steps)
            return (collected.collector.cursor == n_steps) & ~held

        def unfinished(carry: tuple[Collected, Updated]) -> Array:
            collected, updated = carry
            has_work = (collected.steps < steps) | update_is_due(collected)
            if store is not None and updated.replay is not None and any(store.framings):
                has_work &= store.has_room(updated.replay, collector.rollout.reward.size)
            return has_work & collected.sound & updated.sound

        def rollout(carry: tuple[Collected, Updated]) -> tuple[Collected, Updated]:
            collected, updated = carry
            numbers = table[updated.done]
            collected = jax.lax.while_loop(
                lambda now: (now.steps < steps) & (now.collector.cursor < n_steps) & now.sound,
                functools.partial(self._collect, step, numbers, updated.state.policy, givens),
                collected,
            )
            collector, due = collected.collector, update_is_due(collected)
            learn = functools.partial(
                self._learn, update, numbers, collector.rollout, givens.update + collector.clock
            )
            updated = jax.lax.cond(due, learn, lambda unchanged: unchanged, updated)
            cursor = jnp.where(due & updated.sound, 0, collector.cursor)
            return collected._replace(collector=collector._replace(cursor=cursor)), updated

        _, ending, info, _ = jax.eval_shape(step, table[0], state.policy, givens, collector)
        learned: UpdateMetrics = jax.eval_shape(
            update, table[0], state, replay, collector.rollout, givens.update
        )[2]
        zero, true = jnp.int32(0), jnp.array(True)
        collected = Collected(collector, zero, zeros(ending, self.max_steps), zeros(info), true)
        reports = zeros(learned.scalars, len(table)), zeros(learned.samples)
        updated = Updated(state, replay, zero, *reports, true)
        return jax.lax.while_loop(unfinished, rollout, (collected, updated))

    def _decide(
        self, numbers: Numbers, policy: Policy, givens: Givens, collector: Collector
    ) -> Decision:
        mask = collector.episodes.action_mask if self.collecting.plan.masks else None
        seen = collector.episodes.observation, mask
        view = View(*seen, collector.memory, collector.clock, collector.cursor)
        return self.program.decide(numbers, policy, view, givens.acting)

    def _step(
        self, numbers: Numbers, policy: Policy, givens: Givens, collector: Collector
    ) -> tuple[Collector, Endings, dict[str, Any], Array]:
        blank = self.program.blank_memory(numbers, policy, len(collector.episodes.reward))
        decision = self._decide(numbers, policy, givens, collector)
        collector, result, sound = self.collecting.given(givens.variables).step(
            collector, decision, blank
        )
        logged = self.collecting.plan.logged(result.info)
        ending = Endings(
            jnp.where(result.terminated | result.truncated, result.state.length, 0),
            result.state.reward,
            {
                name: jnp.float32(value).reshape(result.reward.shape)
                for name, value in logged.items()
            },
        )
        return collector, ending, result.info, sound

    def _collect(
        self, step: Any, numbers: Numbers, policy: Policy, givens: Givens, before: Collected
    ) -> Collected:
        collector, ending, info, sound = step(numbers, policy, givens, before.collector)
        endings = written(before.endings, before.steps, ending)
        return Collected(collector, before.steps + sound, endings, info, sound)

    def _learn(
        self, update: Any, numbers: Numbers, rollout: Transition, key_words: Array, before: Updated
    ) -> Updated:
        state, replay, learned = update(numbers, before.state, before.replay, rollout, key_words)
        scalars = written(before.scalars, before.done, learned.scalars)
        sound = self.collecting.agreed(learned.sound)
        return Updated(state, replay, before.done + sound, scalars, learned.samples, sound)
