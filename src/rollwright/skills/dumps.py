"""HyPE's dump: a line for each frame, of tab-separated fields `Name:row column attribute`."""

import re
from collections.abc import Sequence
from pathlib import Path

from rollwright.errors import StorageError
from rollwright.storage.tables import Table

FIELDS = ("row", "column", "attribute")


def _field(text: str) -> tuple[str, list[str]] | None:
    """The name and three cells, if it has that form. A name of only digits is a time of day."""
    name, _, rest = text.rpartition(":")
    is_field = len(cells := rest.split()) == len(FIELDS) and re.search(r"[^\d\s]", name)
    return (name.strip(" "), cells) if is_field else None


def is_dump(lines: Sequence[tuple[int, str]]) -> bool:
    """By a line in the middle, since the first may be a title and the last may be cut short."""
    found = _field(lines[len(lines) // 2][1].strip().split("\t")[0])
    return bool(found and re.match(r"[-+.\d]", found[1][0]))


def dump_table(path: Path, lines: Sequence[tuple[int, str]], decimal: str | None) -> Table:
    """As a table with a header, each row on its own line. Fields may come in any order."""
    rows, first = [""] * lines[-1][0], 0
    names: list[str] = []
    for number, text in lines:
        texts = text.strip().split("\t")
        matches = [_field(each) for each in texts]
        if not first and not any(matches):
            continue  # a title
        for field in (field for field, match in zip(texts, matches, strict=True) if not match):
            raise StorageError(
                f"{path}, line {number}: {field[:40]!r} is not Name:row column attribute."
            )
        fields = dict(filter(None, matches))
        if not first:
            names, first = list(fields), number
        if len(fields) < len(matches):
            raise StorageError(f"{path}, line {number}: a name comes twice.")
        for name in fields.keys() ^ set(names):
            raise StorageError(
                f"{path}, line {number}: {name} is not in both this and line {first}."
            )
        rows[number - 1] = "\t".join(cell for name in names for cell in fields[name])
    header = [f"{name}.{field}" for name in names for field in FIELDS]
    return Table(path, rows, 0, header, "\t", decimal)
