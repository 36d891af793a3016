"""Deep reinforcement learning that you extend instead of fork."""

from typing import TYPE_CHECKING

from rollwright.envs import tasks as _tasks
from rollwright.errors import RollwrightError
from rollwright.lazy import lazy_names

if TYPE_CHECKING:
    from rollwright import (
        callbacks,
        disturbances,
        envs,
        errors,
        networks,
        noise,
        objectives,
        replay,
        results,
        schedules,
        sinks,
        skills,
    )
    from rollwright.agents.agent import Agent
    from rollwright.agents.awac import AWAC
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
    from rollwright.experiments.exporting.export import export
    from rollwright.experiments.presets import preset
    from rollwright.learners.learner import Learner, Update
    from rollwright.learners.replaying import ReplayLearner
    from rollwright.regimes.catalog import load
    from rollwright.regimes.rarl import RARL
    from rollwright.regimes.reptile import Reptile
    from rollwright.regimes.rl2 import RL2
    from rollwright.regimes.robustness import robustness
    from rollwright.regimes.self_play import SelfPlay
    from rollwright.training.collecting import collect
    from rollwright.training.evaluation import evaluate, evaluate_policy

    __version__: str

__all__ = [
    "A2C",
    "AWAC",
    "DDPG",
    "DQN",
    "PPO",
    "RARL",
    "RL2",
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
    "Reptile",
    "RiskSAC",
    "RollwrightError",
    "SelfPlay",
    "Situation",
    "Transition",
    "Update",
    "callbacks",
    "collect",
    "disturbances",
    "envs",
    "errors",
    "evaluate",
    "evaluate_policy",
    "export",
    "load",
    "make_vec_env",
    "networks",
    "noise",
    "objectives",
    "preset",
    "replay",
    "results",
    "robustness",
    "schedules",
    "sinks",
    "skills",
]
_find = lazy_names(
    __name__,
    {
        "": [
            "callbacks",
            "disturbances",
            "envs",
            "errors",
            "networks",
            "noise",
            "objectives",
            "replay",
            "results",
            "schedules",
            "sinks",
            "skills",
        ],
        "agents.agent": ["Agent"],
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
        "experiments.exporting.export": ["export"],
        "experiments.presets": ["preset"],
        "learners.learner": ["Learner", "Update"],
        "learners.replaying": ["ReplayLearner"],
        "regimes.catalog": ["load"],
        "regimes.rarl": ["RARL"],
        "regimes.reptile": ["Reptile"],
        "regimes.rl2": ["RL2"],
        "regimes.robustness": ["robustness"],
        "regimes.self_play": ["SelfPlay"],
        "training.collecting": ["collect"],
        "training.evaluation": ["evaluate", "evaluate_policy"],
    },
)
_tasks.register()

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name != "__version__":
            return _find(name)
        from importlib import metadata  # noqa: PLC0415 - it is slow to import

        return metadata.version("rollwright")


def __dir__() -> list[str]:
    return __all__
