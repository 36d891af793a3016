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
import types
import zlib
from collections.abc import Callable, Collection, Iterable
from typing import Any, Literal, NamedTuple

import gymnasium
import jax
import numpy as np

from rollwright.settings.hyperparameters import Static

# What Python can say of a function, a class or a module: whose it is, and what it refers to

_PURE = {
    *("rollwright", "jax", "jaxlib", "jaxtyping", "equinox", "optax", "numpy", "ml_dtypes"),
    *("gymnasium", "builtins", "abc", "collections", "copy", "dataclasses", "enum", "functools"),
    *("_functools", "itertools", "math", "operator", "_operator", "types", "typing"),
}
"""Libraries whose functions depend on their arguments alone, except for these."""
_IMPURE = ("numpy.random", "numpy.lib._npyio")
_INSTALLED = ("<frozen", sysconfig.get_path("stdlib"), *site.getsitepackages())
_HEAP_TYPE = 1 << 9  # the flag of a class that is not built in

JITTED = type(jax.jit(abs))
DIFFERENTIABLE = (jax.custom_jvp, jax.custom_vjp)

Origin = Literal["pure", "installed", "user"]


@functools.lru_cache(maxsize=4096)
def origin_of_module(module: str | None) -> Origin:
    """Whether it is of a pure library, of any other, or the user's own."""
    name = module or ""
    if name.partition(".")[0] in _PURE and not name.startswith(_IMPURE):
        return "pure"
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    is_built_in = name.partition(".")[0] in sys.stdlib_module_names and not file
    return "installed" if is_built_in or file.startswith(_INSTALLED) else "user"


def origin(value: Any) -> Origin:
    """That of a function or a class; or for anything else, that of its class."""
    if isinstance(value, types.FunctionType):  # whose `__module__` may be that of what it wraps
        return origin_of_module(value.__globals__.get("__name__"))
    named = value if isinstance(value, (type, JITTED, *DIFFERENTIABLE)) else type(value)
    return origin_of_module(getattr(named, "__module__", None))


