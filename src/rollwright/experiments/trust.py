"""Which modules a run folder may have imported: those that this user has named or trusted.

The record has a line for each reference, with the place of its module. So a module of the same
name elsewhere, such as in a stranger's folder, is not trusted.
"""

import contextlib
import contextvars
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from rollwright.errors import SettingError
from rollwright.experiments import references
from rollwright.settings import checks
from rollwright.settings.declaration import checked

_IS_GRANTED = contextvars.ContextVar("is_granted", default=False)
_INSTALLED, _ABSENT = "installed", "absent"
_PARTS = {("rollwright", "Settings"), ("gymnasium", "Env"), ("equinox", "Module")}
_PARTS |= {
    (package, name)
    for package in ("rollwright", "stable_baselines3")
    for name in ("BaseCallback", "VecEnvWrapper", "BaseFeaturesExtractor")
}
"""The bases of the classes that are made to be given settings."""

_recorded_here: set[tuple[Path, str, str]] = set()
"""What this process has recorded, which holds even if the file cannot be written."""


class _Mention(NamedTuple):
    text: str
    has_arguments: bool
    """Whether the file chooses what the object is called with."""

    @property
    def module(self) -> str:
        return self.text.rpartition(":")[0]

    @property
    def place(self) -> str:
        if (spec := references.locate(self.module)) is None:
            return _ABSENT
        return str(references.location(spec)) if references.is_own(self.module) else _INSTALLED


def _mentions(value: Any, has_arguments: bool = False) -> Iterator[_Mention]:
    """All text that may name a module, for an environment may import what an argument names."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            is_given_settings = str(name).endswith(("env", "tasks", "_class", "_cls"))
            is_called = name == "name" and len(value) > 1
            if name != "device" or not re.fullmatch(r"\w+:\d+", str(item)):  # such as cuda:1
                yield from _mentions(item, has_arguments or is_given_settings or is_called)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _mentions(item, has_arguments)
    elif isinstance(value, str) and ":" in value:
        mention = _Mention(value, has_arguments)
        if mention.module.replace(".", "").isidentifier() or mention.place != _ABSENT:
            yield mention


def mentioned(values: Any) -> set[str]:
    """The texts of the form `module:name` in plain settings."""
    return {mention.text for mention in _mentions(values)}


def record_path() -> Path:
    """In the user's state folder, unless `ROLLWRIGHT_TRUST` names another file."""
    usual = platformdirs.user_state_path("rollwright") / "trusted.txt"
    return Path(os.environ.get("ROLLWRIGHT_TRUST") or usual)


def _recorded() -> set[tuple[str, str]]:
    path, lines = record_path(), []
    with contextlib.suppress(OSError):
        lines = path.read_text("utf-8", "replace").split("\n")
    here = {(text, place) for file, text, place in _recorded_here if file == path}
    return here | {(text, place) for text, _, place in (line.partition("\t") for line in lines)}


def record(values: Any) -> None:
    """Remember that the user has named what these plain settings mention."""
    path = record_path()
    for mention in _mentions(values):
        if (path, *(entry := (mention.text, mention.place))) in _recorded_here:
            continue
        if entry not in _recorded() and "".join(entry).isprintable():
            with contextlib.suppress(OSError):  # that costs only a --trust later
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("a", encoding="utf-8") as file:
                    file.write("\t".join(entry) + "\n")
        _recorded_here.add((path, *entry))


@contextlib.contextmanager
def granted(trust: bool) -> Iterator[None]:
    """If `trust`, the folders that are opened in this block count as the user's own word."""
    token = _IS_GRANTED.set(checked("trust", trust, checks.flag))
    try:
        yield
    finally:
        _IS_GRANTED.reset(token)


def require(values: Any, source: Path) -> None:
    """Refuse plain settings from a run folder that mention code which is not trusted."""
    if _IS_GRANTED.get():
        record(values)
        return
    mentions = list(_mentions(values))
    known = _recorded() if mentions else set()
    new = [each for each in mentions if (each.text, each.place) not in known]
    modules = {(text.rpartition(":")[0], place) for text, place in known}
    strangers = [each for each in new if (each.module, each.place) not in modules]
    # Looking at an object imports its module, so that comes once every module has passed.
    refused = strangers or [each for each in new if not _is_for_settings(each)]
    if not refused:
        return
    first, names = refused[0], ", ".join(dict.fromkeys(each.text for each in refused))
    problem = "which you have not named before. Importing a module runs its code."
    before = sorted(place for module, place in modules if module == first.module)
    if strangers and before and before[0] not in (_ABSENT, _INSTALLED):
        now = "is not found from here" if first.place == _ABSENT else f"is {first.place} here"
        problem = (
            f"but {first.module} {now}, and the one that you named is {before[0]}. Run the "
            "command in that one's folder."
        )
    raise SettingError(
        f"{source} names {names}, {problem} If you trust it, pass --trust (in Python, trust=True)."
    )


def _is_for_settings(mention: _Mention) -> bool:
    """Whether a folder may name this in a trusted module, though the user never has.

    It must be the module's own, unlike `mine:os.system`. And only a part such as a learner or a
    wrapper is given the file's arguments, unlike `numpy:load`.
    """
    if not references.is_reference(mention.text):
        return True  # an environment's id
    try:
        found = references.find(mention.text)
    except SettingError:
        return True  # an id or a registered name; or else using it says what is wrong
    packages = (
        str(each).partition(".")[0] for each in (getattr(found, "__module__", ""), mention.module)
    )
    bases = found.__mro__ if isinstance(found, type) else ()
    is_part = any((base.__module__.partition(".")[0], base.__name__) in _PARTS for base in bases)
    return len(set(packages)) == 1 and (is_part or not mention.has_arguments)
