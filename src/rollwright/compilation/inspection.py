"""What Python can say of a function, a class or a module: whose it is, and what it refers to."""

import dataclasses
import dis
import functools
import site
import sys
import sysconfig
import types
from typing import Any, Literal, NamedTuple

import jax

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
