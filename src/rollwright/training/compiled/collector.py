"""The collector for compiled environments: one pure step, for a driver to loop over."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, UInt32

from rollwright.envs import values
from rollwright.envs.compiled import Outcome
from rollwright.envs.vmap import EnvInputs, Episodes, VmapEnv
from rollwright.errors import EnvError
from rollwright.maths.layout import Spaces
from rollwright.maths.randomness import keys_at, tick
from rollwright.maths.trees import where, where_rows, written
from rollwright.training.rollout import RolloutSpec
from rollwright.transition import Decision, Transition


class CollectorState(NamedTuple):
    """The environments, the policy's memory of them, and the rollout so far."""

    base_keys: UInt32[Array, "2 envs 2"]
    """For steps and for resets."""
    step_count: UInt32[Array, "2"]
    """Steps that each environment has ever taken."""
    cursor: Int[Array, ""]
    """Rows of the rollout that are filled."""
    episodes: Episodes
    memory: Any
    rollout: Transition


@dataclasses.dataclass(frozen=True)
class CompiledCollector:
    """Pure functions of a `CollectorState`."""

    copies: VmapEnv
    spec: RolloutSpec
    axis: str | None = None
    """Under `vmap`, the name of the axis of runs."""

    def given(self, inputs: EnvInputs) -> "CompiledCollector":
        """Inside compiled code: the same, with these inputs of the environment."""
        return dataclasses.replace(self, copies=self.copies.given(inputs))

    def agreed(self, finite: Bool[Array, ""]) -> Bool[Array, ""]:
        """Whether this holds in every run. One answer for all keeps their counters unbatched."""
        return (
            finite if self.axis is None else jax.lax.pmin(finite.astype(jnp.int32), self.axis) > 0
        )

    def start(self, now: CollectorState) -> Episodes:
        """New episodes in every environment."""
        return self.copies.start(keys_at(now.base_keys[1], tick(now.step_count, jnp.int32(-1))))

    def act(self, now: CollectorState, decision: Decision) -> tuple[Transition, Outcome]:
        """Step the environments, without recording or resetting anything."""
        episodes, horizon = now.episodes, self.spec.horizon
        cut = False if horizon is None else (now.cursor + 1) % horizon == 0
        keys = keys_at(now.base_keys[0], now.step_count)
        outcome: Any = self.copies.step(episodes, decision.action, keys, cut)
        recorded = {
            name: jnp.float32(value) for name, value in self.spec.recorded(outcome.info).items()
        }
        extras = dict(decision.extras)
        if self.spec.masks and episodes.action_mask is not None:
            extras["action_mask"] = episodes.action_mask
            extras["next_action_mask"] = outcome.state.action_mask
        transition = Transition(
            episodes.observation,
            decision.action,
            outcome.reward,
            outcome.state.observation,
            outcome.terminated,
            outcome.truncated,
            self.spec.joined(extras, recorded),
        )
        return transition, outcome

    def step(
        self, now: CollectorState, decision: Decision, blank_memory: Any
    ) -> tuple[CollectorState, Outcome, Bool[Array, ""]]:
        """Act, record and reset, and say whether the transition was finite and within its spaces.

        One that was not changes nothing but the row after the filled ones, for `diagnose`.
        """
        transition, outcome = self.act(now, decision)
        finite = self.agreed(self._is_finite(transition))
        rollout = written(now.rollout, now.cursor, transition)
        episodes = self.copies.renew(outcome, keys_at(now.base_keys[1], now.step_count))
        memory = where_rows(transition.ended, blank_memory, decision.memory)
        episodes, memory = where(finite, (episodes, memory), (now.episodes, now.memory))
        taken = finite.astype(jnp.int32)
        step_count, cursor = tick(now.step_count, taken), now.cursor + taken
        return (
            CollectorState(now.base_keys, step_count, cursor, episodes, memory, rollout),
            outcome,
            finite,
        )

    def _is_finite(self, row: Transition) -> Bool[Array, ""]:
        spaces = self.copies.spaces
        tests = [jnp.isfinite(row.reward)]
        tests += [jnp.isfinite(row.extras[name]) for name in self.spec.record_info]
        for observation in (row.observation, row.next_observation):
            for leaf, array in spaces.observation.pairs(observation):
                if leaf.discrete:
                    tests.append((array >= leaf.low) & (array <= leaf.high))
                elif not leaf.is_image:
                    tests.append(jnp.isfinite(array))
        if "action_mask" in row.extras:
            tests.append(values.has_options(spaces.action, row.extras["action_mask"]))
        return jnp.concatenate([test.ravel() for test in tests]).all()


def diagnose(row: Transition, spaces: Spaces, spec: RolloutSpec) -> EnvError:
    """What was wrong with such a transition, given as NumPy arrays."""
    arrays: Any = row
    try:
        values.check_observation(spaces.observation, row.observation)
        values.check_mask(spaces.action, row.extras.get("action_mask"))
        values.check_finite("reward", arrays.reward)
        values.check_observation(spaces.observation, row.next_observation)
        for name in spec.record_info:
            values.check_finite(f"info[{name!r}]", row.extras[name])
    except EnvError as error:
        return error
    raise AssertionError("The compiled check and the host's disagree.")
