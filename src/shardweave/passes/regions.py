"""The one way of cutting a graph: into a region per task, with edges for whatever crosses.

Regions are filled on demand, from the last task to the first. Recomputation is no separate pass:
it is only B making a forward value itself, where it would otherwise ask F for it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from shardweave import ir
from shardweave.ir import Graph, Node, Sink, Value, aten
from shardweave.plan.workload import Task
from shardweave.state.parameter import Parameter

# A value is known by who made it, since a recomputed one is made twice.
Edge = tuple[Value, Task]


@dataclass(eq=False)
class Region:
    task: Task
    nodes: list[Node] = field(default_factory=list)
    sinks: list[Sink] = field(default_factory=list)
    inputs: dict[Value, Task | None] = field(default_factory=dict)  # None: from outside the graph.
    exports: dict[Value, None] = field(default_factory=dict)  # What other tasks read, in order.

    def edges(self) -> list[Edge]:
        return [(value, producer) for value, producer in self.inputs.items() if producer]

    def parameters(self) -> list[Parameter]:
        return [value.source for value in self.inputs if isinstance(value.source, Parameter)]


def cut(graph: Graph, levels: Sequence[str]) -> dict[Task, Region]:
    """`levels[s]` says how much of segment s is recomputed."""
    count = len(graph.segments)
    order = [Task("F", s) for s in range(count)]
    order += [Task(kind, s) for s in reversed(range(count)) for kind in "BW"]
    regions = {task: Region(task) for task in order}
    fetched = {sink.target[1] for sink in graph.sinks if sink.kind == ir.LOOKUP}
    redone = _recomputed(graph, levels)
    for sink in graph.sinks:
        regions[sink.task].sinks.append(sink)
    unconditional = defaultdict(list)
    for node in graph.nodes:
        if node.once:
            unconditional[node.task].append(node)

    def maker(value: Value, reader: Task) -> Task | None:
        if value.node is None:
            return None
        made = value.node.task
        if value in redone and reader.kind != "F" and reader.segment == made.segment:
            return Task("B", made.segment)
        return made

    for task in reversed(order):
        region = regions[task]
        included = set(unconditional[task])
        wanted = [ref.value for node in unconditional[task] for ref in node.refs()]
        wanted += [ref.value for sink in region.sinks for ref in sink.operands]
        wanted += [value for value in region.exports if value not in fetched]
        while wanted:
            value = wanted.pop()
            source = maker(value, task)
            if source != task:
                region.inputs[value] = source
                if source:
                    regions[source].exports[value] = None
            elif value.node and value.node not in included:
                included.add(value.node)
                wanted += [ref.value for ref in value.node.refs()]
        region.nodes = sorted(included, key=lambda node: node.order)
        region.exports = dict.fromkeys(sorted(region.exports, key=lambda value: value.number))
    return regions


def _is_cheap(node: Node) -> bool:
    extra = (aten._to_copy.default, aten.clone.default, aten.native_layer_norm.default)
    return torch.Tag.pointwise in node.op.tags or node.op in extra


def _widens(node: Node) -> bool:
    if node.op is not aten._to_copy.default:
        return False
    return bool(node.results()[0].meta.nbytes > node.args[0].value.meta.nbytes)


def _saved_narrow(graph: Graph, saved: set[Value]) -> set[Node]:
    """Where backward needs a value in fp32 that was bf16 a moment before, as in norms and losses.

    Saving the narrow one halves the memory, and these nodes make the wide one again.
    """
    nodes: set[Node] = set()
    for node in (value.node for value in saved if value.node and value.node.task.kind == "F"):
        is_softmax = node.op in (aten._softmax.default, aten._log_softmax.default)
        cast = node.args[0].value.node if is_softmax else node
        if cast and cast.task == node.task and _widens(cast):
            nodes.update((cast, node))
    return nodes


def _recomputed(graph: Graph, levels: Sequence[str]) -> set[Value]:
    """Level "full" redoes all it can, and "cheap" what follows cheaply from what is saved anyway."""
    saved = {ref.value for node in graph.nodes if node.task.kind != "F" for ref in node.refs()}
    widening = _saved_narrow(graph, saved)
    redone: set[Value] = set()
    for node in graph.nodes:
        if node.task.kind != "F" or node.once or node.op is aten.embedding.default:
            continue
        level, operands = levels[node.task.segment], [ref.value for ref in node.refs()]
        at_hand = all(value.node is None or value in saved or value in redone for value in operands)
        # Saving a weight that autocast has cast would keep a whole copy of it.
        casts_weight = node.op is aten._to_copy.default and isinstance(
            operands[0].source, Parameter
        )
        is_cheap = node in widening or (at_hand and _is_cheap(node))
        if level == "full" or casts_weight or (level == "cheap" and is_cheap):
            redone.update(node.results())
    return redone
