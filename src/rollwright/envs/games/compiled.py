"""Two-player games written as pure JAX functions."""

import abc
from typing import Any

import jax.numpy as jnp
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray

from rollwright.envs.compiled import CompiledEnv, Forwarded, Outcome
from rollwright.envs.games import OTHER_REWARD
from rollwright.envs.rules import Rules
from rollwright.errors import EnvError, SpaceError


class CompiledGame(Rules, abc.ABC):
    """A `CompiledEnv` for players 0 and 1, who act at once. The spaces are those of each player.

    If you write `scripted(observation)`, in JAX, it is the opponent in evaluations.
    """

    metadata: dict[str, Any] = {"render_fps": 30}  # noqa: RUF012 - as in Gymnasium
    observation_space: spaces.Space[Any]
    """Of one player."""
    action_space: spaces.Space[Any]
    """Of one player."""
    max_episode_steps: int | None = None
    """Games are truncated after this many steps."""

    @abc.abstractmethod
    def initial(self, key: PRNGKeyArray) -> Any:
        """The state at the start of a game."""

    @abc.abstractmethod
    def advance(self, state: Any, actions: tuple[Any, Any], key: PRNGKeyArray) -> Outcome:
        """Take one step from `state`. The `actions` and the outcome's reward are pairs."""

    @abc.abstractmethod
    def observe(self, state: Any, player: int) -> Any:
        """What `player`, 0 or 1, sees of `state`."""

    def legal_actions(self, state: Any, player: int) -> Array | None:
        """This player's action mask, or None if all actions are always legal."""
        return None

    def draw(self, state: Any) -> Any:
        """An RGB picture of a state, which arrives as NumPy arrays. This is not compiled."""
        raise EnvError(f"{type(self).__name__} cannot be rendered: it has no draw method")


class JointGame(CompiledEnv):
    """A compiled game as a joint environment."""

    max_episode_steps: Any = Forwarded("game")

    def __init__(self, game: CompiledGame) -> None:
        super().__init__()
        self.game = game
        self.metadata = {**self.metadata, **game.metadata}
        self.observation_space = spaces.Tuple([game.observation_space] * 2)
        self.action_space = spaces.Tuple([game.action_space] * 2)

    def initial(self, key: PRNGKeyArray) -> Any:
        return self.game.initial(key)

    def advance(self, state: Any, action: Any, key: PRNGKeyArray) -> Outcome:
        outcome = self.game.advance(state, action, key)
        rewards = jnp.asarray(outcome.reward, jnp.float32)
        if rewards.shape != (2,):
            raise SpaceError(
                f"{type(self.game).__name__} must give a reward to each of its two players, "
                f"but the reward has shape {rewards.shape}"
            )
        return outcome._replace(reward=rewards[0], info={**outcome.info, OTHER_REWARD: rewards[1]})

    def observe(self, state: Any) -> tuple[Any, Any]:
        return self.game.observe(state, 0), self.game.observe(state, 1)

    def legal_actions(self, state: Any) -> Array | None:
        masks: Any = [self.game.legal_actions(state, player) for player in (0, 1)]
        return None if masks[0] is None else jnp.concatenate([jnp.ravel(mask) for mask in masks])

    def draw(self, state: Any) -> Any:
        return self.game.draw(state)
