"""Gradient steps: what is trained, gradient clipping, and epochs of minibatches."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from rollwright.errors import SettingError
from rollwright.kernels.optimizer import global_norm, permutation
from rollwright.learners.update_rules import is_small, update_rule
from rollwright.maths.trees import Untrained, all_finite, typed_like, where
from rollwright.networks.normalization import Dropout, layers_of, with_dropout

Metrics = dict[str, Array]
"""What a loss reports, by name."""
Loss = Callable[[Any, Any], tuple[Array, Metrics] | tuple[Array, Metrics, Any]]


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
        self._rule = update_rule(optimizer, options or {}, learning_rate)
        self._max_norm = max_norm

    @classmethod
    def chosen_by(cls, learner: Any, networks: Any, max_norm: ArrayLike | None = None) -> Self:
        """With a learner's `learning_rate`, and the optimiser in its `policy_kwargs`, or else its
        `default_optimizer`: a name, with an epsilon or a dictionary of options."""
        settings, (default, usual) = learner.policy_kwargs, learner.default_optimizer
        chosen = settings.optimizer_class or default
        usual = usual if isinstance(usual, Mapping) else {"eps": usual}
        options = {**(usual if chosen == default else {}), **settings.optimizer_kwargs}
        return cls(networks, chosen, options, learner.learning_rate, max_norm)

    def initial_state(self) -> Any:
        """The optimiser's state before any step."""
        return self._rule.initial_state(self._arrays)

    def once(self, loss: Loss, state: Any, batch: Any) -> tuple[Any, Any, Metrics]:
        """One step on a whole batch: new networks, new optimiser state, and the loss's metrics.

        Those include the `gradient_norm`. If that is not finite, the step is not taken.
        """
        gradient, norm, metrics, untrained = self._gradient(
            loss, self._arrays, self._untrained, batch
        )
        is_finite = jnp.isfinite(norm)
        arrays, state = self._rule.step(gradient, self._arrays, state, self._scale(norm), is_finite)
        untrained = where(is_finite, untrained, self._untrained)
        return self._whole(arrays, untrained), state, {**metrics, "gradient_norm": norm}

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
        returned metrics are means over minibatches, the `gradient_norm` among them; and
        `n_updates`, the epochs begun. Any dropout is on, with new masks for each minibatch.
        """
        data = jax.tree.map(jnp.asarray, data)
        rows = len(jax.tree.leaves(data)[0])
        whole = rows - rows % batch_size

        has_dropout = bool(layers_of(Dropout, self._whole(self._arrays, self._untrained)))

        def count_of(totals: Array) -> Array | None:
            return totals[0].astype(jnp.int32) if has_dropout else None

        @jax.jit  # so that the loss is traced once for each size of minibatch
        def gradient_of(arrays: Any, untrained: Any, batch: Any, count: Any) -> tuple[Any, ...]:
            def training(networks: Any, batch: Any) -> Any:
                masks = jax.random.fold_in(jax.random.fold_in(key, 0), count)  # epochs count from 1
                return loss(with_dropout(networks, masks), batch)

            return self._gradient(training if has_dropout else loss, arrays, untrained, batch)

        def minibatch(before: _Epochs, batch: Any) -> _Epochs:
            gradient, norm, metrics, untrained = gradient_of(
                before.arrays, before.untrained, batch, count_of(before.totals)
            )
            metrics = {**metrics, "gradient_norm": norm}
            totals = before.totals + jnp.array([1.0, *map(metrics.get, names)], jnp.float32)
            stopped, is_taken = before.stopped, None
            if should_stop is not None:
                stopped = before.stopped | should_stop(metrics)
                totals, is_taken = jnp.where(before.stopped, before.totals, totals), ~stopped
                untrained = where(is_taken, untrained, before.untrained)
            stepped = self._rule.step(
                gradient, before.arrays, before.state, self._scale(norm), is_taken
            )
            return _Epochs(*stepped, untrained, totals, before.epochs, stopped)

        def taken(indices: Array) -> Any:
            return jax.tree.map(lambda array: array.at[indices].get(mode="promise_in_bounds"), data)

        def in_order(progress: _Epochs, indices: Array) -> _Epochs:
            if is_small(self._arrays):  # so are the data; gathering once leaves each step less
                return _folded(minibatch, progress, taken(indices))
            return _folded(lambda before, each: minibatch(before, taken(each)), progress, indices)

        def epoch(progress: _Epochs) -> _Epochs:
            progress = progress._replace(epochs=progress.epochs + 1)
            if batch_size >= rows:
                return minibatch(progress, data)
            order = permutation(jax.random.fold_in(key, progress.epochs), rows)
            progress = in_order(progress, order[:whole].reshape(-1, batch_size))
            return minibatch(progress, taken(order[whole:])) if whole < rows else progress

        first = jax.eval_shape(taken, np.arange(min(batch_size, rows), dtype=np.int32))
        given = self._arrays, self._untrained, first, count_of(jnp.zeros(1))
        names = list({**gradient_of.eval_shape(*given)[2], "gradient_norm": None})
        totals = jnp.zeros(1 + len(names), jnp.float32)
        end = jax.lax.while_loop(
            lambda progress: (progress.epochs < n_epochs) & ~progress.stopped,
            epoch,
            _Epochs(self._arrays, state, self._untrained, totals, jnp.int32(0), jnp.array(False)),
        )
        means = dict(zip(names, end.totals[1:] / end.totals[0], strict=True))
        return self._whole(end.arrays, end.untrained), end.state, {**means, "n_updates": end.epochs}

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
        norm = global_norm(gradient)
        if jax.tree.leaves(after):
            norm = jnp.where(all_finite(after), norm, jnp.nan)
        return gradient, norm, metrics, after

    def _scale(self, norm: Array) -> ArrayLike:
        return 1.0 if self._max_norm is None else jnp.minimum(1.0, self._max_norm / (norm + 1e-6))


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

    arrays: Any
    state: Any
    untrained: Any
    totals: Array
    """The count of minibatches, and the sum of each metric."""
    epochs: Array
    stopped: Array


def _folded(step: Callable[[_Epochs, Any], _Epochs], start: _Epochs, rows: Any) -> _Epochs:
    return jax.lax.scan(lambda before, row: (step(before, row), None), start, rows)[0]
