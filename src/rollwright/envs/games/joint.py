"""Compiled and PettingZoo games as joint environments, from whatever a user passes as a game."""

import abc
import copy
import functools
import importlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray

from rollwright.envs import registry
from rollwright.envs.compiled import CompiledEnv, Forwarded, Outcome
from rollwright.envs.games import OTHER_REWARD
from rollwright.envs.opening import is_factory, takes_render_mode
from rollwright.envs.traceable import Traceable
from rollwright.envs.unregistered import PETTINGZOO
from rollwright.envs.values import read_mask, read_scalar
from rollwright.errors import (
    EnvError,
    RollwrightError,
    SettingError,
    SpaceError,
    import_extra,
    unknown,
)
from rollwright.maths.layout import Layout

PLAYER_INFOS = "rollwright.player_infos"


class CompiledGame(Traceable, abc.ABC):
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
            raise SpaceError(_turn_based(name, "game"))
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
        for player in self.players:
            if player not in observations:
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


def _is_game(env: Any) -> bool:
    """Whether this is plainly for two players."""
    return isinstance(env, CompiledGame) or is_pettingzoo(env)


def gives_game(env: Any, env_kwargs: Mapping[str, Any]) -> bool:
    """Whether this is a game, its name or its factory, rather than an ordinary environment's."""
    if isinstance(env, str):
        return env.partition("/")[0] in PETTINGZOO or env.partition(":")[2].isidentifier()
    if _is_game(env) or not is_factory(env):
        return _is_game(env)
    made = env(**env_kwargs)
    getattr(made, "close", bool)()
    return _is_game(made)


def joint_of(game: Any, env_kwargs: Mapping[str, Any], render_mode: str | None = None) -> Any:
    """A `JointGame` for a compiled game, or else a factory of joint environments."""
    if _is_game(game):
        if env_kwargs:
            raise SettingError("env_kwargs needs the id of a game, or a factory.")
        if isinstance(game, CompiledGame):
            return JointGame(game)
        JointParallelEnv(game)  # refuses what does not fit
        return functools.partial(_joint, functools.partial(_copy_of, game))
    make = functools.partial(game_maker(game), **env_kwargs)
    try:
        first = make()
    except RollwrightError:
        raise
    except Exception as error:
        raise SettingError(f"Cannot make the game: {type(error).__name__}: {error}") from error
    if isinstance(first, CompiledGame):
        return JointGame(first)
    if isinstance(held := getattr(getattr(first, "unwrapped", None), "game", None), CompiledGame):
        if first is not first.unwrapped and (first.spec is None or first.spec.additional_wrappers):
            raise SettingError("A game cannot run inside the wrappers of its one-player form.")
        joint, limit = JointGame(held), first.spec and first.spec.max_episode_steps
        joint.max_episode_steps = min(filter(None, (limit, held.max_episode_steps)), default=None)
        return joint
    JointParallelEnv(first).close()
    options = {"render_mode": render_mode} if render_mode and takes_render_mode(game) else {}
    return functools.partial(_joint, functools.partial(make, **options))


def game_maker(game: Any) -> Callable[..., Any]:
    """A function that makes this game, from its id, its `module:function` or itself."""
    if not isinstance(game, str):
        return game if callable(game) else lambda: game
    if game.partition("/")[0] in PETTINGZOO:
        if not hasattr(import_extra("pettingzoo", game, "pettingzoo"), "make"):
            raise SettingError(f"This PettingZoo has no ids such as {game}. Use module:function.")
        return functools.partial(_pettingzoo_game, game)
    module, _, name = game.rpartition(":")
    if not (module and name.isidentifier()):
        return functools.partial(registry.make, registry.find_spec(game))
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise SettingError(f"Cannot find the game {game!r}: {error}.") from error


def _pettingzoo_game(env_id: str, **env_kwargs: Any) -> Any:
    pettingzoo = import_extra("pettingzoo", env_id, "pettingzoo")
    name = re.sub(r"[-_]v\d+$", "", env_id)
    parallel, turn_based = (
        any(re.fullmatch(rf"{re.escape(name)}([-_]v\d+)?", known) for known in ids)
        for ids in (pettingzoo.parallel_registry, pettingzoo.aec_registry)
    )
    if turn_based and not parallel:
        raise SettingError(_turn_based(env_id, f'pettingzoo.make("aec", "{env_id}")'))
    if not parallel:
        raise SettingError(unknown("PettingZoo game", env_id, pettingzoo.aec_registry))
    return pettingzoo.make("parallel", env_id, **env_kwargs)


def _turn_based(name: str, game: str) -> str:
    return (
        f"{name} has PettingZoo's turn-based interface. Use its parallel_env if it has one, or "
        f"pass a function that returns pettingzoo.utils.turn_based_aec_to_parallel({game})."
    )


def _joint(make: Callable[[], Any]) -> JointParallelEnv:
    return JointParallelEnv(make())


def _copy_of(game: Any) -> Any:
    try:
        return copy.deepcopy(game)
    except Exception as error:
        raise SettingError(
            f"Matches need games of their own, but this one cannot be copied ({error}). "
            "Pass a function that makes the game."
        ) from error
