"""Traced programs, kept between runs of the command line.

JAX finds a compiled program in the cache only after tracing it again, which takes longer than a
short run trains. So the trace is kept too, under a digest of all that it was made from. That can
be known only if all the code is ours and nobody has patched it, so only the command line asks for
this, and a program that holds any other function or class is traced as usual.
"""

import functools
import hashlib
import io
import json
import os
import pickle
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import jax
from jax import export
from jax.tree_util import PyTreeDef

from rollwright.maths.layout import Layout
from rollwright.settings.static import Static
from rollwright.training.cache import enabled_cache
from rollwright.training.compiling import Size, jitted, options

_VERSIONED = ("jax", "jaxlib", "equinox", "optax", "numpy", "gymnasium")
_KNOWN = {"rollwright", "builtins", "collections", "copyreg", *_VERSIONED}
UNDESCRIBABLE = (pickle.PicklingError, TypeError, AttributeError)


def call(
    method: Any, owner: Any, *arguments: Any, size: Size = "large", donated: tuple[int, ...] = ()
) -> Any:
    """`method(owner, *arguments)`, compiled as `jitted` would."""
    if _CODE is not None and enabled_cache() is not None and jax.default_backend() == "cpu":
        leaves, structure = jax.tree.flatten(arguments)
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        if (kept := _kept(method, owner, structure, shapes, size, donated)) is not None:
            return kept[1].unflatten(kept[0](*leaves))
    return jitted(method, size=size, donated=donated)(owner, *arguments)


@functools.lru_cache(maxsize=64)
def _kept(
    method: Any, owner: Any, structure: Any, shapes: Any, size: Size, donated: tuple[int, ...]
) -> tuple[Callable[..., Any], Any] | None:
    """A function from leaves to leaves, and the structure of its result."""
    cache = enabled_cache()
    assert cache is not None
    try:
        key = f"trace-{_digest(method.__qualname__, owner, structure, shapes)}"
    except UNDESCRIBABLE:
        return None
    given = list(_subtrees(structure))
    if (entry := cache.get(key)) is None:
        try:
            entry = _traced(functools.partial(method, owner), structure, shapes, given)
        except NotImplementedError:  # it calls back into Python
            return None
        cache.put(key, entry)
    outline, _, trace = entry.partition(b"\n")
    parts = enumerate(structure.children())
    owners = [index for index, part in parts for _ in range(part.num_leaves)]
    function = jax.jit(
        export.deserialize(bytearray(trace)).call,
        donate_argnums=[leaf for leaf, index in enumerate(owners) if index in donated],
        compiler_options=options(size),
    )
    return function, _from_outline(json.loads(outline), given)


def _traced(function: Callable[..., Any], structure: Any, shapes: Any, given: list[Any]) -> bytes:
    outlines = []

    def on_leaves(*leaves: Any) -> list[Any]:
        results, result = jax.tree.flatten(function(*structure.unflatten(leaves)))
        outlines.append(_outline(result, given))
        return results

    traced = export.export(jax.jit(on_leaves))(*(jax.ShapeDtypeStruct(*each) for each in shapes))
    return json.dumps(outlines[0]).encode() + b"\n" + traced.serialize()


def _subtrees(structure: Any) -> Any:
    yield structure
    for child in structure.children():
        yield from _subtrees(child)


def _outline(structure: Any, given: list[Any]) -> Any:
    """A structure as plain data: its place among the `given` ones, or its class and children."""
    if structure in given:
        return given.index(structure)
    kind, keys = structure.node_data()
    if not (kind in (dict, list, type(None)) or issubclass(kind, tuple)):
        raise NotImplementedError
    children = [_outline(child, given) for child in structure.children()]
    return [kind.__module__, kind.__qualname__, keys if kind is dict else None, children]


def _from_outline(outline: Any, given: list[Any]) -> Any:
    if isinstance(outline, int):
        return given[outline]
    module, name, keys, children = outline
    kind = type(None) if name == "NoneType" else getattr(sys.modules[module], name)
    parts = [_from_outline(child, given) for child in children]
    return PyTreeDef.from_node_data_and_children(
        jax.tree_util.default_registry, (kind, keys), parts
    )


class _Describer(pickle.Pickler):
    """Writes out a value's whole contents, only to be hashed. Nothing reads them back."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Static | Layout):  # by what makes two equal, without their caches
            return list, ([value.contents if isinstance(value, Static) else value.identity],)
        module = getattr(value, "__module__", None) if callable(value) else None
        if module is not None and module.partition(".")[0] not in _KNOWN:
            raise pickle.PicklingError
        return NotImplemented


def _digest(*inputs: Any) -> str:
    described = io.BytesIO()
    describer = _Describer(described)
    describer.fast = True  # or equal values would differ by which of their parts are shared
    describer.dump((inputs, repr(jax.config.values), _CODE))
    return hashlib.sha256(described.getvalue()).hexdigest()


def _code() -> tuple[list[str], bytes]:
    """The libraries' versions, and a digest of our own source."""
    source = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        source.update(file.read_bytes())
    return [sys.version, *(import_module(name).__version__ for name in _VERSIONED)], source.digest()


_CODE = _code() if "ROLLWRIGHT_KEEP_TRACES" in os.environ else None  # as it was imported
