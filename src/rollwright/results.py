"""What functions and methods give back. Read these; only the library constructs them."""

from rollwright.agents.policy_view import PolicyView
from rollwright.agents.queries import Distribution
from rollwright.envs.vec_base import BaseVecEnv
from rollwright.envs.vec_env import VecEnv
from rollwright.evaluation.collect import Experience
from rollwright.evaluation.evaluate import Evaluation
from rollwright.experiments.launching import Run
from rollwright.experiments.reports.report import Report, Score
from rollwright.interop.onnx.export import Exported
from rollwright.logging.logger import Logger
from rollwright.regimes.reptile import Adaptation
from rollwright.regimes.robustness import Robustness
from rollwright.regimes.self_play import Match
from rollwright.transition import Episode

__all__ = [
    "Adaptation",
    "BaseVecEnv",
    "Distribution",
    "Episode",
    "Evaluation",
    "Experience",
    "Exported",
    "Logger",
    "Match",
    "PolicyView",
    "Report",
    "Robustness",
    "Run",
    "Score",
    "VecEnv",
]
