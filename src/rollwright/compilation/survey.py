"""Everything that some code could read, as a key that changes when any of it does.

Tracing reads Python's values once. A survey follows a function's closure and globals, and an
object's attributes and classes, to tell in microseconds whether tracing again could give anything
else. Where it cannot see, as into a file, it says so, and the code is traced again to find out.
"""

import collections
import dataclasses
import dis
import enum
import functools
import site
import sys
import sysconfig
import time
import types
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from rollwright.settings.static import Static

_PURE = {
    *("rollwright", "jax", "jaxlib", "jaxtyping", "equinox", "optax", "numpy", "ml_dtypes"),
    *("gymnasium", "builtins", "abc", "collections", "copy", "dataclasses", "enum", "functools"),
    *("_functools", "itertools", "math", "operator", "_operator", "types", "typing"),
}
"""Libraries whose functions depend on their arguments alone, except for these."""
_IMPURE = ("numpy.random", "numpy.lib._npyio")
_UNSEEN_NAMES = {"open", "input", "eval", "exec", "globals", "__import__", "fromfile", "memmap"}
_CACHING_NAMES = {"jit", "filter_jit", "cond", "switch", "scan", "while_loop", "fori_loop"}
_CACHING_NAMES |= {"map", "checkpoint", "remat", "filter_checkpoint"}
"""JAX keeps the trace of a function that is given to one of these, whatever it reads."""
_INSTALLED = ("<frozen", sysconfig.get_path("stdlib"), *site.getsitepackages())

_ATOMS = {type(None), type(...), str, bytes, bool, int, float, complex, range, types.CodeType}
_CONTAINERS = (tuple, list, set, frozenset, collections.deque)
_WRAPPED = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}
_BOOKKEEPING = {"_abc_impl", "_np_random", "_np_random_seed", "_episode", "spec"}
_JITTED = type(jax.jit(abs))
_BY_VALUE = (jax.tree_util.PyTreeDef, jax.ShapeDtypeStruct)

_MOST_VALUES = 2**12
_MOST_BYTES = 2**20  # of an array that is checked for changes in place
_PATIENCE = 50  # tracing again takes at most a fiftieth of the time

_round = object()


def renew() -> None:
    """Trace again, at its next use, whatever a survey cannot vouch for."""
    global _round  # noqa: PLW0603
    _round = object()


def current_round() -> object:
    """Something that is the same until the next `renew`."""
    return _round


def configuration() -> Static[Any]:
    """JAX's settings, and any user's functions in place of ours, as this round found them."""
    return _configuration_in(_round)


@functools.lru_cache(maxsize=1)
def _configuration_in(round: object) -> Static[Any]:
    modules = [each for name, each in list(sys.modules.items()) if name.startswith("rollwright.")]
    members = [member for module in modules for member in vars(module).values()]
    classes = dict.fromkeys(each for each in members if isinstance(each, type))
    members += [member for kind in classes for member in vars(kind).values()]
    patches = [
        each
        for each in members
        if type(each) is types.FunctionType
        and _origin(each.__globals__.get("__name__")) == "foreign"
    ]
    return Static((repr(jax.config.values), Survey(patches).key))