class Names(NamedTuple):
    """What some code refers to, with that of the functions within it."""

    names: tuple[str, ...]
    """Of globals and of attributes."""
    imports: bool


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> Names:
    """Read them from its bytecode."""
    inner = [names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    names = {*code.co_names, *(name for each in inner for name in each.names)}
    imports = any(each.opname == "IMPORT_NAME" for each in dis.get_instructions(code))
    return Names(tuple(sorted(names)), imports or any(each.imports for each in inner))


def closure_of(function: types.FunctionType) -> list[Any]:
    """The values that it closes over, and its defaults."""

    def contents(cell: types.CellType) -> Any:
        try:
            return cell.cell_contents
        except ValueError:  # its variable has no value yet
            return None

    keywords = (function.__kwdefaults__ or {}).values()
    return [*map(contents, function.__closure__ or ()), *(function.__defaults__ or ()), *keywords]


def named_within(values: list[Any], names: tuple[str, ...]) -> list[Any]:
    """Whatever these names lead to, from any modules among the values, and modules within those."""
    found: list[Any] = []
    modules = list(dict.fromkeys(each for each in values if type(each) is types.ModuleType))
    for module in modules:  # which grows
        members = [vars(module)[name] for name in names if name in vars(module)]
        modules += [m for m in members if type(m) is types.ModuleType and m not in modules]
        found += members
    return found


def members_of(holder: type | types.ModuleType) -> dict[str, Any]:
    """Those of a class or a module that a user may have written or set."""
    return _members_of(holder, *map(id, vars(holder).values()))[0]


@functools.lru_cache(maxsize=256)
def _members_of(holder: Any, *ids: int) -> tuple[dict[str, Any], dict[str, Any]]:
    def matters(name: str, value: Any) -> bool:
        if not isinstance(value, types.FunctionType):
            return (callable(value) or not name.startswith("__")) and name != "_abc_impl"
        is_generated = name.startswith("__") and value.__code__.co_filename == "<string>"
        return not is_generated and (is_users or origin(value) != "pure")

    members = dict(vars(holder))  # which are kept too, so that their ids stay theirs
    is_users = not isinstance(holder, type) or origin(holder) == "user"
    return {name: value for name, value in members.items() if matters(name, value)}, members


def attributes_of(value: Any) -> dict[str, Any]:
    """An instance's own, those in slots too."""
    kind: type = type(value)
    slots = {name: getattr(value, name, None) for name in _slots(kind)}
    return slots | dict(getattr(value, "__dict__", ()))


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> tuple[str, ...]:
    return tuple(
        name
        for base in kind.__mro__
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and not name.startswith("__")
    )


@functools.lru_cache(maxsize=1024)
def is_python(kind: type) -> bool:
    """Whether an instance keeps all its state in attributes, and none in native code."""

    def is_native(base: type) -> bool:
        allocates = isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        return allocates or not base.__flags__ & _HEAP_TYPE

    return all(
        base in (object, types.SimpleNamespace) or not is_native(base) for base in kind.__mro__
    )


@functools.lru_cache(maxsize=1024)
def is_plain(kind: type) -> bool:
    """Whether this is a user's class, whose attributes no library reads unasked."""
    is_tree = jax.tree_util.is_tree_node(kind) or dataclasses.is_dataclass(kind)
    inherited = (base for base in kind.__mro__ if origin(base) != "user")
    is_read = any(
        origin(base) == "installed" or vars(base).keys() & {"__call__", "__getattr__"}
        for base in inherited
    )
    return origin(kind) == "user" and is_python(kind) and not (is_tree or is_read)


# The survey itself

_UNSEEN = {"open", "input", "eval", "exec", "globals", "__import__", "fromfile", "np_random"}
"""Names by which code reads what a survey cannot."""
_UNNAMED = {"getattr", "vars", "__dict__", "__getattribute__", "attrgetter", "methodcaller"}
"""Those by which it reads attributes that it does not name."""
_CACHING = {"jit", "filter_jit", "cond", "switch", "scan", "while_loop", "fori_loop", "map"}
_CACHING |= {"checkpoint", "remat", "filter_checkpoint"}
"""JAX keeps the trace of a function that is given to one of these, whatever it reads."""
_GYMNASIUMS_OWN = {"_np_random", "_np_random_seed", "_episode", "spec"}

_ATOMS = {type(None), type(...), str, bytes, bool, int, float, complex, range, types.CodeType}
_SCALARS = (int, float, str, enum.Enum, np.generic, np.dtype)
_SHAPES = (jax.tree_util.PyTreeDef, jax.ShapeDtypeStruct)
_CONSTANTS = (
    *(jax.core.Tracer, jax.Device, np.ufunc, type(np.sum)),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.WrapperDescriptorType),
    type(vars(Names)["names"]),
)
_CONTAINERS = (tuple, list, set, frozenset, collections.deque, dict, types.MappingProxyType)
_MUTABLE = {np.ndarray, list, types.FunctionType}
"""Of the attributes of our own environments' classes, the kinds that may change within."""
_WRAPPERS = {
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}

_GENERIC = functools.singledispatch(abs).__code__  # type: ignore[attr-defined]

_MOST_VALUES = 2**12
_MOST_JAX_BYTES = 2**10
_MOST_BYTES = 2**20  # of an array that is checked for changes in place


class Same:
    """Equal only to another that holds the very same object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


class ByName(NamedTuple):
    """A user's object, of which only the attributes that code names are followed. So a reward that
    is a callback's method does not seem to change whenever that callback counts a step."""

    value: Any


