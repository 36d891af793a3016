"""Which runs are seeds of one variant, and what to call it.

Presets differ by environment, so a variant is named only by what differs within one.
"""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollwright.experiments.references import IN_PYTHON, is_reference
from rollwright.experiments.reports.finding import Run

_UNKNOWN_ENV = "unknown environment"
_ALGORITHM = r"(?i:ppo|a2c|dqn|sac|td3|ddpg)"
_ID = re.compile(rf"(?<![A-Za-z0-9])(?!{_ALGORITHM}-)[A-Z][A-Za-z0-9]*(-[A-Za-z0-9]+)*?-v\d+")
_SEED = re.compile(r"(?<![a-z])(seed|run|s)[-_= ]?\d+(?!\.?\d|e-?\d)", re.IGNORECASE)
_NUMBERED = re.compile(rf"^({_ALGORITHM})[-_]+\d\d?$")
_SIGNED = re.compile(r"[-+]?\d*\.?\d+(e[-+]?\d+)?")
_PADDING = re.compile(r"^(?:[_ ]|-(?!\.?\d)|\.(?!\d))+|[-_ .]+$")  # but not a number's sign

Parts = tuple[str, ...]


def place(runs: Sequence[Run], env: str | None, notes: list[str]) -> None:
    """Give each run an environment. `env` is that of the logs that do not name theirs."""
    known = {run.env for run in runs if run.env}
    if not (unplaced := [run for run in runs if run.env is None]):
        return
    ids = [] if env else _ids(unplaced, known)
    shared = set.intersection(*(set(run.path.resolve().parts) for run in runs))
    for run in unplaced:
        named = (_env_in(part, ids, part not in shared) for part in run.path.resolve().parts[::-1])
        run.env = env or next(filter(None, named), None)
    if not env and (guessed := sorted({run.env for run in unplaced if run.env} - known)):
        notes.append(f"Environments were taken from folders' names: {', '.join(guessed)}.")
    lost, known = [run for run in runs if run.env is None], {run.env for run in runs if run.env}
    for run in lost:
        run.env = min(known) if len(known) == 1 else _UNKNOWN_ENV
    if lost and known:
        notes.append(
            f"{lost[0].path}{f' and {len(lost) - 1} more' * (len(lost) > 1)}: the log names no "
            f"environment, so it is shown under {lost[0].env}. Name it with --env."
        )


def _ids(runs: Sequence[Run], known: set[str]) -> list[str]:
    """Other runs' ids, then Gymnasium's from the newest, then what looks like one in the paths."""
    import gymnasium  # noqa: PLC0415 - slow to import

    newest = sorted(gymnasium.registry, reverse=True)
    ids = [*sorted(known), *sorted(newest, key=lambda env: "/" in env)]  # phys2d/CartPole-v1 last
    parts = {part for run in runs for part in run.path.resolve().parts}
    matches = [_ID.search(part) for part in parts if not _env_in(part, ids, False)]
    others = sorted({found[0] for found in matches if found})
    # Alone, Model-v1 and Model-v2 are more likely two variants than two environments.
    met = {*known, *others, *(_env_in(part, ids, False) for part in parts)} - {None}
    return ids + others if len({_stem(str(each)) for each in met}) > 1 else ids


def _stem(env: str) -> str:
    return re.sub(r"-v\d+$", "", env)


def _spelling(env: str, *, loosely: bool) -> str:
    """A pattern for an id within a folder's name. If `loosely`, its version may be left out."""
    space, _, name = _stem(env).rpartition("/")
    version = env.removeprefix(_stem(env)).replace("-", "[-_]?")
    ending = rf"({version}|(?![-_]v\d))" if loosely else version
    start = rf"({re.escape(space)}[-_])?" if space else ""
    return rf"(?i)(?<![a-z0-9]){start}{re.escape(name)}{ending}(?![a-z0-9])"


def _env_in(part: str, ids: Sequence[str], loosely: bool) -> str | None:
    """The id with the longest mention in a folder's name."""
    likely = (env for env in ids if _stem(env).rpartition("/")[2].lower() in part.lower())
    mentions = {env: re.search(_spelling(env, loosely=loosely), part) for env in likely}
    lengths = {env: len(found[0]) for env, found in mentions.items() if found}
    return max(lengths, key=lengths.__getitem__, default=None)


