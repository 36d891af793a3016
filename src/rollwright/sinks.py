"""Where the log goes: pass these to `learn(sinks=[...])`, or subclass `Sink`."""

from rollwright.training.logs.sink import Sink
from rollwright.training.logs.tables import CSV, EpisodeCSV
from rollwright.training.logs.tensorboard import TensorBoard

__all__ = ["CSV", "EpisodeCSV", "Sink", "TensorBoard"]
