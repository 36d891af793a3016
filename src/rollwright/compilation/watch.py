"""A survey's result, kept under watch: cheap enough to ask at every step."""

import collections
import itertools
import operator
import types
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from rollwright.compilation.survey import (
    ByName,
    Survey,
    attributes_of,
    names_in,
    origin,
    origin_of_module,
)
from rollwright.settings.hyperparameters import Static

_MOST_BYTES = 2**20  # of an array that is checked for changes in place, as in a survey
_VALUES = (bool, int, float, str, bytes, np.generic)
"""Kinds of which an equal one is as good as the same one."""


class Watch:
    """Tells whether anything that some code could read has changed since this was made.

    A survey finds the places that hold what the code reads. Reading those again takes no walk.
    """

    def __init__(self, values: Iterable[Any]) -> None:
        reached: list[Any] = []
        Survey(values, reached=reached)
        distinct = {id(each): each for each in reached}.values()
        functions = [each for each in distinct if _is_users_function(each)]
        self._names = {name for each in functions for name in names_in(each.__code__).names}
        self._views: list[Collection[Any]] = []
        self._entries: dict[tuple[int, str], dict[str, Any]] = {}
        self._attributes: list[tuple[Any, str]] = []
        self._arrays: list[Any] = []
        self._classes: set[type] = set()
        for value in distinct:
            self._add(value)
        self._scopes, self._keys = [*self._entries.values()], [name for _, name in self._entries]
        self._seen, self._bytes = self._read()

    @property
    def has_changed(self) -> bool:
        try:
            now, contents = self._read()
        except (ValueError, RuntimeError):  # a variable was deleted, or another thread is writing
            return True
        if len(now) != len(self._seen) or contents != self._bytes:
            return True
        if any(map(operator.is_not, now, self._seen)):
            differ = map(operator.is_not, now, self._seen)
            pairs = itertools.compress(zip(now, self._seen, strict=True), differ)
            return not all(itertools.starmap(_are_equal, pairs))
        return False

    def _read(self) -> tuple[list[Any], list[bytes]]:
        now = [*itertools.chain.from_iterable(self._views)]
        now += map(dict.get, self._scopes, self._keys)
        if self._attributes:
            now += [getattr(owner, name, None) for owner, name in self._attributes]
        return now, [*map(np.ndarray.tobytes, self._arrays)]

    def _add(self, value: Any) -> None:
        kind: type = type(value)
        if kind is types.FunctionType:
            self._add_function(value)
        elif kind is ByName:
            self._add_named(getattr(value.value, "__dict__", {}), self._names)
            self._add_slots(value.value)
            self._add_class(type(value.value))
        elif issubclass(kind, types.ModuleType):
            if origin_of_module(value.__name__) == "user":
                self._views.append(vars(value).values())
            else:
                self._add_named(vars(value), self._names & vars(value).keys())
        elif issubclass(kind, type):
            self._add_class(value)
        elif issubclass(kind, np.ndarray):
            if value.nbytes <= _MOST_BYTES:
                self._arrays.append(value)
        elif not issubclass(kind, (Static, types.MethodType)):
            if issubclass(kind, dict | types.MappingProxyType):
                self._views += value.keys(), value.values()
            elif issubclass(kind, list | set | collections.deque):
                self._views += value, (None,)  # which marks its end
            if type(attributes := getattr(value, "__dict__", None)) is dict:
                self._views.append(attributes.values())
            if origin(value) == "user":
                self._add_slots(value)

    def _add_function(self, function: types.FunctionType) -> None:
        if origin(function) != "user":
            return
        self._add_named(function.__globals__, names_in(function.__code__).names)
        self._views += vars(function).values(), (function.__kwdefaults__ or {}).values()
        self._attributes += (function, "__code__"), (function, "__defaults__")
        cells = function.__closure__ or ()
        self._attributes += [(cell, "cell_contents") for cell in cells if cell != types.CellType()]

    def _add_named(self, scope: dict[str, Any], names: Iterable[str]) -> None:
        self._entries |= {(id(scope), name): scope for name in names}

    def _add_slots(self, value: Any) -> None:
        slots = attributes_of(value).keys() - getattr(value, "__dict__", {}).keys()
        self._attributes += [(value, name) for name in slots]

    def _add_class(self, kind: type) -> None:
        for base in set(kind.__mro__) - self._classes:
            if origin(base) == "user" or base.__module__.startswith("rollwright.envs"):
                self._views.append(vars(base).values())
        self._classes.update(kind.__mro__)


def _is_users_function(value: Any) -> bool:
    return type(value) is types.FunctionType and origin(value) == "user"


def _are_equal(one: Any, other: Any) -> bool:
    return type(one) is type(other) and isinstance(one, _VALUES) and bool(one == other)
