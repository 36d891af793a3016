"""The `search` section of a sweep file, in Optuna's terms."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

from rollwright.errors import import_extra, unknown
from rollwright.experiments.config import Config
from rollwright.experiments.sweeps.entries import Entry, checked, entries_of
from rollwright.experiments.sweeps.variants import Variant
from rollwright.experiments.yaml_files import as_meant
from rollwright.settings import checks

SEARCH_KEYS = ("trials", "space", "sampler", "pruner")

_RANGE_KEYS = {
    "low": checks.number(),
    "high": checks.number(),
    "log": checks.flag,
    "step": checks.number(0, above=True),
}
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
    extremes: dict[Any, Any]
    """The ends of the range, or every choice, by what Optuna calls them."""
    bounds: dict[str, Any] | None
    """A range's keywords."""
    distribution: Any = None
    """Optuna's, once it is known whether the setting is a count."""

    @classmethod
    def read(cls, name: str, entry: Entry, path: Path) -> "Dimension":
        if isinstance(entry.value, list) and entry.value:
            return cls(entry, {_as_choice(value): value for value in entry.value}, None)
        if not isinstance(entry.value, dict) or not {"low", "high"} <= entry.value.keys():
            raise entry.error(f"{name} must be a list of choices, or {{low: ..., high: ...}}.")
        given = entries_of(entry, name, path)
        for key, each in given.items():
            if key not in _RANGE_KEYS:
                raise each.error(unknown("key of a range", key, _RANGE_KEYS))
            checked(key, each, _RANGE_KEYS[key])
        bounds = {key: as_meant(each.value, _RANGE_KEYS[key]) for key, each in given.items()}
        return cls(entry, {end: end for end in (bounds["low"], bounds["high"])}, bounds)

    def typed(self, *, is_count: bool) -> "Dimension":
        kinds = optuna().distributions
        if self.bounds is None:
            return self._replace(distribution=kinds.CategoricalDistribution(list(self.extremes)))
        kind = kinds.IntDistribution if is_count else kinds.FloatDistribution
        try:
            return self._replace(distribution=kind(**self.bounds))
        except ValueError as error:
            raise self.entry.error(error) from None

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
    def read(cls, given: dict[str, Entry], space: dict[str, Entry], path: Path) -> "Search":
        first = next(iter(space.values()))
        if "trials" not in given:
            raise first.error("A search needs `trials:`, the number of them.")
        for name in space.keys() & {"config", "preset", "eval_every", "best_by"}:
            raise space[name].error(f"{name} cannot be searched.")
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

    def fitted(self, variant: Variant) -> "Search":
        """With distributions, after trying every choice and both ends of every range.

        A range is of whole numbers if the setting takes its ends as such, and its step is whole.
        """
        example, space = self.example(), {}
        for name, dimension in self.space.items():
            others = {other: example[other] for other in example if other != name}
            configs = [variant.config(others | {name: dimension.at(x)}) for x in dimension.extremes]
            if any(config.run.eval_every == 0 or config.run.tasks for config in configs):
                raise self.where.error("A search needs evaluations: no tasks, or eval_every 0.")
            is_count = all(isinstance(_taken(config, name), int) for config in configs)
            if is_count and dimension.bounds and (step := dimension.bounds.get("step", 1)) % 1:
                is_count, second = False, dimension.at(dimension.bounds["low"] + step)
                variant.config(others | {name: second})  # which a true count refuses
            space[name] = dimension.typed(is_count=is_count)
        return dataclasses.replace(self, space=space)


def _taken(config: Config, name: str) -> Any:
    value: Any = config.plain()
    for key in name.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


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
