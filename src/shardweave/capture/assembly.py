"""Makes a graph of a finished recording: its outputs, with every change of state as one of them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardweave.capture.recorder import Recorder
from shardweave.ir import (
    GradientTerm,
    Graph,
    GraphInput,
    GraphOutput,
    Node,
    Ref,
    StateUpdate,
    Value,
    aten,
)
from shardweave.plan.workload import Task
from shardweave.state.parameter import Parameter
from shardweave.state.sharding import Buffer


class Gradient(NamedTuple):
    """What one backward pass has handed to a parameter."""

    parameter: Parameter
    ref: Ref


def graph_of(
    recorder: Recorder,
    outputs: Sequence[GraphOutput],
    assigned: Mapping[Buffer, Ref],
    gradients: Sequence[Gradient],
    training: bool,
) -> Graph:
    """`assigned` has the buffers that the step gave another tensor, rather than editing theirs."""
    last = Task("F", len(recorder.segments) - 1)
    graph = Graph(
        recorder.nodes,
        list(outputs),
        recorder.segments,
        training,
        recorder.mode,
        recorder.numbers,
        recorder.unread,
        masks=recorder.masks,
    )
    graph.outputs += _state_updates(graph, _new_states(recorder, assigned), last)
    for parameter, ref in gradients:
        segment = ref.value.node.task.segment if ref.value.node else 0
        graph.outputs.append(GradientTerm((ref,), Task("B", segment), parameter))
    graph.remove_dead_nodes()
    return graph


def _new_states(recorder: Recorder, assigned: Mapping[Buffer, Ref]) -> dict[Value, Ref]:
    """For each tensor that outlives the step and is changed by it, what it holds in the end."""
    changed = {}
    for cell in recorder.inputs:
        source = cell.first.source
        is_batchs = (
            isinstance(source, GraphInput) and source.position not in recorder.state_positions
        )
        if isinstance(source, Buffer) and source in assigned:
            changed[cell.first] = assigned[source]
        elif cell.value is not cell.first and not is_batchs:
            changed[cell.first] = Ref.to(cell.value)
    return changed


def _state_updates(graph: Graph, changed: Mapping[Value, Ref], last: Task) -> list[StateUpdate]:
    """The graph reads a copy of such a tensor, so that whatever runs later sees the old value."""

    def task_of(ref: Ref) -> Task:
        return ref.value.node.task if ref.value.node else last

    targets = {}
    for old, new in changed.items():
        targets[old] = old
        readers = (node for node in graph.nodes if any(ref.value is old for ref in node.refs()))
        if reader := next(readers, None):
            targets[old] = _read_a_copy(graph, old, graph.nodes.index(reader), reader.task)
        elif any(other.value is old for other in changed.values()):  # As in `a, b = b, a`.
            targets[old] = _read_a_copy(graph, old, len(graph.nodes), task_of(new))
    order = graph.task_order()
    updates = []
    for old, new in changed.items():
        copied_in = [old.node.task] if old.node else []
        task = max([task_of(new), *copied_in], key=order.__getitem__)
        updates.append(StateUpdate((new,), task, targets[old]))
    return updates


def _read_a_copy(graph: Graph, value: Value, index: int, task: Task) -> Value:
    """Turn a value with a source into a copy of that source. Returns the value that is copied."""
    original = graph.new_value(value.meta, source=value.source)
    value.source = None
    value.node = Node(aten.clone.default, (Ref.to(original),), {}, task, outputs=[value], once=True)
    graph.nodes.insert(index, value.node)
    return original
