"""Games for several players, written as pure JAX functions."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from gymnasium import Space
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from rollwright.envs.compiled import Outcome
from rollwright.envs.traceable import Traceable
from rollwright.errors import EnvError, SpaceError


class CompiledGame(Traceable, abc.ABC):
    """A `CompiledEnv` for several `players`, who act at once.

    If you write `scripted(observation)`, in JAX, it is the opponent in self-play's evaluations.
    """

    metadata: dict[str, Any] = {"render_fps": 30}  # noqa: RUF012 - as in Gymnasium
    players: Sequence[Any] = (0, 1)
    """Their names or numbers. Actions and rewards are in this order."""
    observation_space: Any
    """Of each player; or a dictionary of spaces by player."""
    action_space: Any
    """Of each player; or a dictionary of spaces by player."""
    max_episode_steps: int | None = None
    """Games are truncated after this many steps."""

    @abc.abstractmethod
    def initial(self, key: PRNGKeyArray) -> Any:
        """The state at the start of a game."""

    @abc.abstractmethod
    def advance(self, state: Any, actions: tuple[Any, ...], key: PRNGKeyArray) -> Outcome:
        """Take one step from `state`. Each player has one of the `actions`, and one reward."""

    @abc.abstractmethod
    def observe(self, state: Any, player: Any) -> Any:
        """What one of the `players` sees of `state`."""

    def legal_actions(self, state: Any, player: Any) -> Array | None:
        """This player's action mask, or None if all actions are always legal."""
        return None

    def is_present(self, state: Any, player: Any) -> ArrayLike:
        """For MAPPO: whether this player has joined, and is alive. If not, it learns nothing."""
        return True

    def global_state(self, state: Any) -> Any:
        """For MAPPO: an array for central critics to read, or None for all the observations."""
        return None

    def draw(self, state: Any) -> Any:
        """An RGB picture of a state, which arrives as NumPy arrays. This is not compiled."""
        raise EnvError(f"{name_of(self)} cannot be rendered: it has no draw method")


def name_of(game: Any) -> str:
    """What errors call a game of any kind."""
    return getattr(game, "metadata", {}).get("name") or type(game).__name__


def spaces_of(game: CompiledGame, role: str) -> list[Space[Any]]:
    """Each player's "observation" or "action" space."""
    declared = getattr(game, f"{role}_space")
    if isinstance(declared, Space) or not isinstance(declared, Mapping):
        return [declared] * len(game.players)
    for player in game.players:
        if player not in declared:
            raise SpaceError(f"{name_of(game)} has no {role} space for {player!r}.")
    return [declared[player] for player in game.players]


def rewards_of(game: CompiledGame, outcome: Outcome) -> Array:
    """One for each player."""
    count = len(game.players)
    rewards = jnp.asarray(outcome.reward, jnp.float32)
    if rewards.shape != (count,):
        raise SpaceError(
            f"{name_of(game)} must give a reward to each of its {'two' if count == 2 else count} "
            f"players, but the reward has shape {rewards.shape}"
        )
    return rewards
