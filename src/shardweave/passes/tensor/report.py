"""What a plan says of tensor parallelism: what is split, what runs whole, and why."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from shardweave.axes.building import operands_of
from shardweave.axes.operators import Rules
from shardweave.ir import Graph, Node
from shardweave.ir.arithmetic import flops
from shardweave.state.cuts import Along


class Findings(NamedTuple):
    """Of flat nodes, as they were before the split."""

    whole: dict[Node, Node]  # The heavy ones that every rank runs in full, by their copies.
    by_tokens: list[Node]  # Products whose weights stay whole.
    gathering: list[Node]  # Light ones for which a split axis, such as the vocabulary, is gathered.


def arithmetic(nodes: Iterable[Node]) -> float:
    return sum(map(flops, nodes))


def describe(graph: Graph, cuts: Mapping[str, Along], findings: Findings, rules: Rules) -> None:
    whole = findings.whole
    graph.note("tensor split", "matrix arithmetic", f"{graph.own_share:.0%} on each rank")
    parameters: dict[str, str | None] = {name: _how_cut(along) for name, along in cuts.items()}
    modules: dict[str, str | None] = {}
    for node in graph.nodes:
        for parameter in node.parameters():
            parameters.setdefault(parameter.name, None)
        if node.task.kind == "F" and (flops(node) or node.opaque):
            module = _module(node)
            if not modules.get(module):
                modules[module] = _why_whole(whole[node], rules) if node in whole else None
    by_tokens = dict.fromkeys(modules, None) | {
        _module(node): "by tokens, as its weight stays whole"
        for node in findings.by_tokens
        if node.task.kind == "F"
    }
    for node in findings.gathering:
        if node.task.kind == "F" and not modules.get(_module(node)):
            modules[_module(node)] = f"{node.name} needs all of a split axis, which is gathered"
    rows = ("tensor split", parameters), ("tensor split", by_tokens), ("runs whole", modules)
    for heading, remarks in rows:
        for name, remark in _across_blocks(remarks):
            graph.note(heading, name, remark)


def _module(node: Node) -> str:
    return node.origin.module or "the loss"


def _how_cut(along: Along) -> str:
    stretches = sum(run.outer for run in along.cut.runs)
    return f"on dimension {along.dim}" + (f", as {stretches} fused weights" * (stretches > 1))


def _across_blocks(remarks: Mapping[str, str | None]) -> Iterator[tuple[str, str]]:
    """With `*` for the first number in a name, if the remark holds for every such name."""
    alike = defaultdict(list)
    for name in remarks:
        alike[re.sub(r"(?<![^.])\d+(?![^.])", "*", name, count=1)].append(name)
    for pattern, names in alike.items():
        can_merge = pattern != "*" and len(names) > 1 and len(set(map(remarks.get, names))) == 1
        for name in names:
            if remark := remarks[name]:
                yield pattern if can_merge else name, remark


def _why_whole(node: Node, rules: Rules) -> str:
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
