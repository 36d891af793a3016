"""Reading a sweep file. Every mistake in it is found here, before anything runs."""

import dataclasses
import difflib
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollwright.errors import SettingError, import_extra, unknown
from rollwright.experiments.config import Config, groups, learner_of
from rollwright.experiments.references import Code
from rollwright.experiments.sweeps.variants import (
    MOST_RUNS,
    Entry,
    Variant,
    entries_of,
    folder_name,
    label,
    labelled,
    seeded,
)
from rollwright.settings import checks
from rollwright.storage import yaml_files
from rollwright.storage.yaml_files import as_meant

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
        if choices := _listed(entry.value):
            return cls(entry, {_as_choice(value): value for value in choices}, None)
        if not isinstance(entry.value, dict) or not {"low", "high"} <= entry.value.keys():
            raise entry.error(f"{name} must be a list of choices, or {{low: ..., high: ...}}.")
        given = entries_of(entry, name, path)
        for key, each in given.items():
            if key not in _RANGE_KEYS:
                raise each.error(unknown("key of a range", key, _RANGE_KEYS))
            each.checked(key, _RANGE_KEYS[key])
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
        if fixed := space.keys() & {"config", "preset", "eval_every", "best_by"}:
            raise space[min(fixed)].error(f"{min(fixed)} cannot be searched.")
        return cls(
            given["trials"].checked("trials", checks.count()),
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


def _listed(value: Any) -> list[Any] | None:
    """A list, or what Python has for one."""
    if isinstance(value, np.ndarray):
        return value.tolist() if value.ndim else None
    return list(value) if isinstance(value, list | tuple | range) else None


def _as_choice(value: Any) -> Any:
    value = labelled(value)
    return value if isinstance(value, int | float | str | None) else json.dumps(value, default=str)


def _part(title: str, entry: Entry, known: dict[str, str], module: Any) -> tuple[Any, Any]:
    """A name, or a dictionary of `name` and the keywords of Optuna's class."""
    given = entry.value if isinstance(entry.value, dict) else {"name": entry.value or "none"}
    options = {str(key).replace("-", "_"): value for key, value in given.items()}
    name = entry._replace(value=options.pop("name", None))
    kind = getattr(module, known[name.checked(title, checks.choice(title, list(known)))])
    try:
        kind(**options)
    except (TypeError, ValueError) as error:
        raise entry.error(error) from None
    return kind, options


_CALL = "rw.sweep"
_KEYS = ("algorithms", "environments", "seeds", "grid", "search", "config", "preset")
_SPELLINGS = {
    "algorithm": "algorithms",
    "environment": "environments",
    "env": "environments",
    "envs": "environments",
}


@dataclasses.dataclass(frozen=True)
class Sweep:
    """What a file asks for."""

    runs: dict[str, Config]
    """By the path of their folders, for the variants that are not searched."""
    searches: list[tuple[Variant, Search]]
    seeds: list[int]


class _Layer(NamedTuple):
    """What the file says for all runs, for one algorithm, or for one environment."""

    settings: dict[str, Entry]
    grid: dict[str, list[Entry]]
    space: dict[str, Entry]
    search: dict[str, Entry]
    """Its keys other than `space`."""


def read(file: Path | None, keys: Mapping[str, Any] = {}) -> Sweep:
    """Check a file, with any `keys` in the place of its own, and work out its runs."""
    path = file or Path(_CALL)
    document = Entry({} if file is None else yaml_files.read(file), str(path))
    if document.value is None:
        raise SettingError(f"{path} is empty. Start with `algorithms:` and `environments:`.")
    top = entries_of(document, "A sweep file", path, _SPELLINGS)
    top |= entries_of(Entry(keys, _CALL), "A sweep", path, _SPELLINGS)
    for name in top.keys() - _KEYS:
        if name == "seed" or difflib.get_close_matches(name, _KEYS, cutoff=0.8):
            raise top[name].error(unknown("key", name, _KEYS))
    if missing := [name for name in _KEYS[:2] if name not in top]:
        raise document.error(
            f"{missing[0]} is missing. Start with `algorithms:` and `environments:`."
        )
    algorithms, envs = (_named(top.pop(name), name, path) for name in _KEYS[:2])
    seeds = _seeds(top.pop("seeds", Entry(1, str(path))))
    common = _layer(top, path)

    plans, count, used = [], 0, set[int]()
    for (algorithm, own), (env, local) in itertools.product(algorithms, envs):
        layer = _merged(common, own, local)
        search = Search.read(layer.search, layer.space, path) if layer.space else None
        points = math.prod(map(len, layer.grid.values()))
        count += points * len(seeds) * (search.trials if search else 1)
        if count > MOST_RUNS:
            raise document.error(f"This is more than the limit of {MOST_RUNS:,} runs.")
        plans.append((algorithm, env, layer, search))
        used.update(map(id, (common, own, local) if search else ()))

    for layer in (common, *(layer for _, layer in algorithms + envs)):
        if layer.search and id(layer) not in used:
            raise next(iter(layer.search.values())).error(
                "A search needs a `space:` of settings to draw."
            )

    sweep = Sweep({}, [], seeds)
    for algorithm, env, layer, search in plans:
        for variant in _variants(algorithm, env, layer):
            if search is None:
                sweep.runs.update(seeded(variant.name, variant.config(), seeds))
            else:
                sweep.searches.append((variant, search.fitted(variant)))
    return sweep


def _variants(algorithm: Entry, env: Entry, layer: _Layer) -> Iterator[Variant]:
    pair = folder_name(f"{_short(algorithm.value)}-{labelled(env.value)}".replace("/", "-"))
    for values in itertools.product(*layer.grid.values()):
        point = dict(zip(layer.grid, values, strict=True))
        name = f"{pair}/{label(point)}" if point else pair
        yield Variant(name, algorithm, env, layer.settings | point)


def _short(algorithm: Any) -> str:
    """Its registered name, or else its class's."""
    found = learner_of(algorithm)[0]
    return found.label if isinstance(found, Code) else found


def _named(entry: Entry, key: str, path: Path) -> list[tuple[Entry, _Layer]]:
    """One name, a list of them, or a dictionary of their own settings. Python may give objects."""
    named: dict[str, tuple[Entry, _Layer]] = {}
    for item in [entry.value] if (items := _listed(entry.value)) is None else items:
        if isinstance(item, int | float | list | None) or item in ("", {}):
            raise entry.error(f"{key} must be a list of names, got {item!r}.")
        for name, own in item.items() if isinstance(item, Mapping) else [(item, None)]:
            line = getattr(item, "lines", {}).get(str(name))
            value = str(name) if isinstance(item, yaml_files.Keyed) else name
            given = Entry(value, entry.where if line is None else f"{path}, line {line}")
            if key == "algorithms":
                given.checked(key, groups)
            if (short := _short(value) if key == "algorithms" else str(labelled(value))) in named:
                raise given.error(f"{labelled(value)} is given twice.")
            settings = {} if own is None else entries_of(Entry(own, given.where), short, path)
            named[short] = given, _layer(settings, path)
    if not named:
        raise entry.error(f"{key} is empty.")
    return list(named.values())


def _seeds(entry: Entry) -> list[int]:
    if (listed := _listed(entry.value)) is None:
        return list(range(min(entry.checked("seeds", checks.count()), MOST_RUNS + 1)))
    seeds = [entry._replace(value=seed).checked("A seed", checks.count(0)) for seed in listed]
    if not seeds or len(set(seeds)) < len(seeds):
        raise entry.error("seeds must be a count, or a list of different numbers.")
    return seeds


def _layer(entries: dict[str, Entry], path: Path) -> _Layer:
    def section(within: dict[str, Entry], key: str) -> dict[str, Entry]:
        return entries_of(within.pop(key), key, path) if key in within else {}

    grid, search = section(entries, "grid"), section(entries, "search")
    space, seen = section(search, "space"), set()
    if strays := [key for key in search if key not in SEARCH_KEYS]:
        raise search[strays[0]].error(unknown("search key", strays[0], SEARCH_KEYS))
    for name, entry in (*entries.items(), *grid.items(), *space.items()):
        if name in ("seed", *_KEYS[:3], *_SPELLINGS):
            key = _SPELLINGS.get(name, "seeds" if name == "seed" else name)
            raise entry.error(f"{name} cannot be set here. Use `{key}:` at the top of the file.")
        if name in seen:
            raise entry.error(f"{name} can have only one of a value, a grid and a search.")
        seen.add(name)
    settings = {name: _setting(name, entry, path) for name, entry in entries.items()}
    lists = {name: _values(name, entry, path) for name, entry in grid.items()}
    return _Layer(settings, lists, space, search)


def _setting(name: str, entry: Entry, path: Path) -> Entry:
    if name not in ("config", "preset"):
        return entry
    text = entry.checked(name, checks.text)
    folder = Path() if entry.where == _CALL else path.parent
    return entry._replace(value=folder / text if name == "config" else text)


def _values(name: str, entry: Entry, path: Path) -> list[Entry]:
    if name == "config":
        raise entry.error("config cannot be in the grid. Put the settings that differ there.")
    if not (listed := _listed(entry.value)):
        raise entry.error(f"In a grid, {name} must be a list of values, got {entry.value!r}.")
    values = [_setting(name, entry._replace(value=value), path) for value in listed]
    if len({label({name: value}) for value in values}) < len(values):
        raise entry.error(f"{name} has the same value twice.")
    return values


def _merged(*layers: _Layer) -> _Layer:
    """A later layer's word on a setting replaces an earlier one's, be it a value or a range."""
    merged = _Layer({}, {}, {}, {})
    for layer in layers:
        for name, value in _values_in(layer):
            for part in (merged.settings, merged.grid, merged.space):
                for earlier in [earlier for earlier in part if _replaces(name, value, earlier)]:
                    del part[earlier]
        merged = _Layer(
            merged.settings | layer.settings,
            merged.grid | layer.grid,
            merged.space | layer.space,
            merged.search | layer.search,
        )
    return merged


def _values_in(layer: _Layer) -> Iterator[tuple[str, Any]]:
    """Each name, with each value that it may take. A range counts as None."""
    yield from ((name, entry.value) for name, entry in layer.settings.items())
    yield from ((name, entry.value) for name, entries in layer.grid.items() for entry in entries)
    for name, (value, _) in layer.space.items():
        yield from ((name, each) for each in _listed(value) or [None])


def _replaces(name: str, value: Any, other: str) -> bool:
    """Whether this value settles `other`, which may be a dotted name within it."""
    if not other.startswith(f"{name}."):
        return other == name
    if isinstance(value, dict):
        inner = ((f"{name}.{key}".replace("-", "_"), item) for key, item in value.items())
        return any(_replaces(key, item, other) for key, item in inner)
    return not (value is True or isinstance(value, str))  # these leave the keys open
