"""Compiled and PettingZoo games as team environments: the reward is the sum of the players'."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space, spaces
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from rollwright.envs.base import LOGGED
from rollwright.envs.compiled import CompiledEnv, Forwarded, Outcome
from rollwright.envs.games.compiled import CompiledGame, name_of, rewards_of, spaces_of
from rollwright.envs.games.parallel import mask_of, require_parallel
from rollwright.envs.suites.common import boxes_like, shapes_from
from rollwright.envs.values import read_scalar
from rollwright.envs.vmap import as_seen
from rollwright.errors import EnvError, SpaceError
from rollwright.maths.layout import Layout, Spaces
from rollwright.maths.trees import where
from rollwright.settings.regimes import MAPPOSettings
from rollwright.team import GLOBAL_STATE, STATUS, Team, TeamSpace, grouped


def _team_spaces(
    game: Any, each: Mapping[Any, Spaces], global_state: Space[Any] | None, settings: MAPPOSettings
) -> tuple[TeamSpace, spaces.Dict]:
    name, kinds = name_of(game), {str(player): pair for player, pair in each.items()}
    if not kinds or len(kinds) < len(each) or kinds.keys() & {STATUS, GLOBAL_STATE}:
        raise SpaceError(
            f"{name} needs players with names of their own, other than {STATUS} and "
            f"{GLOBAL_STATE}, but has {list(each)}."
        )
    groups = grouped(name, kinds, settings.groups)
    team = Team(tuple(kinds), groups, settings.central_critic, settings.player_ids)
    views = [pair.observation.space for pair in kinds.values()]
    actions = spaces.Dict([(player, pair.action.space) for player, pair in kinds.items()])
    return TeamSpace.of(team, views, global_state), actions


def _returns_by_group(team: Team, returns: Any) -> dict[str, Any]:
    """As an info, whose entries are logged when the episode ends."""
    return {
        f"{LOGGED}return_{name}": returns[np.array(team.places(members))].sum()
        for name, members in team.groups
    }


def _stand_in(layout: Layout) -> Any:
    return layout.join(leaf.stand_in(()) for leaf in layout.leaves)


class _Play(NamedTuple):
    game: Any
    rewards: Float[Array, " players"]
    """Of the last step."""
    has_left: Bool[Array, " players"]
    """In the last step."""
    returns: Float[Array, " players"]


class TeamGame(CompiledEnv):
    """A compiled game. For a player that ceases to be present, the episode has terminated."""

    max_episode_steps: Any = Forwarded("game")

    def __init__(self, game: CompiledGame, settings: MAPPOSettings) -> None:
        super().__init__()
        self.game = game
        self.metadata = {**self.metadata, **game.metadata}
        shapes = None
        if settings.central_critic and type(game).global_state is not CompiledGame.global_state:
            shapes = shapes_from(lambda key: game.global_state(game.initial(key)))
        self.observation_space, self.action_space = _team_spaces(
            game, self._spaces(), None if shapes is None else boxes_like(shapes), settings
        )
        self.team = self.observation_space.team

    def _spaces(self) -> dict[Any, Spaces]:
        pairs = map(Spaces.of, spaces_of(self.game, "observation"), spaces_of(self.game, "action"))
        return dict(zip(self.game.players, pairs, strict=True))

    def _present(self, state: Any) -> Bool[Array, " players"]:
        return jnp.array([self.game.is_present(state, each) for each in self.game.players], bool)

    def initial(self, key: PRNGKeyArray) -> _Play:
        none = jnp.zeros(len(self.game.players), jnp.float32)
        return _Play(self.game.initial(key), none, none > 0, none)

    def advance(self, state: _Play, action: Any, key: PRNGKeyArray) -> Outcome:
        actions = tuple(action[player] for player in self.team.players)
        outcome, acted = self.game.advance(state.game, actions, key), self._present(state.game)
        rewards = jnp.where(acted, rewards_of(self.game, outcome), 0.0)
        has_left = acted & ~self._present(outcome.state)
        state = _Play(outcome.state, rewards, has_left, state.returns + rewards)
        info = {**outcome.info, **_returns_by_group(self.team, state.returns)}
        return outcome._replace(state=state, reward=rewards.sum(), info=info)

    def observe(self, state: _Play) -> dict[str, Any]:
        present = self._present(state.game)
        status = {"absent": ~present, "terminated": state.has_left, "rewards": state.rewards}
        seen: dict[str, Any] = {STATUS: status}
        for place, (player, (layout, _)) in enumerate(self._spaces().items()):
            view = as_seen(layout, self.game.observe(state.game, player))
            seen[str(player)] = where((present | state.has_left)[place], view, _stand_in(layout))
        return seen | {GLOBAL_STATE: self.game.global_state(state.game)}

    def legal_actions(self, state: _Play) -> Array | None:
        masks = [self.game.legal_actions(state.game, player) for player in self.game.players]
        if all(mask is None for mask in masks):
            return None
        parts = zip(masks, self._present(state.game), self._spaces().values(), strict=True)
        return jnp.concatenate(
            [
                jnp.ones(sum(pair.action.options), bool)
                if mask is None
                else jnp.ravel(mask).astype(bool) | ~present
                for mask, present, pair in parts
            ]
        )

    def draw(self, state: _Play) -> Any:
        return self.game.draw(state.game)


class TeamParallelEnv(gymnasium.Env[Any, Any]):
    """A PettingZoo game, which is over once it has no players left."""

    def __init__(self, game: Any, settings: MAPPOSettings, recorded: Sequence[str] = ()) -> None:
        require_parallel(game, "a game for several players")
        self.game, self.metadata = game, dict(getattr(game, "metadata", {}))
        self._spaces = {
            player: Spaces.of(game.observation_space(player), game.action_space(player))
            for player in game.possible_agents
        }
        global_state = _state_space(game) if settings.central_critic else None
        self.observation_space, self.action_space = _team_spaces(
            game, self._spaces, global_state, settings
        )
        self._team, self._has_state = self.observation_space.team, global_state is not None
        self._present: Sequence[Any] = ()
        self._returns = np.zeros(len(self._spaces))
        self._is_masked, self._recorded = False, recorded

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observations, infos = self.game.reset(seed=seed, options=options)
        self._present, self._returns = list(self.game.agents), np.zeros(len(self._spaces))
        return self._seen(observations, infos, self._returns, ())

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        acted = self._present
        observations, given, *ends, infos = self.game.step({p: action[str(p)] for p in acted})
        terminated, truncated = ({p for p in acted if flags.get(p)} for flags in ends)
        self._present = [p for p in self.game.agents if p not in terminated | truncated]
        cut = truncated - terminated
        for player in cut - observations.keys():
            raise EnvError(f"{player} was truncated, but got no last observation")
        rewards = np.array(
            [
                read_scalar(f"the reward of {p}", given.get(p, 0.0)) if p in acted else 0.0
                for p in self._spaces
            ]
        )
        self._returns = self._returns + rewards
        seen, info = self._seen(observations, infos, rewards, {*acted} - {*self._present} - cut)
        info |= _returns_by_group(self._team, self._returns)
        is_over = not self._present
        return seen, rewards.sum(), is_over and not cut, is_over and bool(cut), info

    def _seen(
        self, observations: Any, infos: Any, rewards: Any, terminated: Any
    ) -> tuple[Any, dict[str, Any]]:
        for player in self._present:
            if player not in self._spaces:
                raise SpaceError(f"{player} has joined, but is not among the possible_agents")
            if player not in observations:
                raise SpaceError(f"{player} got no observation")
        seen: dict[str, Any] = {
            str(player): observations[player] if player in observations else _stand_in(layout)
            for player, (layout, _) in self._spaces.items()
        }
        seen[STATUS] = {
            "absent": np.array([p not in self._present for p in self._spaces], np.float32),
            "terminated": np.array([p in terminated for p in self._spaces], np.float32),
            "rewards": rewards.astype(np.float32),
        }
        if self._has_state:
            seen[GLOBAL_STATE] = self.game.state()
        return seen, self._info(infos) | self._masks(observations, infos)

    def _info(self, infos: Any) -> dict[str, Any]:
        """Each number's mean over the players; or if it is recorded, an entry for each."""
        own = [infos.get(player, {}) for player in self._spaces]
        info = {"players": infos}
        for name in {name for each in own for name in each} - {"action_mask"}:
            values = [each[name] for each in own if name in each]
            if name in self._recorded:
                info[name] = np.array([each.get(name, np.zeros_like(values[0])) for each in own])
            elif all(isinstance(value, numbers.Real | np.bool_) for value in values):
                info[name] = np.mean(values)
        return info

    def _masks(self, observations: Any, infos: Any) -> dict[str, Any]:
        masks = {
            p: mask_of(self._spaces[p].action, observations[p], infos.get(p, {}))
            for p in self._present
        }
        self._is_masked |= any(mask is not None for mask in masks.values())
        if not self._is_masked:
            return {}
        parts = [
            np.ones(sum(pair.action.options), bool) if (mask := masks.get(p)) is None else mask
            for p, pair in self._spaces.items()
        ]
        return {"action_mask": np.concatenate(parts)}

    def render(self) -> Any:
        try:
            return self.game.render()
        except NotImplementedError:
            raise EnvError(f"{name_of(self.game)} has no render method") from None

    def close(self) -> None:
        self.game.close()


def _state_space(game: Any) -> Space[Any] | None:
    """That of the game's `state()`, if it has one."""
    if (declared := getattr(game, "state_space", None)) is not None:
        return declared
    try:
        game.reset()
        state = game.state() if callable(getattr(game, "state", None)) else None
    except NotImplementedError:
        return None
    arrays = jax.tree.map(np.asarray, state, is_leaf=lambda part: isinstance(part, list | tuple))
    return None if state is None else boxes_like(arrays)
