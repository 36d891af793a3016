"""Reading a sweep file. Every mistake in it is found here, before anything runs."""

import dataclasses
import difflib
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rollwright.errors import SettingError, unknown
from rollwright.experiments import yaml_files
from rollwright.experiments.config import Config, groups
from rollwright.experiments.sweeps.entries import Entry, checked, entries_of
from rollwright.experiments.sweeps.spaces import SEARCH_KEYS, Search
from rollwright.experiments.sweeps.variants import MOST_RUNS, Variant, folder_name, label, seeded
from rollwright.settings import checks
from rollwright.settings.algorithms import canonical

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


def read(path: Path) -> Sweep:
    """Check the file, and work out its runs."""
    document = Entry(yaml_files.read(path), str(path))
    if document.value is None:
        raise SettingError(f"{path} is empty. Start with `algorithms:` and `environments:`.")
    top = entries_of(document, "A sweep file", path, _SPELLINGS)
    for name in top.keys() - _KEYS:
        if name == "seed" or difflib.get_close_matches(name, _KEYS, cutoff=0.8):
            raise top[name].error(unknown("key", name, _KEYS))
    for name in (name for name in _KEYS[:2] if name not in top):
        raise document.error(f"{name} is missing. Start with `algorithms:` and `environments:`.")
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
        for entry in () if id(layer) in used else layer.search.values():
            raise entry.error("A search needs a `space:` of settings to draw.")

    sweep = Sweep({}, [], seeds)
    for algorithm, env, layer, search in plans:
        for variant in _variants(algorithm, env, layer):
            if search is None:
                sweep.runs.update(seeded(variant.name, variant.config(), seeds))
            else:
                sweep.searches.append((variant, search.fitted(variant)))
    return sweep


def _variants(algorithm: Entry, env: Entry, layer: _Layer) -> Iterator[Variant]:
    pair = folder_name(f"{algorithm.value}-{env.value}".replace("/", "-"))
    for values in itertools.product(*layer.grid.values()):
        point = dict(zip(layer.grid, values, strict=True))
        name = f"{pair}/{label(point)}" if point else pair
        yield Variant(name, algorithm, env, layer.settings | point)


def _named(entry: Entry, key: str, path: Path) -> list[tuple[Entry, _Layer]]:
    """One name, a list of them, or a dictionary of their own settings."""
    items = entry.value if isinstance(entry.value, list) else [entry.value]
    named: dict[str, tuple[Entry, _Layer]] = {}
    for item in items:
        if not isinstance(item, str | yaml_files.Keyed) or not item:
            raise entry.error(f"{key} must be a list of names, got {item!r}.")
        for name, own in ({item: None} if isinstance(item, str) else item).items():
            line = getattr(item, "lines", {}).get(str(name))
            given = Entry(str(name), entry.where if line is None else f"{path}, line {line}")
            if key == "algorithms":
                given = given._replace(value=canonical(given.value))
                checked(key, given, groups)
            if given.value in named:
                raise given.error(f"{name} is given twice.")
            settings = {} if own is None else entries_of(Entry(own, given.where), name, path)
            named[given.value] = given, _layer(settings, path)
    if not named:
        raise entry.error(f"{key} is empty.")
    return list(named.values())


def _seeds(entry: Entry) -> list[int]:
    if not isinstance(entry.value, list):
        return list(range(min(checked("seeds", entry, checks.count()), MOST_RUNS + 1)))
    seeds = [checked("A seed", entry._replace(value=seed), checks.count(0)) for seed in entry.value]
    if not seeds or len(set(seeds)) < len(seeds):
        raise entry.error("seeds must be a count, or a list of different numbers.")
    return seeds


def _layer(entries: dict[str, Entry], path: Path) -> _Layer:
    def section(within: dict[str, Entry], key: str) -> dict[str, Entry]:
        return entries_of(within.pop(key), key, path) if key in within else {}

    grid, search = section(entries, "grid"), section(entries, "search")
    space, seen = section(search, "space"), set()
    for key in (key for key in search if key not in SEARCH_KEYS):
        raise search[key].error(unknown("search key", key, SEARCH_KEYS))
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
    text = checked(name, entry, checks.text)
    return entry._replace(value=path.parent / text if name == "config" else text)


def _values(name: str, entry: Entry, path: Path) -> list[Entry]:
    if name == "config":
        raise entry.error("config cannot be in the grid. Put the settings that differ there.")
    if not isinstance(entry.value, list) or not entry.value:
        raise entry.error(f"In a grid, {name} must be a list of values, got {entry.value!r}.")
    values = [_setting(name, entry._replace(value=value), path) for value in entry.value]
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
        yield from ((name, each) for each in (value if isinstance(value, list) else [None]))


def _replaces(name: str, value: Any, other: str) -> bool:
    """Whether this value settles `other`, which may be a dotted name within it."""
    if not other.startswith(f"{name}."):
        return other == name
    if isinstance(value, dict):
        inner = ((f"{name}.{key}".replace("-", "_"), item) for key, item in value.items())
        return any(_replaces(key, item, other) for key, item in inner)
    return not (value is True or isinstance(value, str))  # these leave the keys open
