"""The `rollwright` command."""

import atexit
import codecs
import errno
import gc
import importlib
import io
import os
import re
import sys
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from rollwright.errors import RollwrightError, SettingError, unknown

_COMMANDS = {
    "train": "training",
    "resume": "training",
    "evaluate": "playing",
    "record": "playing",
    "robustness": "playing",
    "sweep": "training",
    "report": "reports",
    "export": "playing",
    "discover": "skills",
    "segment": "skills",
}
"""The module of each, which is imported only if it is needed."""

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)
_HANDLER = "rollwright.spell_out"
_PLAIN = {"→": "->", "×": "x", "±": "+/-", "…": "...", "≤": "<=", "≥": ">=", "•": "*", "│": "|"}
_PLAIN |= dict.fromkeys("−–—─━", "-") | dict.fromkeys("╭╮╰╯├┤", "+")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake exits with status 2 and one message."""
    _spell_out_missing_letters()
    if arguments is None:  # the process is ours, and most of its objects are modules that stay
        gc.set_threshold(100_000, 20, 100)
        atexit.register(gc.freeze)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _dispatch(list(sys.argv[1:] if arguments is None else arguments))
        print(end="", flush=True)
    except RollwrightError as error:
        _exit(getattr(error, "exit_status", 2), f"error: {error}")
    except KeyboardInterrupt:
        _exit(130)
    except BrokenPipeError:  # as under `| head`
        _exit(141)
    except OSError as error:
        if error.errno not in _DISK_ERRORS:
            raise
        problem = f"Cannot open {error.filename}" if error.filename else "Cannot write the output"
        _exit(2, f"error: {problem}: {error.strerror}.")


def commands() -> dict[str, Callable[..., None]]:
    """Every command's function, by name. Its docstring is the help."""
    return {name: _command(name) for name in _COMMANDS}


def _command(name: str) -> Callable[..., None]:
    return getattr(importlib.import_module(f"rollwright.cli.{_COMMANDS[name]}"), name)


def _exit(status: int, message: str = "") -> NoReturn:
    """A stream that cannot be written is cut off, or Python would complain again at its exit."""
    for stream, text in ((sys.stdout, ""), (sys.stderr, message and f"{message}\n")):
        try:
            print(text, end="", file=stream, flush=True)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    raise SystemExit(status) from None


def _spell_out_missing_letters() -> None:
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


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    text = re.sub(r"\x1b\[\d+m(WARN: )?", "", str(message))  # as Gymnasium colours its own
    print(f"warning: {text}", file=sys.stderr)


def _dispatch(arguments: list[str]) -> None:
    name, *rest = arguments or ["--help"]
    if name in ("-h", "--help"):
        print(_overview())
    elif name == "--version":
        from importlib import metadata

        print(f"rollwright {metadata.version('rollwright')}")
    elif name not in _COMMANDS:
        raise SettingError(unknown("command", name, _COMMANDS))
    else:
        from rollwright.cli import flags

        if name == "train":
            _command(name)(*flags.parse_train(rest))
        else:
            flags.parse(name, _command(name), rest)


def _overview() -> str:
    summaries = {name: str(command.__doc__).splitlines()[0] for name, command in commands().items()}
    listing = "\n".join(f"  {name:<12}{summary}" for name, summary in summaries.items())
    return (
        "usage: rollwright COMMAND ...\n\n"
        "Deep reinforcement learning that you extend instead of fork.\n\n"
        f"commands:\n{listing}\n\n"
        "Start with:  rollwright train ppo CartPole-v1\n"
        "For more:    rollwright COMMAND --help"
    )
