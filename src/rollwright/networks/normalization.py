"""Normalisation and dropout, and the two functions that put them in training mode.

Networks are stored, and act, with dropout off and with their running statistics. A loss asks for
the other behaviour with `with_dropout` and `with_batch_statistics`.
"""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from rollwright.errors import SettingError
from rollwright.maths.trees import Tree, Untrained
from rollwright.settings import checks
from rollwright.settings.declaration import checked

Layer = TypeVar("Layer")
Result = TypeVar("Result")

_ROWS = "rows"  # the name of the batch's axis, while a module for one observation is mapped


def _filled(shape: tuple[int, ...], value: float) -> Any:
    return np.full(shape, value, np.float32)


class LayerNorm(eqx.Module):
    """Standardise the last axis, then scale and shift it (Ba, Kiros and Hinton 2016)."""

    scale: Float[Array, " size"]
    bias: Float[Array, " size"]
    eps: float = eqx.field(static=True)

    def __init__(self, size: int, *, eps: float = 1e-5) -> None:
        self.scale, self.bias, self.eps = _filled((size,), 1), _filled((size,), 0), eps

    def __call__(self, features: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        centred = features - features.mean(-1, keepdims=True)
        variance = (centred**2).mean(-1, keepdims=True)
        return centred * jax.lax.rsqrt(variance + self.eps) * self.scale + self.bias


class Dropout(eqx.Module):
    """Under `with_dropout`, zero a share `rate` of the features and scale up the rest."""

    rate: float = eqx.field(static=True)
    _key: PRNGKeyArray | None
    _is_mapped: bool = eqx.field(static=True)

    def __init__(self, rate: float) -> None:
        self.rate = checked("Dropout's rate", rate, checks.number(0, 0.999))
        self._key, self._is_mapped = None, False

    def __call__(self, features: Array) -> Array:
        if (key := self._key) is None:
            return features
        if self._is_mapped:
            key = jax.random.fold_in(key, jax.lax.axis_index(_ROWS))
        is_kept = jax.random.uniform(key, features.shape, jnp.float32) >= self.rate
        return jnp.where(is_kept, features / (1 - self.rate), 0.0)


class RunningStatistics(Untrained):
    """What a `BatchNorm` has seen."""

    mean: Float[Array, " size"]
    variance: Float[Array, " size"]
    steps: Float[Array, ""]
    """A float, so that an average of two networks covers it too."""


@dataclasses.dataclass(eq=False)
class _Tracker:
    """One layer's statistics, as they move during `with_batch_statistics`."""

    running: RunningStatistics


class _Moments(NamedTuple):
    mean: Float[Array, " size"]
    variance: Float[Array, " size"]


class BatchNorm(eqx.Module):
    """Standardise each feature, then scale and shift it (Ioffe and Szegedy 2015), as PyTorch does.

    Under `with_batch_statistics` it uses the mean and variance over all leading axes, and its
    `running` statistics move a share `momentum` of the way to those. Otherwise it uses `running`.
    """

    scale: Float[Array, " size"]
    bias: Float[Array, " size"]
    running: RunningStatistics
    momentum: float = eqx.field(static=True)
    eps: float = eqx.field(static=True)
    _tracker: _Tracker | None = eqx.field(static=True)
    _is_mapped: bool = eqx.field(static=True)

    def __init__(self, size: int, *, momentum: float = 0.1, eps: float = 1e-5) -> None:
        self.scale, self.bias = _filled((size,), 1), _filled((size,), 0)
        self.running = RunningStatistics(_filled((size,), 0), _filled((size,), 1), _filled((), 0))
        self.momentum = checked("momentum", momentum, checks.number(0, 1))
        self.eps, self._tracker, self._is_mapped = eps, None, False

    def __call__(self, features: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        if self._tracker is None:
            mean, variance = self.running.mean, self.running.variance
        else:
            mean, variance = self._track(features.reshape(-1, len(self.scale)), self._tracker)
        return (features - mean) * jax.lax.rsqrt(variance + self.eps) * self.scale + self.bias

    def _track(self, rows: Float[Array, "rows size"], tracker: _Tracker) -> _Moments:
        def average(values: Array) -> Array:
            return jax.lax.pmean(values.mean(0), _ROWS) if self._is_mapped else values.mean(0)

        count = len(rows) * (jax.lax.axis_size(_ROWS) if self._is_mapped else 1)
        if count < 2:
            raise SettingError(f"{type(self).__name__} needs a batch_size of at least 2 to train.")
        mean, old = average(rows), tracker.running
        used, kept = self._moments(_Moments(mean, average((rows - mean) ** 2)), old, count)
        tracker.running = RunningStatistics(
            old.mean + self.momentum * (jax.lax.stop_gradient(kept.mean) - old.mean),
            old.variance + self.momentum * (jax.lax.stop_gradient(kept.variance) - old.variance),
            old.steps + 1,
        )
        return used

    def _moments(
        self, batch: _Moments, running: RunningStatistics, count: int
    ) -> tuple[_Moments, _Moments]:
        """Those to standardise this batch by, and those that the running ones move towards."""
        return batch, _Moments(batch.mean, batch.variance * count / (count - 1))


class BatchRenorm(BatchNorm):
    """Batch renormalisation (Ioffe 2017), as sb3-contrib's CrossQ has it.

    After `warmup_steps` batches, training gives about the values that the running statistics
    would, and still has the gradient of the batch's own.
    """

    warmup_steps: int = eqx.field(static=True)

    def __init__(
        self, size: int, *, momentum: float = 0.01, eps: float = 1e-3, warmup_steps: int = 100_000
    ) -> None:
        super().__init__(size, momentum=momentum, eps=eps)
        # A float32 counts no further.
        self.warmup_steps = checked("warmup_steps", warmup_steps, checks.count(0, 2**24 - 1))

    def _moments(
        self, batch: _Moments, running: RunningStatistics, count: int
    ) -> tuple[_Moments, _Moments]:
        batch = super()._moments(batch, running, count)[1]  # the unbiased variance throughout
        is_warm, std = running.steps > self.warmup_steps, jnp.sqrt(running.variance + self.eps)
        ratio = jnp.clip(jnp.sqrt(batch.variance + self.eps) / std, 1 / 3, 3)
        shift = jnp.clip((batch.mean - running.mean) / std, -5, 5)
        ratio = jax.lax.stop_gradient(jnp.where(is_warm, ratio, 1.0))
        shift = jax.lax.stop_gradient(jnp.where(is_warm, shift, 0.0))
        spread = jnp.sqrt(batch.variance + 1e-20)  # a constant feature's gradient stays finite
        return _Moments(batch.mean - shift * spread / ratio, batch.variance / ratio**2), batch


def with_dropout(networks: Tree, key: PRNGKeyArray) -> Tree:
    """The networks with every `Dropout` on. Each has its own mask, which depends on `key` alone."""
    keys = (jax.random.fold_in(key, index) for index in itertools.count())
    return map_layers(Dropout, lambda layer: _changed(layer, _key=next(keys)), networks)


def with_batch_statistics(
    function: Callable[[Tree], Result], networks: Tree
) -> tuple[Result, Tree]:
    """`function(networks)` with every `BatchNorm` training; and the networks with new statistics.

    Pass such a layer whole batches, and keep it out of your own `vmap`, `scan` or `cond`.
    """
    training = map_layers(
        BatchNorm, lambda layer: _changed(layer, _tracker=_Tracker(layer.running)), networks
    )
    return function(training), _settled(training)


def layers_of(kind: type[Layer], networks: Any) -> list[Layer]:
    """Every layer of this class within the networks."""
    nodes = jax.tree.leaves(networks, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def refuse_training_mode(networks: Any, algorithm: str, *, except_pytorch: bool = False) -> None:
    """Refuse `Dropout` and `BatchNorm`, for an algorithm that must see the policy as it acted.

    An algorithm that SB3 has may take those of a PyTorch extractor all the same, as SB3 does.
    """
    for layer in (*layers_of(Dropout, networks), *layers_of(BatchNorm, networks)):
        is_pytorchs = hasattr(layer, "follows_pytorch")
        if not (is_pytorchs and except_pytorch):
            name = type(layer).__mro__[is_pytorchs].__name__
            raise SettingError(
                f"{algorithm} cannot train a {name} layer: its update must see the very policy "
                "that acted, and that layer would change it. Use LayerNorm."
            )


def map_rows(module: Callable[[Any], Array], rows: Any, through: Callable[..., Any]) -> Array:
    """Apply a module for one observation to a batch, in the mode that its layers are in.

    `through(function, *arguments)` makes the call, and lets values out only as results.
    """
    trackers = [layer._tracker for layer in layers_of(BatchNorm, module) if layer._tracker]
    apply = functools.partial(_rows, is_training=bool(trackers))
    features, statistics = through(apply, _settled(module), rows)
    for tracker, running in zip(trackers, statistics, strict=True):
        tracker.running = running
    return features


def _rows(kind: type, module: Any, rows: Any, *, is_training: bool) -> tuple[Array, Any]:
    module = map_layers(
        (Dropout, BatchNorm), lambda layer: _changed(layer, _is_mapped=True), module
    )

    def one(row: Any) -> tuple[Array, list[RunningStatistics]]:
        if not is_training:
            return module(row), []
        features, after = with_batch_statistics(lambda module: module(row), module)
        return features, [layer.running for layer in layers_of(BatchNorm, after)]

    return jax.vmap(one, out_axes=(0, None), axis_name=_ROWS)(rows)


def _settled(networks: Tree) -> Tree:
    """Out of training mode, with the statistics that were tracked."""

    def settled(layer: BatchNorm) -> BatchNorm:
        return _changed(layer, running=(layer._tracker or layer).running, _tracker=None)

    return map_layers(BatchNorm, settled, networks)


def map_layers(kind: Any, change: Callable[[Any], Any], networks: Tree) -> Tree:
    """The networks with `change(layer)` in place of every layer of this class."""
    return jax.tree.map(
        lambda node: change(node) if isinstance(node, kind) else node,
        networks,
        is_leaf=lambda node: isinstance(node, kind),
    )


def _changed(layer: Layer, **fields: Any) -> Layer:
    layer = copy.copy(layer)
    vars(layer).update(fields)
    return layer
