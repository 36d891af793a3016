"""What several commands say, and printing it in any encoding."""

import codecs
import contextlib
import io
import sys
import unicodedata
from collections.abc import Iterator

from rollwright.storage.atomic import WriteError

_HANDLER = "rollwright.spell_out"
_PLAIN = {"→": "->", "×": "x", "±": "+/-", "…": "...", "≤": "<=", "≥": ">=", "•": "*", "│": "|"}
_PLAIN |= dict.fromkeys("−–—─━", "-") | dict.fromkeys("╭╮╰╯├┤", "+")


def spell_out_missing_letters() -> None:
    """Have the standard streams write γ as gamma if they must, rather than raise an error."""
    codecs.register_error(_HANDLER, _spelt_out)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=_HANDLER)


def _spelt_out(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return "".join(map(_plain, error.object[error.start : error.end])), error.end


def _plain(letter: str) -> str:
    name = unicodedata.name(letter, "")
    if name.startswith("GREEK") and " LETTER " in name:
        return name.rpartition(" ")[2].lower().replace("lamda", "lambda")
    return _PLAIN.get(letter) or letter.encode("ascii", "backslashreplace").decode()


def under(protocol: str | None) -> str:
    """The end of a sentence about scores."""
    return "" if protocol is None else f", as whole games under the {protocol} Atari protocol"


@contextlib.contextmanager
def advising(how: str) -> Iterator[None]:
    """If a file cannot be written, say how to go on."""
    try:
        yield
    except WriteError as error:
        raise WriteError(f"{error} What was saved is safe. To go on: {how}") from error
