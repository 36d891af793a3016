"""What is read from any of PettingZoo's parallel games."""

from collections.abc import Mapping
from typing import Any

from rollwright.envs.games.compiled import name_of
from rollwright.envs.values import Array, read_mask
from rollwright.errors import SpaceError
from rollwright.maths.layout import Layout


def is_pettingzoo(env: Any) -> bool:
    """Whether this has PettingZoo's interface, parallel or not."""
    return hasattr(env, "possible_agents") and not isinstance(env, type)


def require_parallel(game: Any, wanted: str) -> None:
    """Refuse anything else, where the game that is `wanted` is, say, "a two-player game"."""
    if not is_pettingzoo(game):
        raise SpaceError(
            f"{name_of(game)} is not {wanted}. Pass a PettingZoo parallel environment, or a "
            "rw.envs.CompiledGame."
        )
    if hasattr(game, "agent_iter"):
        raise SpaceError(turn_based(name_of(game), "game"))


def turn_based(name: str, game: str) -> str:
    """What to do about such a game, which the code `game` makes."""
    return (
        f"{name} has PettingZoo's turn-based interface. Use its parallel_env if it has one, or "
        f"pass a function that returns pettingzoo.utils.turn_based_aec_to_parallel({game})."
    )


def mask_of(actions: Layout, view: Any, info: Mapping[str, Any]) -> Array | None:
    """A player's, from its observation or its info.

    One whose turn it is not has no legal action, and whatever it does is ignored.
    """
    holder = view if isinstance(view, Mapping) and "action_mask" in view else info
    if (given := holder.get("action_mask")) is None:
        return None
    mask = read_mask(actions, given)
    return mask if mask.any() else ~mask
