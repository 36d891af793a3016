"""Where the log goes: pass these to `learn(sinks=[...])`, or subclass `Sink`."""

from rollwright.logging.displays import TensorBoard, WeightsAndBiases
from rollwright.logging.logger import Sink
from rollwright.logging.tables import CSV, EpisodeCSV

__all__ = ["CSV", "EpisodeCSV", "Sink", "TensorBoard", "WeightsAndBiases"]
