"""Compiled and PettingZoo games for two players as joint environments."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray

from rollwright.envs.compiled import CompiledEnv, Forwarded, Outcome
from rollwright.envs.games import OTHER_REWARD
from rollwright.envs.games.compiled import CompiledGame, name_of, rewards_of, spaces_of
from rollwright.envs.games.opening import joined
from rollwright.envs.games.parallel import mask_of, require_parallel
from rollwright.envs.values import read_scalar
from rollwright.errors import SpaceError
from rollwright.maths.layout import Layout

PLAYER_INFOS = "rollwright.player_infos"


def joint_of(game: Any, env_kwargs: Mapping[str, Any], render_mode: str | None = None) -> Any:
    """A `JointGame` for a compiled game, or else a factory of joint environments."""
    return joined(game, env_kwargs, render_mode, JointGame, JointParallelEnv)


def _paired(game: Any, players: Sequence[Any], role: str, each: Sequence[Any]) -> spaces.Tuple:
    """The spaces of two players, which must be alike."""
    name, advice = name_of(game), "rw.MAPPO takes any players."
    if len(players) != 2:
        listing = ", ".join(map(str, players))
        raise SpaceError(f"{name} has {len(players)} players ({listing}), not two. {advice}")
    if Layout(each[0], role) != Layout(each[1], role):
        raise SpaceError(
            f"One policy plays both sides, but in {name} the {role} space of "
            f"{players[0]} is {each[0]}, and that of {players[1]} is {each[1]}. {advice}"
        )
    return spaces.Tuple(each)


class JointGame(CompiledEnv):
    """A compiled game as a joint environment."""

    max_episode_steps: Any = Forwarded("game")

    def __init__(self, game: CompiledGame) -> None:
        super().__init__()
        self.game = game
        self.metadata = {**self.metadata, **game.metadata}
        self.observation_space, self.action_space = (
            _paired(game, game.players, role, spaces_of(game, role))
            for role in ("observation", "action")
        )

    def initial(self, key: PRNGKeyArray) -> Any:
        return self.game.initial(key)

    def advance(self, state: Any, action: Any, key: PRNGKeyArray) -> Outcome:
        outcome = self.game.advance(state, action, key)
        rewards = rewards_of(self.game, outcome)
        return outcome._replace(reward=rewards[0], info={**outcome.info, OTHER_REWARD: rewards[1]})

    def observe(self, state: Any) -> tuple[Any, ...]:
        return tuple(self.game.observe(state, player) for player in self.game.players)

    def legal_actions(self, state: Any) -> Array | None:
        masks: Any = [self.game.legal_actions(state, player) for player in self.game.players]
        return None if masks[0] is None else jnp.concatenate([jnp.ravel(mask) for mask in masks])

    def draw(self, state: Any) -> Any:
        return self.game.draw(state)


class JointParallelEnv(gymnasium.Env[Any, Any]):
    """The game is over once it is over for either player."""

    def __init__(self, game: Any) -> None:
        require_parallel(game, "a two-player game")
        self.game, self.players = game, list(game.possible_agents)
        self.metadata = dict(getattr(game, "metadata", {}))
        self.observation_space, self.action_space = (
            _paired(game, self.players, role, list(map(space_of, self.players)))
            for role, space_of in (
                ("observation", game.observation_space),
                ("action", game.action_space),
            )
        )
        self._actions = Layout(game.action_space(self.players[0]), "action")

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self._seen(*self.game.reset(seed=seed, options=options))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observations, rewards, terminations, truncations, infos = self.game.step(
            dict(zip(self.players, action, strict=True))
        )
        observation, info = self._seen(observations, infos)
        ours, info[OTHER_REWARD] = (
            read_scalar(f"the reward of {player}", rewards.get(player, 0.0))
            for player in self.players
        )
        return observation, ours, any(terminations.values()), any(truncations.values()), info

    def _seen(self, observations: Any, infos: Any) -> tuple[Any, dict[str, Any]]:
        for player in self.players:
            if player not in observations:
                raise SpaceError(f"{player} got no observation")
        views = tuple(observations[player] for player in self.players)
        own = tuple(infos.get(player, {}) for player in self.players)
        info: dict[str, Any] = {PLAYER_INFOS: own}
        masks = [mask_of(self._actions, *each) for each in zip(views, own, strict=True)]
        if any(mask is not None for mask in masks):
            every = np.ones(sum(self._actions.options), bool)
            info["action_mask"] = np.concatenate([every if m is None else m for m in masks])
        return views, info

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()
