"""The `rollwright` command."""

import atexit
import gc
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from rollwright.cli import commands, exporting, flags, reports, skills, sweeps
from rollwright.errors import RollwrightError, SettingError, unknown

_COMMANDS: dict[str, Callable[..., None]] = {
    command.__name__: command
    for command in (
        commands.train,
        commands.resume,
        commands.evaluate,
        commands.record,
        commands.robustness,
        sweeps.sweep,
        reports.report,
        exporting.export,
        skills.discover,
        skills.segment,
    )
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake exits with status 2 and one message."""
    if arguments is None:  # the process is ours, and most of its objects are modules that stay
        gc.set_threshold(100_000, 20, 100)
        atexit.register(gc.freeze)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except RollwrightError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except BrokenPipeError:  # as under `| head`; without this, Python complains again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _dispatch(arguments: list[str]) -> None:
    name, *rest = arguments or ["--help"]
    if name in ("-h", "--help"):
        print(_overview())
        return
    if name == "--version":
        from importlib import metadata

        print(f"rollwright {metadata.version('rollwright')}")
        return
    if name not in _COMMANDS:
        raise SettingError(unknown("command", name, _COMMANDS))

    import tyro

    options: dict[str, Any] = {
        "prog": f"rollwright {name}",
        "config": (tyro.conf.FlagCreatePairsOff,),
    }
    if name != "train":
        tyro.cli(_COMMANDS[name], args=rest, **options)
        return
    own, settings = flags.split(rest)
    for flag in (flag for flag in ("seeds", "workers") if flag in settings):
        own.append(f"--{flag}={settings.pop(flag)}")
    try:
        job = tyro.cli(commands.Job, args=own, **options)
    except SystemExit as ending:
        if not ending.code:  # the help was asked for, and tyro does not know the settings
            print(flags.describe(own[0], settings.get("learner")))
        raise
    commands.train(job, settings)


def _overview() -> str:
    summaries = {name: str(command.__doc__).splitlines()[0] for name, command in _COMMANDS.items()}
    listing = "\n".join(f"  {name:<12}{summary}" for name, summary in summaries.items())
    return (
        "usage: rollwright COMMAND ...\n\n"
        "Deep reinforcement learning that you extend instead of fork.\n\n"
        f"commands:\n{listing}\n\n"
        "Start with:  rollwright train ppo CartPole-v1\n"
        "For more:    rollwright COMMAND --help"
    )