class Same:
    """Equal only to another that holds the very same object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


class Survey:
    """Of some values. With `whole` off, it stops where a user's code or data begins, and lists
    that as `foreign`."""

    def __init__(self, values: Iterable[Any], *, whole: bool = True) -> None:
        self.complete = True
        """Whether an equal `key` is sure to mean an equal trace."""
        self.cached_by_jax = False
        """Whether JAX may hold an earlier trace of some of the code."""
        self.has_derivatives = False
        """Whether it defines derivatives of its own, which a trace does not show."""
        self.foreign: list[Any] = []
        self._whole = whole
        self._tokens: list[Any] = []
        self._queue = list(values)
        places: dict[int, int] = {}
        for place, value in enumerate(self._queue):  # which grows, the nearest values first
            kind = type(value)
            if kind in _ATOMS:
                self._tokens += kind, value
            elif places.setdefault(id(value), place) != place:
                self._tokens.append(places[id(value)])
            elif not whole and _is_foreign(value):
                self.foreign.append(value)
            else:
                _visitor(kind)(self, value)
        self.key = tuple(self._tokens)
        self._queue = self._tokens = []

    def _follow(self, label: Any, values: Any) -> None:
        if self._whole and len(self._queue) + len(values) > _MOST_VALUES:
            self.complete = False
        else:
            self._tokens += label, len(values)
            self._queue += values

    def _constant(self, value: Any) -> None:
        self._tokens.append(Same(value))

    def _unseen(self, value: Any) -> None:
        self._constant(value)
        self.complete = False

    def _scalar(self, value: Any) -> None:
        self._tokens += type(value), value

    def _array(self, array: Any) -> None:
        if array.nbytes > _MOST_BYTES or array.dtype.hasobject:
            self._unseen(array)
        else:
            self._tokens += array.dtype, array.shape, zlib.crc32(array.tobytes())

    def _container(self, items: Any) -> None:
        is_mapping = isinstance(items, Mapping)
        self._follow(type(items), [*items, *items.values()] if is_mapping else items)
        if _origin(type(items).__module__) != "pure":
            self._object(items, is_understood=True)

    def _static(self, static: Static[Any]) -> None:
        self._follow(static, held_by(static).foreign if self._whole else [static.value])

    def _wrapper(self, value: Any) -> None:
        self._follow(type(value), [getattr(value, name) for name in _WRAPPED[type(value)]])

    def _builtin(self, function: Any) -> None:
        owner = function.__self__
        if not isinstance(owner, types.ModuleType):
            self._follow(function.__name__, [owner])
        elif _origin(owner.__name__) == "pure" and function.__name__ not in _UNSEEN_NAMES:
            self._constant(function)
        else:
            self._unseen(function)

    def _jitted(self, function: Any) -> None:
        self.cached_by_jax |= not str(function.__module__).startswith("jax.")
        self._follow(_JITTED, [function.__wrapped__])

    def _differentiable(self, function: Any) -> None:
        if _origin(getattr(function, "__module__", None)) == "pure":
            self._constant(function)
        else:
            self.has_derivatives = True
            self._object(function)

    def _function(self, function: types.FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        origin = _origin(scope.get("__name__"))
        if origin == "installed":
            self._unseen(function)
            return
        reached = [_contents(cell) for cell in function.__closure__ or ()]
        reached += function.__defaults__ or ()
        if origin == "foreign":
            names, is_blind, is_cached = _names_in(code)
            self.complete &= not is_blind
            self.cached_by_jax |= is_cached
            reached += function.__kwdefaults__, vars(function)
            reached += [scope[name] for name in names if name in scope]
            modules = {each for each in reached if type(each) is types.ModuleType}
            reached += _members(sorted(modules, key=id), names)
        self._follow(code, reached)

    def _module(self, module: types.ModuleType) -> None:
        self._constant(module)
        origin = _origin(module.__name__)
        if origin == "foreign":
            self._attributes(module)
        self.complete &= origin != "installed"

    def _class(self, kind: type) -> None:
        self._tokens.append(kind)
        origin = _origin(kind.__module__)
        if origin == "installed":
            self.complete = False
        elif origin == "foreign" or (self._whole and kind.__module__.startswith("rollwright.envs")):
            self._attributes(kind)

    def _attributes(self, holder: Any) -> None:
        names, values, _ = _read_from(holder, *map(id, vars(holder).values()))
        self._follow(names, values)

    def _box(self, box: spaces.Box) -> None:
        self._array(box.low)
        self._array(box.high)

    def _object(self, value: Any, *, is_understood: bool = False) -> None:
        kind = type(value)
        members = {name: getattr(value, name, None) for name in _slots(kind)} | dict(
            getattr(value, "__dict__", ())
        )
        names = tuple(name for name in members if name not in _BOOKKEEPING)
        self._follow(names, [kind, *map(members.get, names)])
        if not (is_understood or _is_python(kind)):
            self._unseen(value)


def held_by(static: Static[Any]) -> Survey:
    """A survey that stops at the user's code within it."""
    if static.surveyed is None:
        static.surveyed = Survey([static.value], whole=False)
    return static.surveyed


