"""The `search` section of a sweep file, in Optuna's terms."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

from rollwright.errors import import_extra, unknown
from rollwright.experiments.sweeps.entries import Entry, checked, entries_of
from rollwright.experiments.sweeps.variants import Variant
from rollwright.settings import checks

_SAMPLERS = {"tpe": "TPESampler", "random": "RandomSampler"}
_PRUNERS = {
    "median": "MedianPruner",
    "halving": "SuccessiveHalvingPruner",
    "hyperband": "HyperbandPruner",
    "none": "NopPruner",
}


def optuna() -> Any:
    """The module, which only a search needs."""
    return import_extra("optuna", "A search", "sweeps")


class Dimension(NamedTuple):
    """One setting's range or choices."""

    entry: Entry
    distribution: Any
    """Optuna's."""
    extremes: dict[Any, Any]
    """The ends of the range, or every choice, by what Optuna calls them."""

    @classmethod
    def read(cls, name: str, entry: Entry, path: Path) -> "Dimension":
        kinds = optuna().distributions
        if isinstance(entry.value, list) and entry.value:
            choices = {_as_choice(value): value for value in entry.value}
            return cls(entry, kinds.CategoricalDistribution(list(choices)), choices)
        if not isinstance(entry.value, dict) or not {"low", "high"} <= entry.value.keys():
            raise entry.error(f"{name} must be a list of choices, or {{low: ..., high: ...}}.")
        given = _known(entry, name, path, ("low", "high", "log", "step"))
        for key, each in given.items():
            checked(key, each, checks.flag if key == "log" else checks.number())
        values = {key: each.value for key, each in given.items()}
        is_whole = all(isinstance(value, int) for value in values.values())
        try:
            distribution = (kinds.IntDistribution if is_whole else kinds.FloatDistribution)(
                **values
            )
        except ValueError as error:
            raise entry.error(error) from None
        return cls(entry, distribution, {end: end for end in (distribution.low, distribution.high)})

    def at(self, drawn: Any) -> Entry:
        """The setting for what Optuna drew."""
        return self.entry._replace(value=self.extremes.get(drawn, drawn))


@dataclasses.dataclass(frozen=True)
class Search:
    """How many trials to run, where to draw them from, and when to give one up."""

    trials: int
    space: dict[str, Dimension]
    sampler: tuple[Any, dict[str, Any]]
    """An Optuna class and its keywords."""
    pruner: tuple[Any, dict[str, Any]]
    where: Entry

    @classmethod
    def read(cls, given: dict[str, Entry], path: Path) -> "Search":
        keys = ("trials", "space", "sampler", "pruner")
        for key in (key for key in given if key not in keys):
            raise given[key].error(unknown("search key", key, keys))
        first = next(iter(given.values()))
        if not {"trials", "space"} <= given.keys():
            raise first.error("A search needs `trials:` and `space:`.")
        space = entries_of(given["space"], "space", path)
        for name in space.keys() & {"seed", "config", "preset", "eval_every", "best_by"}:
            raise space[name].error(f"{name} cannot be searched.")
        if not space:
            raise given["space"].error("space is empty.")
        return cls(
            checked("trials", given["trials"], checks.count()),
            {name: Dimension.read(name, entry, path) for name, entry in space.items()},
            _part("sampler", given.get("sampler", Entry("tpe", "")), _SAMPLERS, optuna().samplers),
            _part("pruner", given.get("pruner", Entry("median", "")), _PRUNERS, optuna().pruners),
            first,
        )

    def example(self) -> dict[str, Entry]:
        """The first choice, or the lowest value, of each setting."""
        return {name: each.at(next(iter(each.extremes))) for name, each in self.space.items()}

    def check(self, variant: Variant) -> None:
        """Try every choice, and both ends of every range."""
        example = self.example()
        for name, dimension in self.space.items():
            for drawn in dimension.extremes:
                others = {other: example[other] for other in example if other != name}
                run = variant.config(others | {name: dimension.at(drawn)}).run
                if run.eval_every == 0 or run.tasks:
                    raise self.where.error("A search needs evaluations: no tasks, or eval_every 0.")


def _known(entry: Entry, title: str, path: Path, keys: tuple[str, ...]) -> dict[str, Entry]:
    given = entries_of(entry, title, path)
    for key in (key for key in given if key not in keys):
        raise given[key].error(unknown(f"key of {title}", key, keys))
    return given


def _as_choice(value: Any) -> Any:
    return value if isinstance(value, int | float | str | None) else json.dumps(value, default=str)


def _part(title: str, entry: Entry, known: dict[str, str], module: Any) -> tuple[Any, Any]:
    """A name, or a dictionary of `name` and the keywords of Optuna's class."""
    given = entry.value if isinstance(entry.value, dict) else {"name": entry.value or "none"}
    options = {str(key).replace("-", "_"): value for key, value in given.items()}
    name = entry._replace(value=options.pop("name", None))
    kind = getattr(module, known[checked(title, name, checks.choice(title, list(known)))])
    try:
        kind(**options)
    except (TypeError, ValueError) as error:
        raise entry.error(error) from None
    return kind, options
