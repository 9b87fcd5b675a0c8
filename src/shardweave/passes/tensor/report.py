"""What a plan says of tensor parallelism: what is split, what runs whole, and why."""

import re
from collections.abc import Iterable, Mapping

from shardweave.axes.building import operands_of
from shardweave.axes.operators import Rules
from shardweave.ir import Graph, Node
from shardweave.ir.arithmetic import flops
from shardweave.state.cuts import Along


def arithmetic(nodes: Iterable[Node]) -> float:
    return sum(map(flops, nodes))


def describe(
    graph: Graph, cuts: Mapping[str, Along], whole: Mapping[Node, Node], rules: Rules
) -> None:
    """`whole` leads from nodes that every rank runs in full to the flat nodes that they were."""
    graph.note("tensor split", "matrix arithmetic", f"{graph.own_share:.0%} on each rank")
    for name, (dim, cut) in cuts.items():
        stretches = sum(run.outer for run in cut.runs)
        fused = f", as {stretches} fused weights" if stretches > 1 else ""
        graph.note("tensor split", _in_any_block(name), f"on dimension {dim}{fused}")
    for node in graph.nodes:
        if node in whole and node.task.kind == "F" and (flops(node) or node.opaque):
            module = _in_any_block(node.origin.module or "the loss")
            graph.note("runs whole", module, _why_whole(whole[node], rules, cuts))


def _in_any_block(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def _why_whole(node: Node, rules: Rules, cuts: Mapping[str, Along]) -> str:
    if node.opaque:
        return "it runs eagerly"
    if node.once:
        return f"{node.name} draws random numbers"
    if rules[node] is None:
        return f"there is no rule for {node.name}"
    if "attention" in node.name:
        return "it has fewer heads than there are ranks"
    if len(operands_of(node)[0].meta.shape) > 2:
        return f"no operand of {node.name} is split"
    return "its weight is small, or has no axis that the ranks can share"
