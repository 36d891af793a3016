"""What functions and methods give back. Read these; only the library constructs them."""

from rollwright.envs.vec_env import VecEnv
from rollwright.experience.transition import Episode
from rollwright.experiments.exporting.export import Exported
from rollwright.regimes.matches import Match
from rollwright.regimes.reptile import Adaptation
from rollwright.regimes.robustness import Robustness
from rollwright.training.collecting import Experience
from rollwright.training.evaluation import Evaluation
from rollwright.training.logs.logger import Logger

__all__ = [
    "Adaptation",
    "Episode",
    "Evaluation",
    "Experience",
    "Exported",
    "Logger",
    "Match",
    "Robustness",
    "VecEnv",
]
