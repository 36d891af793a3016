"""Deep Q-learning (Mnih et al. 2015), with the improvements of Rainbow (Hessel et al. 2018)."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnasium import Space
from jaxtyping import Array, Float, Int, PRNGKeyArray

from rollwright.errors import SettingError
from rollwright.learners.base import Update, refuse_restart
from rollwright.learners.off_policy import OffPolicyLearner, falling_rate, require_discrete
from rollwright.learners.optimizer import Metrics
from rollwright.maths.distributions import picked
from rollwright.maths.layout import Layout, Spaces
from rollwright.maths.projections import Support, cross_entropy
from rollwright.maths.randomness import numpy_generator
from rollwright.maths.trees import polyak, when
from rollwright.networks.layers import Initializer
from rollwright.networks.numpy_policy import EpsilonGreedy, NumpyPolicy
from rollwright.networks.q_networks import QNetwork
from rollwright.replay.parts import Prioritized
from rollwright.replay.sampling import parts_by_job
from rollwright.settings.declaration import Missing
from rollwright.settings.dqn import DQNSettings, RainbowSettings
from rollwright.transition import Batch, Decision, Situation


class QNetworks(eqx.Module):
    """The network that learns, and its lagging copy."""

    q: QNetwork
    target: QNetwork
    first_action: int = eqx.field(static=True)


class DQNState(NamedTuple):
    optimizer: Any
    since_copy: Int[Array, ""]
    """Steps of all environments since the target last moved."""


class DQN(DQNSettings, OffPolicyLearner):
    """Regress Q(s, a) on r + γ maxₐ Q̄(s′, a), and act ε-greedily."""

    def __init__(self, **values: Any) -> None:
        super().__init__(**values)
        is_prioritized = isinstance(self.replay.sampler, Prioritized)
        if is_prioritized and not self.prioritized and self.defaults()["prioritized"]:
            raise SettingError("prioritized=False, but replay names a prioritised sampler.")
        if self.prioritized and not (is_prioritized or isinstance(self.replay.sampler, Missing)):
            if "sampler" in parts_by_job(values.get("replay")):
                raise SettingError("replay names another sampler, so pass prioritized=False.")
            sampler = Prioritized(alpha=0.5) if self.categorical else Prioritized()
            object.__setattr__(self, "replay", self.replay.replace(sampler=sampler))

    @classmethod
    def overridden(cls, saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        values = super().overridden(saved, given)
        refuse_restart(saved, values, "noisy_std")
        if values["prioritized"] != saved["prioritized"] and "replay" not in given:
            values["replay"] = {job: saved["replay"][job] for job in ("keeper", "hindsight")}
        return values

    def init(
        self, observation_space: Space[Any], action_space: Space[Any], key: PRNGKeyArray
    ) -> tuple[QNetworks, DQNState]:
        action_space = require_discrete("DQN", action_space)
        support = Support.between(self.min_v, self.max_v, self.support_dim)
        q = QNetwork(
            Spaces.of(observation_space, action_space),
            self.policy,
            self.policy_kwargs,
            Initializer(numpy_generator(key), orthogonal=False),
            dueling=self.dueling,
            support=support if self.categorical else None,
            noise=self.noisy_std if self.noisy else None,
        )
        state = DQNState(self.descent(q).initial_state(), np.zeros((), np.int32))  # type: ignore[arg-type]
        return QNetworks(q, q, int(action_space.start)), state

    def outside_training(self) -> "DQN":
        if (chance := self.evaluation_eps) is None:
            return self
        return self.replace(exploration_initial_eps=chance, exploration_final_eps=chance)

    def exploration_rate(self, progress: Any) -> Any:
        """ε."""
        return falling_rate(self, progress)

    def act(self, networks: QNetworks, situation: Situation, key: PRNGKeyArray) -> Decision:
        if situation.deterministic:
            scores = networks.q(situation.observation)
        else:
            noise_key, key = jax.random.split(key) if self.noisy else (None, key)
            values = networks.q(situation.observation, noise_key)
            draws = jax.random.uniform(key, (1 + len(values),), jnp.float32)
            explores = situation.warming_up | (draws[0] < self.exploration_rate(situation.progress))
            scores = jnp.where(explores, draws[1:], values)
        return Decision(networks.first_action + _best(scores, situation.action_mask))

    def _in_numpy(self, networks: QNetworks, actions: Layout, progress: Any) -> NumpyPolicy | None:
        return EpsilonGreedy.of(networks.q, actions, self.exploration_rate(progress))

    def after_steps(
        self, networks: QNetworks, state: DQNState, steps: int, progress: Array
    ) -> Update:
        copies, since_copy = jnp.divmod(state.since_copy + steps, self.target_update_interval)
        share = 1 - (1 - self.tau) ** copies
        target = when(copies > 0, lambda old: polyak(old, networks.q, share), networks.target)
        return Update(
            QNetworks(networks.q, target, networks.first_action),
            state._replace(since_copy=since_copy),
            {"rollout/exploration_rate": self.exploration_rate(progress)},
        )

    def update(
        self, networks: QNetworks, state: DQNState, batch: Batch, key: PRNGKeyArray, progress: Array
    ) -> Update:
        keys: Any = jax.random.split(key, 3) if self.noisy else [None] * 3
        ahead = networks.target.outputs(batch.next_observation, keys[0])
        chooser = networks.q(batch.next_observation, keys[1]) if self.double else None
        best = _best(
            networks.target.values(ahead) if chooser is None else chooser,
            batch.extras.get("next_action_mask"),
        )
        target, support = _target(networks, _of_action(ahead, best), batch)
        judge = self._cross_entropy if self.categorical else _huber

        def loss(networks: QNetworks) -> tuple[Array, Metrics]:
            outputs = networks.q.outputs(batch.observation, keys[2])
            taken = _of_action(outputs, batch.action - networks.first_action)
            losses, errors = judge(target, taken)
            assert losses.shape == batch.weight.shape
            mean = (batch.weight * losses).mean()
            return mean, {"loss": mean, "errors": errors}

        networks, optimizer, metrics = self.descend(
            networks, "q", loss, state.optimizer, batch, self.max_grad_norm
        )
        if support is not None:  # the targets place its ends, and the optimiser does not
            networks = eqx.tree_at(lambda whole: whole.q.support, networks, support)
            metrics |= {"min_v": support.low, "max_v": support.high}
        return Update(networks, state._replace(optimizer=optimizer), metrics)

    def _cross_entropy(self, target: Array, logits: Array) -> tuple[Array, Array]:
        losses, divergences = cross_entropy(target, logits)
        return losses, losses if self.categorical_priority == "cross_entropy" else divergences


class Rainbow(RainbowSettings, DQN):
    """The same learner, with every switch on."""


def _target(
    networks: QNetworks, ahead: Float[Array, "batch atoms"], batch: Batch
) -> tuple[Array, Support | None]:
    """r + γQ̄(s′, a′); or the distribution of that, and the support that it lies on."""
    online, lagging = networks.q.support, networks.target.support
    if online is None or lagging is None:
        return batch.reward + batch.discount * ahead[:, 0], None
    returns = batch.reward[:, None] + batch.discount[:, None] * lagging.atoms
    probs = jax.nn.softmax(ahead)
    support = online.covering(returns, probs)
    return support.project(returns, probs), support


def _huber(target: Float[Array, " batch"], taken: Float[Array, "batch 1"]) -> tuple[Array, Array]:
    errors = taken[:, 0] - target
    return optax.huber_loss(errors), errors


def _best(scores: Float[Array, "*batch actions"], legal: Array | None) -> Int[Array, "*batch"]:
    return (scores if legal is None else jnp.where(legal, scores, -jnp.inf)).argmax(-1)


def _of_action(outputs: Float[Array, "batch actions atoms"], action: Array) -> Array:
    return picked(outputs.swapaxes(1, 2), action[:, None])
