"""The captured graph. It holds no collectives, no DTensors and no mutation.

A view is not a node but a way of reading a value. So whatever crosses a cut owns its memory, and a
transposed weight is read again in backward, not saved.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from shardweave import _torch
from shardweave.plan.workload import Task
from shardweave.state.parameter import Parameter

aten = torch.ops.aten
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class TensorMeta(NamedTuple):
    shape: tuple[Any, ...]
    stride: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorMeta":
        return cls(tuple(tensor.shape), tuple(tensor.stride()), tensor.dtype, tensor.device)

    def concrete(self, evaluate: Callable[[Any], int] = _torch.example_value) -> "TensorMeta":
        shape, stride = (tuple(map(evaluate, sizes)) for sizes in (self.shape, self.stride))
        return self._replace(shape=shape, stride=stride)

    @property
    def nbytes(self) -> int:
        return int(math.prod(map(_torch.example_value, self.shape)) * self.dtype.itemsize)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)


class GraphInput(NamedTuple):
    """A tensor that comes with a micro-batch: its own, or one found in Python state."""

    position: int


@dataclass(eq=False, slots=True)
class Value:
    number: int
    meta: TensorMeta
    node: "Node | None" = None
    source: Any = None  # Without a node: a Parameter, a Buffer, a GraphInput or a constant tensor.


class View(NamedTuple):
    op: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None
    piece: int | None = None  # Of an operator that returns several.


@dataclass(eq=False, slots=True)
class Ref:
    """A value, seen through a chain of views."""

    value: Value
    views: tuple[View, ...]
    meta: TensorMeta

    def viewed(self, view: View, meta: TensorMeta) -> "Ref":
        return Ref(self.value, chained(self.views, view), meta)

    def transposed(self) -> "Ref":
        meta = self.meta._replace(shape=self.meta.shape[::-1], stride=self.meta.stride[::-1])
        return self.viewed(View(aten.t.default), meta)


def chained(views: tuple[View, ...], view: View) -> tuple[View, ...]:
    if view.op in (aten.detach.default, aten.alias.default):
        return views
    if views and view.op is aten.t.default and views[-1].op is view.op:
        return views[:-1]
    return (*views, view)


@dataclass(eq=False, slots=True)
class Node:
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    task: Task
    outputs: list[Value | None] = field(default_factory=list)
    # An in-place operator stands for: copy the old value, and edit the copy into the new one.
    edits: list[tuple[Value, Value]] = field(default_factory=list)
    once: bool = False  # It draws random numbers or has an effect, so is never dropped or redone.
    order: int = 0

    def refs(self) -> Iterator[Ref]:
        for argument in (*self.args, *self.kwargs.values()):
            for item in argument if isinstance(argument, list | tuple) else (argument,):
                if isinstance(item, Ref):
                    yield item

    def named(self) -> dict[str, Any]:
        names = (argument.name for argument in _torch.schema(self.op).arguments)
        return {**dict(zip(names, self.args)), **self.kwargs}

    def assign(self, changes: dict[str, Any]) -> None:
        """Set arguments by name. Positional ones stay so, which Inductor's rules rely on."""
        arguments = _torch.schema(self.op).arguments
        named = {a.name: a.default_value for a in arguments} | self.named() | changes
        self.args = tuple(named[a.name] for a in arguments if not a.kwarg_only)
        self.kwargs = {a.name: named[a.name] for a in arguments if a.kwarg_only}

    def results(self) -> list[Value]:
        return [value for value in self.outputs if value] + [new for _, new in self.edits]


class Sink(NamedTuple):
    """Something that leaves the graph, once `task` has computed its operands."""

    kind: str
    target: Any
    operands: tuple[Ref, ...]
    task: Task

    @property
    def parameter(self) -> Parameter:
        """Of a sink that trains a parameter or looks rows up in one."""
        found: Parameter = self.target[0] if self.kind in (LOOKUP, ROWS, SCATTER) else self.target
        return found


# The kinds of sink, with their targets and operands.
LOSS = "loss"  # None; the total and its weight, stacked.
WRITE = "write"  # The source of a buffer or other state; its new value.
GRADIENT = "gradient"  # A parameter; one term of its gradient.
PRODUCT = "product"  # A parameter; two matrices whose product is such a term.
LOOKUP = "lookup"  # A table and the value that gets its rows; their indices.
ROWS = "rows"  # A table and its padding index; the gradients of some rows, and their indices.
SCATTER = "scatter"  # As ROWS, for a table whose whole gradient is on this rank.


@dataclass(eq=False)
class Graph:
    nodes: list[Node]
    sinks: list[Sink]
    segments: list[str]
    training: bool
    mode: _torch.FakeTensorMode

    def trained(self) -> set[Parameter]:
        kinds = (GRADIENT, PRODUCT, ROWS, SCATTER)
        return {sink.parameter for sink in self.sinks if sink.kind in kinds}


def ancestry(
    values: Iterable[Value], through: Callable[[Value], bool] = lambda _: True
) -> list[Node]:
    """The nodes that make these values, in order. It stops at values that `through` refuses."""
    found: set[Node] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value.node and value.node not in found and through(value):
            found.add(value.node)
            pending += (ref.value for ref in value.node.refs())
    return sorted(found, key=lambda node: node.order)


def is_heavy(op: Any) -> bool:
    """Whether an operator's time goes into arithmetic, or into a pass over a whole table."""
    name = op.overloadpacket.__name__
    return name.endswith("mm") or any(
        part in name for part in ("convolution", "attention", "embedding")
    )
