"""The module that runs a graph, on observations prepared as SB3 prepares them."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Float

from rollwright.errors import SettingError
from rollwright.maths.layout import Layout, Leaf, flattened
from rollwright.maths.trees import Untrained
from rollwright.memory import claim_weights
from rollwright.networks.normalization import BatchNorm, Dropout, RunningStatistics
from rollwright.networks.translated.graph import Graph, Node, sized
from rollwright.networks.translated.layers import Run, by_xla, convolve, linear, runs_of
from rollwright.networks.translated.operations import OPERATIONS
from rollwright.settings.networks import EncoderSettings

_MOST_NUMBERS = 2**27  # in all the results for two observations, besides the weights
_MOST_AXES = 8


def is_transposed(leaf: Leaf) -> bool:
    """Whether SB3 would move this image's last axis to the front, as its channels."""
    return leaf.is_image and leaf.shape[0] > min(leaf.shape)


def prepared(layout: Layout, leaf: Leaf, rows: Any, *, scale_images: bool) -> Any:
    """One leaf of a batch, as floats: images with their channels first, and choices one-hot."""
    if leaf.discrete and not isinstance(leaf.pick(layout.space), spaces.MultiBinary):
        return flattened(leaf, rows)
    floats = rows.astype(np.float32)
    floats = floats / 255 if scale_images and leaf.is_image else floats
    return floats.transpose(0, 3, 1, 2) if is_transposed(leaf) else floats


class _Frozen(Untrained):
    """Buffers, constants, and parameters that need no gradient."""

    arrays: dict[str, Array]


class _Standardizer(BatchNorm):
    """A `BatchNorm` of the second axis. Any scale and bias are among the graph's weights."""

    follows_pytorch = True

    def __init__(self, running: RunningStatistics, momentum: float, eps: float) -> None:
        super().__init__(0, momentum=momentum, eps=eps)
        self.scale, self.bias, self.running = None, None, running  # type: ignore[assignment]

    def __call__(self, features: Array) -> Array:
        features = jnp.moveaxis(features, 1, -1)
        mean, variance = self.running.mean, self.running.variance
        if self._tracker is not None:
            mean, variance = self._track(features.reshape(-1, len(mean)), self._tracker)
        return jnp.moveaxis((features - mean) * jax.lax.rsqrt(variance + self.eps), -1, 1)


class _Dropout(Dropout):
    follows_pytorch = True


