"""Where the log goes: pass these to `learn(sinks=[...])`, or subclass `Sink`."""

from rollwright.training.logs.sink import Sink
from rollwright.training.logs.tables import CSV, EpisodeCSV
from rollwright.training.logs.tensorboard import TensorBoard
from rollwright.training.logs.weights_and_biases import WeightsAndBiases

__all__ = ["CSV", "EpisodeCSV", "Sink", "TensorBoard", "WeightsAndBiases"]
