"""Callbacks for `learn(callback=...)`."""

from rollwright.callbacks.checkpoints import CheckpointCallback, SaveChampion
from rollwright.callbacks.evaluating import EvalCallback
from rollwright.callbacks.inspection import RolloutPlot, SampleDump, StepTrace
from rollwright.callbacks.sequence import TaskSequence
from rollwright.callbacks.stopping import (
    StopAtStep,
    StopTrainingOnMaxEpisodes,
    StopTrainingOnRewardThreshold,
)
from rollwright.training.callbacks import BaseCallback, CallbackList, PeriodicCallback

__all__ = [
    "BaseCallback",
    "CallbackList",
    "CheckpointCallback",
    "EvalCallback",
    "PeriodicCallback",
    "RolloutPlot",
    "SampleDump",
    "SaveChampion",
    "StepTrace",
    "StopAtStep",
    "StopTrainingOnMaxEpisodes",
    "StopTrainingOnRewardThreshold",
    "TaskSequence",
]
