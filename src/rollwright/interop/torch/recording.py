"""Run a module once, and write down each operator that it calls as nodes of a graph.

This listens where `torch.fx` and `torch.export` do, at PyTorch's dispatcher. But it runs on real
tensors, so it takes milliseconds and any Python around the operators works.
"""

import contextlib
import dataclasses
import enum
import os
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rollwright.interop.torch.calls import Call, Op, UntranslatableError
from rollwright.interop.torch.rewrites import REWRITES
from rollwright.interop.torch.rules import RULES, affine
from rollwright.networks.translated.graph import Node

_TORCH, _OURS = (f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__))
_TO_PYTHON = "a tensor's value in Python (`if`, `assert`, `.item()`, `.numpy()` or `.tolist()`)"


class Source(enum.IntEnum):
    """The most changeable thing that a tensor depends on."""

    CONSTANT = 0
    BUFFER = 1
    INPUT = 2


@dataclasses.dataclass
class _Value:
    """Where a tensor's contents are in the graph. Changing it in place gives it another node."""

    node: int
    shape: tuple[int, ...]
    source: Source
    is_stored: bool = False
    base: "_Value | None" = None
    """That of which it is a view."""
    view: Node | None = None
    """What makes it from its base, as that was when this was last read."""


class Recording(TorchDispatchMode):
    """The `nodes` of one call, with the `lines` that they came from and the `tensors` they read."""

    def __init__(self, module: torch.nn.Module, *, is_training: bool, with_dropout: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        module.train()  # which a user may override, to keep some layers in eval mode
        self._tracking = {name for name, layer in module.named_modules() if layer.training}
        module.train(is_training)
        self.nodes: list[Node] = []
        self.lines: list[str] = []
        self.tensors: dict[str, Tensor] = {}
        self.refusal: str | None = None
        """The first, even if the module's code caught the error."""
        self._with_dropout, self._line, self._depth = with_dropout, "", 0
        self._names = {id(t): n for n, t in (*module.named_buffers(), *module.named_parameters())}
        self._values: dict[int, _Value] = {}
        self._alive: list[Tensor] = []  # so that no id is used again
        self._module = module

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch imports its compiler, which takes seconds

    def run(self, leaves: list[Tensor], observation: Any) -> Any:
        """What the module gives. If that is a tensor, it is the last node."""
        for index, leaf in enumerate(leaves):
            self._keep(leaf, self._add(Node("observation", (), (index,))), Source.INPUT)
        with _whole_operators(), _Escapes(self), self:
            result = self._module(observation)
        if isinstance(result, Tensor):
            self._add(Node("cast", (self._node_of(result),), ("float",)))
        return result

    def refuse(self, what: str) -> UntranslatableError:
        """Note what cannot be translated, and where it is."""
        self.refusal = self.refusal or f"{what} at {place(traceback.extract_stack())}"
        return UntranslatableError(self.refusal)

    # Operators

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not self._depth:
            stack = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
            self._line = place(stack[::-1], with_text=False)
            if any(frame.filename == torch.autograd.function.__file__ for frame in stack):
                raise self.refuse("a torch.autograd.Function")
        self._depth += 1
        try:
            return self._record(operator, args, kwargs or {})
        except UntranslatableError as error:
            if self._depth > 1:
                raise
            raise self.refuse(str(error) or f"`{operator.overloadpacket.__name__}`") from None
        finally:
            self._depth -= 1

    def _record(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, call = operator.overloadpacket.__name__, Call(operator, args, kwargs)
        if name.rstrip("_") == "dropout":
            return (
                self._in_place(call.x, self._dropout(call)) if "_" in name else self._dropout(call)
            )
        if name == "batch_norm":
            return self._batch_norm(call)
        if name in ("lift_fresh", "detach_") and id(call.x) not in self._values:
            return call.x
        if operator._schema.is_mutable and name.endswith("_") and not name.endswith("__"):
            return self._mutate(operator, call.x, args, kwargs)
        if call.out is not None:
            raise UntranslatableError("`out=`")
        if name in REWRITES:
            with self:
                return REWRITES[name](call)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        source = max((self._value_of(each).source for each in tensors), default=Source.CONSTANT)
        if name in RULES and (name != "where" or call.y is not None):
            call.result = result = operator(*args, **kwargs)  # type: ignore[attr-defined]
            return result if result is call.x else self._give(result, RULES[name](call), source)
        with self:
            if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        return self._fold(operator, args, kwargs, source)

    def _fold(self, operator: Any, args: Any, kwargs: dict[str, Any], source: Source) -> Any:
        """With no rule, an operator may still be applied to constants, which gives another."""
        if torch.Tag.nondeterministic_seeded in operator.tags:
            raise UntranslatableError(f"random numbers (`{operator.overloadpacket.__name__}`)")
        if torch.Tag.data_dependent_output in operator.tags:
            is_own_check = source == Source.BUFFER and _is_called_by_pytorch()  # of a causal mask
            if source > Source.CONSTANT and not is_own_check:
                raise UntranslatableError(_TO_PYTHON)
        elif source > Source.CONSTANT or operator._schema.is_mutable:
            raise UntranslatableError
        return operator(*args, **kwargs)

    def _dropout(self, call: Call) -> Any:
        if not (call.train and call.p):
            return call.x
        if not self._module.training:
            raise UntranslatableError("dropout that stays on in eval mode (pass training=)")
        if not self._with_dropout:
            return call.x
        return self._give(call.x.clone(), Op("dropout", call.x).given(call.p), Source.INPUT)

    def _batch_norm(self, call: Call) -> Tensor:
        name = self._names.get(id(call.running_mean), "")
        if not name.endswith("running_mean") or (call.training and not self._module.training):
            raise UntranslatableError("batch normalisation without running statistics")
        layer = name.removesuffix("running_mean").rstrip(".")
        if layer in self._tracking:
            standard = Op("batch_norm", call.x).given(layer, call.momentum, call.eps)
        else:
            shape = [-1, *[1] * (call.x.ndim - 2)]
            mean, variance = (
                Op("reshape", each).given(shape) for each in (call.running_mean, call.running_var)
            )
            spread = Op("sqrt", Op("add", variance, call.eps))
            standard = Op("divide", Op("subtract", call.x, mean), spread)
        return self._give(call.x.clone(), affine(standard, call), Source.INPUT)

    # Changes in place

    def _mutate(self, operator: Any, target: Tensor, args: Any, kwargs: dict[str, Any]) -> Tensor:
        if self._names.get(id(target), "").endswith("num_batches_tracked"):
            return target
        pure = getattr(torch.ops.aten, operator.overloadpacket.__name__[:-1], None)
        if pure is None or torch.Tag.nondeterministic_seeded in operator.tags:
            raise UntranslatableError
        with self:
            result = pure(*args, **kwargs)
        if torch.Tag.inplace_view not in operator.tags:
            return self._in_place(target, result)
        self._values[id(target)] = self._value_of(result)
        return target if operator is torch.ops.aten.detach_.default else operator(*args, **kwargs)

    def _in_place(self, target: Tensor, result: Tensor) -> Tensor:
        if result is not target:
            value, node = self._value_of(target), self._node_of(result)
            if not torch.is_grad_enabled() and target.is_floating_point():
                node = self._add(Node("overwrite", (value.node, node)))
            self._write(value, node, self._value_of(result).source)
            target.detach().copy_(result.detach())
        return target

    def _write(self, value: _Value, node: int, source: Source) -> None:
        if value.is_stored:
            raise UntranslatableError("a change to a parameter or a buffer")
        if value.base is not None and value.view is not None:
            whole, (operation, _, options) = self._read(value.base), value.view
            if operation == "reshape":
                back = Node(operation, (node,), (value.base.shape,))
            elif operation == "transpose":
                back = Node(operation, (node,), (tuple(np.argsort(options[0]).tolist()),))
            elif operation == "slice":
                back = Node("put", (whole, node), options)
            elif operation == "stop_gradient":
                back = Node("overwrite", (whole, node))
            else:
                raise UntranslatableError("a change in place to an expanded tensor")
            self._write(value.base, self._add(back), source)
            value.view = value.view._replace(inputs=(value.base.node,))
        value.node, value.source = node, max(source, value.source)

    def _read(self, value: _Value) -> int:
        """Its node, which for a view is made anew if the base has changed."""
        if value.base is not None and value.view is not None:
            whole, value.source = self._read(value.base), max(value.source, value.base.source)
            if value.view.inputs != (whole,):
                value.view = value.view._replace(inputs=(whole,))
                value.node = self._add(value.view)
        return value.node

    # Tensors and their nodes

    def _give(self, result: Tensor, expression: Any, source: Source) -> Tensor:
        """Record that a tensor is the value of this expression."""
        node = self._node_of(expression)
        first = expression.inputs[0] if isinstance(expression, Op) and expression.inputs else None
        value = self._keep(result, node, source)
        if isinstance(first, Tensor) and result.numel() and _memory(first) == _memory(result):
            value.base, value.view = self._value_of(first), self.nodes[node]
        if not torch.is_grad_enabled() and result.is_floating_point():
            cut = self._keep(result, self._add(Node("stop_gradient", (node,))), source)
            cut.base, cut.view = value, self.nodes[-1]
        return result

    def _node_of(self, item: Any) -> int:
        if isinstance(item, Tensor):
            return self._read(self._value_of(item))
        if isinstance(item, Op):
            return self._add(Node(item.name, tuple(map(self._node_of, item.inputs)), item.options))
        return self._add(Node("number", (), (item,)))

    def _value_of(self, tensor: Tensor) -> _Value:
        """A tensor that no operator gave is a parameter, a buffer or a constant."""
        if id(tensor) in self._values:
            self._read(self._values[id(tensor)])
            return self._values[id(tensor)]
        if tensor.is_meta:
            raise UntranslatableError("the indices of adaptive pooling")
        name = self._names.get(id(tensor))
        is_trained = name is not None and tensor.requires_grad
        source = Source.INPUT if is_trained else Source.BUFFER if name else Source.CONSTANT
        stored = name or f"constant-{len(self.tensors)}"
        self.tensors[stored] = tensor.detach() if name else tensor.detach().clone()
        node = self._add(Node("weight" if is_trained else "frozen", (), (stored,)))
        self._keep(tensor, node, source).is_stored = name is not None or not tensor.is_inference()
        return self._values[id(tensor)]

    def is_constant(self, tensor: Tensor) -> bool:
        """Whether it depends on no observation, parameter or buffer."""
        value = self._values.get(id(tensor))
        return value.source == Source.CONSTANT if value else id(tensor) not in self._names

    def _keep(self, tensor: Tensor, node: int, source: Source) -> _Value:
        self._alive.append(tensor)
        self._values[id(tensor)] = _Value(node, tuple(tensor.shape), source)
        return self._values[id(tensor)]

    def _add(self, node: Node) -> int:
        self.nodes.append(node)
        self.lines.append(self._line)
        return len(self.nodes) - 1


class _Escapes(TorchFunctionMode):
    """Sees the ways to a tensor's contents that pass the dispatcher by."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        if func in (Tensor.data.__set__, Tensor.register_hook):  # type: ignore[attr-defined]
            raise self._recording.refuse("an assignment to `.data`, or a hook on a gradient")
        is_reading = func in (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__)
        if func in (torch.tensor, torch.as_tensor) and args and not isinstance(args[0], Tensor):
            is_reading = True  # of any tensors within a list
        read = tree_leaves(args[0]) if is_reading else []
        if not all(self._recording.is_constant(each) for each in read if isinstance(each, Tensor)):
            raise self._recording.refuse(_TO_PYTHON)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _whole_operators() -> Iterator[None]:
    """Without autograd and fused kernels, operators arrive whole. `no_grad` still shows."""
    with contextlib.ExitStack() as stack:
        stack.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        torch.backends.mha.set_fastpath_enabled(False)
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        with torch.inference_mode(), torch.enable_grad():
            yield


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_called_by_pytorch() -> bool:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    callers = (file for file in files if not file.startswith(_OURS) and "_ops.py" not in file)
    return next(callers).startswith(str(Path(_TORCH, "nn", "modules")))


def place(stack: list[traceback.FrameSummary], *, with_text: bool = True) -> str:
    """The innermost line that is neither PyTorch's nor the translator's."""
    for frame in reversed(stack):
        if not frame.filename.startswith((_TORCH, _OURS)):
            text = f" (`{frame.line}`)" if with_text and frame.line else ""
            return f"{frame.filename}, line {frame.lineno}{text}"
    return "an unknown line"
