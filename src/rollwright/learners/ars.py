"""Augmented random search (Mania, Guy and Recht 2018).

A generation plays each of its candidates, θ ± σδᵢ, for whole episodes. Those are numbered, and
environment e of n plays numbers e, e + n, e + 2n and so on. Once it has none left, it plays θ.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from rollwright import Decision, Learner, Situation, Transition, Update
from rollwright.errors import SettingError
from rollwright.learners import refuse_restart, step
from rollwright.maths import branch, when
from rollwright.networks import Initializer, SearchActor, refuse_training_mode
from rollwright.settings.ars import ARSSettings

_NEW, _SPARE = -2, -1  # in place of an episode's number
_METRICS = ("step_size", "return_std", "gradient_norm")


class Population(eqx.Module):
    """The policy, and the generation around it."""

    actor: SearchActor
    directions: Float[Array, "n_delta size"]
    delta_std: Float[Array, ""]
    """σ stays the same throughout a generation."""
    is_played: Bool[Array, " episodes"]
    """A copy of the state's, for `act` to read."""


class ARSState(NamedTuple):
    returns: Float[Array, " episodes"]
    is_begun: Bool[Array, " episodes"]
    is_played: Bool[Array, " episodes"]
    metrics: dict[str, Array]
    """Of the latest generation."""


