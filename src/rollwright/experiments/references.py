"""Users' code in the settings of a run: named as `module:object`, or given as an object."""

import dataclasses
import dis
import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import re
import site
import sys
import sysconfig
import traceback
import types
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

import numpy as np

from rollwright.errors import RollwrightError, SettingError, unknown
from rollwright.settings.declaration import Missing, Settings
from rollwright.settings.plain import to_plain
from rollwright.settings.schedules import Linear

IN_PYTHON = "<python>"
"""Stands for the module of code that cannot be imported, such as a script's or a lambda."""
_REFERENCE = re.compile(rf"({IN_PYTHON}:.+|[^\W\d][\w.]*:[^\W\d][\w.]*)")
_DISTRIBUTIONS = {
    name: name.replace("_", "-")
    for name in (
        *("rl_zoo3", "stable_baselines3", "sb3_contrib"),
        *("minigrid", "highway_env", "panda_gym", "gymnasium_robotics"),
    )
}
"""What to install for the modules that RL Zoo's files and their users name."""


# Finding modules


def locate(module: str) -> ModuleSpec | None:
    """That of the module's top package, found without running anything.

    The current folder comes last, so that it hides no package.
    """
    top = module.partition(".")[0]
    try:
        return importlib.util.find_spec(top) or PathFinder.find_spec(top, [str(Path.cwd())])
    except (ImportError, OSError, ValueError):
        return None


def location(spec: ModuleSpec) -> Path:
    """The file of a module, or the folder of a package."""
    return Path(next(iter(spec.submodule_search_locations or ()), spec.origin or "")).resolve()


@functools.cache
def _libraries() -> list[Path]:
    folders = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    return [Path(each).resolve() for each in folders]


def is_own(module: str | None) -> bool:
    """Whether this module is the user's, rather than Python's, ours or an installed library's."""
    top = (module or "builtins").partition(".")[0]
    if top != "__main__" and top in (*sys.stdlib_module_names, "rollwright"):
        return False
    spec = None if top == "__main__" else locate(top)
    return spec is None or not any(map(location(spec).is_relative_to, _libraries()))


def make_importable(text: str) -> None:
    """Let Python find the module of `module:name`, if that lies in the current folder.

    The folder is not searched otherwise, since libraries try optional imports, and it may be a
    stranger's.
    """
    top = text.rpartition(":")[0].partition(".")[0]
    if top in sys.stdlib_module_names:
        raise SettingError(
            f"{text} is in Python's own library, which is never called for a setting. If the "
            f"module {top} is your own, rename it."
        )
    if top and top not in sys.modules:
        importlib.invalidate_caches()  # it may have been written a moment ago
        if locate(top) is not None and importlib.util.find_spec(top) is None:
            sys.path.append(str(Path.cwd()))


def import_module(text: str) -> types.ModuleType:
    """The module of `module:name`."""
    name = text.rpartition(":")[0]
    make_importable(text)
    try:
        return importlib.import_module(name)
    except Exception as error:
        problem = problem_in(error)
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            problem = f"there is no module {name}, installed or in the current folder."
            problem += " Leave out the .py." * name.endswith(".py")
            if error.name in _DISTRIBUTIONS:
                problem += f" Run pip install {_DISTRIBUTIONS[error.name]}."
        raise SettingError(f"Cannot import {text}: {problem}") from error


def problem_in(error: Exception) -> str:
    """A sentence on what a user's code raised, and where. A bare `assert` shows its own line."""
    first, last = (traceback.extract_tb(error.__traceback__)[index] for index in (0, -1))
    is_placed = last != first and not last.filename.startswith("<")
    where = f" ({last.filename}, line {last.lineno})" if is_placed else ""
    return f"{type(error).__name__}: {str(error).rstrip('.') or last.line}{where}."


