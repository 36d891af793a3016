"""Where the log goes: pass a sink to `learn(sinks=[...])`. Also the media that it may hold."""

from rollwright.logging.displays import TensorBoard, WeightsAndBiases
from rollwright.logging.logger import Sink
from rollwright.logging.media import Figure, HParam, Image, Video
from rollwright.logging.tables import CSV, EpisodeCSV

__all__ = [
    "CSV",
    "EpisodeCSV",
    "Figure",
    "HParam",
    "Image",
    "Sink",
    "TensorBoard",
    "Video",
    "WeightsAndBiases",
]
