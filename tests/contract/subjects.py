"""Every agent and regime, at sizes small enough that compiling is all the cost."""

import dataclasses
import functools

import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp

import rollwright as rw
from tests.contract import world

N_ENVS, ROLLOUT, STEPS, CAPACITY = 2, 8, 96, 32
EXTRA_LOSS = 0.25

_ON_POLICY = {"n_steps": 4}
_PPO = {**_ON_POLICY, "batch_size": 8, "n_epochs": 1}
_REPLAY = {"train_freq": 4, "learning_starts": 8, "batch_size": 8, "buffer_size": CAPACITY}
_ATOMS = {"support_dim": 5}
_ADVERSARY = {"policy": "MlpPolicy", "policy_kwargs": {"net_arch": []}, **_PPO}

AGENTS = {
    "PPO": _PPO,
    "RecurrentPPO": _PPO,
    "A2C": _ON_POLICY,
    "DQN": {**_REPLAY, "target_update_interval": 24},
    "Rainbow": {**_REPLAY, **_ATOMS, "target_update_interval": 24, "n_steps": 1},
    "OffPAC": {**_REPLAY, "clear_replay": False, "behaviour_update_interval": 3, "n_steps": 1},
    "DDPG": _REPLAY,
    "TD3": _REPLAY,
    "SAC": _REPLAY,
    "RiskSAC": {**_REPLAY, **_ATOMS},
    "AWAC": {**_REPLAY, "cloning_steps": 0, "offline_steps": 0},
    "IQL": {**_REPLAY, "offline_steps": 0},
    "BC": {**_REPLAY, "offline_steps": 0},
    "TQC": _REPLAY,
    "CrossQ": _REPLAY,
    "QRDQN": {**_REPLAY, "target_update_interval": 24},
    "TRPO": {**_ON_POLICY, "batch_size": 8, "n_critic_updates": 1},
    "ARS": {**_ON_POLICY, "n_delta": 2, "zero_policy": False, "delta_std": 2.0},
}
OFFLINE = ("AWAC", "IQL", "BC")
REGIMES = {
    "SelfPlay": ("PPO", {"opponent": "latest", "swap_every": 24, "match_every": 0}),
    "MAPPO": ("PPO", {}),
    "RARL": ("PPO", {"disturbance": world.Tax(), "adversary_kwargs": _ADVERSARY}),
    "RL2": ("RecurrentPPO", {}),
    "Reptile": ("TD3", {"inner_steps": 48 + ROLLOUT}),
}


def spy(networks, batch):
    """An `extra_loss` that reports what the learner is shown."""
    seen = {"most_reward": batch.reward.max(), "least_reward": batch.reward.min()}
    if "cost" in batch.extras:
        seen["cost"] = batch.extras["cost"].max()
    if isinstance(batch, rw.Batch):
        seen["least_weight"] = jnp.where(batch.weight > 0, batch.weight, 1).min()
        seen["least_discount"] = jnp.where(batch.discount > 0, batch.discount, 1).min()
        seen["axes"], seen["length"] = batch.reward.ndim, len(batch.reward)
    if isinstance(batch.observation, dict) and "desired_goal" in batch.observation:
        seen["goals"] = jnp.ptp(batch.observation["desired_goal"])
    seen["devices"] = max(jax.sharding.get_abstract_mesh().size, 1)
    return EXTRA_LOSS, seen