class Survey:
    """Of some values. With `whole` off, it stops at a user's code, and lists that as `foreign`.

    Any list `reached` gets every value that it came to.
    """

    def __init__(
        self, values: Iterable[Any], *, whole: bool = True, reached: list[Any] | None = None
    ) -> None:
        self.complete = True
        """Whether an equal `key` is sure to mean an equal trace."""
        self.cached_by_jax = False
        """Whether JAX may hold an earlier trace of some of the code."""
        self.has_derivatives = False
        """Whether it defines derivatives of its own, which a trace does not show."""
        self.foreign: list[Any] = []
        self._whole = whole
        self._names: set[str] = set()
        self._unnamed: dict[int, tuple[Any, list[tuple[str, Any]]]] = {}
        self._tokens: list[Any] = []
        self._queue = [self._in_code(each) if callable(each) else each for each in values]
        places: dict[int, int] = {}
        for place, value in enumerate(self._queue):  # which grows, the nearest values first
            kind: type = type(value)
            self._value = value
            if kind in _ATOMS:
                self._tokens += kind, value
            elif places.setdefault(id(value), place) != place:
                self._tokens.append(places[id(value)])
            elif not whole and _is_translated(value):
                self._constant(value)
            elif not whole and _is_foreign(value):
                self.foreign.append(value)
            else:
                _visitor(kind)(self, value)
            if self._unnamed and place == len(self._queue) - 1:
                self._follow_names()
        self.key = tuple(self._tokens)
        if reached is not None:
            reached += self._queue
        del self._queue, self._tokens, self._unnamed
        self._value = None

    def _follow(self, label: Any, values: Collection[Any]) -> None:
        if self._whole and len(self._queue) + len(values) > _MOST_VALUES:
            self._unseen(self._value)
        else:
            self._tokens += label, len(values)
            self._queue += values

    def _constant(self, value: Any) -> None:
        self._tokens.append(Same(value))

    def _unseen(self, value: Any) -> None:
        self._constant(value)
        self.complete = False

    # Data

    def _scalar(self, value: Any) -> None:
        self._tokens += type(value), value

    def _array(self, array: Any) -> None:
        if array.nbytes > _MOST_BYTES or array.dtype.hasobject:
            self._unseen(array)
        else:
            self._tokens += array.dtype, array.shape, zlib.crc32(array.tobytes())

    def _jax_array(self, array: Any) -> None:
        """A small one counts by its values, so that each new environment's need not be traced."""
        is_readable = not jax.numpy.issubdtype(array.dtype, jax.dtypes.extended)
        if is_readable and array.nbytes <= _MOST_JAX_BYTES and not array.is_deleted():
            self._tokens += array.aval, array.sharding, np.asarray(array).tobytes()
        else:
            self._constant(array)

    def _box(self, box: gymnasium.spaces.Box) -> None:
        self._array(box.low)
        self._array(box.high)

    def _container(self, items: Any) -> None:
        has_values = isinstance(items, dict | types.MappingProxyType)
        self._follow(type(items), [*items, *items.values()] if has_values else items)
        if origin_of_module(type(items).__module__) != "pure":
            self._attributes(items)

    def _static(self, static: Static[Any]) -> None:
        self._follow(static, held_by(static).foreign if self._whole else [static.value])

    def _object(self, value: Any) -> None:
        kind: type = type(value)
        self._attributes(value)
        if kind is object:
            self._constant(value)
        elif not is_python(kind):
            self._unseen(value)

    def _attributes(self, value: Any) -> None:
        members = attributes_of(value)
        skipped = _GYMNASIUMS_OWN if isinstance(value, gymnasium.Env | gymnasium.Space) else ()
        names = tuple(name for name in members if name not in skipped)
        self._follow(names, [type(value), *map(members.get, names)])

    def _in_code(self, value: Any) -> Any:
        kind: type = type(value)
        return ByName(value) if self._whole and is_plain(kind) else value

    def _by_name(self, named: ByName) -> None:
        value = named.value
        if id(value) not in self._unnamed:
            members = [*attributes_of(value).items()]
            members += (each for base in type(value).__mro__[:-1] for each in vars(base).items())
            self._unnamed[id(value)] = value, members
        self._tokens += type(value), list(self._unnamed).index(id(value))

    def _follow_names(self) -> None:
        """Go on to those attributes that the code so far has named, or that Python may call."""

        def is_named(name: str, member: Any) -> bool:
            is_special = name.startswith("__") and name != "__init__" and callable(member)
            return name in self._names or (is_special and origin(member) == "user")

        for index, (value, members) in enumerate(self._unnamed.values()):
            named = [each for each in members if is_named(*each)]
            members[:] = (each for each in members if not is_named(*each))
            self._value, followed = value, [member for _, member in named]
            if members and (self._names & _UNNAMED or any(map(_is_library_method, followed))):
                followed, members[:] = [value], []
            if followed:
                self._follow((index, *(name for name, _ in named)), followed)

    # Code

    def _function(self, function: types.FunctionType) -> None:
        if (whose := origin(function)) == "installed":
            self._unseen(function)
            return
        is_generic = function.__code__ is _GENERIC  # whose closure holds a cache as well
        reached = [vars(function)["registry"]] if is_generic else closure_of(function)
        if whose == "user":
            (names, imports), scope = names_in(function.__code__), function.__globals__
            self._names.update(names)
            self.complete &= not imports and _UNSEEN.isdisjoint(names)
            self.cached_by_jax |= not _CACHING.isdisjoint(names)
            reached += [scope[name] for name in names if name in scope]
            reached += named_within(reached, names)
            reached = [vars(function), *map(self._in_code, reached)]
        self._follow(function.__code__, reached)

    def _method(self, method: types.MethodType) -> None:
        is_users = origin(method.__func__) == "user"
        owner = self._in_code(method.__self__) if is_users else method.__self__
        self._follow(types.MethodType, [method.__func__, owner])

    def _wrapper(self, value: Any) -> None:
        self._follow(type(value), [getattr(value, name) for name in _WRAPPERS[type(value)]])

    def _builtin(self, function: Any) -> None:
        owner, name = function.__self__, function.__name__
        self._names.add(name)
        if not isinstance(owner, types.ModuleType):
            self._follow(name, [owner])
        elif origin_of_module(owner.__name__) == "pure" and name not in _UNSEEN:
            self._constant(function)
        else:
            self._unseen(function)

    def _jitted(self, function: Any) -> None:
        self.cached_by_jax |= not str(function.__module__).startswith("jax.")
        self._follow(JITTED, [function.__wrapped__])

    def _differentiable(self, function: Any) -> None:
        if origin(function) == "pure":
            self._constant(function)
        else:
            self.has_derivatives = True
            self._attributes(function)

    def _module(self, module: types.ModuleType) -> None:
        self._constant(module)
        whose = origin_of_module(module.__name__)
        self.complete &= whose != "installed"
        if whose == "user":
            members = members_of(module)
            self._follow(tuple(members), members.values())

    def _class(self, kind: type) -> None:
        self._tokens.append(kind)
        whose = origin_of_module(kind.__module__)
        self.complete &= whose != "installed"
        if whose == "installed":  # a jitted method would miss a change to its object
            methods = (each for base in kind.__mro__ for each in vars(base).values())
            self.cached_by_jax |= any(isinstance(each, JITTED) for each in methods)
        if whose == "user":
            members = members_of(kind)
            self._follow(tuple(members), [*members.values(), *kind.__bases__])
        elif self._whole and kind.__module__.startswith("rollwright.envs"):
            shipped = [members_of(base) for base in _environments_in(kind)]
            values = [each for members in shipped for each in members.values()]
            mutable = [each for each in values if type(each) in _MUTABLE]
            self._follow(tuple(map(Same, shipped)), mutable)


