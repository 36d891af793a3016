"""From a PyTorch features extractor's class to an encoder. `build_encoder` reaches this by name.

The module is recorded on two sizes of batch, which shows the sizes that follow the batch's. It is
also recorded in both modes, which may differ only by dropout and batch statistics.
"""

import collections
import copy
import itertools
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from rollwright.errors import RollwrightError, SettingError
from rollwright.interop.torch.calls import kind_of
from rollwright.interop.torch.recording import Recording, place
from rollwright.interop.torch.rewrites import VAST
from rollwright.maths.layout import Layout
from rollwright.networks.layers import Initializer
from rollwright.networks.translated.encoder import TranslatedEncoder, is_transposed, prepared
from rollwright.networks.translated.graph import (
    MOST_NODES,
    Graph,
    Node,
    Rows,
    from_data,
    to_data,
)
from rollwright.settings.networks import EncoderSettings

_FEW, _MORE = 2, 3  # rows
_DTYPES = {"float": np.float32, "int": np.int32, "bool": np.bool_}
_STATISTICS = {"mean": "running_mean", "variance": "running_var", "steps": "num_batches_tracked"}


class Origin(NamedTuple):
    """Where one of an encoder's arrays comes from."""

    name: str
    """In the module's `state_dict`, unless it is a constant."""
    order: tuple[int, ...] | None = None
    """Of its axes, if we keep them in another."""

    def taken_from(self, array: Any, dtype: Any) -> Any:
        """Our array, from theirs."""
        array = np.clip(array, -VAST, VAST) if np.isinf(array).any() else array
        return np.array(array.transpose(self.order) if self.order else array, dtype, order="C")


class Extractor(NamedTuple):
    """A module, its translation, and the origin of each of that one's arrays."""

    module: nn.Module
    encoder: TranslatedEncoder
    origins: dict[str, Origin]


def translate(layout: Layout, settings: EncoderSettings, initializer: Initializer) -> Extractor:
    """Make the module as SB3 would, seeded by the `initializer`, and translate it."""
    build: Any = settings.features_extractor_class
    name = getattr(getattr(build, "func", build), "__name__", "features_extractor_class")
    seed = int(initializer.generator.integers(2**31))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        module = _built(name, build, _space_for_pytorch(layout, seed), settings)
        _recorded(name, module, layout, _FEW, is_training=False)  # lazy layers get their weights
        if initializer.orthogonal:
            module.apply(_make_orthogonal)
        graph, tensors = _graph(name, module, layout)
    graph, origins = _stored_for_kernels(graph)
    tensors = dict(module.named_buffers()) | tensors
    arrays = {path: _array(origin, tensors.get(origin.name)) for path, origin in origins.items()}
    try:
        encoder = TranslatedEncoder(
            from_data(to_data(graph)), arrays, layout, scale_images=settings.normalize_images
        )
    except RollwrightError:
        raise
    except ValueError as error:
        raise SettingError(f"Cannot translate {name} to JAX: {error}.") from error
    if getattr(module, "features_dim", encoder.size) != encoder.size:
        raise SettingError(
            f"{name} gives {encoder.size} features, but its features_dim is {module.features_dim}."
        )
    return Extractor(module, encoder, origins)


def _array(origin: Origin, tensor: torch.Tensor | None) -> Any:
    if tensor is None or origin.name.endswith(_STATISTICS["steps"]):
        return np.zeros((), np.float32)
    kind = kind_of(tensor.dtype)
    values = (tensor.float() if kind == "float" else tensor).detach().numpy()
    return origin.taken_from(values, _DTYPES[kind])


# Making the module


def _space_for_pytorch(layout: Layout, seed: int) -> spaces.Space[Any]:
    """A copy, which the module may sample from, whose images have their channels first."""

    def turned(space: Any, leaves: Any) -> Any:
        if isinstance(space, spaces.Dict):
            return spaces.Dict([(key, turned(part, leaves)) for key, part in space.items()])
        if isinstance(space, spaces.Tuple):
            return spaces.Tuple(turned(part, leaves) for part in space)
        if is_transposed(leaf := next(leaves)):
            return spaces.Box(0, 255, (leaf.shape[2], *leaf.shape[:2]), np.uint8)
        return copy.deepcopy(space)

    space = turned(layout.space, iter(layout.leaves))
    space.seed(seed)
    return space