class Steps(rw.callbacks.BaseCallback):
    """Keeps each transition, and its actions as the environments got them."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def _on_step(self):
        self.seen.append((self.locals["transition"], self.locals["clipped_actions"]))


class _Reinforce:
    """The least that learns in any space."""

    critic_weight = 1.0

    def init(self, observation_space, action_space, key):
        sizes = {"net_arch": []}
        return rw.networks.ActorCritic(
            observation_space, action_space, key=key, policy_kwargs=sizes
        ), None

    def act(self, networks, situation, key):
        policy = networks.distribution(situation.observation, situation.action_mask)
        flat = policy.mode() if situation.deterministic else policy.sample(key)
        return rw.Decision(networks.head.unflatten(flat))

    def update(self, networks, state, batch, key, progress):
        def loss(networks):
            policy, value = networks.evaluate(batch)
            errors = batch.reward - value
            return (
                self.critic_weight * errors**2
                - batch.reward * networks.log_prob(policy, batch.action)
            ).mean(), errors

        gradient, errors = eqx.filter_grad(loss, has_aux=True)(networks)
        change = jax.tree.map(lambda each: -self.learning_rate * each, gradient)
        metrics = {"errors": errors, "learning_rate": self.learning_rate, **spy(networks, batch)[1]}
        return rw.Update(eqx.apply_updates(networks, change), state, metrics)


class OwnLearner(_Reinforce, rw.Learner):
    learning_rate: float = 1e-4  # plain steps on a thousand pixels diverge at 1e-3


class OwnReplayLearner(_Reinforce, rw.ReplayLearner):
    learning_rate: float = 1e-4  # plain steps on a thousand pixels diverge at 1e-3


class MedianSAC(rw.learners.SAC):
    def combine_critics(self, values):
        return jnp.median(values, axis=0)


LEARNERS = {"Learner": (OwnLearner, _ON_POLICY), "ReplayLearner": (OwnReplayLearner, _REPLAY)}
NAMES = (*AGENTS, *REGIMES, *LEARNERS)


@dataclasses.dataclass(frozen=True)
class Subject:
    """One of `NAMES`; for a regime, perhaps with another agent's learner."""

    name: str
    learner: str | None = None
    subclass: type | None = None
    """A user's, in place of the learner of the agent with that name."""

    @property
    def trains_as(self):
        """The name of the column whose learner this has."""
        return self.learner or (REGIMES[self.name][0] if self.name in REGIMES else self.name)

    @property
    def sizes(self):
        return LEARNERS[self.name][1] if self.name in LEARNERS else AGENTS[self.trains_as]

    @property
    def has_replay(self):
        return "buffer_size" in self.sizes

    def of_one(self, value):
        """A space, an observation or an action; for a team, its first player's."""
        return value["0"] if self.name == "MAPPO" else value

    def as_given(self, value):
        """The reverse, for `predict`."""
        return {"0": value} if self.name == "MAPPO" and value is not None else value

    def make(self, **given):
        """Construct it as a user would, on the world that `env_kwargs` describes."""
        settings = {"n_envs": N_ENVS, "seed": 0, **self.sizes, **given}
        env = settings.pop("env", world.ID)
        if self.name in LEARNERS:
            kind = LEARNERS[self.name][0]
            own = {name: settings.pop(name) for name in kind.defaults() if name in settings}
            return rw.Agent(kind(**own), env, **settings)
        policy = settings.pop("policy", "MlpPolicy")
        if self.trains_as == "RecurrentPPO" and "Gru" not in policy:
            policy = policy.replace("Policy", "GruPolicy")
        sizes = {"net_arch": []} | ({"lstm_hidden_size": 2} if "Gru" in policy else {})
        settings["policy_kwargs"] = sizes | settings.get("policy_kwargs", {})
        if self.name in REGIMES:
            settings = {"learner": getattr(rw, self.trains_as), **REGIMES[self.name][1], **settings}
        if self.name in OFFLINE and "demonstrations" not in settings:
            form, kept = settings["env_kwargs"], tuple(settings.get("record_info", ()))
            settings["demonstrations"] = _demonstrations(tuple(form.items()), kept)
        if self.subclass is not None:
            return rw.make_agent(self.subclass, env, policy=policy, **settings)
        return getattr(rw, self.name)(policy, env, **settings)


@functools.cache
def _demonstrations(form, record_info):
    env = gymnasium.make(world.ID, **dict(form))
    return rw.collect("random", env, episodes=1, seed=0, record_info=record_info)
