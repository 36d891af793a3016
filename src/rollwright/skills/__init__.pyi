from .chain import Chain, discover
from .changepoints.segmentation import Segment, Segmentation, segment
from .graph import Skill
from .hypotheses.proposing import Proposal, propose
from .learning.attention import ObjectAttention
from .learning.evolution import CMAES
from .recordings import Recording
from .reporting import report
from .tracks import read_track

__all__ = [
    "CMAES",
    "Chain",
    "ObjectAttention",
    "Proposal",
    "Recording",
    "Segment",
    "Segmentation",
    "Skill",
    "discover",
    "propose",
    "read_track",
    "report",
    "segment",
]
