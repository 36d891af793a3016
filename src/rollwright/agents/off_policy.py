"""The agents that learn from replay."""

from collections.abc import Sequence
from typing import Any, ClassVar

from rollwright.agents.named import NamedAgent
from rollwright.errors import SettingError
from rollwright.experience.replay.hindsight import Hindsight
from rollwright.learners.dqn import DQNLearner, RainbowLearner
from rollwright.learners.learner import Learner
from rollwright.learners.offpac import OffPACLearner
from rollwright.learners.risk_sac import RiskSACLearner
from rollwright.learners.sac import SACLearner
from rollwright.learners.td3 import DDPGLearner, TD3Learner
from rollwright.settings.declaration import Settings
from rollwright.settings.off_policy import ReplayClassSettings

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
    _learner_class: ClassVar[type[Learner]] = DQNLearner

    @property
    def exploration_rate(self) -> float:
        """ε, at the current step. Assigning it ends its schedule."""
        engine = self._engine
        assert isinstance(engine.learner, DQNLearner)
        remaining = engine.run.remaining_at(engine.run.num_timesteps)
        return float(engine.learner.exploration_rate(1 - remaining))

    @exploration_rate.setter
    def exploration_rate(self, rate: float) -> None:
        self.exploration_initial_eps = self.exploration_final_eps = rate


class Rainbow(DQN):
    """`DQN` with every switch on, and three-step returns (Hessel et al. 2018)."""

    algorithm = "rainbow"
    _learner_class = RainbowLearner


class SAC(OffPolicyAgent):
    """Soft actor-critic (Haarnoja et al. 2018), for bounded Box actions."""

    algorithm = "sac"
    _learner_class = SACLearner


class TD3(OffPolicyAgent):
    """Twin delayed DDPG (Fujimoto et al. 2018), for bounded Box actions."""

    algorithm = "td3"
    _learner_class = TD3Learner


class DDPG(OffPolicyAgent):
    """Deep deterministic policy gradient (Lillicrap et al. 2016), for bounded Box actions."""

    algorithm = "ddpg"
    _learner_class = DDPGLearner


class RiskSAC(OffPolicyAgent):
    """SAC that maximises the CVaR of returns, less `cmv_beta` times their chaotic variance."""

    algorithm = "risk_sac"
    _learner_class = RiskSACLearner


class OffPAC(OffPolicyAgent):
    """Off-policy actor-critic on trajectories, with Retrace and a choice of `policy_loss`."""

    algorithm = "offpac"
    _learner_class = OffPACLearner