class ARS(ARSSettings, Learner):
    """Step along the directions in weight space whose episodes did best, with no gradients."""

    lacks: ClassVar = {
        "gamma": "it compares the undiscounted returns of whole episodes",
        **dict.fromkeys(("extra_loss", "objective"), "it searches among weights, with no loss"),
        **dict.fromkeys(("use_sde", "action_noise"), "it searches among weights, not actions"),
    }
    log_unit: ClassVar[str] = "episodes"
    stays_finite: ClassVar[bool] = True
    needs_raw_rewards: ClassVar[bool] = True

    def init(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> tuple[Population, ARSState]:
        actor = self.build_network(observation_space, action_space, key)
        refuse_training_mode(actor, type(self).__name__)
        count, zero = self.episodes_in_generation, np.zeros((), np.float32)
        directions = Initializer.from_key(branch(key, 0)).normal((self.n_delta, actor.size))
        never: Any = np.zeros(count, bool)
        first: Any = directions, np.array(self.delta_std, np.float32), never
        fresh: Any = np.zeros(count, np.float32), never, never, dict.fromkeys(_METRICS, zero)
        return Population(actor, *first), ARSState(*fresh)

    @step.instance(SearchActor)
    def build_network(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> SearchActor:
        """A fresh policy."""
        options: Any = {"policy": self.policy, "policy_kwargs": self.policy_kwargs}
        return SearchActor(
            observation_space, action_space, key=key, is_zero=self.zero_policy, **options
        )

    # Acting

    def outside_training(self) -> Self:
        return self.acting_only()

    def initial_memory(self, networks: Population) -> Any:
        """The number of the episode under way."""
        return np.int32(_NEW) if self.is_training else None

    def act(self, networks: Population, situation: Situation, key: PRNGKeyArray) -> Decision:
        if not self.is_training:
            return Decision(networks.actor(situation.observation, situation.action_mask))
        numbers = np.arange(self.episodes_in_generation, dtype=np.int32)
        is_due = (numbers % situation.n_envs == situation.env_index) & ~networks.is_played
        is_new = situation.memory == _NEW
        number = jnp.where(
            is_new, jnp.where(is_due.any(), is_due.argmax(), _SPARE), situation.memory
        )
        candidate = jnp.maximum(number, 0) // self.n_eval_episodes
        sign = jnp.where(candidate < self.n_delta, 1.0, -1.0) * (number != _SPARE)
        change = sign * networks.delta_std * networks.directions[candidate % self.n_delta]
        action = networks.actor.moved(change)(situation.observation, situation.action_mask)
        return Decision(
            action, number, {"episode_number": number.astype(jnp.int32), "is_first": is_new}
        )

    def require_envs(self, n_envs: int) -> None:
        if n_envs > self.episodes_in_generation:
            raise SettingError(
                f"A generation has only {self.episodes_in_generation} episodes to share among "
                f"{n_envs} environments. Lower n_envs, or raise n_delta or n_eval_episodes."
            )

    # The update

    @step.array(lambda directions: (directions.shape[1:], ()))
    def search_gradient(
        self, returns: Float[Array, "2 n_delta"], directions: Float[Array, "n_delta size"]
    ) -> tuple[Float[Array, " size"], Float[Array, ""]]:
        """Σ(rᵢ⁺ − rᵢ⁻)δᵢ / (`n_top`·σ) over the best directions; and σ, of their returns."""
        n_top = self.n_top or self.n_delta
        _, best = jax.lax.top_k(returns.max(0), n_top)
        plus, minus = kept = returns[:, best]
        deviation = kept.std(ddof=1)
        return (plus - minus) @ directions[best] / (n_top * deviation + 1e-6), deviation

    def update(
        self,
        networks: Population,
        state: ARSState,
        rollout: Transition,
        key: Array,
        progress: Array,
    ) -> Update:
        start: tuple[Array, ...] = state.returns, state.is_begun, state.is_played
        (returns, is_begun, is_played), _ = jax.lax.scan(self._tallied, start, rollout)
        networks = dataclasses.replace(networks, is_played=is_played)
        state, is_over = ARSState(returns, is_begun, is_played, state.metrics), is_played.all()
        networks, state = when(is_over, lambda both: self._stepped(*both, key), (networks, state))
        metrics: dict[str, ArrayLike] = {**state.metrics, "n_updates": is_over}
        metrics |= {"train/learning_rate": self.learning_rate, "delta_std": networks.delta_std}
        # A fault is reported once. Kept, it would stop the run again after its cause was gone.
        kept = jax.tree.map(jnp.nan_to_num, state.metrics)
        return Update(networks, state._replace(metrics=kept), metrics)

    def _tallied(self, tally: tuple[Array, ...], row: Transition) -> tuple[tuple[Array, ...], None]:
        """After one step of each environment. An episode that was cut off starts again."""
        returns, is_begun, is_played = tally
        plays = (row.extras["episode_number"][:, None] == np.arange(len(returns))) & ~is_played
        begins = (plays & row.extras["is_first"][:, None]).any(0)
        plays &= (is_begun := is_begun | begins)
        gains = jnp.where(plays, row.reward[:, None] + self.alive_bonus_offset, 0.0).sum(0)
        is_played |= (plays & row.ended[:, None]).any(0)
        return (jnp.where(begins, 0.0, returns) + gains, is_begun, is_played), None

    def _stepped(
        self, networks: Population, state: ARSState, key: PRNGKeyArray
    ) -> tuple[Population, ARSState]:
        """The next generation, around the policy that this one's returns lead to."""
        returns = state.returns.reshape(2, self.n_delta, -1).sum(-1)
        gradient, deviation = self.search_gradient(returns, networks.directions)
        norm, rate = jnp.linalg.norm(gradient), jnp.float32(self.learning_rate)
        if self.max_grad_norm is not None:
            rate *= jnp.minimum(1.0, self.max_grad_norm / (norm + 1e-6))
        actor = networks.actor.moved(jnp.where(jnp.isfinite(norm), rate * gradient, 0.0))
        directions = jax.random.normal(key, networks.directions.shape, jnp.float32)
        never = jnp.zeros_like(networks.is_played)
        step_size = rate / ((self.n_top or self.n_delta) * deviation + 1e-6)
        metrics = dict(zip(_METRICS, (step_size, deviation, norm), strict=True))
        population = Population(actor, directions, jnp.float32(self.delta_std), never)
        return population, ARSState(jnp.zeros_like(state.returns), never, never, metrics)

    @classmethod
    def overridden(cls, saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        values = super().overridden(saved, given)
        refuse_restart(saved, values, "zero_policy")
        return values
