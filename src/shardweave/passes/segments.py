"""Settles the segments, which are the places where a pipeline may be cut."""

from shardweave.ir import Graph, GraphOutput, Node
from shardweave.passes.context import Context


def merge_segments(graph: Graph, context: Context) -> None:
    """Capture cuts before and after each block. Join what reads no parameter to the segment before.

    A merged segment takes the name of its stretch that does read parameters.
    """
    forward = [node for node in graph.nodes if node.task.kind == "F"]
    occupied = {node.task.segment for node in forward}
    reading = {node.task.segment for node in forward if any(node.parameters())}
    names: list[str] = []
    renumbered = []
    has_parameters = False  # Whether the last of `names` has.
    for segment, name in enumerate(graph.segments):
        if segment in occupied:
            if not names or (segment in reading and has_parameters):
                names.append(name)
            if segment in reading:
                names[-1], has_parameters = name, True
        renumbered.append(max(0, len(names) - 1))
    graph.segments = names
    items: list[Node | GraphOutput] = [*graph.nodes, *graph.outputs]
    for item in items:
        item.task = item.task._replace(segment=renumbered[item.task.segment])
