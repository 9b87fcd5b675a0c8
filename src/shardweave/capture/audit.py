"""Compares two traces of one step, to catch a change that the guards cannot see."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardweave.ir import Graph, Ref, Value
from shardweave.ir.codegen import Listing


class Outline(NamedTuple):
    """All of a graph that decides what it computes."""

    operations: list[str]
    segments: list[str]  # Of each operation.
    constants: list[Tensor]

    @classmethod
    def of(cls, graph: Graph) -> "Outline":
        operands = [ref for sink in graph.sinks for ref in sink.operands]
        listing = Listing(graph.nodes, operands, ())
        nodes = iter(graph.nodes)
        upcoming, segments = next(nodes, None), []
        for op, _, _ in listing.steps:  # Views come before the node that reads them.
            segments.append(graph.segments[upcoming.task.segment if upcoming else -1])
            if upcoming and op is upcoming.op:
                upcoming = next(nodes, None)
        sources = [_named(value.source) for value in listing.inputs]
        sinks = [(sink.kind, sink.task, _named(sink.target)) for sink in graph.sinks]
        operations = [*map(repr, listing.steps), repr([listing.key, sources, sinks])]
        constants = [v.source for v in listing.inputs if isinstance(v.source, Tensor)]
        return cls(operations, segments, constants)

    def difference(self, other: "Outline") -> str | None:
        for at, (ours, theirs) in enumerate(zip(self.operations, other.operations)):
            if ours != theirs:
                is_operator = at < min(len(self.segments), len(other.segments))
                return f"an operator in or after {self.segments[at]}" if is_operator else "its end"
        if not all(map(_is_same, self.constants, other.constants)):
            return "the values of a tensor that it makes or finds"
        return None


def _named(item: Any) -> Any:
    if isinstance(item, Tensor | Value):
        return None
    if type(item) is tuple:
        return tuple(map(_named, item))
    return getattr(item, "name", item)


def _is_same(ours: Tensor, theirs: Tensor) -> bool:
    return ours is theirs or torch.equal(ours.nan_to_num(), theirs.nan_to_num())


def varying_part(graph: Graph) -> list[str]:
    """The operators that depend on the batch or the model. A cache of constants changes none."""
    varying: set[Value] = set()
    found = []
    for node in graph.nodes:
        if node.once or any(ref.value in varying or is_variable(ref.value) for ref in node.refs()):
            varying.update(node.results())
            found.append(repr((node.op, _numbers([*node.args, *node.kwargs.values()]))))
    return found


def is_variable(value: Value) -> bool:
    return value.source is not None and not isinstance(value.source, Tensor)


def _numbers(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return list(map(_numbers, item))
    return None if isinstance(item, Ref) else item
