from . import step
from .a2c import A2C
from .actor_critic import ActorCriticLearner, Estimates
from .ars import ARS
from .awac import AWAC
from .base import Learner, Phase, ReplayLearner, Reward, Round, Update, refuse_restart
from .bc import BC
from .crossq import CrossQ
from .dqn import DQN, Rainbow
from .hooks import call_hook
from .iql import IQL
from .off_policy import OffPolicyLearner, OptimizerStates, require_discrete
from .offpac import OffPAC
from .optimizer import Metrics, Optimizer
from .ppo import PPO, RecurrentPPO
from .prediction import Prediction, critics_at
from .qrdqn import QRDQN
from .risk_sac import RiskSAC
from .sac import SAC
from .td3 import DDPG, TD3
from .tqc import TQC
from .trpo import TRPO

__all__ = [
    "A2C",
    "ARS",
    "AWAC",
    "BC",
    "DDPG",
    "DQN",
    "IQL",
    "PPO",
    "QRDQN",
    "SAC",
    "TD3",
    "TQC",
    "TRPO",
    "ActorCriticLearner",
    "CrossQ",
    "Estimates",
    "Learner",
    "Metrics",
    "OffPAC",
    "OffPolicyLearner",
    "Optimizer",
    "OptimizerStates",
    "Phase",
    "Prediction",
    "Rainbow",
    "RecurrentPPO",
    "ReplayLearner",
    "Reward",
    "RiskSAC",
    "Round",
    "Update",
    "call_hook",
    "critics_at",
    "refuse_restart",
    "require_discrete",
    "step",
]
