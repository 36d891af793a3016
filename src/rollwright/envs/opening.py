"""From whatever a user passes as `env` to a batch of environments."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import SyncVectorEnv, VectorEnv
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from rollwright.envs import factories, registry, values
from rollwright.envs.base import EnvBatch
from rollwright.envs.classic import TWINS, Twin
from rollwright.envs.compiled import CompiledEnv
from rollwright.envs.compiled_vec_env import CompiledVecEnv, is_alike
from rollwright.envs.host.monitor import MonitorFiles
from rollwright.envs.host.processes import Factory, ProcessEnvs, with_registrations
from rollwright.envs.host.sb3 import SB3DummyVecEnv, SB3VecEnv, is_vec_env
from rollwright.envs.host.seeding import GlobalGenerators, later_seed
from rollwright.envs.host.separate import SerialEnvs, refuse_game
from rollwright.envs.host.spread import SpreadEnvs, processes_for
from rollwright.envs.host.vector import EnvPool, GymnasiumVector, is_envpool
from rollwright.envs.host.wrappers import layers_of
from rollwright.envs.suites import atari, catalogue
from rollwright.envs.suites.gymnax import Gymnax, is_gymnax
from rollwright.envs.twin_vec_env import TwinVecEnv
from rollwright.envs.vec_env import VecEnv
from rollwright.errors import SettingError, spell_checked
from rollwright.kernels import library
from rollwright.settings import checks
from rollwright.settings.agent import AgentSettings
from rollwright.settings.declaration import checked
from rollwright.storage.atomic import PathLike

_MOST_COPIES = {
    "auto": values.COMPILED_COPIES,
    "compiled": values.COMPILED_COPIES,
    "subprocess": values.PROCESSES,
}
_MOST_COMPARED = 16
_STOCK = {TimeLimit, OrderEnforcing, PassiveEnvChecker}
"""The wrappers that `gymnasium.make` adds by itself."""


@dataclasses.dataclass(frozen=True)
class EnvSpec:
    """How to make environments: whatever `env=` takes, and its `env_kwargs`. It unpacks as those.

    A subclass makes its batches in a way of its own, and may itself be given as `env`.
    """

    env: Any
    env_kwargs: dict[str, Any]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.env, self.env_kwargs))

    @property
    def is_compiled(self) -> bool:
        """Whether many copies are sure to cost little more than one."""
        if isinstance(self.env, EnvSpec):
            return self.env.is_compiled
        return isinstance(self.env, CompiledEnv) or _is_of_suite(self.env)

    def open(self, n_envs: int | None, backend: str) -> EnvBatch:
        """New environments, if `can_copy(env)`."""
        asked = AgentSettings(n_envs=n_envs, backend=backend)
        if isinstance(self.env, str):
            return _from_id(self.env, n_envs or 1, backend, self.env_kwargs)
        if is_factory(self.env):
            return _from_factory(functools.partial(self.env, **self.env_kwargs), asked)
        if self.env_kwargs:
            raise SettingError("env_kwargs needs an environment id or a factory.")
        if isinstance(self.env, EnvSpec):
            return self.env.open(n_envs, backend)
        compiled = _as_compiled(self.env)
        if backend in ("auto", "compiled"):
            return CompiledVecEnv(compiled, n_envs or 1)
        return _from_factory(functools.partial(copy.copy, compiled), asked)


def can_copy(env: Any) -> bool:
    """Whether any number of environments can be made from this."""
    return isinstance(env, str | CompiledEnv | EnvSpec) or is_factory(env) or _is_of_suite(env)


def _is_of_suite(env: Any) -> bool:
    """Whether this is an id or an object of a suite that is written in JAX."""
    if isinstance(env, str):
        return catalogue.suite_named(env) is not None
    return is_gymnax(env) or catalogue.suite_of(env) is not None


def is_factory(env: Any) -> bool:
    """Whether this is a class or a function, rather than an environment that can be called."""
    return isinstance(env, type) or (callable(env) and not hasattr(env, "step"))


def takes_render_mode(env: Any) -> bool:
    """Whether this id or factory must be told to draw. A compiled environment always can."""
    if not is_factory(env) or (isinstance(env, type) and issubclass(env, CompiledEnv)):
        return isinstance(env, str)
    try:
        return "render_mode" in inspect.signature(env).parameters
    except ValueError:  # a built-in has no signature
        return False


def open_envs(
    env: Any,
    n_envs: int | None = None,
    backend: str = "auto",
    env_kwargs: Mapping[str, Any] | None = None,
) -> EnvBatch:
    """Make copies of an id, a factory or a compiled environment, or adapt any other object."""
    asked = AgentSettings(n_envs=n_envs, backend=backend, env_kwargs=dict(env_kwargs or {}))
    if not can_copy(env):
        return _check_fit(_adapt(env), asked)
    checked("n_envs", asked.n_envs or 1, _MOST_COPIES.get(backend, values.HOST_COPIES))
    spec = EnvSpec(env, asked.env_kwargs)
    envs = spec.open(asked.n_envs, backend)
    envs.spec = spec
    return envs


def single_maker(env: Any, env_kwargs: Mapping[str, Any], *, compiled: bool) -> Callable[[], Any]:
    """A function that gives one environment: a new one if `can_copy(env)`, or else `env`.

    With `compiled`, an id gives its compiled environment, if it has one.
    """
    if isinstance(env, str):
        return functools.partial(_single, env, dict(env_kwargs), compiled)
    if is_factory(env):
        return lambda: _as_compiled(env(**env_kwargs))
    if env_kwargs:
        raise SettingError("env_kwargs needs an environment id or a factory.")
    if can_copy(env):
        return functools.partial(copy.copy, _as_compiled(env))
    if not isinstance(env, gymnasium.Env):
        raise SettingError(
            "This needs an id, a factory or a single environment, and makes its own vector of "
            f"them (n_envs=), but got {env!r:.60}."
        )
    return lambda: env


def _single(env_id: str, env_kwargs: dict[str, Any], compiled: bool) -> Any:
    spec = registry.find_spec(env_id)
    if compiled and not env_kwargs and (twin := twin_of(env_id)) is not None:
        inner = twin()
        inner.max_episode_steps = registry.limit_of(spec, {})
        return inner
    env = registry.make(spec, **env_kwargs)
    *wrappers, inner = layers_of(env)
    if not (compiled and isinstance(inner, CompiledEnv) and {*map(type, wrappers)} <= _STOCK):
        return env
    timers = (each._max_episode_steps for each in wrappers if isinstance(each, TimeLimit))
    limits = [limit for limit in (*timers, inner.max_episode_steps) if limit not in (None, -1)]
    inner.max_episode_steps = min(map(int, limits), default=None)
    return inner


def twin_of(env_id: str) -> type[Twin] | None:
    """The compiled twin of an id, unless that id or its class has been changed in more than the
    time limit."""
    if (env_id := registry.with_version(env_id)) not in TWINS:
        return None
    twin, spec = TWINS[env_id], registry.find_spec(env_id)
    kind = twin.original_class
    is_stock = (
        spec.entry_point == f"{kind.__module__}:{kind.__name__}"
        and not (spec.kwargs or spec.additional_wrappers)
        and load_env_creator(str(spec.entry_point)) is kind
        and all(_is_from(kind.__module__, each) for each in vars(kind).values() if callable(each))
    )
    return twin if is_stock else None


def _is_from(module: str, function: Any) -> bool:
    """By its globals, since `functools.wraps` copies `__module__`."""
    return getattr(function, "__globals__", {}).get("__name__") == module


def _as_compiled(env: Any) -> Any:
    if is_gymnax(env):
        return Gymnax(*env) if isinstance(env, tuple) else Gymnax(env)
    if catalogue.suite_of(env) is not None:
        refuse_game(env := catalogue.adapted(env))
    return env


def _from_id(env_id: str, n_envs: int, backend: str, env_kwargs: dict[str, Any]) -> EnvBatch:
    if backend == "envpool":
        return EnvPool.make(env_id, n_envs, env_kwargs)
    spec = registry.find_spec(env_id)
    factory = functools.partial(registry.make, spec, **env_kwargs)
    if backend == "subprocess":
        return ProcessEnvs(factory, n_envs)
    first = _single(env_id, env_kwargs, backend != "gymnasium")
    if isinstance(first, Twin) and twin_of(env_id) is not None:
        return TwinVecEnv(first, n_envs, functools.partial(factory, render_mode="rgb_array"))
    if isinstance(first, CompiledEnv) and backend != "gymnasium":
        if _is_of_suite(env_id):  # whose copies are alike, and slow to make
            return CompiledVecEnv(first, n_envs)
        return _if_alike(first, lambda: _single(env_id, env_kwargs, True), n_envs, backend)
    if backend == "compiled":
        raise SettingError(
            f"{env_id}{' with env_kwargs' if env_kwargs else ''} has no compiled twin. "
            f'As Gymnasium registers them, these do: {", ".join(TWINS)}. Use backend="auto".'
        )
    if atari.can_spread(spec, env_kwargs):
        processes = processes_for(checked("n_envs", n_envs, values.HOST_COPIES), library.threads())
        if processes > 1:
            return SpreadEnvs(first, factory, n_envs, processes)
    return _in_series([first], factory, n_envs)


def _from_factory(factory: Callable[[], Any], asked: AgentSettings) -> EnvBatch:
    n_envs = asked.n_envs or 1
    if asked.backend == "envpool":
        raise SettingError('backend="envpool" needs an environment id.')
    if asked.backend == "subprocess":
        return ProcessEnvs(with_registrations([factory])[0], n_envs)
    first = _as_compiled(factory())
    if isinstance(first, CompiledEnv) and asked.backend != "gymnasium":
        return _if_alike(first, factory, n_envs, asked.backend)
    if asked.backend == "compiled":
        raise SettingError(f'backend="compiled" needs a CompiledEnv, not {type(first).__name__}.')
    if hasattr(first, "num_envs"):
        return _check_fit(_adapt(first), asked)
    return _in_series([first], factory, n_envs)


def _if_alike(
    first: CompiledEnv, factory: Callable[[], Any], n_envs: int, backend: str
) -> EnvBatch:
    """Compiled copies of the first, unless the factory makes environments that differ."""
    others = [_as_compiled(factory()) for _ in range(min(n_envs, _MOST_COMPARED) - 1)]
    if all(is_alike(first, other) for other in others):
        return CompiledVecEnv(first, n_envs)
    if backend == "compiled":
        raise SettingError(
            f'backend="compiled" needs equal copies, but each new {type(first).__name__} differs. '
            'Pass one of them, or use backend="auto".'
        )
    return _in_series([first, *others], factory, n_envs)


def _in_series(made: list[Any], factory: Callable[[], Any], n_envs: int) -> EnvBatch:
    checked("n_envs", n_envs, values.HOST_COPIES)
    return SerialEnvs([*made, *(_as_compiled(factory()) for _ in range(n_envs - len(made)))])


def _adapt(env: Any) -> EnvBatch:
    if isinstance(env, EnvBatch):
        return env
    if isinstance(env, VecEnv) and _steps_as_ours(env):
        return env._batch
    refuse_game(env)
    envs: EnvBatch
    if is_envpool(env):
        envs = EnvPool(env)
    elif type(env) is SyncVectorEnv:  # which only loops over `envs`, and more slowly
        envs = SerialEnvs(env.envs)
    elif type(env).__name__ == "DummyVecEnv" and not isinstance(env, VecEnv):
        envs = SB3DummyVecEnv(env)
    elif isinstance(env, VectorEnv):
        envs = GymnasiumVector(env)
    elif is_vec_env(env):
        envs = SB3VecEnv(env)
    elif isinstance(env, gymnasium.Env) or hasattr(env, "step"):
        envs = SerialEnvs([env])
    else:
        raise SettingError(
            "env must be an id, a factory, a Gymnasium environment, a vector of them or a "
            f"compiled environment, got {env!r:.60}."
        )
    envs.given = env
    return envs


def _steps_as_ours(env: VecEnv) -> bool:
    """A subclass's own steps must not be bypassed."""
    names = ("reset", "step", "step_async", "step_wait")
    return all(getattr(type(env), name) is getattr(VecEnv, name) for name in names)


