"""From whatever a user passes as a game to a joint environment, or a factory of them."""

import copy
import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

from rollwright.envs import registry
from rollwright.envs.games.compiled import CompiledGame, JointGame
from rollwright.envs.games.pettingzoo import JointParallelEnv, is_pettingzoo
from rollwright.envs.opening import is_factory
from rollwright.errors import RollwrightError, SettingError, import_extra

_PETTINGZOO = ("atari", "butterfly", "classic", "sisl")  # the namespaces of its ids


def _is_game(env: Any) -> bool:
    """Whether this is plainly for two players."""
    return isinstance(env, CompiledGame) or is_pettingzoo(env)


def gives_game(env: Any, env_kwargs: Mapping[str, Any]) -> bool:
    """Whether this is a game, its name or its factory, rather than an ordinary environment's."""
    if isinstance(env, str):
        return env.partition("/")[0] in _PETTINGZOO or env.partition(":")[2].isidentifier()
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
    make = functools.partial(_maker(game), **env_kwargs)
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
    options = {"render_mode": render_mode} if render_mode and isinstance(game, str) else {}
    return functools.partial(_joint, functools.partial(make, **options))


def _maker(game: Any) -> Callable[..., Any]:
    if not isinstance(game, str):
        return game if callable(game) else lambda: game
    if game.partition("/")[0] in _PETTINGZOO:
        make = getattr(import_extra("pettingzoo", game, "pettingzoo"), "make", None)
        if make is None:
            raise SettingError(f"This PettingZoo has no ids such as {game}. Use module:function.")
        return functools.partial(make, "parallel", game)
    module, _, name = game.rpartition(":")
    if not (module and name.isidentifier()):
        return functools.partial(registry.make, registry.find_spec(game))
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise SettingError(f"Cannot find the game {game!r}: {error}.") from error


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