def variants(runs: Sequence[Run]) -> dict[Path, str]:
    """Each run's path, without seeds, the environment, and what all of them share."""
    wholes = {run.path: _without_env(run) for run in runs}
    settings = _numbers_that_are_settings(wholes.values())
    paths = {}
    for path, whole in wholes.items():
        kept = (p for i, p in enumerate(whole) if not p.isdigit() or whole[:i] in settings)
        cleaned = (_NUMBERED.sub(r"\1", _PADDING.sub("", _SEED.sub("", part))) for part in kept)
        paths[path] = [part for part in cleaned if part]
    levels = zip(*(parts[:-1] for parts in paths.values()), strict=False)
    shared = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
    kind = "SB3" if any(run.monitors for run in runs) else "log"
    return {path: f"{'/'.join(parts[shared:])} ({kind})".strip() for path, parts in paths.items()}


def _without_env(run: Run) -> Parts:
    """RL Zoo's `CartPole-v1_2` leaves 2."""
    spelling = _spelling(str(run.env), loosely=True) + "[-_]?"
    parts = (re.sub(spelling, "", part).lstrip("_") for part in run.path.resolve().parts[1:])
    return tuple(parts)


def _numbers_that_are_settings(paths: Iterable[Parts]) -> set[Parts]:
    """The folders in which 0 and 1 are no seeds: beside 0.5 or -1, or above several seeds."""
    children = collections.defaultdict(set)
    for parts in paths:
        for index, part in enumerate(parts):
            children[parts[:index]].add(part)
    found = set()
    for folder, names in children.items():
        if any(_SIGNED.fullmatch(name) and not name.isdigit() for name in names):
            found.add(folder)
        if sum(bool(name.isdigit() or _SEED.fullmatch(name)) for name in names) > 1:
            found.add(folder[:-1])
    return found


_INCIDENTAL = (
    *("env", "seed", "checkpoint_every", "keep_checkpoints", "eval_every", "eval_video", "best_by"),
    *("log_interval", "log_info", "tensorboard_log", "verbose", "digests", "registered"),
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
    _name_code([run for run in runs if run.config])
    place(runs, env, notes)
    bare = variants([run for run in runs if not (run.config or run.name)])
    groups: dict[Any, Group] = {}
    for run in runs:
        given = run.config or run.saved
        settings = _flat({k: v for k, v in given.items() if k not in _INCIDENTAL})
        if run.name and "start_from" in settings:  # each seed may fine-tune a seed of its own
            settings["start_from"] = re.sub(r"\bseed-\d+", "seed-N", str(settings["start_from"]))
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


def _name_code(runs: Sequence[Run]) -> None:
    """Shorten references, and add a digest to those that stand for more than one piece of code.

    Runs that the user has named together stay together.
    """
    versions, modules = collections.defaultdict(set), collections.defaultdict(set)
    for run in runs:
        for name, digest in _digests(run).items():
            versions[run.name, name, _text(run.config.get(name))].add(digest)
        module, _, short = str(run.config["algorithm"]).rpartition(":")
        modules[short].add(module)
    for run in runs:
        config = dict(run.config)
        for name, digest in _digests(run).items():
            if not run.name and len(versions["", name, (text := _text(config.get(name)))]) > 1:
                config[name] = f"{text}#{digest[:4]}"
        if len(modules[str(run.config["algorithm"]).rpartition(":")[2]]) == 1:
            config["algorithm"] = str(config["algorithm"]).rpartition(":")[2]
        run.config, run.env = config, _text(config["env"])


def _digests(run: Run) -> dict[str, str]:
    digests = run.config.get("digests")
    given = digests.items() if isinstance(digests, Mapping) else ()
    return {name: str(digest) for name, digest in given if name in run.config}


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
        return str(value).removeprefix(f"{IN_PYTHON}:")
    if is_reference(value.get("name")):
        arguments = (f"{name}={_text(item)}" for name, item in value.items() if name != "name")
        return f"{_text(value['name'])}({', '.join(arguments)})".removesuffix("()")
    if (value.get("start_fraction"), value.get("end_fraction"), len(value)) == (0, 1, 4):
        return f"{value.get('start')}→{value.get('end')}"  # a linear schedule over the whole run
    return f"{{{', '.join(f'{name}: {_text(value[name])}' for name in sorted(value, key=str))}}}"
