"""Passes that decide what is gathered and how often, before any gather is moved."""

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from shardweave.compile_backend import reading
from shardweave.compile_backend.operators import GATHER


def _gathers(graph: fx.Graph) -> list[reading.Collective]:
    return [each for each in reading.collectives(graph) if each.kind == GATHER]


def merge_repeated_gathers(graph: fx.Graph) -> None:
    """Gather a weight once, however often it is used, by merging equal nodes that lead to it."""
    weights = reading.from_inputs_alone(graph, _gathers(graph))
    outputs = set(graph.find_nodes(op="output")[0].all_input_nodes)
    first: dict[object, fx.Node] = {}
    for node in list(graph.nodes):
        if node not in weights or node.op != "call_function" or node in outputs:
            continue
        twin = first.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
        if twin is not node:
            node.replace_all_uses_with(twin)
            graph.erase_node(node)


def reshard_after_forward(graph: fx.Graph) -> None:
    """Have the partitioner gather again in backward, and not save the weight or a view of it."""
    gathers = _gathers(graph)
    weights = reading.from_inputs_alone(graph, gathers)
    marked = {each.start for each in gathers if each.start in weights}
    for node in graph.nodes:  # What is made of the gathers.
        if node in weights and not marked.isdisjoint(node.all_input_nodes):
            marked.add(node)
    for node in reversed(graph.nodes):  # What leads to them, such as casts and padding.
        if node in weights and node.op != "placeholder" and not marked.isdisjoint(node.users):
            marked.add(node)
    for node in marked:
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        # The partitioner saves at the edge of a checkpointed block with a lower number.
        node.meta["ac_graph_id"] = 2**31
