"""Callbacks for `learn(callback=...)`."""

from rollwright.callbacks.checkpoints import CheckpointCallback, SaveBest, SaveChampion
from rollwright.callbacks.evaluating import EvalCallback, MaskableEvalCallback
from rollwright.callbacks.events import (
    EventCallback,
    EveryNTimesteps,
    LogEveryNTimesteps,
    ProgressBarCallback,
)
from rollwright.callbacks.inspection import RolloutPlot, SampleDump, StepTrace
from rollwright.callbacks.sequence import TaskSequence
from rollwright.callbacks.stopping import (
    StopAtStep,
    StopTrainingOnMaxEpisodes,
    StopTrainingOnNoModelImprovement,
    StopTrainingOnRewardThreshold,
)
from rollwright.training.callbacks import (
    BaseCallback,
    CallbackList,
    ConvertCallback,
    PeriodicCallback,
)

__all__ = [
    "BaseCallback",
    "CallbackList",
    "CheckpointCallback",
    "ConvertCallback",
    "EvalCallback",
    "EventCallback",
    "EveryNTimesteps",
    "LogEveryNTimesteps",
    "MaskableEvalCallback",
    "PeriodicCallback",
    "ProgressBarCallback",
    "RolloutPlot",
    "SampleDump",
    "SaveBest",
    "SaveChampion",
    "StepTrace",
    "StopAtStep",
    "StopTrainingOnMaxEpisodes",
    "StopTrainingOnNoModelImprovement",
    "StopTrainingOnRewardThreshold",
    "TaskSequence",
]
