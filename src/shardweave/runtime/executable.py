"""Regions made runnable, and a graph's routines and messages for one rank of one plan."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from shardweave import ir
from shardweave.cache import digest
from shardweave.capture.graph_cache import CapturedGraph, Sizes
from shardweave.errors import PlanError
from shardweave.ir import GraphInput, Ref, Value
from shardweave.ir.codegen import Listing
from shardweave.passes import regions
from shardweave.passes.regions import Edge, Region
from shardweave.plan.program import Program
from shardweave.plan.workload import Task
from shardweave.runtime.kernels import Kernel, Kernels
from shardweave.state.sharding import Buffer


class CompiledRegion:
    """One region: a body that computes, then views that shape the operands of its sinks."""

    def __init__(self, region: Region, variant: CapturedGraph) -> None:
        self.region, self._mode = region, variant.graph.mode
        self._symbols = list(variant.symbols.values())
        operands = [ref for sink in region.sinks for ref in sink.operands]
        own = {value for node in region.nodes for value in node.results()}
        wanted = dict.fromkeys([*region.exports, *(ref.value for ref in operands)])
        self.results = [value for value in wanted if value in own]
        self.body = Listing(region.nodes, [Ref(v, (), v.meta) for v in self.results], self._symbols)
        self.views = Listing([], operands, self._symbols)
        uses = Counter([*region.exports, *(ref.value for ref in operands)])
        # What a sink may keep for itself, because nothing else will read it.
        self.spare = {value for value in self.results if uses[value] == 1}
        self._strides: dict[Sizes, list[tuple[int, ...]]] = {}
        self._largest: dict[Sizes, int] = {}

    def signature(self, sizes: Sizes) -> str:
        """Equal for routines that do the same work."""
        kinds = [sink.kind for sink in self.region.sinks]
        return digest([self.body.key, self.views.key, kinds, list(map(sizes, self._symbols))])

    def largest_bytes(self, sizes: Sizes) -> int:
        """Of the tensors that the body makes."""
        if sizes not in self._largest:
            metas = (value.meta for node in self.region.nodes for value in node.results())
            self._largest[sizes] = max((meta.concrete(sizes).nbytes for meta in metas), default=0)
        return self._largest[sizes]

    def prepare(self, kernels: Kernels) -> "CompiledRegion":
        self._body: Kernel = kernels.get(self.body, self._mode)
        self._views: Kernel = kernels.get(self.views, self._mode)
        return self

    def run(
        self, fetch: Callable[[Value], Tensor], sizes: Sizes
    ) -> tuple[dict[Value, Tensor], Sequence[Tensor]]:
        """The region's results, and its sinks' operands, one after another."""
        results: dict[Value, Tensor] = {}
        if self.body.steps:
            if sizes not in self._strides:
                self._strides[sizes] = [value.meta.concrete(sizes).stride for value in self.results]
            tensors = self._body(*map(sizes, self.body.sizes), *map(fetch, self.body.inputs))
            for value, tensor, stride in zip(self.results, tensors, self._strides[sizes]):
                results[value] = restrided(tensor, stride)
        if not self.region.sinks:
            return results, ()
        inputs = [
            results[value] if value in results else fetch(value) for value in self.views.inputs
        ]
        return results, self._views(*map(sizes, self.views.sizes), *inputs)


def restrided(tensor: Tensor, stride: tuple[int, ...]) -> Tensor:
    """Other regions were compiled for the traced strides, which a kernel need not keep."""
    if tensor.stride() == stride:
        return tensor
    if all(size < 2 or a == b for size, a, b in zip(tensor.shape, tensor.stride(), stride)):
        return tensor.as_strided(tensor.shape, stride)
    return tensor.new_empty_strided(tensor.shape, stride).copy_(tensor)


def regions_of(variant: CapturedGraph, levels: Sequence[str]) -> dict[Task, Region]:
    key = "regions", tuple(levels)
    if key not in variant.derived:
        variant.derived[key] = regions.cut(variant.graph, levels)
    found: dict[Task, Region] = variant.derived[key]
    return found


def routine_of(variant: CapturedGraph, region: Region) -> CompiledRegion:
    if region not in variant.derived:
        variant.derived[region] = CompiledRegion(region, variant)
    routine: CompiledRegion = variant.derived[region]
    return routine


class Executable:
    def __init__(
        self,
        variant: CapturedGraph,
        levels: Sequence[str],
        program: Program,
        rank: int,
        kernels: Kernels,
    ) -> None:
        regions = regions_of(variant, levels)
        self.routines = {
            task: routine_of(variant, region).prepare(kernels)
            for task, region in regions.items()
            if program.rank_of[task.segment] == rank and (region.nodes or region.sinks)
        }
        # How many routines and sends on this rank read each edge; the last one frees it.
        self.readers = Counter(edge for r in self.routines.values() for edge in r.region.edges())
        crossing: dict[tuple[Task, int], set[Value]] = defaultdict(set)
        for task, region in regions.items():
            for value, producer in region.edges():
                crossing[producer, program.rank_of[task.segment]].add(value)
        self.messages: list[list[Edge]] = []
        for producer, source, destination in program.messages:
            values = sorted(crossing[producer, destination], key=lambda value: value.number)
            self.messages.append([(value, producer) for value in values])
            if source == rank:
                self.readers.update(self.messages[-1])


def buffer_writers(regions: Mapping[Task, Region], program: Program) -> dict[Buffer, int]:
    """The rank that updates each buffer.

    A pipeline interleaves micro-batches, so whatever a step updates must be read in the same turn.
    """
    writes = {
        sink.target: task
        for task, region in regions.items()
        for sink in region.sinks
        if sink.kind == ir.WRITE and not isinstance(sink.target, Tensor)
    }

    def turn(task: Task) -> Any:
        if len(program.ranks) == 1 or program.microbatches == 1:
            return program.rank_of[task.segment]
        return program.stage_of[task.segment], task.kind

    for task, region in regions.items():
        for source in (value.source for value in region.inputs):
            if isinstance(source, Buffer | GraphInput) and turn(writes.get(source, task)) != turn(
                task
            ):
                name = f"The buffer {source.name}" if isinstance(source, Buffer) else "A tensor"
                raise PlanError(
                    f"{name} is updated in one stage or pass of the pipeline and read in another, "
                    "so micro-batches would miss each other's updates. Give each use a buffer of "
                    "its own, or choose split_points that keep them together."
                )
    return {
        target: program.rank_of[task.segment]
        for target, task in writes.items()
        if isinstance(target, Buffer)
    }
