"""Every name that scripts import from Stable-Baselines3 and sb3-contrib, in one module.

Import from `rollwright.sb3` in place of any module of those two packages.
"""

from rollwright.agents.agent import Agent as BaseAlgorithm
from rollwright.agents.algorithms import (
    A2C,
    DDPG,
    DQN,
    PPO,
    SAC,
    TD3,
    HerReplayBuffer,
    MaskablePPO,
    RecurrentPPO,
)
from rollwright.callbacks import *  # noqa: F403
from rollwright.envs.opening import make_vec_env
from rollwright.envs.vec_env import VecEnv
from rollwright.evaluation.evaluate import evaluate_policy
from rollwright.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise

__all__ = [
    "A2C",
    "DDPG",
    "DQN",
    "PPO",
    "SAC",
    "TD3",
    "BaseAlgorithm",
    "HerReplayBuffer",
    "MaskablePPO",
    "NormalActionNoise",
    "OrnsteinUhlenbeckActionNoise",
    "RecurrentPPO",
    "VecEnv",
    "evaluate_policy",
    "make_vec_env",
]
