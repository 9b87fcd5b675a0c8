"""Passes that decide which gathers there are, before any is moved."""

from typing import Any

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from shardweave.compile_backend import reading
from shardweave.compile_backend.operators import GATHER


def _gathers(graph: fx.Graph) -> list[reading.Collective]:
    return [each for each in reading.collectives(graph) if each.kind == GATHER]


def merge_repeated_gathers(graph: fx.Graph) -> None:
    weights = reading.from_inputs_alone(graph, _gathers(graph))
    outputs = set(graph.find_nodes(op="output")[0].all_input_nodes)
    first: dict[Any, fx.Node] = {}
    for node in [
        n for n in graph.nodes if n in weights and n.op == "call_function" and n not in outputs
    ]:
        twin = first.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
        if twin is not node:
            node.replace_all_uses_with(twin)
            graph.erase_node(node)


def reshard_after_forward(graph: fx.Graph) -> None:
    """Have the partitioner gather again in backward, and save neither the weight nor a view of it."""
    gathers = _gathers(graph)
    weights = reading.from_inputs_alone(graph, gathers)
    marked = {each.start for each in gathers if each.start in weights}
    for node in graph.nodes:
        if node in weights and not marked.isdisjoint(node.all_input_nodes):
            marked.add(node)
    for node in reversed(graph.nodes):
        if node in weights and node.op != "placeholder" and not marked.isdisjoint(node.users):
            marked.add(node)
    for node in marked:
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        # The partitioner saves at the edge of a checkpointed block with a lower number.
        node.meta["ac_graph_id"] = 2**31
