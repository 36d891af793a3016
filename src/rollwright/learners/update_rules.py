"""How a gradient moves parameters: Adam by its kernel, and every other optimiser by Optax."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, PyTree

from rollwright.errors import SettingError, unknown
from rollwright.kernels.optimizer import AdamState, AdamStep, adam
from rollwright.learners.hooks import call_named
from rollwright.maths.trees import typed_like

if TYPE_CHECKING:
    import optax
else:
    import lazy_loader

    optax = lazy_loader.load("optax")  # it is slow to import

_MOST_FLATTENED = 2**15  # parameters; with more, copying them costs more than it saves


class UpdateRule(Protocol):
    """An optimiser with its learning rate."""

    def initial_state(self, parameters: PyTree) -> Any:
        """Before any step."""

    def step(
        self,
        gradient: PyTree,
        parameters: PyTree,
        state: Any,
        scale: ArrayLike,
        is_taken: Array | None,
    ) -> tuple[PyTree, Any]:
        """The parameters and the state after a step on `scale × gradient`, if that is taken."""


def is_small(parameters: PyTree) -> bool:
    """Small networks are bound by the count of operations, so their moments are one flat vector."""
    return sum(array.size for array in jax.tree.leaves(parameters)) <= _MOST_FLATTENED


def _zeros(parameters: PyTree) -> PyTree:
    if is_small(parameters):
        return np.zeros(sum(array.size for array in jax.tree.leaves(parameters)), np.float32)
    return jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), parameters)


@dataclasses.dataclass(frozen=True)
class _Adam:
    numbers: tuple[Any, ...]
    """Those of an `AdamStep`, from the rate on."""

    def initial_state(self, parameters: PyTree) -> tuple[AdamState]:
        count: Any = np.zeros((), np.int32)
        return (AdamState(count, _zeros(parameters), _zeros(parameters)),)

    def step(
        self,
        gradient: PyTree,
        parameters: PyTree,
        state: Any,
        scale: ArrayLike,
        is_taken: Array | None,
    ) -> tuple[PyTree, Any]:
        step = AdamStep(True if is_taken is None else is_taken, scale, *self.numbers)
        parameters, after = adam(step, gradient, parameters, *state)
        return parameters, (after,)


@dataclasses.dataclass(frozen=True)
class _ByOptax:
    transform: Any
    is_elementwise: bool
    """A user's optimiser may care about shapes, and sees the arrays as they are."""

    def initial_state(self, parameters: PyTree) -> Any:
        return self.transform.init(_zeros(parameters) if self.is_elementwise else parameters)

    def step(
        self,
        gradient: PyTree,
        parameters: PyTree,
        state: Any,
        scale: ArrayLike,
        is_taken: Array | None,
    ) -> tuple[PyTree, Any]:
        def seen(tree: PyTree) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
            is_flat = self.is_elementwise and is_small(tree)
            return ravel_pytree(tree) if is_flat else (tree, lambda same: same)

        def taken(parameters: PyTree, state: Any) -> tuple[PyTree, Any]:
            parameters, restore = seen(parameters)
            scaled = jax.tree.map(lambda part: part * scale, seen(gradient)[0])
            change, after = self.transform.update(scaled, state, parameters)
            return restore(optax.apply_updates(parameters, change)), typed_like(state, after)

        if is_taken is None:
            return taken(parameters, state)
        return jax.lax.cond(is_taken, taken, lambda *same: same, parameters, state)


# These take PyTorch's argument names and defaults, but SB3's epsilon for Adam.
def _adam(
    rate: Any, eps: float = 1e-5, betas: Any = (0.9, 0.999), weight_decay: float = 0.0
) -> UpdateRule:
    return _Adam((rate, betas[0], betas[1], eps, weight_decay, 0.0))


def _adamw(
    rate: Any, eps: float = 1e-8, betas: Any = (0.9, 0.999), weight_decay: float = 0.01
) -> UpdateRule:
    return _Adam((rate, betas[0], betas[1], eps, 0.0, weight_decay))


def _rmsprop(
    rate: Any,
    eps: float = 1e-8,
    alpha: float = 0.99,
    weight_decay: float = 0.0,
    momentum: float = 0.0,
) -> UpdateRule:
    scale = optax.scale_by_rms(alpha, eps, eps_in_sqrt=False)
    return _chained(rate, weight_decay, [scale], momentum)


def _rmsprop_tf_like(
    rate: Any,
    eps: float = 1e-8,
    alpha: float = 0.99,
    weight_decay: float = 0.0,
    momentum: float = 0.0,
) -> UpdateRule:
    scale = optax.scale_by_rms(alpha, eps, initial_scale=1.0, eps_in_sqrt=True)
    return _chained(rate, weight_decay, [scale], momentum)


def _sgd(
    rate: Any, momentum: float = 0.0, weight_decay: float = 0.0, nesterov: bool = False
) -> UpdateRule:
    return _chained(rate, weight_decay, [], momentum, nesterov)


def _chained(
    rate: Any, decay: float, scales: list[Any], momentum: float, nesterov: bool = False
) -> UpdateRule:
    before = [optax.add_decayed_weights(decay)] if decay else []
    after = [optax.trace(momentum, nesterov)] if momentum else []
    return _ByOptax(
        optax.chain(*before, *scales, *after, optax.scale(-1.0 * rate)), is_elementwise=True
    )


_NAMED: dict[str, Callable[..., UpdateRule]] = {
    "adam": _adam,
    "adamw": _adamw,
    "rmsprop": _rmsprop,
    "rmsprop_tf_like": _rmsprop_tf_like,
    "sgd": _sgd,
}


def update_rule(
    optimizer: str | Callable[..., Any], options: Mapping[str, Any], learning_rate: ArrayLike
) -> UpdateRule:
    """From the arguments of `Optimizer`."""
    is_name = isinstance(optimizer, str)
    if callable(learning_rate) or (
        not is_name and isinstance(optimizer, optax.GradientTransformation)
    ):
        raise SettingError(
            "Optimizer takes a name or a function such as optax.adam, uncalled, and a number "
            "as its learning_rate. For a schedule, make that a hyperparameter."
        )
    if not isinstance(optimizer, str):
        name = f"optimizer_class {getattr(optimizer, '__name__', optimizer)}"
        transform = call_named(name, lambda: optimizer(learning_rate, **options))
        if not isinstance(transform, optax.GradientTransformation):
            found = type(transform).__name__
            raise SettingError(f"{name} must give an Optax optimiser, but gave {found}.")
        return _ByOptax(transform, is_elementwise=False)
    if optimizer not in _NAMED:
        raise SettingError(unknown("optimizer", optimizer, _NAMED))
    _, *known = inspect.signature(_NAMED[optimizer]).parameters
    if extra := options.keys() - known:
        raise SettingError(unknown("optimizer_kwargs key", min(extra), known))
    return _NAMED[optimizer](learning_rate, **options)
