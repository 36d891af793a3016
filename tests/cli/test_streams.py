import io
import re
import sys

import pytest

from rollwright.cli.main import commands, main


def piped(monkeypatch, encoding, *arguments):
    """What a command prints, both streams together, where they have this encoding."""
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    monkeypatch.setattr(sys, "stdout", stream)
    monkeypatch.setattr(sys, "stderr", stream)
    with pytest.raises(SystemExit) as ending:
        main(arguments)
    stream.flush()
    return ending.value.code, stream.buffer.getvalue().decode(encoding)


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
@pytest.mark.parametrize("command", [*commands(), "train sac", "train rainbow"])
def test_the_help_is_whole_and_legible_in_any_encoding(monkeypatch, encoding, command):
    status, text = piped(monkeypatch, encoding, *command.split(), "--help")
    whole = piped(monkeypatch, "utf-8", *command.split(), "--help")[1]
    assert status == 0
    assert set(re.findall("[A-Za-z]+", whole)) <= set(re.findall("[A-Za-z]+", text))
    assert "\\u" not in text
    assert "\\x" not in text


def test_other_letters_are_spelt_out_or_escaped(monkeypatch):
    assert piped(monkeypatch, "cp1252", "report", "é→λ名") == (
        2,
        "error: There is no such file or folder: é->lambda\\u540d\n",
    )