def find(reference: str) -> Any:
    """The object that `module:object` names."""
    found: Any = import_module(reference)
    for name in reference.rpartition(":")[2].split("."):
        if not hasattr(found, name):
            known = [each for each in dir(found) if not each.startswith("_")]
            raise SettingError(f"Cannot import {reference}. {unknown('name', name, known)}")
        found = getattr(found, name)
    return found


def is_reference(value: Any) -> bool:
    """Whether this is text of the form `module:object`."""
    return isinstance(value, str) and _REFERENCE.fullmatch(value) is not None


def _reference_to(target: Any) -> str | None:
    """Through the outermost package that has it: `optax:adam`, not `optax._src.alias:adam`."""
    name, module = getattr(target, "__qualname__", ""), getattr(target, "__module__", None) or ""
    parts = module.split(".")
    if parts[0] in ("__main__", *sys.stdlib_module_names) or locate(module) is None:
        return None
    for package in (".".join(parts[: end + 1]) for end in range(len(parts))):
        found: Any = sys.modules.get(package)
        for part in name.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        if found is target:
            return f"{package}:{name}"
    return None


# Code within settings


@dataclasses.dataclass(frozen=True, eq=False)
class Code:
    """A class, a function or any other object that a file can only name."""

    reference: str
    target: Any
    """A `Missing`, if a file names code that was given in Python."""
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_instantiated: bool = False
    """Whether the target is a class that stands for an instance."""

    @classmethod
    def of(cls, target: Any) -> "Code":
        """For a reference or an object."""
        if not isinstance(target, str):
            name = getattr(target, "__name__", None) or type(target).__name__
            name = target.name if isinstance(target, Missing) else name
            return cls(_reference_to(target) or f"{IN_PYTHON}:{name}", target)
        module, _, name = target.partition(":")
        found = Missing(name) if module == IN_PYTHON else find(target)
        return cls(target, found)

    def instantiated(self) -> "Code":
        """Standing for an instance, if it is a class."""
        is_class = isinstance(self.target, type | Missing)
        return dataclasses.replace(self, is_instantiated=True) if is_class else self

    def with_arguments(self, arguments: Mapping[str, Any]) -> "Code":
        """With more keywords for the class or the function."""
        if arguments and not callable(self.target):
            raise SettingError(f"{self} takes no arguments: it is no class or function.")
        if arguments and (isinstance(self.target, type) or inspect.isfunction(self.target)):
            try:
                inspect.signature(self.target).bind_partial(**arguments)
            except TypeError as error:
                raise SettingError(f"{self} {error}.") from None
        return dataclasses.replace(self, arguments={**self.arguments, **arguments})

    def make(self) -> Any:
        """What the setting takes: a new instance, or else the target with its arguments bound."""
        if not self.is_instantiated or self.is_missing:
            return self._bound
        try:
            return self.target(**objects(self.arguments))
        except (RollwrightError, TypeError, ValueError) as error:
            raise SettingError(f"Cannot make {self}: {str(error).rstrip('.')}.") from error

    @functools.cached_property
    def _bound(self) -> Any:
        """Always the same object, so that the seeds of a run share one compiled program."""
        if not self.arguments or self.is_missing:
            return self.target
        return functools.partial(self.target, **objects(self.arguments))

    @functools.cached_property
    def digest(self) -> str:
        """Of what the code did when first asked, whatever its name, comments and place."""
        return digest(self.target)

    @property
    def label(self) -> str:
        """For a folder's name. A lambda, a closure or an instance is told apart by its digest."""
        is_named = self.is_importable or "<" not in getattr(self.target, "__qualname__", "<")
        return str(self).replace(":", ".") if is_named else f"{self.name.strip('<>')}-{self.digest}"

    def __getstate__(self) -> dict[str, Any]:
        """A worker takes its own digest, to tell whether it has the same code."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def is_missing(self) -> bool:
        """Whether it was given in Python, and is known here only by name."""
        return isinstance(self.target, Missing)

    @property
    def is_importable(self) -> bool:
        """Whether another process can find it by its reference."""
        return not self.reference.startswith(IN_PYTHON)

    @property
    def name(self) -> str:
        """Without the module."""
        return self.reference.partition(":")[2]

    def __str__(self) -> str:
        return self.reference.removeprefix(f"{IN_PYTHON}:")

    __repr__ = __str__


def takes_class(name: str) -> bool:
    """Whether the setting of this name takes a class or a factory, rather than an instance."""
    return name.endswith(("_class", "_cls", "learner", "wrapper"))


def with_code(value: Any, *, is_class: bool = False, is_text: bool = False) -> Any:
    """A setting's value, with a `Code` for each reference and each object in it.

    A class stands for an instance, unless the setting `is_class`. If the setting `is_text`, then
    what looks like a reference stays text.
    """
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Code | Linear | int | float | np.generic | None):
        return value
    if type(value) in (list, tuple):
        return type(value)(with_code(item, is_class=is_class, is_text=is_text) for item in value)
    if isinstance(value, Mapping):
        items = {name: _argument(name, item, is_text) for name, item in value.items()}
        if not any(code_in(items)) and items == value:
            return value  # which may know its lines in a file
        if is_text or not isinstance(head := items.get("name"), Code):
            return items
        del items["name"]
        return (head if is_class else head.instantiated()).with_arguments(items)
    if isinstance(value, str):
        if not is_reference(value) or (is_text and not value.startswith(IN_PYTHON)):
            return value
    elif is_text:
        return Code(f"{IN_PYTHON}:{Code.of(value).name}", value)
    elif isinstance(value, Settings) and is_ours(type(value)) and value.describe() is not None:
        return with_code(value.describe())
    elif isinstance(value, Settings) and _is_made_from_values(value):
        return with_code({"name": type(value), **value.values()})
    elif isinstance(value, functools.partial) and inspect.isroutine(value.func) and not value.args:
        return Code.of(value.func).with_arguments(with_code(value.keywords, is_text=True))
    code = Code.of(value)
    return code if is_class or code.is_missing else code.instantiated()


def _is_made_from_values(part: Settings) -> bool:
    return type(part).__init__ is Settings.__init__ and "name" not in part.values()


def _argument(name: Any, value: Any, is_text: bool) -> Any:
    """Within a dictionary a class is itself, and only `{name: class}` stands for an instance."""
    if type(value) in (list, tuple):
        return type(value)(_argument(name, item, is_text) for item in value)
    is_class = takes_class(str(name)) or not isinstance(value, Mapping)
    return with_code(value, is_class=is_class, is_text=is_text)


def not_stored(missing: Mapping[str, Code]) -> SettingError:
    """The error for a run whose code, by setting, cannot be imported."""
    names = ", ".join(f"{name}={code}" for name, code in missing.items())
    flags = ", ".join(f"{name}: MODULE:NAME" for name in missing)
    return SettingError(
        f"This run was given code in Python ({names}), and run folders hold no code. Make "
        "the same call again, with the same out=; or put that code in a module, and pass "
        f'--code "{{{flags}}}". A new run takes it as any other setting.'
    )


def named_in(value: Any) -> Iterator[str]:
    """The references in plain data."""
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from named_in(item)
    elif is_reference(value):
        yield value


def substituted(value: Any, reference: str, code: Any) -> Any:
    """Plain data, with `code` in the place of that reference."""
    if isinstance(value, Mapping):
        return {name: substituted(item, reference, code) for name, item in value.items()}
    if isinstance(value, list):
        return [substituted(item, reference, code) for item in value]
    return code if value == reference else value


def is_ours(kind: type) -> bool:
    """Whether rollwright ships this class."""
    return kind.__module__.partition(".")[0] == "rollwright"


def code_in(value: Any) -> Iterator[Code]:
    """All of it, that in arguments too."""
    if isinstance(value, Code):
        yield value
        yield from code_in(value.arguments)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from code_in(item)


def objects(value: Any) -> Any:
    """Undo `with_code`."""
    if isinstance(value, Code):
        return value.make()
    if not any(code_in(value)):
        return value
    if isinstance(value, Mapping):
        return {name: objects(item) for name, item in value.items()}
    return type(value)(map(objects, value))


def as_data(value: Any, *, keep_code: bool = False) -> Any:
    """Plain data, in which code is its reference, or `{name: reference, argument: value}`."""
    if isinstance(value, Code) and not keep_code:
        if not (value.arguments or value.is_instantiated):
            return value.reference
        return {"name": value.reference, **as_data(value.arguments)}
    if isinstance(value, Mapping):
        return {name: as_data(item, keep_code=keep_code) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_data(item, keep_code=keep_code) for item in value]
    return value if isinstance(value, Code) else to_plain(value, {})


# Digests

_SPECIAL_METHODS = ("__init__", "__post_init__", "__call__")


def digest(value: Any) -> str:
    """Equal in any process for the same own code, with the same values in the names that it uses.

    It is taken from bytecode, so it differs between versions of Python.
    """
    return hashlib.sha256(repr(_contents(value, {})).encode()).hexdigest()[:8]


def _contents(value: Any, seen: dict[int, Any]) -> Any:
    if isinstance(value, int | float | complex | str | bytes | None):
        return value
    if isinstance(value, set | frozenset):
        return sorted(repr(_contents(item, {})) for item in value)
    if isinstance(value, tuple):
        return [_contents(item, seen) for item in value]
    if hasattr(type(value), "__array__") and hasattr(value, "dtype"):
        is_numbers = getattr(value.dtype, "kind", "O") in "biufc"
        return hashlib.sha256(np.asarray(value).tobytes() if is_numbers else b"").hexdigest()
    if id(value) in seen:
        return ...
    seen[id(value)] = value
    return _contents(tuple(_parts(value)), seen)


def _parts(value: Any) -> Iterator[Any]:
    """What an object is made of. A library's functions and classes are only named."""
    if isinstance(value, dict | list):
        yield from value.items() if isinstance(value, dict) else value
    elif isinstance(value, types.ModuleType):
        yield value.__name__
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, type) and not is_own(value.__module__):
        yield value.__qualname__
    elif isinstance(value, type):
        yield value.__bases__
        for name, member in sorted(vars(value).items()):
            if name in _SPECIAL_METHODS or not name.startswith(("__", "_abc_")):
                yield name, member
    elif isinstance(value, types.FunctionType):
        yield from _parts_of_function(value)
    elif "__wrapped__" in dir(value):  # as under jax.jit or staticmethod
        yield value.__wrapped__
    else:
        yield type(value), getattr(value, "__name__", None)
        if is_own(type(value).__module__) or callable(value) or dataclasses.is_dataclass(value):
            yield from sorted(getattr(value, "__dict__", {}).items())


def _parts_of_function(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        yield cell.cell_contents if cell != types.CellType() else None
    if not is_own(function.__globals__.get("__name__", "__main__")):
        yield function.__qualname__
        return
    yield function.__defaults__, function.__kwdefaults__
    steps = list(_instructions(function.__code__))
    names = sorted({name for _, name in steps if isinstance(name, str)})
    used = {name for operation, name in steps if operation == "LOAD_GLOBAL"}
    yield tuple(steps)
    for name in sorted(used & function.__globals__.keys()):
        yield (found := function.__globals__[name])
        if isinstance(found, types.ModuleType) and is_own(found.__name__):
            yield tuple(map(vars(found).get, names))


def _instructions(code: types.CodeType) -> Iterator[tuple[str, Any]]:
    for each in dis.get_instructions(code):
        if isinstance(each.argval, types.CodeType):
            yield from _instructions(each.argval)
        else:
            yield each.opname, each.argval
