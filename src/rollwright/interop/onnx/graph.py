"""An ONNX graph under construction. Values are known by name."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollwright.errors import SettingError, import_extra

onnx = import_extra("onnx", "Exporting", "onnx")

_OPSET, _IR_VERSION = 18, 8  # those of ONNX 1.13, which older runtimes can read too
BATCH = "batch"
Shape = Sequence[Any]
"""Whole numbers, and multiples of JAX's symbol for the size of the batch."""


class UntranslatableError(Exception):
    """ONNX has no counterpart of an operation, or none is known here."""


class Graph:
    """Nodes are added freely. Only those that an output needs end up in the model."""

    def __init__(self, inputs: Mapping[str, Any]) -> None:
        self._inputs = inputs
        self._nodes: list[Any] = []
        self._constants: dict[str, Any] = {}
        self._gaps: dict[str, str] = {}
        self._numbers = itertools.count()

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """The output of a new node. An input that is not a name becomes a constant."""
        return self.add_with_outputs(1, operator, *inputs, **attributes)[0]

    def add_with_outputs(
        self, count: int, operator: str, *inputs: Any, **attributes: Any
    ) -> list[str]:
        """The same, for a node with several outputs."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        outputs = [self._name(operator) for _ in range(count)]
        self._nodes.append(onnx.helper.make_node(operator, names, outputs, **attributes))
        return outputs

    def constant(self, value: Any) -> str:
        """Lists hold axes, sizes or indices."""
        name = self._name("constant")
        self._constants[name] = np.asarray(value, np.int64 if isinstance(value, list) else None)
        return name

    def gap(self, what: str, *inputs: str) -> str:
        """A value that cannot be computed, which matters only if an output needs it."""
        name = self.add("Gap", *inputs)
        self._gaps[name] = what
        return name

    def cast(self, value: Any, dtype: Any) -> str:
        return self.add("Cast", value, to=_element_type(dtype))

    def transpose(self, value: str, order: Sequence[int]) -> str:
        is_sorted = list(order) == sorted(order)
        return value if is_sorted else self.add("Transpose", value, perm=list(map(int, order)))

    def reshape(self, value: str, shape: Shape) -> str:
        sizes = [size if _is_fixed(size) else -1 for size in shape]
        can_infer = sizes.count(-1) < 2 and 0 not in sizes
        return self.add("Reshape", value, sizes if can_infer else self.sizes(shape), allowzero=1)

    def sizes(self, shape: Shape) -> str:
        """A shape as a vector."""
        if all(map(_is_fixed, shape)):
            return self.constant(list(shape))
        name, first = next(iter(self._inputs.items()))
        batch, count = first.shape[0], self.add("Shape", name, end=1)
        factors = [size if _is_fixed(size) else size // batch for size in shape]
        if not all(map(_is_fixed, factors)):
            raise UntranslatableError(f"the shape {shape}")
        varies = np.array([not _is_fixed(size) for size in shape])
        return self.add("Mul", self.add("Where", varies, count, [1]), factors)

    def model(self, outputs: Mapping[str, tuple[str, Any]]) -> Any:
        """The model. Each output is a value, with something of its shape and type."""
        helper = onnx.helper
        last = [helper.make_node("Identity", [outputs[name][0]], [name]) for name in outputs]
        needed, nodes = set(outputs), []
        for node in reversed(self._nodes + last):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        if gaps := [what for name, what in self._gaps.items() if name in needed]:
            raise SettingError(f"Cannot export this policy: its action needs {gaps[0]}.")
        graph = helper.make_graph(
            nodes[::-1],
            "policy",
            [_port(name, like) for name, like in self._inputs.items()],
            [_port(name, like) for name, (_, like) in outputs.items()],
            [onnx.numpy_helper.from_array(a, n) for n, a in self._constants.items() if n in needed],
        )
        opsets = [helper.make_opsetid("", _OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)

    def _name(self, kind: str) -> str:
        return f"{kind}_{next(self._numbers)}"


def _is_fixed(size: Any) -> bool:
    return isinstance(size, int | np.integer)


def _element_type(dtype: Any) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _port(name: str, like: Any) -> Any:
    shape = [size if _is_fixed(size) else BATCH for size in like.shape]
    return onnx.helper.make_tensor_value_info(name, _element_type(like.dtype), shape)
