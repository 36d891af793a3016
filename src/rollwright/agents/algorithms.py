"""The named algorithms, which are constructed as in SB3: from a policy's name and keywords."""

import os
from collections.abc import Sequence
from typing import Any, ClassVar

from rollwright import learners
from rollwright.agents.agent import Agent
from rollwright.agents.loading import split_settings
from rollwright.errors import SettingError
from rollwright.learners.base import Learner
from rollwright.replay.hindsight import Hindsight
from rollwright.settings.declaration import Settings
from rollwright.settings.off_policy import ReplayClassSettings
from rollwright.settings.refusals import refuse_unknown
from rollwright.storage.checkpoint import Checkpoint, Target
from rollwright.training import trainer
from rollwright.training.engine import Engine


class NamedAgent(Agent):
    """An agent whose learner is built from its keywords."""

    _learner_class: ClassVar[type[Learner]]

    def __init__(self, policy: str, env: Any, **settings: Any) -> None:
        refuse_unknown(type(self).__name__, settings, self._groups())
        learner, for_agent = self._learner_from({"policy": policy, **settings})
        super().__init__(learner, env, **for_agent)

    @classmethod
    def _groups(cls) -> Sequence[type[Settings]]:
        return [cls._learner_class, *super()._groups()]

    @classmethod
    def _learner_from(cls, settings: dict[str, Any]) -> tuple[Learner, dict[str, Any]]:
        """The learner, and the keywords that are left for the agent."""
        for_learner, for_agent = split_settings(cls._learner_class, settings)
        return cls._learner_class(**for_learner), for_agent


class PPO(NamedAgent):
    """Proximal policy optimisation (Schulman et al. 2017), with any surrogate `objective`.

    It takes any space, and action masks. A policy such as `MlpLstmPolicy` gives it a memory.
    """

    algorithm = "ppo"
    _learner_class = learners.PPO


class RecurrentPPO(NamedAgent):
    """`PPO` for recurrent policies, with sb3-contrib's defaults."""

    algorithm = "ppo_lstm"
    _learner_class = learners.RecurrentPPO


class A2C(NamedAgent):
    """Advantage actor-critic (Mnih et al. 2016), for the spaces and policies that `PPO` takes."""

    algorithm = "a2c"
    _learner_class = learners.A2C
    _updates_a_row = 100


HerReplayBuffer = Hindsight
"""For SB3's `replay_buffer_class=HerReplayBuffer`."""


class OffPolicyAgent(NamedAgent):
    """Also takes SB3's `replay_buffer_class` and `replay_buffer_kwargs`, in place of `replay`."""

    @classmethod
    def _groups(cls) -> Sequence[type[Settings]]:
        return [*super()._groups(), ReplayClassSettings]

    @classmethod
    def _learner_from(cls, settings: dict[str, Any]) -> tuple[Learner, dict[str, Any]]:
        given, rest = ReplayClassSettings.taken_from(settings)
        if (part := ReplayClassSettings(**given).as_part()) is not None:
            if rest.get("replay") is not None:
                raise SettingError("Give one of replay and replay_buffer_class.")
            rest["replay"] = part
        return super()._learner_from(rest)


class DQN(OffPolicyAgent):
    """Deep Q-learning (Mnih et al. 2015), with each of Rainbow's improvements as a switch."""

    algorithm = "dqn"
    _learner_class: ClassVar[type[Learner]] = learners.DQN

    @property
    def exploration_rate(self) -> float:
        """ε, at the current step. Assigning it ends its schedule."""
        engine = self._engine
        assert isinstance(engine.learner, learners.DQN)
        remaining = engine.run.remaining_at(engine.run.num_timesteps)
        return float(engine.learner.exploration_rate(1 - remaining))

    @exploration_rate.setter
    def exploration_rate(self, rate: float) -> None:
        self.exploration_initial_eps = self.exploration_final_eps = rate


class Rainbow(DQN):
    """`DQN` with every switch on, and three-step returns (Hessel et al. 2018)."""

    algorithm = "rainbow"
    _learner_class = learners.Rainbow


class SAC(OffPolicyAgent):
    """Soft actor-critic (Haarnoja et al. 2018), for bounded Box actions."""

    algorithm = "sac"
    _learner_class = learners.SAC


class TD3(OffPolicyAgent):
    """Twin delayed DDPG (Fujimoto et al. 2018), for bounded Box actions."""

    algorithm = "td3"
    _learner_class = learners.TD3


class DDPG(OffPolicyAgent):
    """Deep deterministic policy gradient (Lillicrap et al. 2016), for bounded Box actions."""

    algorithm = "ddpg"
    _learner_class = learners.DDPG


class RiskSAC(OffPolicyAgent):
    """SAC that maximises the CVaR of returns, less `cmv_beta` times their chaotic variance."""

    algorithm = "risk_sac"
    _learner_class = learners.RiskSAC


class OffPAC(OffPolicyAgent):
    """Off-policy actor-critic on trajectories, with Retrace and a choice of `policy_loss`."""

    algorithm = "offpac"
    _learner_class = learners.OffPAC


class AWAC(OffPolicyAgent):
    """Advantage-weighted actor-critic (Nair et al. 2020): cloning, offline, then online learning.

    `demonstrations` is anything that `rw.replay.Buffer.extend` takes. The first two phases run
    once, at the start of the first `learn`; `learn(0)` runs them alone.
    """

    algorithm = "awac"
    _learner_class = learners.AWAC

    def __init__(self, policy: str, env: Any, demonstrations: Any = None, **settings: Any) -> None:
        if demonstrations is None:
            raise SettingError(
                "AWAC needs demonstrations: a Minari dataset or its id, the result of rw.collect, "
                "a replay or its file, an .npz, or a dictionary of arrays."
            )
        super().__init__(policy, env, demonstrations=_name_of(demonstrations), **settings)
        trainer.take_in(self._engine, demonstrations)

    def _load(self, saved: Checkpoint, path: Target, env: Any, settings: dict[str, Any]) -> None:
        if (given := settings.get("demonstrations")) is not None:
            settings = {**settings, "demonstrations": _name_of(given)}
        super()._load(saved, path, env, settings)
        if given is not None and self._has_replay:
            raise SettingError(
                f"{path} holds its replay, so it needs no demonstrations. To replace the replay, "
                "pass with_replay=False too; to add to it, use replay_buffer.extend."
            )
        if given is not None:
            trainer.take_in(self._engine, given)

    @property
    def _has_replay(self) -> bool:
        """Whether it holds more than the steps since the last update."""
        assert self._engine.feed is not None
        return self._engine.feed.buffer.offered > self._engine.feed.stored * self.n_envs

    def _ready(self) -> Engine:
        engine = super()._ready()
        if (engine.run.replay_is_lost or engine.phase) and not self._has_replay:
            name = "..." if self.demonstrations is None else repr(self.demonstrations)
            raise SettingError(
                f"AWAC learns from its demonstrations, but its replay is empty. Pass "
                f"demonstrations={name} to load(), or save with replay=True."
            )
        return engine


def _name_of(source: Any) -> str | None:
    """A checkpoint names a file or a dataset, so as to ask for it if saved without its replay."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


AGENTS: dict[str | None, type[NamedAgent]] = {
    agent.algorithm: agent
    for agent in (PPO, A2C, RecurrentPPO, DQN, Rainbow, SAC, TD3, DDPG, AWAC, RiskSAC, OffPAC)
}
