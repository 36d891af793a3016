"""A PettingZoo parallel environment as a joint environment. PettingZoo itself is not imported."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rollwright.envs.games import OTHER_REWARD
from rollwright.envs.values import read_mask, read_scalar
from rollwright.errors import SpaceError
from rollwright.maths.layout import Layout

PLAYER_INFOS = "rollwright.player_infos"


def is_pettingzoo(env: Any) -> bool:
    """Whether this has PettingZoo's interface, parallel or not."""
    return hasattr(env, "possible_agents") and not isinstance(env, type)


class JointParallelEnv(gymnasium.Env[Any, Any]):
    """The game is over once it is over for either player."""

    def __init__(self, game: Any) -> None:
        name = getattr(game, "metadata", {}).get("name") or type(game).__name__
        if not is_pettingzoo(game):
            raise SpaceError(
                f"{name} is not a two-player game. Pass a PettingZoo parallel environment, or a "
                "rw.envs.CompiledGame."
            )
        if hasattr(game, "agent_iter"):
            raise SpaceError(
                f"{name} has PettingZoo's turn-based interface. Use its parallel_env, or "
                "pettingzoo.utils.turn_based_aec_to_parallel."
            )
        self.game, self.players = game, list(game.possible_agents)
        if len(self.players) != 2:
            listing = ", ".join(map(str, self.players))
            raise SpaceError(f"{name} has {len(self.players)} players ({listing}), not two.")
        self.metadata = dict(getattr(game, "metadata", {}))
        self.observation_space = self._shared(name, "observation", game.observation_space)
        self.action_space = self._shared(name, "action", game.action_space)
        self._actions = Layout(game.action_space(self.players[0]), "action")

    def _shared(self, name: str, role: str, space_of: Any) -> spaces.Space[Any]:
        first, second = pair = [space_of(player) for player in self.players]
        if Layout(first, role) != Layout(second, role):
            raise SpaceError(
                f"One policy plays both sides, but in {name} the {role} space of "
                f"{self.players[0]} is {first}, and that of {self.players[1]} is {second}."
            )
        return spaces.Tuple(pair)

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
        for player in (player for player in self.players if player not in observations):
            raise SpaceError(f"{player} got no observation")
        views = tuple(observations[player] for player in self.players)
        own = tuple(infos.get(player, {}) for player in self.players)
        info: dict[str, Any] = {PLAYER_INFOS: own}
        masks = list(map(self._mask, views, own))
        if any(mask is not None for mask in masks):
            everything = np.ones(sum(self._actions.options), bool)
            # A player whose turn it is not has no legal action, and whatever it does is ignored.
            info["action_mask"] = np.concatenate(
                [mask if mask is not None and mask.any() else everything for mask in masks]
            )
        return views, info

    def _mask(self, view: Any, info: Mapping[str, Any]) -> Any:
        holder = view if isinstance(view, Mapping) and "action_mask" in view else info
        mask = holder.get("action_mask")
        return None if mask is None else read_mask(self._actions, mask)

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()
