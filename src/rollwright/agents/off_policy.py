"""The agents that learn from replay."""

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

HerReplayBuffer = Hindsight
"""For SB3's `replay_buffer_class=HerReplayBuffer`."""


class OffPolicyAgent(NamedAgent):
    """Also takes SB3's `replay_buffer_class` and `replay_buffer_kwargs`, in place of `replay`."""

    def __init__(self, policy: str, env: Any, **settings: Any) -> None:
        kind = settings.pop("replay_buffer_class", None) or "ReplayBuffer"
        options = dict(settings.pop("replay_buffer_kwargs", None) or {})
        if not options.pop("handle_timeout_termination", True):
            raise SettingError(
                "Leave handle_timeout_termination out: timeouts bootstrap with "
                "optimize_memory_usage too."
            )
        if options.pop("copy_info_dict", False):
            raise SettingError("In place of copy_info_dict, name the keys in record_info.")
        name = getattr(kind, "__name__", kind)
        if name in ("HerReplayBuffer", "Hindsight") and "replay" not in settings:
            settings["replay"] = Hindsight(**options)
        elif name not in ("ReplayBuffer", "DictReplayBuffer") or options:
            raise SettingError(
                "replay_buffer_class and replay_buffer_kwargs are for HerReplayBuffer alone. "
                "For anything else, pass parts from rw.replay as replay=."
            )
        super().__init__(policy, env, **settings)


class DQN(OffPolicyAgent):
    """Deep Q-learning, with each of Rainbow's improvements as a switch."""

    algorithm = "dqn"
    learner_class: ClassVar[type[Learner]] = DQNLearner

    @property
    def exploration_rate(self) -> float:
        """ε, at the current step. Assigning it ends its schedule."""
        engine = self.engine
        assert isinstance(engine.learner, DQNLearner)
        remaining = engine.run.remaining_at(engine.run.num_timesteps)
        return float(engine.learner.exploration_rate(1 - remaining))

    @exploration_rate.setter
    def exploration_rate(self, rate: float) -> None:
        self.exploration_initial_eps = self.exploration_final_eps = rate


class Rainbow(DQN):
    """`DQN` with every switch on, and three-step returns."""

    algorithm = "rainbow"
    learner_class = RainbowLearner


class SAC(OffPolicyAgent):
    """Soft actor-critic."""

    algorithm = "sac"
    learner_class = SACLearner


class TD3(OffPolicyAgent):
    """Twin delayed deep deterministic policy gradient."""

    algorithm = "td3"
    learner_class = TD3Learner


class DDPG(OffPolicyAgent):
    """Deep deterministic policy gradient."""

    algorithm = "ddpg"
    learner_class = DDPGLearner


class RiskSAC(OffPolicyAgent):
    """SAC that maximises the CVaR of returns, less `cmv_beta` times their chaotic variance."""

    algorithm = "risk_sac"
    learner_class = RiskSACLearner


class OffPAC(OffPolicyAgent):
    """Off-policy actor-critic on trajectories, with Retrace and a choice of `policy_loss`."""

    algorithm = "offpac"
    learner_class = OffPACLearner
