"""A graph as text: a line for each node and output, task by task."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import torch

from shardweave.ir.nodes import GraphInput, Node, Origin, Ref, Value, View
from shardweave.ir.outputs import GradientTerm, GraphOutput, StateUpdate, Tally
from shardweave.plan.workload import Task

if TYPE_CHECKING:
    from shardweave.ir.graph import Graph


def text(graph: "Graph") -> str:
    lines: dict[Task, list[str]] = defaultdict(list)
    for node in graph.nodes:
        lines[node.task].append(line(node))
    for output in graph.outputs:
        lines[output.task].append(line(output))
    return "\n".join(
        "\n  ".join([f"{task.kind} of {graph.segments[task.segment]}:", *lines[task]])
        for task in graph.task_order()
        if task in lines
    )


def line(item: Node | GraphOutput) -> str:
    if isinstance(item, GraphOutput):
        return _output(item)
    results = ", ".join(f"{name_of(value)}: {_type(value)}" for value in item.results())
    name = f"<{item.name}>" if item.collective or item.opaque else item.name
    call = f"{name}({_arguments(item.args, item.kwargs)})"
    statement = f"{results} = {call}" if results else call
    place = place_of(item.origin)
    return f"{statement}  # {place}" if place else statement


def place_of(origin: Origin) -> str:
    """As in "layers.0.mlp, model.py:42"."""
    source_line = f"{os.path.basename(origin.file)}:{origin.line}" if origin.file else None
    return ", ".join(part for part in (origin.module, source_line) if part)


def name_of(value: Value) -> str:
    source = value.source
    if source is None:
        return f"%{value.number}"
    if isinstance(source, GraphInput):
        return f"input{source.position}"
    return f"constant{value.number}" if isinstance(source, torch.Tensor) else source.name


def _output(output: GraphOutput) -> str:
    operands = [_argument(ref) for ref in output.operands]
    if isinstance(output, GradientTerm):
        return f"{output.parameter.name}.grad += {output.formula(operands)}"
    if isinstance(output, StateUpdate):
        return f"{name_of(output.target)} <- {operands[0]}"
    if isinstance(output, Tally):
        names = (" ".join(f"{kind} {name}".split()) for kind, name in output.entries)
        return f"{', '.join(names)} += {operands[0]}"
    return f"{type(output).__name__} <- {', '.join(operands)}"


def _type(value: Value) -> str:
    dtype = str(value.meta.dtype).removeprefix("torch.").replace("float", "f").replace("int", "i")
    return f"{dtype}[{', '.join(map(str, value.meta.shape))}]"


def _arguments(args: Iterable[object], kwargs: Mapping[str, object] | None) -> str:
    named = (f"{key}={_argument(item)}" for key, item in (kwargs or {}).items())
    return ", ".join([*map(_argument, args), *named])


def _argument(item: object) -> str:
    if isinstance(item, Ref):
        return name_of(item.value) + "".join(map(_view, item.views))
    if isinstance(item, Value):  # A pass's mistake, which an error quotes.
        return f"Value({name_of(item)})"
    if isinstance(item, list | tuple):
        return f"[{_arguments(item, None)}]"
    return repr(item) if isinstance(item, str) else str(item).removeprefix("torch.")


def _view(view: View) -> str:
    piece = "" if view.piece is None else f"[{view.piece}]"
    return f".{view.op.overloadpacket.__name__}({_arguments(view.args, view.kwargs)}){piece}"
