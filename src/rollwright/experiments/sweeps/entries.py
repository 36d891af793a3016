"""The values of a sweep file, each with its line."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rollwright.errors import SettingError
from rollwright.experiments.yaml_files import Keyed, as_meant
from rollwright.settings import declaration


class Entry(NamedTuple):
    """A value, and the file and line that it is on."""

    value: Any
    where: str

    def error(self, problem: object) -> SettingError:
        return SettingError(f"{self.where}: {problem}")


def entries_of(
    parent: Entry, title: str, path: Path, spellings: Mapping[str, str] = {}
) -> dict[str, Entry]:
    """Those of a dictionary, with underscores for the dashes in its keys."""
    if not isinstance(parent.value, Keyed):
        raise parent.error(f"{title} must hold lines of `name: value`, got {parent.value!r:.60}.")
    entries = {}
    for key, value in parent.value.items():
        line, name = parent.value.lines.get(str(key)), str(key).replace("-", "_")
        entry = Entry(value, parent.where if line is None else f"{path}, line {line}")
        if (name := spellings.get(name, name)) in entries:
            raise entry.error(f"{name} is given twice.")
        entries[name] = entry
    return entries


def checked(name: str, entry: Entry, check: declaration.Check) -> Any:
    """Its value in normal form."""
    try:
        return declaration.checked(name, as_meant(entry.value, check), check)
    except SettingError as error:
        raise entry.error(error) from None
