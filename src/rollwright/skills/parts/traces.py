"""Cloning the steps that led up to rewards."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from rollwright import Transition, Update
from rollwright.errors import SettingError
from rollwright.learners import PPO, ActorCriticLearner, Metrics, require_discrete
from rollwright.networks import ActorCritic
from rollwright.settings import checks
from rollwright.settings.declaration import setting


class Ring(NamedTuple):
    """The latest steps that were kept."""

    observations: Any
    actions: Int[Array, " slots"]
    """Counted from 0."""
    legal: Bool[Array, "slots actions"]
    size: Int[Array, ""]
    position: Int[Array, ""]


class TraceState(NamedTuple):
    inner: Any
    optimizer: Any
    ring: Ring


class TraceQueue(ActorCriticLearner):
    """A mixin for PPO or A2C on Discrete actions, which also clones its own successes.

    A ring keeps the `trace_len` steps up to each positive reward, within one episode and one
    rollout. Each update is followed by a step on a batch from it.
    """

    trace_len: int = setting(10, checks.compiled_count(), "steps that are kept up to each reward")
    trace_size: int = setting(10_000, checks.compiled_count(), "steps that the ring holds")
    trace_batch: int = setting(64, checks.compiled_count(), "steps in a batch to clone")
    trace_smoothing: float = setting(0.01, checks.number(0, 1), "of the labels")

    def init(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> tuple[ActorCritic, Any]:
        count = int(require_discrete(type(self).__name__, action_space).n)
        if self.recurrent:
            raise SettingError(
                "The trace queue clones single steps, so it takes no recurrent policy."
            )
        networks, inner = super().init(observation_space, action_space, key)  # type: ignore[safe-super]

        def column(*shape: int, dtype: Any) -> Any:
            return np.zeros((self.trace_size, *shape), dtype)

        layout = networks.encoder.layout
        seen = layout.join([column(*leaf.shape, dtype=np.float32) for leaf in layout.leaves])
        zero: Any = np.zeros((), np.int32)
        ring = Ring(seen, column(dtype=np.int32), ~column(count, dtype=bool), zero, zero)
        return networks, TraceState(inner, self.optimizer(networks).initial_state(), ring)

    def traces(self, rollout: Transition) -> Bool[Array, "time envs"]:
        """Which steps to keep."""

        def earlier(ahead: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            left = jnp.where(row[0] > 0, self.trace_len, jnp.where(row[1], 0, ahead - 1))
            return left, left > 0

        none = jnp.zeros(rollout.reward.shape[1], jnp.int32)
        return jax.lax.scan(earlier, none, (rollout.reward, rollout.ended), reverse=True)[1]

    def update(
        self, networks: ActorCritic, state: Any, rollout: Transition, key: Array, progress: Array
    ) -> Update:
        key, own_key = jax.random.split(key)
        networks, inner, metrics = super().update(networks, state.inner, rollout, key, progress)  # type: ignore[safe-super]
        ring = self._extended(state.ring, networks, rollout)
        slots = jax.random.randint(own_key, (self.trace_batch,), 0, jnp.maximum(ring.size, 1))
        batch = jax.tree.map(lambda column: column[slots], ring[:3])

        def loss(networks: ActorCritic, batch: Any) -> tuple[Array, Metrics]:
            value = self.trace_loss(networks, *batch) * (ring.size > 0)
            return value, {"trace_loss": value}

        networks, optimizer, own = self.optimizer(networks).once(loss, state.optimizer, batch)
        metrics = {**metrics, "trace_loss": own["trace_loss"], "trace_steps": ring.size}
        return Update(networks, TraceState(inner, optimizer, ring), metrics)

    def trace_loss(self, networks: ActorCritic, seen: Any, actions: Array, legal: Array) -> Array:
        """The cross-entropy from the actions, smoothed over those that were legal."""
        policy: Any = networks.distribution(seen, legal).discrete
        labels = (1 - self.trace_smoothing) * jax.nn.one_hot(actions, legal.shape[1])
        labels += self.trace_smoothing * legal / legal.sum(1, keepdims=True)
        return -jnp.where(legal, labels * policy.log_probs[:, 0], 0).sum(1).mean()

    def _extended(self, ring: Ring, networks: ActorCritic, rollout: Transition) -> Ring:
        is_kept = self.traces(rollout).ravel()
        places, count = jnp.cumsum(is_kept) - 1, is_kept.sum()
        is_kept &= places >= count - self.trace_size
        slots = jnp.where(is_kept, (ring.position + places) % self.trace_size, self.trace_size)
        legal = rollout.extras.get("action_mask", jnp.ones((len(slots), ring.legal.shape[1]), bool))
        rows = rollout.observation, networks.head.flatten(rollout.action).discrete, legal

        def put(column: Array, new: Array) -> Array:
            new = new.reshape(len(slots), *column.shape[1:]).astype(column.dtype)
            return column.at[slots].set(new, mode="drop")

        columns = jax.tree.map(put, ring[:3], rows)
        size = jnp.minimum(ring.size + count, self.trace_size)
        return Ring(*columns, size, (ring.position + count) % self.trace_size)  # type: ignore[call-arg]


class TracePPO(TraceQueue, PPO):
    """PPO with a trace queue."""
