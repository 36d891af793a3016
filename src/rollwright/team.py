"""A team of players as one observation space, and how they are grouped to learn."""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from rollwright.errors import SpaceError

STATUS, GLOBAL_STATE = "team_status", "global_state"
"""The keys of a team's observation besides those of its players."""
OWN, PLAYER, CENTRAL = "observation", "player", "central_state"
"""The keys of what a player's networks read."""
PRESENT = "player_is_present"
"""In the extras of players' steps: False for a row that only stands in for one."""


class Team(NamedTuple):
    """Who plays, and what each is shown."""

    players: tuple[str, ...]
    groups: tuple[tuple[str, tuple[str, ...]], ...]
    """Each name, with the players that share a set of weights."""
    central_critic: bool
    player_ids: bool

    def places(self, members: Sequence[str]) -> list[int]:
        """Those of some players among all."""
        return [self.players.index(player) for player in members]


class TeamSpace(spaces.Dict):
    """Each player's observation, any global state, and the players' status after the last step."""

    def __init__(self, parts: Sequence[tuple[str, Space[Any]]], team: Team) -> None:
        super().__init__(list(parts))
        self.team = team

    @classmethod
    def of(
        cls, team: Team, views: Sequence[Space[Any]], global_state: Space[Any] | None
    ) -> "TeamSpace":
        """For players with these observation spaces."""
        count = (len(team.players),)
        status: list[tuple[str, Space[Any]]] = [
            ("absent", spaces.Box(0, 1, count, np.float32)),
            ("terminated", spaces.Box(0, 1, count, np.float32)),
            ("rewards", spaces.Box(-np.inf, np.inf, count, np.float32)),
        ]
        parts = [*zip(team.players, views, strict=True), (STATUS, spaces.Dict(status))]
        return cls(parts if global_state is None else [*parts, (GLOBAL_STATE, global_state)], team)

    def of_group(self, members: Sequence[str]) -> spaces.Dict:
        """What the networks of these players read."""
        parts: list[tuple[str, Space[Any]]] = [(OWN, self[members[0]])]
        if self.team.player_ids:
            parts.append((PLAYER, spaces.Discrete(len(members))))
        if self.team.central_critic:
            views = spaces.Tuple([self[player] for player in self.team.players])
            parts.append((CENTRAL, self.spaces.get(GLOBAL_STATE, views)))
        return spaces.Dict(parts)


def team_of(space: Any) -> Team | None:
    """The team that has this observation space, if one does."""
    return space.team if isinstance(space, TeamSpace) else None


def grouped(
    game: str, kinds: Mapping[str, Any], asked: str | Mapping[str, Sequence[Any]]
) -> tuple[tuple[str, tuple[str, ...]], ...]:
    """The groups that were `asked` for. Players are of equal `kinds` if their spaces are."""
    if asked == "players":
        return tuple((player, (player,)) for player in kinds)
    if isinstance(asked, str):
        alike = collections.defaultdict(list)
        for player, kind in kinds.items():
            alike[kind].append(player)
        stems = [_stem(members) for members in alike.values()]
        return tuple(
            (stem if stems.count(stem) == 1 else members[0], tuple(members))
            for stem, members in zip(stems, alike.values(), strict=True)
        )
    groups = tuple((name, tuple(map(str, members))) for name, members in asked.items())
    named = collections.Counter(player for _, members in groups for player in members)
    for player in (*named, *kinds):
        if player not in kinds:
            raise SpaceError(f"groups names {player!r}, but {game} has: {', '.join(kinds)}.")
        if named[player] != 1:
            raise SpaceError(f"{player} must be in one of the groups, but is in {named[player]}.")
    for name, (first, *others) in groups:
        if odd := [player for player in others if kinds[player] != kinds[first]]:
            raise SpaceError(
                f"The group {name!r} shares its weights, but in {game} the spaces of {first} and "
                f"{odd[0]} differ. Put them in different groups."
            )
    return groups


def _stem(members: Sequence[str]) -> str:
    """What these players are called without their numbers, or else "players"."""
    stems = {re.sub(r"[-_ ]?\d+$", "", player) for player in members}
    return (stems.pop() if len(stems) == 1 else "") or "players"