class TranslatedEncoder(eqx.Module):
    """A PyTorch features extractor, as a graph and its arrays, which keep PyTorch's names."""

    weights: dict[str, Array]
    frozen: _Frozen
    norms: dict[str, _Standardizer]
    dropouts: dict[int, _Dropout]
    graph: Graph = eqx.field(static=True)
    layout: Layout = eqx.field(static=True)
    scale_images: bool = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(
        self, graph: Graph, arrays: Mapping[str, Any], layout: Layout, *, scale_images: bool
    ) -> None:
        """`arrays` are under their paths in this module. A `ValueError` says what does not fit."""
        self.weights, self.frozen, self.norms, self.dropouts = {}, _Frozen({}), {}, {}
        for index, (operation, _, options) in enumerate(graph):
            if operation == "weight":
                self.weights[options[0]] = arrays[f"weights.{options[0]}"]
            elif operation == "frozen":
                self.frozen.arrays[options[0]] = arrays[f"frozen.arrays.{options[0]}"]
            elif operation == "batch_norm":
                fields = (f"norms.{options[0]}.running.{f}" for f in ("mean", "variance", "steps"))
                running = RunningStatistics(*map(arrays.__getitem__, fields))
                self.norms[options[0]] = _Standardizer(running, *options[1:])
            elif operation == "dropout":
                self.dropouts[index] = _Dropout(*options)
        claim_weights(sum(array.size for array in self.weights.values()))
        self.graph, self.layout, self.scale_images, self.size = graph, layout, scale_images, 0
        self.size = self._checked_size()

    def __call__(self, observation: Any) -> Float[Array, "*batch size"]:
        rows = [array.reshape(-1, *leaf.shape) for leaf, array in self.layout.pairs(observation)]
        *_, features = self._results(rows)
        return features.astype(jnp.float32).reshape(*self.layout.batch_shape(observation), -1)

    def _results(self, rows: list[Array], convolve: Any = convolve) -> Iterator[Any]:
        """Of each node in turn; None for those within a run of layers."""
        results: list[Any] = []
        runs = runs_of(self.graph)
        for index, node in enumerate(self.graph):
            if index not in runs:
                results.append(self._apply(index, node, results, rows))
            else:
                results.append(
                    (run := runs[index]) and self._apply_run(run, results, rows, convolve)
                )
            yield results[-1]

    def _apply(self, index: int, node: Node, results: list[Any], rows: list[Array]) -> Any:
        inputs = [results[source] for source in node.inputs]
        match node.operation:
            case "observation":
                leaf, part = self.layout.leaves[node.options[0]], rows[node.options[0]]
                return prepared(
                    self.layout, leaf, jnp.asarray(part), scale_images=self.scale_images
                )
            case "weight":
                return jnp.asarray(self.weights[node.options[0]])
            case "frozen":
                return jnp.asarray(self.frozen.arrays[node.options[0]])
            case "batch_norm":
                return self.norms[node.options[0]](*inputs)
            case "dropout":
                return self.dropouts[index](*inputs)
        if node.operation not in OPERATIONS:
            raise ValueError("there is no such operation")
        return OPERATIONS[node.operation](*inputs, *sized(node.options, rows[0].shape[0]))

    def _apply_run(self, run: Run, results: list[Any], rows: list[Array], convolve: Any) -> Array:
        layers = []
        for layer in run.layers:
            weight = results[layer.weight]
            bias = jnp.zeros_like(weight, shape=weight.shape[-1:])
            bias = bias if layer.bias is None else results[layer.bias]
            layers.append(layer._replace(weight=weight, bias=bias))
        if run.kind == "linear":
            return linear(results[run.source], layers)
        images, scale, source = results[run.source], 1.0, self.graph[run.source]
        images = jnp.moveaxis(images, 1, -1)
        leaf = self.layout.leaves[source.options[0]] if source.operation == "observation" else None
        if leaf is not None and leaf.is_image:  # the kernel reads bytes
            images, scale = rows[source.options[0]], 255.0 if self.scale_images else 1.0
            images = images if is_transposed(leaf) else jnp.moveaxis(images, 1, -1)
        return jnp.moveaxis(convolve(images, layers, scale), -1, 1)

    def _checked_size(self) -> int:
        """Trace it, which computes nothing, since the graph may be a file's."""
        shapes: list[tuple[int, ...]] = []
        most = _MOST_NUMBERS + 8 * sum(leaf.size for leaf in jax.tree.leaves(self))

        def trace(encoder: TranslatedEncoder, rows: list[Array]) -> None:
            total = 0
            for result in encoder._results(rows, by_xla):
                total += math.prod(shape := np.shape(result))
                if total > most or len(shape) > _MOST_AXES:
                    raise ValueError(f"its result is too large, of shape {shape}")
                shapes.append(shape)

        for count in (2, 1):
            rows = [
                jax.ShapeDtypeStruct((count, *leaf.shape), leaf.stored_dtype)
                for leaf in self.layout.leaves
            ]
            shapes.clear()
            try:
                jax.eval_shape(lambda *both: trace(*both), self, rows)  # noqa: PLW0108 - not cached
            except Exception as error:
                name = self.graph[len(shapes)].operation
                raise ValueError(f"node {len(shapes)} ({name:.40}) fails: {error}") from error
            if shapes[-1][:-1] != (count,) or not shapes[-1][-1]:
                raise ValueError(f"it gives the shape {shapes[-1]} for a batch of {count}")
        return shapes[-1][-1]


class SavedExtractor:
    """Stands for a PyTorch class in a loaded agent's `policy_kwargs`, and gives its encoder."""

    def __init__(self, name: str, keywords: Any, encoder: TranslatedEncoder) -> None:
        """`keywords` are the `features_extractor_kwargs` that it was made with, as plain data."""
        self.__name__, self.keywords, self.encoder = name, keywords, encoder

    def __repr__(self) -> str:
        return f"<saved {self.__name__}>"

    def __call__(self, layout: Layout, settings: EncoderSettings) -> TranslatedEncoder:
        if layout != self.encoder.layout or settings.features_extractor_kwargs:
            raise SettingError(
                f"The saved {self.__name__} takes only {self.encoder.layout.space}, and no "
                "features_extractor_kwargs. Pass the class itself as features_extractor_class."
            )
        claim_weights(sum(array.size for array in self.encoder.weights.values()))
        encoder = jax.tree.map(np.array, self.encoder)
        vars(encoder)["scale_images"] = settings.normalize_images
        return encoder
