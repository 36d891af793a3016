"""From what a user passes as `opponent` to a policy that a seat takes."""

from pathlib import Path
from typing import Any

from rollwright.envs.games.compiled import JointGame
from rollwright.errors import SettingError, unknown
from rollwright.regimes.seats.seating import as_other
from rollwright.settings.declaration import Missing

OWN_COPIES = ("champion", "latest", "archive")
"""The opponents that are copies of the learner. All others are fixed."""
NAMES = (*OWN_COPIES, "random", "scripted")
"""Any other text is a checkpoint's path."""


def script_of(joint: Any) -> Any:
    """The game's own scripted player, if it has one."""
    return getattr(joint.game, "scripted", None) if isinstance(joint, JointGame) else None


def fixed(opponent: Any, joint: Any) -> Any:
    """An agent, a function, a checkpoint, "random" or "scripted"."""
    if isinstance(opponent, Missing):
        return "random"  # until it is passed again, training is refused
    if not isinstance(opponent, str | Path) or opponent == "random":
        return as_other(opponent)
    if opponent == "scripted":
        if (script := script_of(joint)) is None:
            raise SettingError("This game has no scripted opponent.")
        return script
    if not any(Path(f"{opponent}{suffix}").is_file() for suffix in ("", ".zip")):
        raise SettingError(f"{unknown('opponent', opponent, NAMES)} No checkpoint has that name.")
    from rollwright.regimes.catalog import load  # noqa: PLC0415 - the catalog imports this file

    return as_other(load(opponent, with_replay=False))
