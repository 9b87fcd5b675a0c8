"""What a plan says of tensor parallelism: what is split, what runs whole, and why."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from shardweave.axes.building import operands_of
from shardweave.axes.operators import Rules
from shardweave.ir import Graph, Node
from shardweave.ir.arithmetic import flops
from shardweave.state.cuts import Along

# By the name of a parameter or module. Those with no remark keep their like from being merged.
_Remarks = dict[str, str | None]


class Findings(NamedTuple):
    """Of flat nodes, as they were before the split."""

    whole: dict[Node, Node]  # The heavy ones that every rank runs in full, by their copies.
    by_tokens: list[Node]  # Products whose weights stay whole.
    gathering: list[Node]  # Light ones for which a split axis, such as the vocabulary, is gathered.


def arithmetic(nodes: Iterable[Node]) -> float:
    return sum(map(flops, nodes))


def describe(graph: Graph, cuts: Mapping[str, Along], findings: Findings, rules: Rules) -> None:
    graph.note("tensor split", "matrix arithmetic", f"{graph.own_share:.0%} on each rank")
    heavy = [node for node in graph.nodes if _is_forward(node) and (flops(node) or node.opaque)]
    for heading, remarks in [
        ("tensor split", _cut_parameters(graph, cuts)),
        ("tensor split", _split_by_tokens(heavy, findings)),
        ("runs whole", _running_whole(heavy, findings, rules)),
    ]:
        for name, remark in _across_blocks(remarks):
            graph.note(heading, name, remark)


def _cut_parameters(graph: Graph, cuts: Mapping[str, Along]) -> _Remarks:
    remarks: _Remarks = {name: _how_cut(along) for name, along in cuts.items()}
    for node in graph.nodes:
        for parameter in node.parameters():
            remarks.setdefault(parameter.name, None)
    return remarks


def _split_by_tokens(heavy: Iterable[Node], findings: Findings) -> _Remarks:
    remarks: _Remarks = dict.fromkeys(map(_module, heavy))
    for node in filter(_is_forward, findings.by_tokens):
        remarks[_module(node)] = "by tokens, as its weight stays whole"
    return remarks


def _running_whole(heavy: Sequence[Node], findings: Findings, rules: Rules) -> _Remarks:
    """The first reason for each module."""
    remarks: _Remarks = dict.fromkeys(map(_module, heavy))
    for node in heavy:
        if node in findings.whole and not remarks[_module(node)]:
            remarks[_module(node)] = _why_whole(findings.whole[node], rules)
    for node in filter(_is_forward, findings.gathering):
        if not remarks.get(_module(node)):
            remarks[_module(node)] = f"{node.name} needs all of a split axis, which is gathered"
    return remarks


def _is_forward(node: Node) -> bool:
    return node.task.kind == "F"


def _module(node: Node) -> str:
    return node.origin.module or "the loss"


def _how_cut(along: Along) -> str:
    stretches = sum(run.outer for run in along.cut.runs)
    fused = f", as {stretches} fused weights" if stretches > 1 else ""
    return f"on dimension {along.dim}{fused}"


def _across_blocks(remarks: _Remarks) -> Iterator[tuple[str, str]]:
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
