"""Gradient steps: the choice of optimiser, gradient clipping, and epochs of minibatches."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from rollwright.errors import SettingError, unknown
from rollwright.learners.hooks import call_named
from rollwright.maths.randomness import permutation
from rollwright.maths.trees import Untrained, all_finite, typed_like, where

Metrics = dict[str, Array]
"""What a loss reports, by name."""
Loss = Callable[[Any, Any], tuple[Array, Metrics] | tuple[Array, Metrics, Any]]

_MOST_FLATTENED = 2**15  # parameters; with more, copying them costs more than it saves


# These take PyTorch's argument names and defaults, but SB3's epsilon for Adam.
def _adam(eps: float = 1e-5, betas: Any = (0.9, 0.999), weight_decay: float = 0.0) -> list[Any]:
    return [*_decay(weight_decay), optax.scale_by_adam(betas[0], betas[1], eps)]


def _adamw(eps: float = 1e-8, betas: Any = (0.9, 0.999), weight_decay: float = 0.01) -> list[Any]:
    return [optax.scale_by_adam(betas[0], betas[1], eps), *_decay(weight_decay)]


def _rmsprop(
    eps: float = 1e-8, alpha: float = 0.99, weight_decay: float = 0.0, momentum: float = 0.0
) -> list[Any]:
    scale = optax.scale_by_rms(alpha, eps, eps_in_sqrt=False)
    return [*_decay(weight_decay), scale, *_momentum(momentum)]


def _rmsprop_tf_like(
    eps: float = 1e-8, alpha: float = 0.99, weight_decay: float = 0.0, momentum: float = 0.0
) -> list[Any]:
    scale = optax.scale_by_rms(alpha, eps, initial_scale=1.0, eps_in_sqrt=True)
    return [*_decay(weight_decay), scale, *_momentum(momentum)]


def _sgd(momentum: float = 0.0, weight_decay: float = 0.0, nesterov: bool = False) -> list[Any]:
    return [*_decay(weight_decay), *_momentum(momentum, nesterov)]


def _decay(rate: float) -> list[Any]:
    return [optax.add_decayed_weights(rate)] if rate else []


def _momentum(decay: float, nesterov: bool = False) -> list[Any]:
    return [optax.trace(decay, nesterov)] if decay else []


_NAMED: dict[str, Callable[..., list[Any]]] = {
    "adam": _adam,
    "adamw": _adamw,
    "rmsprop": _rmsprop,
    "rmsprop_tf_like": _rmsprop_tf_like,
    "sgd": _sgd,
}


class Optimizer:
    """Gradient steps on one set of networks. Make it anew in each `init` and `update`.

    `optimizer` is "adam", "adamw", "rmsprop", "rmsprop_tf_like" or "sgd", whose `options` are
    PyTorch's; or `f(learning_rate, **options)`, giving an Optax optimiser. `max_norm` bounds the
    gradient's norm.

    A loss is `f(networks, batch)`, and gives a scalar and a dictionary of metrics. Gradients train
    every float array but those of `Untrained` modules. To change those, a loss returns networks
    as a third result, and their untrained arrays are kept.
    """

    def __init__(
        self,
        networks: Any,
        optimizer: str | Callable[..., Any] = "adam",
        options: Mapping[str, Any] | None = None,
        learning_rate: ArrayLike = 3e-4,
        max_norm: ArrayLike | None = None,
    ) -> None:
        self._untrained, rest = _split_untrained(networks)
        self._arrays, self._rest = eqx.partition(rest, eqx.is_inexact_array)
        self._size = sum(array.size for array in jax.tree.leaves(self._arrays))
        # Small networks are bound by the count of operations, so the named optimisers see one flat
        # vector. A user's optimiser may care about shapes, and sees the arrays as they are.
        self._flat = isinstance(optimizer, str) and self._size <= _MOST_FLATTENED
        self._max_norm, options = max_norm, options or {}
        if isinstance(optimizer, optax.GradientTransformation) or callable(learning_rate):
            raise SettingError(
                "Optimizer takes a name or a function such as optax.adam, uncalled, and a number "
                "as its learning_rate. For a schedule, make that a hyperparameter."
            )
        if not isinstance(optimizer, str):
            name = f"optimizer_class {getattr(optimizer, '__name__', optimizer)}"
            self._transform = call_named(name, lambda: optimizer(learning_rate, **options))
            if not isinstance(self._transform, optax.GradientTransformation):
                found = type(self._transform).__name__
                raise SettingError(f"{name} must give an Optax optimiser, but gave {found}.")
            return
        if optimizer not in _NAMED:
            raise SettingError(unknown("optimizer", optimizer, _NAMED))
        known = inspect.signature(_NAMED[optimizer]).parameters
        if extra := options.keys() - known:
            raise SettingError(unknown("optimizer_kwargs key", min(extra), known))
        self._transform = optax.chain(
            *_NAMED[optimizer](**options), optax.scale(-1.0 * learning_rate)
        )

    @classmethod
    def chosen_by(cls, learner: Any, networks: Any, max_norm: ArrayLike | None = None) -> Self:
        """With a learner's `learning_rate`, and the optimiser in its `policy_kwargs`, or else its
        `default_optimizer`."""
        settings, (default, epsilon) = learner.policy_kwargs, learner.default_optimizer
        chosen = settings.optimizer_class or default
        options = ({"eps": epsilon} if chosen == default else {}) | settings.optimizer_kwargs
        return cls(networks, chosen, options, learner.learning_rate, max_norm)

    def initial_state(self) -> Any:
        """The optimiser's state before any step."""
        parameters = np.zeros(self._size, np.float32) if self._flat else self._arrays
        return self._transform.init(parameters)

    def once(self, loss: Loss, state: Any, batch: Any) -> tuple[Any, Any, Metrics]:
        """One step on a whole batch: new networks, new optimiser state, and the loss's metrics.

        Those include the `gradient_norm`. If that is not finite, the step is not taken.
        """
        parameters, restore = self._parameters()
        gradient, norm, metrics, untrained = self._gradient(
            loss, restore(parameters), self._untrained, batch
        )
        step = functools.partial(self._step, gradient, norm)
        is_finite = jnp.isfinite(norm)
        parameters, state = jax.lax.cond(is_finite, step, lambda *same: same, parameters, state)
        untrained = where(is_finite, untrained, self._untrained)
        return (
            self._whole(restore(parameters), untrained),
            state,
            {**metrics, "gradient_norm": norm},
        )

    def epochs(
        self,
        loss: Loss,
        state: Any,
        data: Any,
        key: PRNGKeyArray,
        *,
        n_epochs: int,
        batch_size: int,
        should_stop: Callable[[Metrics], Array] | None = None,
    ) -> tuple[Any, Any, Metrics]:
        """Passes over shuffled rows of `data`, the last minibatch of each perhaps smaller.

        The step whose metrics satisfy `should_stop` is not taken, nor any later one. The
        returned metrics are means over minibatches, and `n_updates`, the epochs begun.
        """
        parameters, restore = self._parameters()
        rows = len(jax.tree.leaves(data)[0])
        whole = rows - rows % batch_size

        def minibatch(before: _Epochs, batch: Any) -> _Epochs:
            arrays = restore(before.parameters)
            gradient, norm, metrics, untrained = self._gradient(
                loss, arrays, before.untrained, batch
            )
            stepped = self._step(gradient, norm, before.parameters, before.state)
            totals = jax.tree.map(jnp.add, before.totals, {**metrics, "steps": 1.0})
            totals = typed_like(before.totals, totals)
            after = _Epochs(*stepped, untrained, totals, before.epochs, before.stopped)
            if should_stop is None:
                return after
            stopped = before._replace(totals=totals, stopped=jnp.array(True))
            return where(before.stopped, before, where(should_stop(metrics), stopped, after))

        def taken(indices: Array) -> Any:
            return jax.tree.map(lambda array: array.at[indices].get(mode="promise_in_bounds"), data)

        def in_order(progress: _Epochs, indices: Array) -> _Epochs:
            if self._flat:  # small data: gather it once, and leave each step fewer operations
                return _folded(minibatch, progress, taken(indices))
            return _folded(lambda before, each: minibatch(before, taken(each)), progress, indices)

        def epoch(progress: _Epochs) -> _Epochs:
            progress = progress._replace(epochs=progress.epochs + 1)
            if batch_size >= rows:
                return minibatch(progress, data)
            order = permutation(jax.random.fold_in(key, progress.epochs), rows)
            progress = in_order(progress, order[:whole].reshape(-1, batch_size))
            return minibatch(progress, taken(order[whole:])) if whole < rows else progress

        networks = self._whole(self._arrays, self._untrained)
        names = [*jax.eval_shape(lambda: _evaluated(loss, networks, data)[1]), "steps"]
        totals = dict.fromkeys(names, jnp.float32(0))
        end = jax.lax.while_loop(
            lambda progress: (progress.epochs < n_epochs) & ~progress.stopped,
            epoch,
            _Epochs(parameters, state, self._untrained, totals, jnp.int32(0), jnp.array(False)),
        )
        steps = end.totals.pop("steps")
        means = {name: total / steps for name, total in end.totals.items()}
        networks = self._whole(restore(end.parameters), end.untrained)
        return networks, end.state, {**means, "n_updates": end.epochs}

    def _parameters(self) -> tuple[Any, Callable[[Any], Any]]:
        """What the optimiser moves, and the way back from that to the trained arrays."""
        return ravel_pytree(self._arrays) if self._flat else (self._arrays, lambda same: same)

    def _whole(self, arrays: Any, untrained: Any) -> Any:
        return eqx.combine(arrays, untrained, self._rest)

    def _gradient(
        self, loss: Loss, arrays: Any, untrained: Any, batch: Any
    ) -> tuple[Any, Array, Metrics, Any]:
        """With its norm, the loss's metrics, and the untrained arrays as the loss left them."""

        def of_arrays(arrays: Any) -> tuple[Array, tuple[Metrics, Any]]:
            value, metrics, *networks = _evaluated(loss, self._whole(arrays, untrained), batch)
            after = _split_untrained(networks[0])[0] if networks else untrained
            if len({jax.tree.structure(after), jax.tree.structure(untrained)}) > 1:
                raise SettingError(
                    "A loss's third result must be networks like those it was given."
                )
            return value, (metrics, typed_like(untrained, after))

        gradient, (metrics, after) = jax.grad(of_arrays, has_aux=True)(arrays)
        if self._flat:
            gradient = ravel_pytree(gradient)[0]
        norm = jnp.sqrt(sum(jnp.vdot(part, part) for part in jax.tree.leaves(gradient)))
        if jax.tree.leaves(after):
            norm = jnp.where(all_finite(after), norm, jnp.nan)
        return gradient, norm, metrics, after

    def _step(self, gradient: Any, norm: Array, parameters: Any, state: Any) -> tuple[Any, Any]:
        if self._max_norm is not None:
            scale = jnp.minimum(1.0, self._max_norm / (norm + 1e-6))
            gradient = jax.tree.map(lambda part: part * scale, gradient)
        change, after = self._transform.update(gradient, state, parameters)
        return optax.apply_updates(parameters, change), typed_like(state, after)


def _evaluated(loss: Loss, networks: Any, batch: Any) -> tuple[Any, ...]:
    result: Any = loss(networks, batch)
    is_tuple = isinstance(result, tuple) and len(result) in (2, 3)
    if not (is_tuple and jnp.shape(result[0]) == () and isinstance(result[1], Mapping)):
        raise SettingError("An Optimizer's loss must return a scalar and a dictionary of metrics.")
    return result


def _split_untrained(networks: Any) -> tuple[Any, Any]:
    """The arrays of `Untrained` modules, and all else."""

    def is_untrained(node: Any) -> bool:
        return isinstance(node, Untrained)

    def chosen(node: Any) -> Any:
        return eqx.is_array if is_untrained(node) else False

    return eqx.partition(networks, jax.tree.map(chosen, networks, is_leaf=is_untrained))


class _Epochs(NamedTuple):
    """What passes from one minibatch to the next."""

    parameters: Any
    state: Any
    untrained: Any
    totals: Metrics
    epochs: Array
    stopped: Array


def _folded(step: Callable[[_Epochs, Any], _Epochs], start: _Epochs, rows: Any) -> _Epochs:
    return jax.lax.scan(lambda before, row: (step(before, row), None), start, rows)[0]
