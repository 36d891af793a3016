"""Sends configs, with the user's code, to the user's own workers.

A parcel is a pickle, so it only ever goes from a command to the workers that it hired. It is never
written to a run folder, and no worker answers with one.
"""

import base64
import contextlib
import copy
import dataclasses
import functools
import importlib
import inspect
import io
import pickle
import sys
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import gymnasium

from rollwright.envs import registry
from rollwright.errors import SettingError
from rollwright.experiments import references, trust
from rollwright.experiments.config import Config

Sources = dict[str, dict[str, bytes]]
"""For each module or package, its files by their paths from the folder that holds it."""


class _Parcel(NamedTuple):
    sources: Sources
    by_name: bytes
    """The configs, with importable code by its name, and the registrations of their ids."""
    by_value: bytes | None
    """The same with the user's modules as they are in memory, where a script may change them."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if value is dataclasses.MISSING:  # a copy would look like a field's default
            return getattr, (dataclasses, "MISSING")
        reduced = super().reducer_override(value)
        is_module = isinstance(value, type) and type(value).__module__.startswith("equinox.")
        if is_module and reduced is not NotImplemented:
            return type(value), (value.__name__, value.__bases__, _body_of(value))
        return reduced


def _body_of(module: Any) -> dict[str, Any]:
    """Equinox reads a class's fields as it is made, but cloudpickle would add them afterwards."""
    generated = ("__dataclass_", "__abstract", "_abc_", "__dict__", "__weakref__", "__match_args__")
    body = {name: each for name, each in vars(module).items() if not name.startswith(generated)}
    if module.__dataclass_params__.init:
        del body["__init__"]
    own = inspect.get_annotations(module)
    fields = {each.name: copy.copy(each) for each in dataclasses.fields(module) if each.name in own}
    return body | fields | {"__qualname__": module.__qualname__}


def _pickled(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class Packer:
    """For one command. It reads each source once, so an edit does not reach half of a sweep."""

    def __init__(self) -> None:
        self._sources_of = functools.cache(_sources_of)

    def pack(self, configs: Sequence[Config]) -> str:
        """Runs that differ only in their numbers, as text for a message."""
        first, code = configs[0], configs[0].code()
        ids = [each for each in (first.env, *first.run.tasks) if isinstance(each, str)]
        for text in (text for text in ids if ":" in text):
            with contextlib.suppress(SettingError):  # perhaps only the workers have it
                references.import_module(text)  # which shows what else it needs
        specs = [_portable(gymnasium.registry[each]) for each in ids if each in gymnasium.registry]
        homes = (getattr(spec.entry_point, "__module__", None) for spec in specs)
        has_code = code or trust.mentioned(first.described(digests=False))
        modules = _own_modules() if has_code or any(map(references.is_own, homes)) else []
        digests = (first.digests(), _digest_of_the_rest(first, specs)) if modules else None
        contents = configs, specs, digests
        try:
            by_name = _pickled(contents)
        except Exception as error:
            names = ", ".join(str(each) for listed in code.values() for each in listed)
            raise SettingError(
                f"Cannot send {names or first.env} to the workers: {error}. Make what cannot be "
                "pickled inside the function or class, or put the code in a module."
            ) from error
        by_value = None
        if modules:
            with contextlib.suppress(Exception), _by_value(modules):  # it is seldom needed
                by_value = _pickled(contents)
        tops = {module.__name__.partition(".")[0] for module in modules}
        parcel = _Parcel({top: self._sources_of(top) for top in tops}, by_name, by_value)
        return base64.b64encode(pickle.dumps(parcel)).decode()


def _digest_of_the_rest(config: Config, specs: Sequence[Any]) -> str:
    """Of the code that a config has no digest for: its callbacks, and what makes its ids."""
    targets = (each.target for each in config.run.callback)
    callbacks = [each if hasattr(each, "__qualname__") else type(each) for each in targets]
    return references.digest([*callbacks, *(spec.entry_point for spec in specs)])


def _own_modules() -> list[types.ModuleType]:
    """The user's, of those that have been imported."""
    tops = {name.partition(".")[0] for name in list(sys.modules)} - {"__main__", "__mp_main__"}
    found = (
        sys.modules.get(top) for top in tops if references.locate(top) and references.is_own(top)
    )
    return [module for module in found if isinstance(module, types.ModuleType)]


def _sources_of(top: str) -> dict[str, bytes]:
    spec = references.locate(top)
    if spec is None:
        return {}
    place = references.location(spec)
    files = place.rglob("*.py") if place.is_dir() else [place] * (place.suffix == ".py")
    return {
        Path(top, file.relative_to(place)).as_posix()
        if place.is_dir()
        else f"{top}.py": file.read_bytes()
        for file in files
        if file.is_file()
    }


def _portable(spec: gymnasium.envs.registration.EnvSpec) -> Any:
    """With the user's class in the place of its name, so that it travels as other code does."""
    module = spec.entry_point.partition(":")[0] if isinstance(spec.entry_point, str) else ""
    if module in sys.modules and references.is_own(module) and not module.startswith("gymnasium."):
        with contextlib.suppress(AttributeError, ValueError):  # making it says what is wrong
            creator: Any = gymnasium.envs.registration.load_env_creator(str(spec.entry_point))
            return dataclasses.replace(spec, entry_point=creator)
    return spec


@contextlib.contextmanager
def _by_value(modules: Sequence[types.ModuleType]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def unpack(text: str, scratch: Path) -> list[Config]:
    """In a worker. The sources that it lacks, or has in another version, go into `scratch`."""
    parcel: _Parcel = pickle.loads(base64.b64decode(text))
    for top, files in parcel.sources.items():
        if top not in sys.modules and not files.items() <= _sources_of(top).items():
            for name, content in files.items():
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                (scratch / name).write_bytes(content)
            if str(scratch) not in sys.path:
                sys.path.insert(0, str(scratch))
            importlib.invalidate_caches()
    try:
        configs, specs, digests = pickle.loads(parcel.by_name)
        changed = configs[0].changed_code({"digests": digests[0]}) if digests else []
        if digests and parcel.by_value and digests[1] != _digest_of_the_rest(configs[0], specs):
            changed.append("a callback or an id")
    except (AttributeError, ImportError):  # as for a class that a script added to its module
        if parcel.by_value is None:
            raise
        changed = ["a setting"]
    if changed:
        if parcel.by_value is None:
            raise SettingError(
                f"The code for {', '.join(changed)} has changed since its module was imported, and "
                "cannot be pickled as it is now. Change it in its file, so that workers get it too."
            )
        configs, specs, _ = pickle.loads(parcel.by_value)
    for spec in specs:
        with contextlib.suppress(SettingError):
            registry.find_spec(spec.id)  # or a library that registers it later would complain
        gymnasium.registry[spec.id] = spec
    for config in configs:
        config.register()
    return list(configs)
