"""The compiled suites: their ids, and how to tell their objects. Importing this imports no JAX."""

import functools
import importlib
import re
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium

from rollwright.envs.host.separate import refuse_game
from rollwright.envs.values import episode_steps
from rollwright.errors import RollwrightError, SettingError, import_extra


class Suite(NamedTuple):
    """A package of environments that are written in JAX."""

    name: str
    """The namespace of its ids, and the name of its extra and of its adapter's module."""
    package: str
    base: str
    """How the name of the class that its environments derive from begins."""

    def adapter(self) -> ModuleType:
        """A module with `load(importer)`, `names()`, `make(name, **kwargs)` and `adapt(env)`."""
        return importlib.import_module(f"{__package__}.{self.name}")


SUITES = {
    suite.name: suite
    for suite in (
        Suite("brax", "brax", "Env"),
        Suite("playground", "mujoco_playground", "MjxEnv"),
        Suite("jumanji", "jumanji", "Environment"),
        Suite("craftax", "craftax", "Environment"),
        Suite("pgx", "pgx", "Env"),
        Suite("jaxmarl", "jaxmarl", "MultiAgentEnv"),
    )
}


def suite_named(env_id: str) -> Suite | None:
    """The suite that an id such as `brax/ant` belongs to."""
    namespace, slash, _ = env_id.partition("/")
    return SUITES.get(namespace) if slash else None


def suite_of(env: Any) -> Suite | None:
    """The suite whose interface an object has. JaxMARL's wrappers derive from nothing."""
    for kind in type(env).__mro__:
        for suite in SUITES.values():
            is_base = kind.__name__.startswith((suite.base, "JaxMARLWrapper"))
            if is_base and kind.__module__.partition(".")[0] == suite.package:
                return suite
    return None


def adapted(env: Any) -> Any:
    """A suite's environment as a `CompiledEnv` or a `CompiledGame`; anything else as it is."""
    suite = suite_of(env)
    return env if suite is None else suite.adapter().adapt(env)


def register(env_id: str) -> None:
    """Give Gymnasium the ids of the suite that this one belongs to."""
    suite = SUITES[env_id.partition("/")[0]]
    adapter = suite.adapter()
    adapter.load(functools.partial(import_extra, purpose=env_id, extra=suite.name))
    for name in adapter.names():
        known = f"{suite.name}/{name}"
        if known not in gymnasium.registry and re.fullmatch(r"[\w.-]+", name):
            gymnasium.register(known, f"{__name__}:make_single", kwargs={"id": known})


def make(id: str, *, render_mode: str | None = None, **env_kwargs: Any) -> Any:
    """The environment or the game with this id."""
    register(id)
    namespace, _, name = id.partition("/")
    limit = episode_steps(env_kwargs.pop("max_episode_steps", None))
    try:
        made = SUITES[namespace].adapter().make(name, **env_kwargs)
    except RollwrightError:
        raise
    except Exception as error:
        raise SettingError(f"Cannot make {id}: {type(error).__name__}: {error}") from error
    made.render_mode = render_mode
    if limit is not None:
        made.max_episode_steps = limit
    return made


def make_single(id: str, **env_kwargs: Any) -> Any:
    """The same, for one player."""
    refuse_game(made := make(id, **env_kwargs))
    return made
