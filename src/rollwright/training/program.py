"""Acting and updating as pure functions of arrays. Both drivers compile these."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from rollwright.errors import SettingError, SpaceError
from rollwright.experience.normalizer import Normalizer
from rollwright.experience.transition import Decision, Situation, Transition
from rollwright.learners.hooks import call_hook
from rollwright.learners.learner import Learner
from rollwright.maths.layout import Spaces
from rollwright.maths.randomness import keys_at, tick
from rollwright.settings.static import Static
from rollwright.training.hyperparameters import with_numbers

Numbers = Float[Array, " hyperparameters"]


class Policy(NamedTuple):
    """All that acting needs."""

    networks: Any
    normalizer: Normalizer


class State(NamedTuple):
    """All that an update changes. It holds arrays only: the rest is in `Program.skeleton`."""

    policy: Policy
    learner: Any
    returns: Float[Array, " envs"]
    """Each environment's discounted return so far, for the reward normaliser."""


class View(NamedTuple):
    """Every environment at the moment of acting."""

    observation: Any
    action_mask: Bool[Array, "envs options"] | None
    memory: Any
    clock: UInt32[Array, "2"]
    rollout_step: Int[Array, ""]


class Learned(NamedTuple):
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
class Program:
    """Everything static about an agent. Equal programs share their compiled code."""

    learner: Static[Learner]
    skeleton: Static[tuple[Any, Any]]
    """The parts of the networks and of the learner's state that are not arrays."""
    spaces: Spaces
    reward_fn: Static[Callable[[Transition], Array] | None]
    continuing: bool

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

        def act(observation: Any, mask: Any, memory: Any, key: Array, lasting: Array) -> Decision:
            situation = Situation(
                observation, mask, memory, deterministic, view.rollout_step, lasting
            )
            decision = learner.act(networks, situation, key)
            if not isinstance(decision, Decision):
                raise SettingError(f"act must return a Decision, not a {type(decision).__name__}.")
            extras = {name: jnp.asarray(value) for name, value in decision.extras.items()}
            return Decision(self._conformed(decision.action), decision.memory, extras)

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

    @functools.partial(jax.jit, static_argnums=0)
    def update(
        self, numbers: Numbers, state: State, rollout: Transition, key_words: UInt32[Array, "2"]
    ) -> tuple[State, Learned]:
        """Prepare a raw rollout, and learn from it."""
        learner = with_numbers(self.learner, numbers)
        rollout, normalizer, returns = state.policy.normalizer.absorb(
            self._reshaped(rollout), state.returns, learner.gamma
        )
        before = (state.policy.networks, state.learner)
        networks, learner_state = eqx.combine(before, self.skeleton.value)
        key = jax.random.wrap_key_data(key_words, impl="threefry2x32")
        networks, learner_state, metrics = learner.update(
            networks, learner_state, rollout, key, numbers[0]
        )
        after, skeleton = split_arrays((networks, learner_state))
        if skeleton != self.skeleton:
            raise SettingError(
                "update must return networks and a state like those from init. "
                "Whatever changes must be an array from the start: jnp.zeros(()), not 0."
            )
        updated = State(Policy(after[0], normalizer), after[1], returns)
        scalars = {
            name: jnp.float32(value) for name, value in metrics.items() if not jnp.ndim(value)
        }
        samples = {name: jnp.asarray(value) for name, value in metrics.items() if jnp.ndim(value)}
        watched = jax.tree.leaves(eqx.filter((updated, scalars.get("loss")), eqx.is_inexact_array))
        sound = jnp.stack([jnp.isfinite(array).all() for array in watched]).all()
        state = jax.tree.map(lambda new, old: jnp.where(sound, new, old), updated, state)
        return state, Learned(scalars, samples, sound)

    def _reshaped(self, rollout: Transition) -> Transition:
        reward_fn = self.reward_fn.value
        if reward_fn is not None:
            one = functools.partial(call_hook, "reward_fn", reward_fn)
            reward = jnp.asarray(jax.vmap(jax.vmap(one))(rollout), jnp.float32)
            if reward.shape != rollout.reward.shape:
                raise SettingError(f"reward_fn must give one number, not shape {reward.shape[2:]}.")
            rollout = rollout._replace(reward=reward)
        if self.continuing:
            never = jnp.zeros_like(rollout.terminated)
            rollout = rollout._replace(terminated=never, truncated=rollout.ended)
        return rollout
