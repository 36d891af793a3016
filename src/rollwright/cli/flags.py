"""Reading a command's arguments. For `rollwright train`, any declared setting is a flag."""

import dataclasses
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from rollwright.cli.training import Job
from rollwright.errors import SettingError

_OWN: dict[str, Callable[[str], Any]] = {
    "--out": Path,
    "--config": Path,
    "--preset": str,
    "--seeds": int,
    "--workers": int,
}
_NEEDS_CODE = ("extra_loss", "reward_fn")


def parse(name: str, command: Callable[..., Any], arguments: Sequence[str]) -> Any:
    """Call a command with the arguments that its signature declares."""
    import tyro

    options = (tyro.conf.FlagCreatePairsOff,)
    return tyro.cli(command, prog=f"rollwright {name}", args=arguments, config=options)


def parse_train(arguments: Sequence[str]) -> tuple[Job, dict[str, Any]]:
    """The job, and the settings."""
    own, settings = _split(arguments)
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
        given = {name[2:]: _OWN[name](value) for name, value in zip(names, values, strict=True)}
    except (KeyError, ValueError):
        return None
    return Job(words[0], words[1], **given)


def _split(arguments: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The command's own arguments, and the settings. A value is YAML; a bare flag is true."""
    from rollwright.storage import yaml_files

    own: list[str] = []
    settings: dict[str, Any] = {}
    queue = list(reversed(arguments))
    while queue:
        word = queue.pop()
        flag, has_value, text = word.partition("=")
        if flag in _OWN and any(each.partition("=")[0] == flag for each in own):
            raise SettingError(f"{flag} is given twice.")
        if not word.startswith("--") or flag in (*_OWN, "--help"):
            own.append(word)
            continue
        name = flag[2:].replace("-", "_")
        words = [text] if has_value else []
        if not has_value and _takes(name, queue):
            words.append(queue.pop())
        while name in ("record_info", "log_info", "tasks") and words and _takes(name, queue):
            words.append(queue.pop())
        values = [yaml_files.parse(each, flag) for each in words]
        if not values:
            name, values = name.removeprefix("no_"), [not name.startswith("no_")]
        if name in settings:
            raise SettingError(f"{flag} is given twice.")
        settings[name] = values[0] if len(values) == 1 else values
    return own, settings


def _takes(name: str, queue: list[str]) -> bool:
    return bool(queue) and not queue[-1].startswith("--") and not name.startswith("no_")


def _describe(algorithm: str, learner: Any = None) -> str:
    """The settings of this algorithm, or of PPO if it is none."""
    from rollwright.experiments.config import groups
    from rollwright.settings.algorithms import ALGORITHMS, canonical
    from rollwright.settings.regimes import REGIMES

    algorithm = canonical(algorithm) if canonical(algorithm) in (*ALGORITHMS, *REGIMES) else "ppo"
    lines = [
        f"Settings for {algorithm}, with the defaults where no preset applies. Values are YAML."
    ]
    for group in groups(algorithm, learner):
        lines += ["", str(group.__doc__).splitlines()[0]]
        summaries = group.summaries()
        for name, default in {
            **group.defaults(),
            **({"seed": 0} if "seed" in summaries else {}),
        }.items():
            if name not in _NEEDS_CODE:
                text = summaries[name] + ("" if default in (None, ()) else f" ({default})")
                flag = f"  --{name.replace('_', '-'):<24}"
                lines += textwrap.wrap(
                    text, 100, initial_indent=flag, subsequent_indent=" " * len(flag)
                )
    return "\n".join(lines)