def _built(name: str, build: Callable[..., Any], space: Any, settings: EncoderSettings) -> Any:
    keywords = {  # a network that is passed in is the user's to keep as it is
        key: copy.deepcopy(value) if isinstance(value, nn.Module) else value
        for key, value in settings.features_extractor_kwargs.items()
    }
    bases = {base.__name__ for base in getattr(build, "__mro__", ())}
    if not settings.normalize_images and bases & {"NatureCNN", "CombinedExtractor"}:
        keywords["normalized_image"] = True  # as in SB3
    try:
        module = build(space, **keywords)
    except RollwrightError:
        raise
    except Exception as error:
        raise SettingError(
            f"Cannot make {name} for {space}, with features_extractor_kwargs={keywords!r:.200}: "
            f"{error!r:.300}."
        ) from error
    if not isinstance(module, nn.Module):
        raise SettingError(f"{name} must give a PyTorch module, or take key= for an Equinox one.")
    for path, layer in module.named_modules():
        if getattr(layer, "track_running_stats", False) and layer.momentum is None:
            raise SettingError(f"Cannot translate {name} to JAX: {path} has momentum=None.")
        if layer._backward_hooks or layer._backward_pre_hooks:
            raise SettingError(
                f"Cannot translate {name} to JAX: {path or name} has a backward hook."
            )
    return module.cpu()


def _make_orthogonal(layer: nn.Module) -> None:
    """The layers, and the gain, of SB3's `ortho_init`."""
    if isinstance(layer, nn.Linear | nn.Conv2d) and not nn.parameter.is_lazy(layer.weight):
        nn.init.orthogonal_(layer.weight, 2**0.5)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


# Recording it


def _recorded(
    name: str,
    module: nn.Module,
    layout: Layout,
    rows: int,
    *,
    is_training: bool,
    with_dropout: bool = False,
) -> Recording:
    examples = (np.stack([np.clip(0.0, leaf.low, leaf.high)] * rows) for leaf in layout.leaves)
    with torch.inference_mode():
        leaves = [
            torch.tensor(prepared(layout, leaf, example, scale_images=True)).contiguous()
            for leaf, example in zip(layout.leaves, examples, strict=True)
        ]
    recording = Recording(module, is_training=is_training, with_dropout=with_dropout)
    before, result = dict(module.named_buffers()), None
    try:
        if any(map(nn.parameter.is_lazy, module.parameters())):
            module(layout.join(leaf.clone() for leaf in leaves))
            recording = Recording(module, is_training=is_training, with_dropout=with_dropout)
        result = recording.run(leaves, layout.join(leaves))
    except Exception as error:
        if recording.refusal is None:
            shapes = layout.join(tuple(leaf.shape) for leaf in leaves)
            raise SettingError(
                f"{name} fails on a batch of shape {shapes}, at "
                f"{place(traceback.extract_tb(error.__traceback__))}: {error!r:.300}."
            ) from error
    if recording.refusal is not None:
        raise SettingError(f"Cannot translate {name} to JAX: it uses {recording.refusal}.")
    for path, buffer in module.named_buffers():
        if buffer is not before.get(path, buffer):
            raise SettingError(
                f"Cannot translate {name} to JAX: forward assigns its buffer {path}."
            )
    if not isinstance(result, torch.Tensor) or result.shape[:-1] != (rows,):
        given = tuple(result.shape) if isinstance(result, torch.Tensor) else type(result).__name__
        raise SettingError(f"{name} must give a row for each of {rows} observations, not {given}.")
    return recording


