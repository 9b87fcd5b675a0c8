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
_KINDS: dict[fx.node.Target, str] = {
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
    """A functional collective and its one `wait_tensor`. `group` names the process group."""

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
        """Of the unsharded tensor, which goes in or comes out."""
        values = math.prod(map(_torch.example_value, self.result.shape))
        if self.kind == SCATTER:
            values *= self.ranks
        return int(values * self.result.dtype.itemsize)

    @property
    def module(self) -> str:
        """The name of the innermost module in which it was called."""
        return max(module_paths(self.start), key=len, default="")


def collectives(graph: fx.Graph) -> list[Collective]:
    """The collectives that can be merged. Any other stays where it is, as it is."""
    found, edited = [], edited_inputs(graph)
    for node in graph.nodes:
        collective = _mergeable(node)
        if collective and node.args[0] not in edited:
            found.append(collective)
    return found


def _mergeable(node: fx.Node) -> Collective | None:
    """A gather, sum or average over several ranks, of known size, read only by its wait."""
    kind = _KINDS.get(node.target) if node.op == "call_function" else None
    if kind is None or node.kwargs or len(node.users) != 1:
        return None
    (wait,) = node.users
    group = node.args[-1]
    if wait.target is not functional.wait_tensor.default or not isinstance(group, str):
        return None
    result = wait.meta["val"]
    if any(_torch.example_value(size) is None for size in result.shape):
        return None
    if kind != SUM and not result.shape:
        return None
    reduction = "sum" if kind == GATHER else node.args[1]
    average = reduction == "avg" and result.is_floating_point()
    if reduction != "sum" and not average:
        return None
    ranks = len(_torch.group_ranks(group))
    return Collective(node, wait, kind, group, ranks, average) if ranks > 1 else None


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return bool(getattr(node.target, "is_view", False))


def edited_inputs(graph: fx.Graph) -> set[fx.Node]:
    """What the graph writes to, and views of it. A read of these cannot be moved."""
    edited: set[fx.Node] = set()
    for node in graph.nodes:
        if isinstance(node.target, _torch.OpOverload) and _torch.schema(node.target).is_mutable:
            for argument, value in zip(_torch.schema(node.target).arguments, node.args):
                if argument.alias_info and argument.alias_info.is_write:
                    fx.node.map_arg(value, edited.add)
    if not edited:
        return edited
    for node in graph.nodes:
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
    # AOTAutograd names the outputs' gradients "tangents". They do not exist in forward.
    inputs = graph.find_nodes(op="placeholder")
    found = {node for node in inputs if node not in edited and "tangents" not in node.name}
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
