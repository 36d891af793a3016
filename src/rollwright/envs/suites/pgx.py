"""pgx's board games as compiled games, and those for one player as compiled environments."""

from typing import Any

import jax.numpy as jnp
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray

from rollwright.envs.compiled import CompiledEnv, Outcome
from rollwright.envs.games.compiled import CompiledGame
from rollwright.envs.suites.common import Importer, boxes_like, raw, shapes_from


def _spaces(env: Any) -> tuple[spaces.Space[Any], spaces.Space[Any]]:
    state = shapes_from(lambda key: env.init(raw(key)))
    return boxes_like(state.observation), spaces.Discrete(state.legal_action_mask.size)


class PgxGame(CompiledGame):
    """Players take turns. Whoever waits has one legal action, which is ignored.

    The state is pgx's own, without the observation of the player to move.
    """

    def __init__(self, env: Any) -> None:
        self.env, self.players = env, tuple(range(env.num_players))
        self.metadata = {"name": env.id}
        self.observation_space, self.action_space = _spaces(env)

    def initial(self, key: PRNGKeyArray) -> Any:
        return self.env.init(raw(key)).replace(observation=None)

    def advance(self, state: Any, actions: tuple[Any, ...], key: PRNGKeyArray) -> Outcome:
        state = self.env.step(state, jnp.stack(actions)[state.current_player], raw(key))
        state = state.replace(observation=None)
        return Outcome(state, state.rewards, state.terminated, state.truncated)

    def observe(self, state: Any, player: int) -> Any:
        return self.env._observe(state, jnp.int32(player))  # `observe` warns of a player's id

    def legal_actions(self, state: Any, player: int) -> Array:
        mask = state.legal_action_mask
        return jnp.where(state.current_player == player, mask, jnp.arange(mask.size) == 0)


class PgxEnv(CompiledEnv):
    """The state is pgx's own."""

    def __init__(self, env: Any) -> None:
        super().__init__()
        self.env = env
        self.observation_space, self.action_space = _spaces(env)

    def initial(self, key: PRNGKeyArray) -> Any:
        return self.env.init(raw(key))

    def advance(self, state: Any, action: Any, key: PRNGKeyArray) -> Outcome:
        state = self.env.step(state, action, raw(key))
        return Outcome(state, state.rewards[0], state.terminated, state.truncated)

    def observe(self, state: Any) -> Any:
        return state.observation

    def legal_actions(self, state: Any) -> Array:
        return state.legal_action_mask


def adapt(env: Any) -> PgxEnv | PgxGame:
    return PgxEnv(env) if env.num_players == 1 else PgxGame(env)


def load(importer: Importer) -> None:
    importer("pgx")


def names() -> list[str]:
    import pgx

    return list(pgx.available_envs())


def make(name: str, **env_kwargs: Any) -> PgxEnv | PgxGame:
    import pgx

    return adapt(pgx.make(name, **env_kwargs))
