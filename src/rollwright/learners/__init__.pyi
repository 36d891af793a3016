from .a2c import A2C
from .awac import AWAC
from .base import Learner, Phase, ReplayLearner, Update
from .dqn import DQN, Rainbow
from .offpac import OffPAC
from .optimizer import Optimizer
from .ppo import PPO, RecurrentPPO
from .risk_sac import RiskSAC
from .sac import SAC
from .td3 import DDPG, TD3

__all__ = [
    "A2C",
    "AWAC",
    "DDPG",
    "DQN",
    "PPO",
    "SAC",
    "TD3",
    "Learner",
    "OffPAC",
    "Optimizer",
    "Phase",
    "Rainbow",
    "RecurrentPPO",
    "ReplayLearner",
    "RiskSAC",
    "Update",
]
