"""Acting and updating as pure functions of arrays. Both drivers compile these."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from rollwright.compilation.sharing import shared
from rollwright.errors import SettingError, SpaceError
from rollwright.learners.base import Learner, ReplayLearner
from rollwright.learners.hooks import call_hook
from rollwright.learners.optimizer import Metrics
from rollwright.maths.layout import Spaces
from rollwright.maths.randomness import as_key, keys_at, tick
from rollwright.maths.trees import all_finite, typed_like, when, where
from rollwright.replay.hindsight import Goals
from rollwright.replay.sampling import Sampling
from rollwright.replay.store import Contents, Store
from rollwright.settings.hyperparameters import (
    IDLE,
    PROGRESS,
    STORED,
    WARM_UP,
    Static,
    with_numbers,
)
from rollwright.training.compiling import Size
from rollwright.training.finite import are_finite
from rollwright.training.normalizer import Normalizer, Rounding
from rollwright.training.replay_updates import Backlog, ReplayUpdates, due
from rollwright.transition import Batch, Decision, Situation, Transition

Numbers = Float[Array, " hyperparameters"]


class Policy(NamedTuple):
    """All that acting needs."""

    networks: Any
    normalizer: Normalizer


class State(NamedTuple):
    """All that an update changes. Arrays only: the rest is in `AgentFunctions.skeleton`."""

    policy: Policy
    learner: Any
    returns: Float[Array, " envs"]
    """Each environment's discounted return so far, for the reward normaliser."""
    backlog: Backlog | None
    rounding: Rounding

    @property
    def arrays(self) -> tuple[Any, Any]:
        """Those that the learner made: its networks', and its state's."""
        return self.policy.networks, self.learner

    def holding(self, arrays: tuple[Any, Any]) -> "State":
        """With other such arrays."""
        return self._replace(policy=Policy(arrays[0], self.policy.normalizer), learner=arrays[1])


class View(NamedTuple):
    """Every environment at the moment of acting."""

    observation: Any
    action_mask: Bool[Array, "envs options"] | None
    memory: Any
    clock: UInt32[Array, "2"]
    rollout_step: Int[Array, ""]


class UpdateMetrics(NamedTuple):
    """What an update reports."""

    scalars: dict[str, Float[Array, ""]]
    samples: dict[str, Array]
    sound: Bool[Array, ""]
    """False if something was not finite, in which case the state was kept as it was."""


def split_arrays(whole: tuple[Any, Any]) -> tuple[tuple[Any, Any], Static[tuple[Any, Any]]]:
    """The arrays of networks and a learner's state, and the skeleton that is left."""
    arrays, rest = eqx.partition(whole, eqx.is_array)
    return arrays, Static(rest, jax.tree.flatten(rest))


