"""Names the values that pass between segments in a way that every rank agrees on.

Each stage of a pipeline captures its own graph, and takes a message apart by the order of its values.
The order in which they were traced will not do: a model may loop over a set of strings, whose order
differs between processes.
"""

from collections import defaultdict
from typing import NamedTuple

from shardweave.ir.nodes import Value
from shardweave.ir.regions import Edge, Regions
from shardweave.plan.workload import Part
from shardweave.state.parameter import Parameter
from shardweave.state.sharding import Buffer


class Crossing(NamedTuple):
    """What tells one value that leaves its segment from another."""

    producer: Part
    readers: list[int]  # Segments.
    origins: list[str]  # The parameters and buffers that its task has made it from.


def crossings(regions: Regions) -> dict[Edge, Crossing]:
    """In the order that messages have. Only values that are alike in all of that go as traced."""
    readers: dict[Edge, set[int]] = defaultdict(set)
    for part, region in regions.items():
        for edge in region.edges:
            if edge.producer.segment != part.segment:
                readers[edge].add(part.segment)
    found = {
        edge: Crossing(edge.producer, sorted(segments), _origins(edge.value))
        for edge, segments in readers.items()
    }
    return dict(sorted(found.items(), key=lambda item: (item[1], item[0].value.number)))


def _origins(value: Value) -> list[str]:
    task = value.node.task if value.node else None
    names, seen, waiting = set(), {value}, [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value.source, Parameter | Buffer):
            names.add(value.source.name)
        elif value.node and value.node.task == task:
            read = {ref.value for ref in value.node.refs()} - seen
            seen |= read
            waiting += read
    return sorted(names)
