"""Any declared setting as a flag of `rollwright train`."""

import textwrap
from collections.abc import Sequence
from typing import Any

from rollwright.errors import SettingError

_OWN = ("--out", "--config", "--preset", "--help")
_NEEDS_CODE = ("extra_loss", "reward_fn")


def split(arguments: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The command's own arguments, and the settings. A value is YAML; a bare flag is true."""
    from rollwright.experiments import yaml_files

    own, settings = [], {}
    queue = list(reversed(arguments))
    while queue:
        word = queue.pop()
        flag, has_value, text = word.partition("=")
        if not word.startswith("--") or flag in _OWN:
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


def describe(algorithm: str, learner: Any = None) -> str:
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
