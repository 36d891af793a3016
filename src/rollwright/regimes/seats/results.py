"""What a seat reports at the end of a game."""

from typing import Any

from rollwright.envs.host.base import LOGGED

SLOT = "opponent_slot"


def result_info(own: Any, other: Any) -> dict[str, Any]:
    """From both players' returns. Where they sum to zero, the score difference is one's own."""
    lead = (own - other) / 2
    results = {"win": lead > 0, "draw": lead == 0, "loss": lead < 0, "score_difference": lead}
    return {LOGGED + name: value for name, value in results.items()}
