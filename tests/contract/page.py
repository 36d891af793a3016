"""The tables of docs/combinations.md."""

import re
from pathlib import Path

_PAGE = Path(__file__).parents[2] / "docs" / "combinations.md"
_DIGITS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹", "0123456789")


def _tables():
    """Each as rows of cells, without the rule under its heading."""
    for table in re.findall(r"(?:^\|.*\n)+", _PAGE.read_text(encoding="utf-8"), re.MULTILINE):
        heading, _, *rows = ([*map(str.strip, row.split("|")[1:-1])] for row in table.splitlines())
        yield heading, rows


*_GRIDS, (_, _REASONS), (_, PAIRS) = _tables()
CELLS = {
    (name, feature): cell
    for heading, rows in _GRIDS
    for feature, *cells in rows
    for name, cell in zip(heading[1:], cells, strict=True)
}
"""By the column's name and the row's."""
REASONS = {number: words for number, words, _ in _REASONS}


def reason(cell):
    """What the error must say, if this cell is a "no"."""
    return REASONS[cell.removeprefix("no").translate(_DIGITS)] if cell.startswith("no") else None
