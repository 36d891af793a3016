"""Deep reinforcement learning that you extend instead of fork."""

from typing import TYPE_CHECKING

from rollwright.errors import RollwrightError
from rollwright.lazy import lazy_names

if TYPE_CHECKING:
    from rollwright import callbacks, envs, networks, objectives, schedules, sinks
    from rollwright.agents.agent import Agent
    from rollwright.agents.catalog import load
    from rollwright.agents.on_policy import A2C, PPO, RecurrentPPO
    from rollwright.envs.opening import make_vec_env
    from rollwright.experience.transition import Decision, Situation, Transition
    from rollwright.experiments.presets import preset
    from rollwright.learners.learner import Learner, Update
    from rollwright.training.collecting import collect
    from rollwright.training.evaluation import evaluate, evaluate_policy

__all__ = [
    "A2C",
    "PPO",
    "Agent",
    "Decision",
    "Learner",
    "RecurrentPPO",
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
    "objectives",
    "preset",
    "schedules",
    "sinks",
]
__getattr__ = lazy_names(
    __name__,
    {
        "": ["callbacks", "envs", "networks", "objectives", "schedules", "sinks"],
        "agents.agent": ["Agent"],
        "agents.catalog": ["load"],
        "agents.on_policy": ["A2C", "PPO", "RecurrentPPO"],
        "envs.opening": ["make_vec_env"],
        "experience.transition": ["Decision", "Situation", "Transition"],
        "experiments.presets": ["preset"],
        "learners.learner": ["Learner", "Update"],
        "training.collecting": ["collect"],
        "training.evaluation": ["evaluate", "evaluate_policy"],
    },
)


def __dir__() -> list[str]:
    return __all__