def held_by(static: Static[Any]) -> Survey:
    """A survey that stops at the user's code within it."""
    if static.surveyed is None:
        static.surveyed = Survey([static.value], whole=False)
    return static.surveyed


@functools.lru_cache(maxsize=1024)
def _visitor(kind: type) -> Callable[[Survey, Any], None]:
    visitors: tuple[tuple[Any, Callable[[Survey, Any], None]], ...] = (
        (types.FunctionType, Survey._function),
        (types.MethodType, Survey._method),
        (types.BuiltinFunctionType, Survey._builtin),
        (JITTED, Survey._jitted),
        (DIFFERENTIABLE, Survey._differentiable),
        (types.ModuleType, Survey._module),
        (type, Survey._class),
        (ByName, Survey._by_name),
        (Static, Survey._static),
        (gymnasium.spaces.Box, Survey._box),
        (np.ndarray, Survey._array),
        ((_SCALARS, _SHAPES), Survey._scalar),
        (_CONSTANTS, Survey._constant),
        (jax.Array, Survey._jax_array),
        (_CONTAINERS, Survey._container),
    )
    usual = Survey._wrapper if kind in _WRAPPERS else Survey._object
    return next((visit for kinds, visit in visitors if issubclass(kind, kinds)), usual)


@functools.cache
def _environments_in(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if base.__module__.startswith("rollwright.envs")]


def _is_translated(value: Any) -> bool:
    """A PyTorch module or its class, among settings. It is read when networks are built."""
    kind = value if isinstance(value, type) else type(value)
    return any(base.__module__.startswith("torch.nn.") for base in kind.__mro__)


def _is_foreign(value: Any) -> bool:
    may_hold_code = isinstance(value, types.MethodType | functools.partial | types.ModuleType)
    return may_hold_code or origin(value) != "pure"


def _is_library_method(member: Any) -> bool:
    """Which may read any attribute."""
    function = member.fget if isinstance(member, property) else member
    return isinstance(function, types.FunctionType) and origin(function) != "user"
