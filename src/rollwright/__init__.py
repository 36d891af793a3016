"""Deep reinforcement learning that you extend instead of fork."""

from typing import TYPE_CHECKING

from rollwright.envs import tasks as _tasks
from rollwright.errors import RollwrightError
from rollwright.lazy import lazy_names

if TYPE_CHECKING:
    from rollwright import callbacks, envs, networks, noise, objectives, replay, schedules, sinks
    from rollwright.agents.agent import Agent
    from rollwright.agents.awac import AWAC
    from rollwright.agents.catalog import load
    from rollwright.agents.off_policy import (
        DDPG,
        DQN,
        SAC,
        TD3,
        HerReplayBuffer,
        OffPAC,
        Rainbow,
        RiskSAC,
    )
    from rollwright.agents.on_policy import A2C, PPO, RecurrentPPO
    from rollwright.envs.opening import make_vec_env
    from rollwright.experience.transition import Batch, Decision, Situation, Transition
    from rollwright.experiments.presets import preset
    from rollwright.learners.learner import Learner, Update
    from rollwright.learners.replaying import ReplayLearner
    from rollwright.training.collecting import collect
    from rollwright.training.evaluation import evaluate, evaluate_policy

__all__ = [
    "A2C",
    "AWAC",
    "DDPG",
    "DQN",
    "PPO",
    "SAC",
    "TD3",
    "Agent",
    "Batch",
    "Decision",
    "HerReplayBuffer",
    "Learner",
    "OffPAC",
    "Rainbow",
    "RecurrentPPO",
    "ReplayLearner",
    "RiskSAC",
    "RollwrightError",
    "Situation",
    "Transition",
    "Update",
    "callbacks",
    "collect",
    "envs",
    "evaluate",
    "evaluate_policy",
    "load",
    "make_vec_env",
    "networks",
    "noise",
    "objectives",
    "preset",
    "replay",
    "schedules",
    "sinks",
]
__getattr__ = lazy_names(
    __name__,
    {
        "": [
            "callbacks",
            "envs",
            "networks",
            "noise",
            "objectives",
            "replay",
            "schedules",
            "sinks",
        ],
        "agents.agent": ["Agent"],
        "agents.catalog": ["load"],
        "agents.off_policy": [
            "DDPG",
            "DQN",
            "SAC",
            "TD3",
            "HerReplayBuffer",
            "OffPAC",
            "Rainbow",
            "RiskSAC",
        ],
        "agents.awac": ["AWAC"],
        "agents.on_policy": ["A2C", "PPO", "RecurrentPPO"],
        "envs.opening": ["make_vec_env"],
        "experience.transition": ["Batch", "Decision", "Situation", "Transition"],
        "experiments.presets": ["preset"],
        "learners.learner": ["Learner", "Update"],
        "learners.replaying": ["ReplayLearner"],
        "training.collecting": ["collect"],
        "training.evaluation": ["evaluate", "evaluate_policy"],
    },
)
_tasks.register()


def __dir__() -> list[str]:
    return __all__
