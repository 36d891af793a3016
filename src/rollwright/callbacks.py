"""Callbacks for `learn(callback=...)`."""

from rollwright.training.callbacks.base import BaseCallback
from rollwright.training.callbacks.champion import SaveChampion
from rollwright.training.callbacks.checkpoints import CheckpointCallback
from rollwright.training.callbacks.evaluating import EvalCallback
from rollwright.training.callbacks.inspection import RolloutPlot, SampleDump, StepTrace
from rollwright.training.callbacks.lists import CallbackList
from rollwright.training.callbacks.sequence import TaskSequence
from rollwright.training.callbacks.stopping import (
    StopAtStep,
    StopTrainingOnMaxEpisodes,
    StopTrainingOnRewardThreshold,
)

__all__ = [
    "BaseCallback",
    "CallbackList",
    "CheckpointCallback",
    "EvalCallback",
    "RolloutPlot",
    "SampleDump",
    "SaveChampion",
    "StepTrace",
    "StopAtStep",
    "StopTrainingOnMaxEpisodes",
    "StopTrainingOnRewardThreshold",
    "TaskSequence",
]
