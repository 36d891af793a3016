"""PPO's surrogate objectives, and the ways to name one."""

from collections.abc import Mapping
from typing import Any

from rollwright.errors import SettingError, unknown
from rollwright.learners.objectives import guided, ratio, trust_region
from rollwright.learners.objectives.base import FromFunction, Objective, Sample
from rollwright.settings.declaration import Expected

__all__ = ["NAMED", "Objective", "Sample", "check", "get", "resolve"]

NAMED: dict[str, type[Objective]] = {
    objective.name: objective
    for objective in (
        ratio.Clip,
        ratio.StrictClip,
        ratio.Rollback,
        ratio.ConstantRollback,
        ratio.Unclipped,
        trust_region.KLClip,
        trust_region.StrictKLClip,
        trust_region.KLRatioRollback,
        trust_region.KLRollback,
        trust_region.ConstantKLRollback,
        trust_region.TrulyPPO,
        trust_region.AdaptiveKL,
        guided.GuidedClip,
        guided.GuidedRollback,
    )
}
"""Each shipped objective's class, by the name that `objective=` takes."""


def get(name: str, **parameters: Any) -> Objective:
    """The objective of this name, with the published MuJoCo values for what is not given."""
    if name not in NAMED:
        raise SettingError(unknown("objective", name, NAMED))
    return NAMED[name](**parameters)


def check(value: Any) -> Any:
    """The check of PPO's `objective`. A name stays a name, so that it reads back as given."""
    if isinstance(value, Mapping) and "name" in value:
        return get(**value)
    if isinstance(value, str):
        return get(value).name
    if isinstance(value, type) or not callable(value):
        raise Expected("a name, {name: ..., ...}, an object from rw.objectives, or a function")
    return value


def resolve(value: Any) -> Objective:
    """A checked `objective` as an object."""
    if isinstance(value, str):
        return get(value)
    return value if isinstance(value, Objective) else FromFunction(function=value)