@dataclasses.dataclass(frozen=True)
class AgentFunctions:
    """Everything static about an agent. Equal programs share their compiled code."""

    learner: Static[Learner]
    skeleton: Static[tuple[Any, Any]]
    """The parts of the networks and of the learner's state that are not arrays."""
    spaces: Spaces
    reward_fn: Static[Callable[[Transition], Array] | None]
    continuing: bool
    store: Store | None = None
    goals: Goals | None = None
    size: Size = "large"

    def networks(self, policy: Policy) -> Any:
        """The networks, whole."""
        return eqx.combine(policy.networks, self.skeleton.value[0])

    def blank_memory(self, numbers: Numbers, policy: Policy, n_envs: int) -> Any:
        """Every environment's memory at the start of an episode."""
        memory = with_numbers(self.learner, numbers).initial_memory(self.networks(policy))
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (n_envs, *jnp.shape(leaf))), memory)

    def decide(
        self,
        numbers: Numbers,
        policy: Policy,
        view: View,
        origins: UInt32[Array, "2 envs 2"],
        *,
        deterministic: bool = False,
    ) -> Decision:
        """Act in every environment. `origins` are of the keys for steps and for rollouts."""
        learner, networks = with_numbers(self.learner, numbers), self.networks(policy)
        warming_up = view.rollout_step * origins.shape[1] < numbers[WARM_UP]
        timing = (view.rollout_step, numbers[PROGRESS], warming_up)

        def act(observation: Any, mask: Any, memory: Any, key: Array, lasting: Array) -> Decision:
            situation = Situation(observation, mask, memory, deterministic, lasting, *timing)
            decision = learner.act(networks, situation, key)
            if not isinstance(decision, Decision):
                raise SettingError(f"act must return a Decision, not a {type(decision).__name__}.")
            extras = {name: jnp.asarray(value) for name, value in decision.extras.items()}
            memory = typed_like(memory, jax.tree.map(jnp.asarray, decision.memory))
            return Decision(self._conformed(decision.action), memory, extras)

        return jax.vmap(act)(
            policy.normalizer.observation(view.observation),
            view.action_mask,
            view.memory,
            keys_at(origins[0], view.clock),
            keys_at(origins[1], tick(view.clock, -view.rollout_step)),
        )

    def _conformed(self, action: Any) -> Any:
        arrays = []
        for leaf, value in self.spaces.action.pairs(action):
            arrays.append(jnp.asarray(value, jnp.int32 if leaf.discrete else jnp.float32))
            if arrays[-1].shape != leaf.shape:
                raise SpaceError(
                    f"act gave {leaf.label} shape {arrays[-1].shape}, not {leaf.shape}."
                )
        return self.spaces.action.join(arrays)

    def update(
        self,
        numbers: Numbers,
        state: State,
        replay: Contents | None,
        rollout: Transition,
        key_words: UInt32[Array, "2"],
    ) -> tuple[State, Contents | None, UpdateMetrics]:
        """Learn from a raw rollout; or store it, and learn from replay."""
        learner = with_numbers(self.learner, numbers)
        key = as_key(key_words)
        if replay is None:
            updated, metrics = self._from_rollout(learner, numbers, state, rollout, key)
        else:
            assert isinstance(learner, ReplayLearner)
            updated, replay, metrics = self._from_replay(
                learner, numbers, state, replay, rollout, key
            )
        kept, learned = self._judged(learner, state, updated, metrics)
        return kept, replay, learned

    @shared(2, donated=(2,))
    def pretrain(
        self,
        method: str,
        numbers: Numbers,
        state: State,
        replay: Contents,
        count: Int[Array, ""],
        key_words: UInt32[Array, "2"],
    ) -> tuple[State, Contents, UpdateMetrics]:
        """Take gradient steps on the replay as it is, with this method of the learner."""
        learner: Any = with_numbers(self.learner, numbers)
        key = as_key(key_words)
        rehearsal = self._rehearsal(learner, method, numbers, state.policy.normalizer, online=False)
        arrays, replay, metrics = rehearsal.run(state.arrays, replay, count, key)
        kept, learned = self._judged(learner, state, state.holding(arrays), metrics)
        return kept, replay, learned

    @shared()
    def absorb(self, numbers: Numbers, state: State, rollout: Transition) -> State:
        """The state with a raw rollout in its normaliser's statistics."""
        return self._absorbed(with_numbers(self.learner, numbers), state, self._reshaped(rollout))

    def _absorbed(self, learner: Learner, state: State, rollout: Transition) -> State:
        normalizer, returns, rounding = state.policy.normalizer.absorb(
            rollout, state.returns, state.rounding, learner.gamma
        )
        policy = Policy(state.policy.networks, normalizer)
        return state._replace(policy=policy, returns=returns, rounding=rounding)

    def _judged(
        self, learner: Learner, state: State, updated: State, metrics: Metrics
    ) -> tuple[State, UpdateMetrics]:
        """The updated state, or the earlier one if something is not finite."""
        scalars = {name: jnp.float32(value) for name, value in metrics.items() if not value.ndim}
        samples = {name: value for name, value in metrics.items() if value.ndim}

        def guarded(state: State) -> Any:
            return (state.policy.normalizer, *state[2:]) if learner.stays_finite else state

        sound = are_finite(metrics) & all_finite(guarded(updated))
        kept = where(sound, guarded(updated), guarded(state))
        if learner.stays_finite:
            kept = State(Policy(updated.policy.networks, kept[0]), updated.learner, *kept[1:])
        return kept, UpdateMetrics(scalars, samples, sound)

    def _from_rollout(
        self, learner: Learner, numbers: Numbers, state: State, rollout: Transition, key: Array
    ) -> tuple[State, Metrics]:
        rollout, before = self._reshaped(rollout), state.policy.normalizer
        state = self._absorbed(learner, state, rollout)
        # Observations keep the statistics that they were acted on with.
        rollout = state.policy.normalizer.rewards(before.observations_of(rollout))
        arrays, metrics = self._call(learner.update, state.arrays, rollout, key, numbers[PROGRESS])
        return state.holding(arrays), metrics

    def _from_replay(
        self,
        learner: ReplayLearner,
        numbers: Numbers,
        state: State,
        replay: Contents,
        rollout: Transition,
        key: Array,
    ) -> tuple[State, Contents, Metrics]:
        assert self.store is not None
        backlog = state.backlog
        assert backlog is not None
        unstored = numbers[STORED].astype(jnp.int32), learner.rollout_length
        replay = self.store.extend(replay, learner.replay, rollout, *unstored)
        state = self._absorbed(learner, state, self._reshaped(rollout))
        progress = numbers[PROGRESS]
        arrays, paced = self._call(learner.after_steps, state.arrays, rollout.reward.size, progress)
        count, backlog = due(
            learner, backlog, rollout, jnp.maximum(numbers[WARM_UP], numbers[IDLE])
        )
        rehearsal = self._rehearsal(
            learner, "update", numbers, state.policy.normalizer, online=True
        )
        arrays, replay, metrics = rehearsal.run(arrays, replay, count, key)

        def after_round(networks: Any, state: Any) -> tuple[Any, Any, Metrics]:
            return *learner.after_round(networks, state, progress), {}

        had_round = (count > 0) & are_finite(metrics)
        if type(learner).after_round is not ReplayLearner.after_round:
            arrays = when(had_round, lambda arrays: self._call(after_round, arrays)[0], arrays)
        if (forgets := learner.forgets(arrays[1])) is not None:
            replay = self.store.emptied(replay, learner.replay, had_round & forgets)
        return state.holding(arrays)._replace(backlog=backlog), replay, metrics | paced

    def _rehearsal(
        self,
        learner: ReplayLearner,
        method: str,
        numbers: Numbers,
        normalizer: Normalizer,
        *,
        online: bool,
    ) -> ReplayUpdates:
        def prepare(rows: Transition) -> Transition:
            return normalizer.rewards(normalizer.observations_of(self._reshaped(rows)))

        def step(learner: Learner, arrays: Any, batch: Batch, key: Array) -> tuple[Any, Metrics]:
            return self._call(getattr(learner, method), arrays, batch, key, numbers[PROGRESS])

        assert self.store is not None
        sampling = Sampling(
            self.store, learner.replay, self.goals, learner.n_steps, learner.gamma, prepare
        )
        return ReplayUpdates(learner, sampling, step, online)

    def _call(
        self, method: Callable[..., Any], arrays: Any, *arguments: Any
    ) -> tuple[Any, Metrics]:
        """Call a learner's method on the whole networks and state, and give back their arrays."""
        networks, state, metrics = method(*eqx.combine(arrays, self.skeleton.value), *arguments)
        updated, skeleton = split_arrays((networks, state))
        if skeleton != self.skeleton:
            raise SettingError(
                f"{method.__name__} must return networks and a state like those from init. "
                "Whatever changes must be an array from the start: jnp.zeros(()), not 0."
            )
        metrics = {name: jnp.asarray(value) for name, value in metrics.items()}
        return typed_like(arrays, updated), metrics

    def _reshaped(self, rows: Transition) -> Transition:
        reward_fn = self.reward_fn.value
        if reward_fn is not None:
            mapped: Callable[..., Any] = functools.partial(call_hook, "reward_fn", reward_fn)
            for _ in rows.reward.shape:
                mapped = jax.vmap(mapped)
            reward = jnp.asarray(mapped(rows), jnp.float32)
            if shape := reward.shape[rows.reward.ndim :]:
                raise SettingError(f"reward_fn must give one number, not shape {shape}.")
            rows = rows._replace(reward=reward)
        if self.continuing:
            rows = rows._replace(terminated=jnp.zeros_like(rows.terminated), truncated=rows.ended)
        return rows
