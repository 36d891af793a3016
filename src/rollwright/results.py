"""What functions and methods give back. Read these; only the library constructs them."""

from rollwright.envs.vec_env import VecEnv
from rollwright.evaluation.collect import Experience
from rollwright.evaluation.evaluate import Evaluation
from rollwright.interop.onnx.export import Exported
from rollwright.logging.logger import Logger
from rollwright.regimes.matches import Match
from rollwright.regimes.reptile import Adaptation
from rollwright.regimes.robustness import Robustness
from rollwright.transition import Episode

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
