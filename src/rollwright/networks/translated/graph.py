"""A translated encoder's operations, as data that a checkpoint can hold."""

import dataclasses
from typing import Any, NamedTuple

import msgspec

MOST_NODES = 4096
_MOST_OPTIONS = 8  # of a node, and in each list among them; so also the most axes


@dataclasses.dataclass(frozen=True)
class Rows:
    """A size that is this many `times` that of the batch."""

    times: int


class Node(NamedTuple):
    """One operation on the results of earlier nodes."""

    operation: str
    inputs: tuple[int, ...] = ()
    options: tuple[Any, ...] = ()
    """Numbers, names, `Rows`, and tuples of sizes or axes."""


Graph = tuple[Node, ...]
"""Its last node gives the features."""

_Size = int | Rows
_Stored = list[tuple[str, tuple[int, ...], list[_Size | bool | float | str | tuple[_Size, ...]]]]


def to_data(graph: Graph) -> Any:
    """As lists, numbers and strings."""
    return msgspec.to_builtins(graph)


def from_data(data: Any) -> Graph:
    """Undo `to_data`, and check the form. Whether the shapes agree shows only when it is traced."""
    graph = tuple(
        Node(operation, inputs, tuple(options))
        for operation, inputs, options in msgspec.convert(data, _Stored)
    )
    if not 0 < len(graph) <= MOST_NODES or sum(len(n.inputs) for n in graph) > 4 * MOST_NODES:
        raise ValueError(f"it has {len(graph):,} nodes, or too many links between them")
    for index, node in enumerate(graph):
        lists = [node.options, *(each for each in node.options if isinstance(each, tuple))]
        if not all(0 <= source < index for source in node.inputs):
            raise ValueError(f"node {index} reads one that does not come before it")
        if max(map(len, lists)) > _MOST_OPTIONS:
            raise ValueError(f"node {index} has more than {_MOST_OPTIONS} axes or options")
    return graph


def sized(option: Any, rows: Any) -> Any:
    """Options for a batch of this many rows."""
    if isinstance(option, tuple):
        return tuple(sized(each, rows) for each in option)
    return option.times * rows if isinstance(option, Rows) else option