def _graph(name: str, module: nn.Module, layout: Layout) -> tuple[Graph, dict[str, Any]]:
    def record(rows: int, **mode: bool) -> _Recorded:
        return _pruned(_recorded(name, module, layout, rows, **mode))

    def merged(first: _Recorded, second: _Recorded, merge: Any, cause: str) -> Graph:
        nodes = []
        pairs = itertools.zip_longest(first.graph, second.graph, fillvalue=Node(""))
        for index, (ours, theirs) in enumerate(pairs):
            options = merge(ours.options, theirs.options) if ours[:2] == theirs[:2] else None
            if options is None or not _reads_the_same(ours, first.tensors, second.tensors):
                line = max(first.lines, second.lines, key=len)[index]
                raise SettingError(f"Cannot translate {name} to JAX: at {line}, {cause}.")
            nodes.append(ours._replace(options=options))
        return tuple(nodes)

    few, more = (record(rows, is_training=True, with_dropout=True) for rows in (_FEW, _MORE))
    cause = "it depends on the size of the batch, on earlier calls, or on random numbers"
    graph = merged(few, more, _for_any_batch, cause)
    cause = "it depends on `self.training`, as only dropout and batch normalisation may"
    train, act = record(_FEW, is_training=True), record(_FEW, is_training=False)
    merged(train, act, lambda ours, theirs: ours if repr(ours) == repr(theirs) else None, cause)
    if len(graph) > MOST_NODES:
        raise SettingError(f"{name} takes {len(graph):,} operations; the most is {MOST_NODES:,}.")
    return graph, few.tensors


class _Recorded(NamedTuple):
    graph: Graph
    lines: list[str]
    tensors: dict[str, Any]


def _pruned(recording: Recording) -> _Recorded:
    """Without the nodes that the features do not need. Constants are numbered anew."""
    needed = {len(recording.nodes) - 1}
    for index in reversed(range(len(recording.nodes))):
        if index in needed:
            needed.update(recording.nodes[index].inputs)
    places = {old: new for new, old in enumerate(sorted(needed))}
    nodes, tensors, numbers = [], {}, itertools.count()
    for old in places:
        operation, inputs, options = recording.nodes[old]
        if operation in ("weight", "frozen"):
            name = f"constant-{next(numbers)}" if options[0].startswith("constant-") else options[0]
            tensors[name], options = recording.tensors[options[0]], (name,)
        nodes.append(Node(operation, tuple(places[each] for each in inputs), options))
    return _Recorded(tuple(nodes), [recording.lines[old] for old in places], tensors)


def _reads_the_same(node: Node, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    return node.operation != "frozen" or torch.equal(ours[node.options[0]], theirs[node.options[0]])


def _for_any_batch(few: Any, more: Any) -> Any:
    """Options with `Rows` for each size that follows the batch's; None if they differ otherwise."""
    if isinstance(few, tuple) and isinstance(more, tuple) and len(few) == len(more):
        merged = tuple(map(_for_any_batch, few, more))
        return None if None in merged else merged
    if repr(few) == repr(more):
        return few
    is_multiple = type(few) is int and few % _FEW == 0 and few // _FEW * _MORE == more
    return Rows(few // _FEW) if is_multiple else None


def _stored_for_kernels(graph: Graph) -> tuple[Graph, dict[str, Origin]]:
    """An array that is only ever read transposed, as a layer's weight is, is stored so."""
    readers = collections.defaultdict(set)
    for node in graph:
        for source in node.inputs:
            readers[source].add(node.options[0] if node.operation == "transpose" else None)
    nodes: list[Node] = []
    places: dict[int, int] = {}
    origins, orders = {}, {}
    for index, (operation, inputs, options) in enumerate(graph):
        if operation in ("weight", "frozen"):
            orders[index] = readers[index].pop() if len(readers[index]) == 1 else None
            group = "weights" if operation == "weight" else "frozen.arrays"
            origins[f"{group}.{options[0]}"] = Origin(options[0], orders[index])
        elif operation == "batch_norm":
            for ours, theirs in _STATISTICS.items():
                name = f"{options[0]}.{theirs}".lstrip(".")
                origins[f"norms.{options[0]}.running.{ours}"] = Origin(name)
        elif operation == "transpose" and orders.get(inputs[0]):
            places[index] = places[inputs[0]]
            continue
        places[index] = len(nodes)
        nodes.append(Node(operation, tuple(places[each] for each in inputs), options))
    return tuple(nodes), origins
