"""Tensor parallelism, found from the graph: no module is known by its name or its class."""

from shardweave.axes.flat import FlatGraph
from shardweave.axes.operators import Rules
from shardweave.ir import Graph
from shardweave.passes.context import Context
from shardweave.passes.tensor import report
from shardweave.passes.tensor.choosing import choose
from shardweave.passes.tensor.splitting import Splitter


def split_tensors(graph: Graph, context: Context) -> None:
    """Leave this rank its part of each operator, with collectives where parts do not fit together."""
    ranks, rank = context.mesh.layout.tensor, context.mesh.coordinate["tensor"]
    if ranks == 1:
        return
    before = report.arithmetic(graph.nodes)
    flat, rules = FlatGraph(graph), Rules()
    if context.cuts.by_name is None:
        context.cuts.by_name = choose(flat.nodes, rules, ranks)
    findings = Splitter(flat, rules, context.cuts.by_name, rank, ranks).findings
    flat.commit()
    graph.own_share = report.arithmetic(graph.nodes) / before if before else 1.0
    report.describe(graph, context.cuts.by_name, findings, rules)
