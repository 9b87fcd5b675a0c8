"""Finds a graph's collectives, and the light operators that can move along with them."""

import math
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import fx

from shardweave import _torch
from shardweave.compile_backend.operators import GATHER, SCATTER, SUM

aten, functional = torch.ops.aten, _torch.collectives
CASTS = (torch.ops.prims.convert_element_type.default, aten._to_copy.default)
_KINDS = {
    functional.all_gather_into_tensor.default: GATHER,
    functional.reduce_scatter_tensor.default: SCATTER,
    functional.all_reduce.default: SUM,
}
_LIGHT = (
    *CASTS,
    aten.constant_pad_nd.default,
    aten.clone.default,
    aten.cat.default,
    aten._unsafe_view.default,
)
_SCALING = (aten.div.Tensor, aten.mul.Tensor, aten.div.Scalar, aten.mul.Scalar)


@dataclass(eq=False)
class Collective:
    start: fx.Node
    wait: fx.Node
    kind: str
    group: str
    ranks: int
    average: bool

    @property
    def input(self) -> fx.Node:
        return self.start.all_input_nodes[0]

    @property
    def result(self) -> torch.Tensor:
        value: torch.Tensor = self.wait.meta["val"]
        return value

    @property
    def nbytes(self) -> int:
        """Of the whole tensor, which goes in or comes out."""
        values = math.prod(map(_torch.example_value, self.result.shape))
        return int(
            values * self.result.dtype.itemsize * (self.ranks if self.kind == SCATTER else 1)
        )

    @property
    def module(self) -> str:
        return max(module_paths(self.start), key=len, default="")


def collectives(graph: fx.Graph) -> list[Collective]:
    """Those that can be merged. Any other stays where it is, as it is."""
    found, edited = [], edited_inputs(graph)
    for node in graph.nodes:
        kind = _KINDS.get(node.target) if node.op == "call_function" else None
        users = list(node.users)
        if (
            not kind
            or node.kwargs
            or len(users) != 1
            or users[0].target is not functional.wait_tensor.default
        ):
            continue
        group, shape = node.args[-1], users[0].meta["val"].shape
        reduction = "sum" if kind == GATHER else node.args[1]
        known = (
            isinstance(group, str)
            and None not in map(_torch.example_value, shape)
            and (shape or kind == SUM)
        )
        averages = reduction == "avg" and users[0].meta["val"].is_floating_point()
        if known and (reduction == "sum" or averages) and node.args[0] not in edited:
            ranks = len(_torch.group_ranks(group))
            if ranks > 1:
                found.append(Collective(node, users[0], kind, group, ranks, averages))
    return found


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return bool(getattr(node.target, "is_view", False))


def edited_inputs(graph: fx.Graph) -> set[fx.Node]:
    """What the graph writes to, and views of it. When these are read matters."""
    edited: set[fx.Node] = set()
    for node in graph.nodes:
        if isinstance(node.target, _torch.OpOverload) and _torch.schema(node.target).is_mutable:
            for argument, value in zip(_torch.schema(node.target).arguments, node.args):
                if argument.alias_info and argument.alias_info.is_write:
                    fx.node.map_arg(value, edited.add)
    for node in graph.nodes if edited else ():
        if _is_view(node) and node.all_input_nodes[0] in edited:
            edited.add(node)
    return edited


def is_light(node: fx.Node) -> bool:
    """Whether it only reshapes, casts, pads or scales."""
    if node.target in _SCALING:
        return len(node.all_input_nodes) == 1
    return node.op == "call_function" and (node.target in _LIGHT or _is_view(node))


def from_inputs_alone(graph: fx.Graph, gathers: list[Collective]) -> set[fx.Node]:
    """The graph's inputs, and what gathers and light operators make of nothing else."""
    moves = {node for each in gathers for node in (each.start, each.wait)}
    edited = edited_inputs(graph)
    found = {
        n
        for n in graph.find_nodes(op="placeholder")
        if n not in edited and "tangents" not in n.name
    }
    for node in graph.nodes:
        if (node in moves or is_light(node)) and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def module_paths(node: fx.Node) -> Iterator[str]:
    """The dotted names of the modules in whose forward a node, or its gradient, was made."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    for path, _ in stack.values():
        words = re.findall(r"\w+", re.sub(r"^(getattr\()*[LG]\['\w+'\]", "", path))
        yield ".".join(word for word in words if word not in ("_modules", "_orig_mod"))