@functools.lru_cache(maxsize=1024)
def _visitor(kind: type) -> Callable[[Survey, Any], None]:
    descriptors = (
        types.GetSetDescriptorType,
        types.MemberDescriptorType,
        types.WrapperDescriptorType,
    )
    fields = type(collections.namedtuple("Row", "field").field)  # type: ignore[attr-defined]
    visitors: tuple[tuple[Any, Callable[[Survey, Any], None]], ...] = (
        (types.FunctionType, Survey._function),
        (type, Survey._class),
        (Static, Survey._static),
        (spaces.Box, Survey._box),
        (types.ModuleType, Survey._module),
        (types.BuiltinFunctionType, Survey._builtin),
        (_JITTED, Survey._jitted),
        ((jax.custom_jvp, jax.custom_vjp), Survey._differentiable),
        ((np.generic, np.dtype, enum.Enum, int, float, str, *_BY_VALUE), Survey._scalar),
        (np.ndarray, Survey._array),
        (
            (jax.Array, jax.core.Tracer, np.ufunc, jax.Device, *descriptors, fields),
            Survey._constant,
        ),
        ((*_CONTAINERS, dict, types.MappingProxyType), Survey._container),
    )
    if kind in _WRAPPED:
        return Survey._wrapper
    if kind in (object, type(np.sum)):
        return Survey._constant
    return next((visit for kinds, visit in visitors if issubclass(kind, kinds)), Survey._object)


@functools.lru_cache(maxsize=4096)
def _origin(module: str | None) -> str:
    """ "pure"; "installed", for any other library; or "foreign", for the user's own."""
    name = module or ""
    if name.partition(".")[0] in _PURE and not name.startswith(_IMPURE):
        return "pure"
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    is_standard = name.partition(".")[0] in sys.stdlib_module_names and not file
    return "installed" if is_standard or file.startswith(_INSTALLED) else "foreign"


def _is_foreign(value: Any) -> bool:
    """Whether this is a user's, or may be changed in place by one."""
    if isinstance(value, types.FunctionType):
        return _origin(value.__globals__.get("__name__")) != "pure"
    if isinstance(value, types.MethodType | functools.partial | types.ModuleType):
        return True
    named = (
        value
        if isinstance(value, type | _JITTED | jax.custom_jvp | jax.custom_vjp)
        else type(value)
    )
    return _origin(getattr(named, "__module__", None)) != "pure"


@functools.lru_cache(maxsize=256)
def _read_from(holder: Any, *ids: int) -> tuple[tuple[str, ...], list[Any], Any]:
    """The names and values that matter in a class or a module; and all, so that the `ids` last."""

    def matters(name: str, value: Any) -> bool:
        if type(value) is not types.FunctionType:
            return not name.startswith("__") and name not in _BOOKKEEPING
        is_generated = name.startswith("__") and value.__code__.co_filename == "<string>"
        return not is_generated and (is_users or _is_foreign(value))

    members = dict(vars(holder))
    is_users = not isinstance(holder, type) or _is_foreign(holder)
    names = tuple(name for name, value in members.items() if matters(name, value))
    return names, [*map(members.get, names), *getattr(holder, "__bases__", ())], members


@functools.lru_cache(maxsize=1024)
def _is_python(kind: type) -> bool:
    """Whether an instance keeps all its state in attributes."""
    is_heap = 1 << 9  # the flag of a class that a `class` statement made
    return all(
        base in (object, types.SimpleNamespace)
        or (
            base.__flags__ & is_heap
            and vars(base).keys() & {"__dict__", "__slots__", "__doc__"}
            and not isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        )
        for base in kind.__mro__
    )


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> tuple[str, ...]:
    return tuple(
        name
        for base in kind.__mro__
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and not name.startswith("__")
    )


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[tuple[str, ...], bool, bool]:
    """The globals and attributes that it names; whether it may read what they do not show; and
    whether it hands functions to JAX's caches."""
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    names = {*code.co_names, *(name for each in inner for name in each[0])}
    imports = any(each.opname == "IMPORT_NAME" for each in dis.get_instructions(code))
    is_blind = imports or any(each[1] for each in inner) or bool(names & _UNSEEN_NAMES)
    return tuple(sorted(names)), is_blind, bool(names & _CACHING_NAMES)


def _members(modules: list[types.ModuleType], names: tuple[str, ...]) -> list[Any]:
    """Whatever these names lead to, from these modules and those within them."""
    found: list[Any] = []
    for module in modules:  # which grows
        members = [vars(module)[name] for name in names if name in vars(module)]
        modules += [m for m in members if type(m) is types.ModuleType and m not in modules]
        found += members
    return found


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable has no value yet
        return None


@dataclasses.dataclass
class Warranty:
    """For how long a trace is known to be what its code would give."""

    survey: Survey
    seconds: float
    """That tracing took."""

    def __post_init__(self) -> None:
        self._round = _round
        self._expiry = time.monotonic() + _PATIENCE * self.seconds

    def covers(self, now: Survey) -> bool:
        """Whether it holds for code that has this survey."""
        if now is not self.survey and now.key != self.survey.key:
            return False
        return now.complete or (self._round is _round and time.monotonic() < self._expiry)
