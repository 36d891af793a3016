"""From what a user passes as `replay=` to one part for each job."""

from collections.abc import Mapping
from typing import Any

from rollwright.errors import SettingError, unknown
from rollwright.experience.replay.hindsight import Hindsight
from rollwright.experience.replay.parts import (
    Keeper,
    OldestFirst,
    Part,
    Prioritized,
    Reservoir,
    Sampler,
    Uniform,
)
from rollwright.settings.declaration import Expected, Missing, Settings

_NAMED: dict[str, type[Part]] = {
    part.name: part for part in (OldestFirst, Reservoir, Uniform, Prioritized, Hindsight)
}
_JOBS = {"keeper": Keeper, "sampler": Sampler, "hindsight": Hindsight}


class Parts(Settings):
    """What keeps, what samples, and what relabels."""

    keeper: Keeper = OldestFirst()
    sampler: Sampler = Uniform()
    hindsight: Hindsight | None = None

    @classmethod
    def coerce(cls, value: Any) -> "Parts":
        """A part, a name, `{name: ..., ...}`, or a list of those."""
        return value if isinstance(value, Parts) else cls(**parts_by_job(value))

    def validate(self) -> None:
        if self.hindsight is not None and not self.in_order:
            raise SettingError(
                f"Hindsight needs whole episodes, which {type(self.keeper).__name__} does not keep."
            )

    @property
    def in_order(self) -> bool:
        """Whether a transition's successors are always kept longer than itself."""
        return type(self.keeper) is OldestFirst


def parts_by_job(value: Any) -> dict[str, Any]:
    """The parts that a value of `replay` names."""
    if isinstance(value, Parts):
        return value.values()
    if isinstance(value, Mapping) and value.keys() <= _JOBS.keys():  # from a checkpoint
        return {job: part and _part(part) for job, part in value.items()}
    by_job: dict[str, Any] = {}
    for part in map(_part, value if isinstance(value, list | tuple) else filter(None, [value])):
        job = next(job for job, kind in _JOBS.items() if isinstance(part, kind))
        if job in by_job:
            names = f"{type(by_job[job]).__name__} and {type(part).__name__}"
            raise SettingError(f"replay takes one {job}, but was given {names}.")
        by_job[job] = part
    return by_job


def _part(value: Any) -> Any:
    if isinstance(value, str | Mapping):
        options = {"name": value} if isinstance(value, str) else dict(value)
        name = str(options.pop("name", None)).lower().replace("-", "_")
        if name not in _NAMED:
            raise SettingError(unknown("replay part", name, _NAMED))
        return _NAMED[name](**options)
    if isinstance(value, type) and issubclass(value, Part):
        raise SettingError(f"replay takes instances: write {value.__name__}().")
    if not isinstance(value, Keeper | Sampler | Hindsight | Missing):
        raise Expected("a part from rw.replay, its name, or a list of them")
    return value
