"""Compares two traces of one step, to catch a change that the guards cannot see."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardweave.capture.evaluation import ValueGuard
from shardweave.ir import (
    GradientTerm,
    Graph,
    GraphOutput,
    Origin,
    Ref,
    StateUpdate,
    Tally,
    Value,
    printing,
)
from shardweave.ir.codegen import Listing


class Outline(NamedTuple):
    """All that decides what a graph computes, before any pass has changed it."""

    statements: list[str]
    origins: list[Origin]  # Of each statement.
    ends: str  # Its inputs and outputs.
    constants: list[Tensor]

    @classmethod
    def of(cls, graph: Graph, guards: Sequence[ValueGuard]) -> "Outline":
        listing = Listing(graph.nodes, [ref for o in graph.outputs for ref in o.operands], ())
        nodes = iter(graph.nodes)
        upcoming, origins = next(nodes, None), []
        for statement in listing.steps:  # Views come before the node that reads them.
            origins.append(upcoming.origin if upcoming else Origin())
            if upcoming and statement.op is upcoming.op:
                upcoming = next(nodes, None)
        ends = [listing.key, *map(_source_name, listing.inputs), *map(_destination, graph.outputs)]
        ends += map(_outline_of_guard, guards)
        constants = [v.source for v in listing.inputs if isinstance(v.source, Tensor)]
        return cls(list(map(repr, listing.steps)), origins, repr(ends), constants)

    def difference(self, other: "Outline") -> str | None:
        """What differs first, in words."""
        for ours, theirs, origin in zip(self.statements, other.statements, self.origins):
            if ours != theirs:
                place = printing.place_of(origin)
                return f"an operator in or just before {place}" if place else "an operator"
        if self.ends != other.ends:
            return "its end"
        if not all(map(_is_same, self.constants, other.constants)):
            return "the values of a tensor that it makes or finds"
        return None


def _outline_of_guard(guard: ValueGuard) -> str:
    listing = Listing(guard.feeding, list(guard.node.refs()), ())
    return repr((listing.key, guard.node.op, guard.answer))


def _source_name(value: Value) -> str:
    """A constant's number may change with dead code, so it is compared by its values instead."""
    return printing.name_of(value) if is_variable(value) else "a constant"


def _destination(output: GraphOutput) -> str:
    if isinstance(output, GradientTerm):
        return output.parameter.name
    if isinstance(output, StateUpdate):
        return _source_name(output.target)
    return repr(output.entries) if isinstance(output, Tally) else "an output"


def _is_same(ours: Tensor, theirs: Tensor) -> bool:
    return ours is theirs or torch.equal(ours.nan_to_num(), theirs.nan_to_num())


def varying_part(graph: Graph) -> list[str]:
    """The operators that depend on the batch or the model. A cache of constants changes none."""
    varying: set[Value] = set()
    found = []
    for node in graph.nodes:
        if node.once or any(ref.value in varying or is_variable(ref.value) for ref in node.refs()):
            varying.update(node.results())
            found.append(repr((node.op, _without_tensors([*node.args, *node.kwargs.values()]))))
    return found


def is_variable(value: Value) -> bool:
    """Whether it comes from outside the graph, and may differ from step to step."""
    return value.source is not None and not isinstance(value.source, Tensor)


def _without_tensors(item: object) -> object:
    if isinstance(item, list | tuple):
        return list(map(_without_tensors, item))
    return None if isinstance(item, Ref) else item
