"""One call of a PyTorch operator, and the graph's operations that a rule gives for it."""

from typing import Any

import torch


class UntranslatableError(Exception):
    """The argument names what has no translation."""


class Call:
    """An operator's arguments, under the names in its schema. Those that it lacks are None.

    The first is also `x`, and the second `y`. A rule that needs it gets the `result`.
    """

    def __init__(self, operator: Any, arguments: Any, keywords: dict[str, Any]) -> None:
        schema = operator._schema.arguments
        named = {each.name: each.default_value for each in schema}
        named |= dict(zip(named, arguments, strict=False)) | keywords
        vars(self).update(named, **dict(zip("xy", named.values(), strict=False)))

    def __getattr__(self, name: str) -> Any:
        return None


class Op:
    """An operation of the graph. Each input is a tensor, a number, or another of these."""

    def __init__(self, name: str, *inputs: Any, options: tuple[Any, ...] = ()) -> None:
        self.name, self.inputs, self.options = name, inputs, options

    def given(self, *options: Any) -> "Op":
        """The same with these options."""
        plain = (
            tuple(each) if isinstance(each, list | tuple | range) else each for each in options
        )
        return Op(self.name, *self.inputs, options=tuple(plain))


def kind_of(dtype: torch.dtype) -> str:
    """A graph has one type of each kind, of 32 bits at most."""
    if dtype.is_complex:
        raise UntranslatableError("complex numbers")
    return "float" if dtype.is_floating_point else "bool" if dtype == torch.bool else "int"


def axes_of(tensor: torch.Tensor, dim: Any) -> tuple[int, ...]:
    """One axis, several or all, counted from the front."""
    dims = [dim] if isinstance(dim, int) else dim or range(tensor.ndim)
    return tuple(each % tensor.ndim for each in dims) if tensor.ndim else ()


def each_side(value: Any, count: int) -> tuple[Any, ...]:
    """A window's size, stride or padding, which may be given once for all its sides."""
    return tuple(value) * (count // len(value))
