"""The `rollwright` command: reading its arguments, and ending with one message."""

import atexit
import codecs
import dataclasses
import errno
import gc
import importlib
import io
import os
import re
import sys
import textwrap
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn

from rollwright.cli import zoo_flags
from rollwright.cli.training import Job
from rollwright.compilation.interpreter import on_roomy_stack
from rollwright.errors import RollwrightError, SettingError

_COMMANDS = {
    "train": "training",
    "resume": "training",
    "evaluate": "playing",
    "record": "playing",
    "play": "keyboard",
    "robustness": "playing",
    "sweep": "training",
    "report": "playing",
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
            on_roomy_stack(_dispatch, list(sys.argv[1:] if arguments is None else arguments))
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
        raise SettingError(zoo_flags.unknown_command(name, _COMMANDS))
    elif name == "train":
        _command(name)(*parse_train(rest))
    else:
        zoo_flags.refuse_for(name, command := _command(name), rest)
        parse(name, command, rest)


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


# Arguments. For `rollwright train`, any declared setting is a flag.

_OWN: dict[str, Callable[[str], Any]] = {
    "--out": Path,
    "--config": Path,
    "--preset": str,
    "--seeds": int,
    "--workers": int,
    "--log-folder": Path,
}
_LISTS: tuple[str, ...] = (
    "record_info",
    "log_info",
    "tasks",
    "callback",
    "env_wrapper",
    "vec_env_wrapper",
)
_LISTS += ("gym_packages", "hyperparams", "wandb_tags")
"""Their flags take several values, and may be repeated."""


def parse(name: str, command: Callable[..., Any], arguments: Sequence[str]) -> Any:
    """Call a command with the arguments that its signature declares."""
    import tyro

    options = (tyro.conf.FlagCreatePairsOff,)
    return tyro.cli(command, prog=f"rollwright {name}", args=arguments, config=options)


def parse_train(arguments: Sequence[str]) -> tuple[Job, dict[str, Any]]:
    """The job, and the settings."""
    own, settings = _split(zoo_flags.respelt(arguments))
    if (job := _plain_job(own)) is not None:
        return job, settings

    import tyro

    @dataclasses.dataclass(frozen=True)
    class Typed(Job):
        __doc__ = Job.__doc__
        algorithm: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="ALGORITHM")]
        env: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="ENV")]

    try:
        return parse("train", Typed, own), settings
    except SystemExit as ending:
        if not ending.code:  # the help was asked for, and tyro does not know the settings
            print(_describe(own[0], settings.get("learner")))
        raise


def _plain_job(words: list[str]) -> Job | None:
    """`ALGORITHM ENV --flag value ...` without tyro, whose import would slow a small run."""
    names, values = words[2::2], words[3::2]
    if len(words) < 2 or any(word.startswith("-") for word in words[:2] + values):
        return None
    try:
        given = {
            name[2:].replace("-", "_"): _OWN[name](value)
            for name, value in zip(names, values, strict=True)
        }
    except (KeyError, ValueError):
        return None
    return Job(words[0], words[1], **given)


def _split(arguments: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The command's own arguments, and the settings. A value is YAML; a bare flag is true."""
    own: list[str] = []
    settings: dict[str, Any] = {}
    queue = list(reversed(arguments))
    while queue:
        word = queue.pop()
        flag, has_value, text = word.partition("=")
        if flag in _OWN and any(each.partition("=")[0] == flag for each in own):
            raise SettingError(f"{flag} is given twice.")
        if not word.startswith("--") or flag in (*_OWN, "--help", "--trust"):
            own.append(word)
            continue
        name = "start_from" if flag == "--from" else flag[2:].replace("-", "_")
        words = [text] if has_value else []
        # Before the algorithm and the environment, what follows --no-normalize is one of those.
        if not has_value and _is_value(queue) and (own[1:] or not name.startswith("no_")):
            words.append(queue.pop())
        while words and _is_value(queue) and (name in _LISTS or zoo_flags.is_pair(name, queue[-1])):
            words.append(queue.pop())
        values = _values(name, flag, words)
        if not values:
            name, values = name.removeprefix("no_"), [not name.startswith("no_")]
        if name in _LISTS and name in settings:
            before = settings[name]
            values = [*(before if isinstance(before, list) else [before]), *values]
        elif name in settings:
            raise SettingError(f"{flag} is given twice.")
        settings[name] = values[0] if len(values) == 1 else values
    return own, settings


def _values(name: str, flag: str, words: list[str]) -> list[Any]:
    from rollwright.storage import yaml_files

    if name in ("start_from", "trained_agent", "hyperparams"):
        return words
    if words and all(zoo_flags.is_pair(name, word) for word in words):
        return [zoo_flags.pairs(flag, words)]
    return [
        zoo_flags.python_value(flag, word)
        if word.startswith("dict(")
        else yaml_files.parse(word, flag)
        for word in words
    ]


def _is_value(queue: list[str]) -> bool:
    return bool(queue) and not queue[-1].startswith("--")


def _describe(algorithm: str, learner: Any = None) -> str:
    """The settings of this algorithm, or of PPO if it is none."""
    from rollwright import registry
    from rollwright.experiments.config import groups

    if ":" not in algorithm:
        known = registry.canonical(algorithm) in registry.names()
        algorithm = registry.canonical(algorithm) if known else "ppo"
    introduction = (
        f"Algorithms: {', '.join(registry.algorithms())}.",
        f"Regimes: {', '.join(registry.regimes())}.",
        "RL Zoo's flags work too, such as --algo, --env, --conf-file, -n and --hyperparams.",
        f"Settings for {algorithm}, with the defaults where no preset applies. Values are YAML.",
        "Name a function or class of your own as module:object, or with arguments, as in "
        '"{name: module:Class, scale: 2}".',
    )
    lines = [line for text in introduction for line in textwrap.wrap(text, 100)]
    for group in groups(algorithm, learner):
        title = str(group.__doc__).strip().partition("\n")[0]
        lines += ["", f"{group.__name__}:" if title in ("", "**Settings**") else title]
        summaries, defaults = group.summaries(), group.defaults()
        for name, default in (defaults | ({"seed": 0} if "seed" in defaults else {})).items():
            shown = (
                "required"
                if default is dataclasses.MISSING
                else getattr(default, "__name__", default)
            )
            is_unset = default is None or (isinstance(default, tuple) and not default)
            text = summaries[name] + ("" if is_unset else f" ({shown})")
            flag = f"  --{name.replace('_', '-'):<23} "
            wrapped = textwrap.wrap(
                text.strip(), 100, initial_indent=flag, subsequent_indent=" " * 28
            )
            lines += wrapped or [flag.rstrip()]
    return "\n".join(lines)
