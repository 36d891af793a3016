"""Numbers as spreadsheets write them, with a decimal point or a decimal comma."""

import functools
import re

_WORDS = r"[-+]?(nan|inf|infinity)"
_PLAIN = {
    mark: re.compile(rf"[-+]?(\d+([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?|{_WORDS}", re.IGNORECASE)
    for mark in ".,"
}
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other} '’_])\d{{3}}(\1\d{{3}})*([{mark}]\d+)?")
    for mark, other in (".,", ",.")
}


@functools.lru_cache(4096)  # a recording repeats few values many times
def value(text: str, mark: str) -> float | None:
    """The number, if `text` is one under this decimal mark. Its thousands may be grouped."""
    if grouped := _GROUPED[mark].fullmatch(text):
        text = text.replace(grouped[1], "")
    return float(text.replace(",", ".")) if _PLAIN[mark].fullmatch(text) else None


def marks(text: str) -> str:
    """The decimal marks under which `text` is a number: none, one or both."""
    return "".join(mark for mark in ".," if value(text, mark) is not None)


def is_grouped(text: str, mark: str) -> bool:
    """Whether it has its thousands grouped, under this decimal mark."""
    return bool(_GROUPED[mark].fullmatch(text))


def is_ambiguous(text: str) -> bool:
    """Whether its value depends on the decimal mark, as that of 1,234 does."""
    return len(marks(text)) == 2 and value(text, ".") != value(text, ",")
