"""From whatever a user passes as a game to environments in which all its players act."""

import copy
import functools
import importlib
import re
from collections.abc import Callable, Mapping
from typing import Any

from rollwright.envs import registry
from rollwright.envs.compiled import CompiledEnv
from rollwright.envs.games.compiled import CompiledGame
from rollwright.envs.games.parallel import is_pettingzoo, turn_based
from rollwright.envs.host.wrappers import parameters
from rollwright.envs.opening import is_factory, takes_render_mode
from rollwright.envs.suites import catalogue
from rollwright.envs.unregistered import PETTINGZOO
from rollwright.errors import RollwrightError, SettingError, import_extra, unknown


def _is_game(env: Any) -> bool:
    """Whether this is plainly for several players."""
    return isinstance(catalogue.adapted(env), CompiledGame) or is_pettingzoo(env)


def gives_game(env: Any, env_kwargs: Mapping[str, Any]) -> bool:
    """Whether this is a game, its name or its factory, rather than an ordinary environment's."""
    if isinstance(env, str):
        is_named = env.partition("/")[0] in (*PETTINGZOO, "pgx", "jaxmarl")
        return is_named or env.partition(":")[2].isidentifier()
    if _is_game(env) or not is_factory(env):
        return _is_game(env)
    made = env(**env_kwargs)
    getattr(made, "close", bool)()
    return _is_game(made)


def joined(
    game: Any,
    env_kwargs: Mapping[str, Any],
    render_mode: str | None,
    compiled: Callable[[CompiledGame], CompiledEnv],
    parallel: Callable[[Any], Any],
) -> Any:
    """What `compiled` makes of a compiled game; or else a factory of what `parallel` makes."""
    game = catalogue.adapted(game)
    if _is_game(game):
        if env_kwargs:
            raise SettingError("env_kwargs needs the id of a game, or a factory.")
        if isinstance(game, CompiledGame):
            return compiled(game)
        parallel(game)  # refuses what does not fit
        return functools.partial(_made, parallel, functools.partial(_copy_of, game))
    make = functools.partial(game_maker(game), **env_kwargs)
    try:
        first = catalogue.adapted(make())
    except RollwrightError:
        raise
    except Exception as error:
        raise SettingError(f"Cannot make the game: {type(error).__name__}: {error}") from error
    if isinstance(first, CompiledGame):
        return compiled(first)
    if isinstance(held := getattr(getattr(first, "unwrapped", None), "game", None), CompiledGame):
        if first is not first.unwrapped and (first.spec is None or first.spec.additional_wrappers):
            raise SettingError("A game cannot run inside the wrappers of its one-player form.")
        joint, limit = compiled(held), first.spec and first.spec.max_episode_steps
        joint.max_episode_steps = min(filter(None, (limit, held.max_episode_steps)), default=None)
        return joint
    parallel(first).close()
    options = {"render_mode": render_mode} if render_mode and takes_render_mode(game) else {}
    return functools.partial(_made, parallel, functools.partial(make, **options))


def game_maker(game: Any) -> Callable[..., Any]:
    """A function that makes this game, from its id, its `module:function` or itself."""
    if not isinstance(game, str):
        return game if callable(game) else lambda: game
    if game.partition("/")[0] in PETTINGZOO:
        if not hasattr(import_extra("pettingzoo", game, "pettingzoo"), "make"):
            raise SettingError(f"This PettingZoo has no ids such as {game}. Use module:function.")
        return functools.partial(_pettingzoo_game, game)
    if catalogue.suite_named(game):
        return functools.partial(catalogue.make, registry.find_spec(game).id)
    module, _, name = game.rpartition(":")
    if not (module and name.isidentifier()):
        return functools.partial(registry.make, registry.find_spec(game))
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise SettingError(f"Cannot find the game {game!r}: {error}.") from error


def _pettingzoo_game(env_id: str, **env_kwargs: Any) -> Any:
    pettingzoo = import_extra("pettingzoo", env_id, "pettingzoo")
    if env_id.startswith("mpe/"):
        import_extra("mpe2", env_id, "pettingzoo")  # which registers them
    name = re.sub(r"[-_]v\d+$", "", env_id)
    parallel, in_turns = (
        any(re.fullmatch(rf"{re.escape(name)}([-_]v\d+)?", known) for known in ids)
        for ids in (pettingzoo.parallel_registry, pettingzoo.aec_registry)
    )
    if in_turns and not parallel:
        raise SettingError(turn_based(env_id, f'pettingzoo.make("aec", "{env_id}")'))
    if not parallel:
        raise SettingError(unknown("PettingZoo game", env_id, pettingzoo.aec_registry))
    return pettingzoo.make("parallel", env_id, **env_kwargs)


def _made(parallel: Callable[[Any], Any], make: Callable[[], Any]) -> Any:
    return parallel(make())


def _copy_of(game: Any) -> Any:
    try:
        other = copy.deepcopy(game)
    except Exception as error:
        raise SettingError(
            f"Each copy needs a game of its own, but this one cannot be copied ({error}). "
            "Pass a function that makes the game."
        ) from error
    # PettingZoo's own games are copied by calling their constructor again.
    vars(getattr(other, "unwrapped", other)).update(parameters(getattr(game, "unwrapped", game)))
    return other