def _check_fit(envs: EnvBatch, asked: AgentSettings) -> EnvBatch:
    advice = "An environment object is used as it is: pass an id or a factory instead."
    if asked.n_envs not in (None, envs.n_envs):
        raise SettingError(f"n_envs={asked.n_envs}, but env holds {envs.n_envs}. {advice}")
    if asked.backend not in ("auto", envs.backend):
        raise SettingError(f"backend={asked.backend!r}, but env runs on {envs.backend!r}. {advice}")
    if asked.env_kwargs:
        raise SettingError(f"env_kwargs cannot be applied. {advice}")
    return envs


@spell_checked
def make_vec_env(
    env_id: str | Callable[..., Any],
    n_envs: int = 1,
    seed: int | None = None,
    start_index: int = 0,
    monitor_dir: PathLike | None = None,
    wrapper_class: Callable[..., Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    vec_env_cls: type | None = None,
    vec_env_kwargs: Mapping[str, Any] | None = None,
    monitor_kwargs: Mapping[str, Any] | None = None,
    wrapper_kwargs: Mapping[str, Any] | None = None,
    *,
    backend: str = "auto",
) -> VecEnv:
    """SB3's `make_vec_env`. The result has `VecEnv`'s methods, and keeps the compiled speed.

    Args:
        env_id: A Gymnasium id, or a function that makes one environment.
        n_envs: How many copies to make.
        seed: Seeds the first reset, and an agent that has no seed of its own.
        start_index: The number of the first copy's file, and what is added to the seed of
            `action_space`.
        monitor_dir: A folder in which each copy's episodes are written, as by `Monitor`.
        wrapper_class: Wraps each copy, which is then stepped from Python.
        env_kwargs: Arguments for the environment.
        vec_env_cls: `DummyVecEnv` or `SubprocVecEnv`, in place of `backend`; or a class of your
            own, which is given a list of factories.
        vec_env_kwargs: Arguments for `vec_env_cls`.
        monitor_kwargs: Arguments for a `Monitor` around each copy, within `wrapper_class`.
        wrapper_kwargs: Arguments for `wrapper_class`.
        backend: `"auto"`, `"compiled"`, `"gymnasium"`, `"subprocess"` or `"envpool"`.
    """
    seed = checked("seed", seed, checks.optional(checks.count(0)))
    seed = later_seed() if seed is None else seed
    first = checked("start_index", start_index, checks.count(0))
    if wrapper_class is None and wrapper_kwargs:
        raise SettingError("wrapper_kwargs needs a wrapper_class.")
    wrap = functools.partial(wrapper_class, **wrapper_kwargs or {}) if wrapper_class else None
    plain = EnvSpec(factories.wrapped(env_id, wrap) if wrap else env_id, dict(env_kwargs or {}))
    is_monitored = monitor_dir is not None or bool(monitor_kwargs)

    def each() -> list[Factory]:
        ranks = range(first, first + checked("n_envs", n_envs, values.HOST_COPIES))
        if not is_monitored:
            return [factories.factory_of(*plain)] * len(ranks)
        return factories.monitored(
            env_id, plain.env_kwargs, wrap, ranks, monitor_dir, monitor_kwargs or {}
        )

    with GlobalGenerators(seed):
        chosen = factories.backend_for(vec_env_cls, dict(vec_env_kwargs or {}), backend)
        if chosen is None:
            assert vec_env_cls is not None
            vector: VecEnv = vec_env_cls(each(), **vec_env_kwargs or {})
        elif monitor_dir is not None and not monitor_kwargs and _is_compiled(plain, chosen):
            vector = VecEnv(batch := open_envs(plain.env, n_envs, chosen, plain.env_kwargs))
            ranks = range(first, first + checked("n_envs", n_envs, values.HOST_COPIES))
            paths = (factories.monitor_path(monitor_dir, rank) for rank in ranks)
            batch.monitor_files = MonitorFiles(paths, vector.spec)
        elif is_monitored:
            vector = VecEnv(factories.open_separately(each(), chosen))
            vector._batch.spec = plain  # copies for evaluation must not write to these files
        else:
            vector = VecEnv(open_envs(plain.env, n_envs, chosen, plain.env_kwargs))
    if seed is not None:
        vector.seed(seed)
        vector.action_space.seed(seed + first)
    return vector


def _is_compiled(spec: EnvSpec, backend: str) -> bool:
    """Whether copies will be. No factory is called to find out, since that may have effects."""
    env, env_kwargs = spec
    if backend != "auto":
        return backend == "compiled"
    if isinstance(env, str):
        entry = str(registry.find_spec(env).entry_point)
        return (twin_of(env) is not None and not env_kwargs) or entry.startswith("rollwright.envs.")
    return issubclass(env, CompiledEnv) if isinstance(env, type) else spec.is_compiled
