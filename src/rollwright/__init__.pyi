from . import (
    callbacks,
    disturbances,
    envs,
    errors,
    learners,
    maths,
    networks,
    noise,
    objectives,
    replay,
    results,
    rewards,
    schedules,
    sinks,
    skills,
)
from .agents.agent import Agent
from .agents.algorithms import (
    A2C,
    ARS,
    AWAC,
    BC,
    DDPG,
    DQN,
    IQL,
    PPO,
    QRDQN,
    SAC,
    TD3,
    TQC,
    TRPO,
    CrossQ,
    HerReplayBuffer,
    MaskablePPO,
    NamedAgent,
    OffPAC,
    Rainbow,
    RecurrentPPO,
    RiskSAC,
    load,
    make_agent,
)
from .agents.regime import Regime
from .envs.opening import make_vec_env
from .errors import RollwrightError
from .evaluation.collect import Collector, collect
from .evaluation.evaluate import evaluate, evaluate_policy
from .experiments.launching import resume, sweep, train
from .experiments.presets import preset
from .experiments.reports.report import report
from .interop.onnx.export import export
from .learners.base import Learner, ReplayLearner, Update
from .regimes.mappo import MAPPO
from .regimes.rarl import RARL
from .regimes.reptile import Reptile
from .regimes.rl2 import RL2
from .regimes.robustness import robustness
from .regimes.self_play import SelfPlay
from .registry import register
from .transition import Batch, Decision, Situation, Transition

__version__: str

__all__ = [
    "A2C",
    "ARS",
    "AWAC",
    "BC",
    "DDPG",
    "DQN",
    "IQL",
    "MAPPO",
    "PPO",
    "QRDQN",
    "RARL",
    "RL2",
    "SAC",
    "TD3",
    "TQC",
    "TRPO",
    "Agent",
    "Batch",
    "Collector",
    "CrossQ",
    "Decision",
    "HerReplayBuffer",
    "Learner",
    "MaskablePPO",
    "NamedAgent",
    "OffPAC",
    "Rainbow",
    "RecurrentPPO",
    "Regime",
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
    "learners",
    "load",
    "make_agent",
    "make_vec_env",
    "maths",
    "networks",
    "noise",
    "objectives",
    "preset",
    "register",
    "replay",
    "report",
    "results",
    "resume",
    "rewards",
    "robustness",
    "schedules",
    "sinks",
    "skills",
    "sweep",
    "train",
]
