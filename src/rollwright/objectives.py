"""PPO's surrogate objectives, for `objective=`."""

from rollwright.learners.objectives import NAMED, Objective, Sample, get
from rollwright.learners.objectives.guided import GuidedClip, GuidedRollback
from rollwright.learners.objectives.ratio import (
    Clip,
    ConstantRollback,
    Rollback,
    StrictClip,
    Unclipped,
)
from rollwright.learners.objectives.trust_region import (
    AdaptiveKL,
    ConstantKLRollback,
    KLClip,
    KLRatioRollback,
    KLRollback,
    StrictKLClip,
    TrulyPPO,
)

__all__ = [
    "NAMED",
    "AdaptiveKL",
    "Clip",
    "ConstantKLRollback",
    "ConstantRollback",
    "GuidedClip",
    "GuidedRollback",
    "KLClip",
    "KLRatioRollback",
    "KLRollback",
    "Objective",
    "Rollback",
    "Sample",
    "StrictClip",
    "StrictKLClip",
    "TrulyPPO",
    "Unclipped",
    "get",
]
