from .chain import Chain, discover
from .changepoints.segmentation import Segment, Segmentation, segment
from .graph import Skill
from .hypotheses.proposing import Proposal, propose
from .learning.attention import ObjectAttention
from .learning.evolution import CMAES
from .parts.behaviour import BoltzmannDQN, EpsilonPPO
from .parts.novelty import Novelty
from .parts.sparsity import Sparsity
from .parts.traces import TracePPO, TraceQueue
from .recordings import Recording
from .reporting import report
from .tracks import read_track
from .vision.tracker import Tracker
from .vision.wrapper import TrackObjects

__all__ = [
    "CMAES",
    "BoltzmannDQN",
    "Chain",
    "EpsilonPPO",
    "Novelty",
    "ObjectAttention",
    "Proposal",
    "Recording",
    "Segment",
    "Segmentation",
    "Skill",
    "Sparsity",
    "TracePPO",
    "TraceQueue",
    "TrackObjects",
    "Tracker",
    "discover",
    "propose",
    "read_track",
    "report",
    "segment",
]
