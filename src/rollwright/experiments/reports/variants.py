"""Which runs are seeds of one variant, and what to call it.

Presets differ by environment, so a variant is named only by what differs within one.
"""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from rollwright.experiments.reports import folder_names
from rollwright.experiments.reports.finding import Run

_INCIDENTAL = (
    *("env", "seed", "checkpoint_every", "keep_checkpoints", "eval_every", "eval_video", "best_by"),
    *("log_interval", "log_info", "tensorboard_log", "verbose"),
)
_LONGEST_NAME = 3  # in settings


@dataclasses.dataclass
class Group:
    """The runs of one variant in one environment."""

    env: str
    variant: str
    settings: dict[str, Any]
    """Numbers or text, by flat names. Empty for most bare logs."""
    runs: list[Run]


def group_runs(runs: Sequence[Run], env: str | None, notes: list[str]) -> list[Group]:
    """`env` is that of the logs that do not name theirs."""
    folder_names.place(runs, env, notes)
    bare = folder_names.variants([run for run in runs if not (run.config or run.name)])
    groups: dict[Any, Group] = {}
    for run in runs:
        given = run.config or run.saved
        settings = _flat({k: v for k, v in given.items() if k not in _INCIDENTAL})
        stem = run.name or settings.get("algorithm") or bare[run.path]
        group = Group(str(run.env), str(stem), settings, [])
        groups.setdefault((run.env, stem, frozenset(settings.items())), group).runs.append(run)
    families = collections.defaultdict(list)
    for group in groups.values():
        families[group.variant].append(group)
    for family in families.values():
        _tell_apart(family)
    if pooled := {g.variant for g in groups.values() if g.runs[1:] and g.runs[0].path in bare}:
        names = ", ".join(sorted(pooled))
        notes.append(
            f"Without a config, runs were taken as seeds by their folders' names: {names}."
        )
    return sorted(groups.values(), key=lambda group: group.env)


def differing(groups: Sequence[Group]) -> list[str]:
    """The settings that take more than one value, among the algorithms that have them."""
    own: dict[Any, dict[str, Any]] = collections.defaultdict(dict)
    for group in groups:
        own[group.settings.get("algorithm")] |= group.settings
    values = collections.defaultdict(set)
    for group in groups:
        for name in own[group.settings.get("algorithm")]:
            values[name].add(group.settings.get(name))
    return [name for name, seen in values.items() if len(seen) > 1]


def _tell_apart(family: Sequence[Group]) -> None:
    """Add settings to the name of these groups: all that differ, or else as few as will do."""
    envs = collections.defaultdict(list)
    for group in family:
        envs[group.env].append(group)
    names = list(dict.fromkeys(name for groups in envs.values() for name in differing(groups)))

    def count(chosen: Sequence[str]) -> int:
        return len({(group.env, *map(group.settings.get, chosen)) for group in family})

    chosen = names if len(names) <= _LONGEST_NAME else []
    while count(chosen) < count(names):
        chosen.append(max(names, key=lambda name: (count([*chosen, name]), name == "objective")))
    texts = {name: _texts([group.settings.get(name) for group in family]) for name in chosen}
    for index, group in enumerate(family):
        pairs = [f"{name}={texts[name][index]}" for name in chosen if group.settings]
        group.variant = " ".join([group.variant, *pairs, *["…"] * (len(chosen) < len(names))])
        if not group.settings and any(other.settings for other in envs[group.env]):
            group.variant += " (log)"


def _texts(values: Sequence[Any]) -> list[str]:
    """With as few digits as keep different numbers different."""
    for digits in range(3, 18):
        texts = [f"{each:.{digits}g}" if isinstance(each, float) else str(each) for each in values]
        if len(set(texts)) == len(set(values)):
            break
    return texts


def _flat(config: Mapping[Any, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, value in config.items():
        if str(name).endswith("_kwargs") and isinstance(value, Mapping):
            settings |= {f"{name}.{inner}": item for inner, item in _flat(value).items()}
        else:
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            settings[str(name)] = value if is_number else _text(value)
    return settings


def _text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    if not isinstance(value, Mapping):
        return str(value)
    if (value.get("start_fraction"), value.get("end_fraction"), len(value)) == (0, 1, 4):
        return f"{value.get('start')}→{value.get('end')}"  # a linear schedule over the whole run
    return f"{{{', '.join(f'{name}: {_text(value[name])}' for name in sorted(value, key=str))}}}"
