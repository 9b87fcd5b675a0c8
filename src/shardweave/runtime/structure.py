"""What the planner is told of a graph's shape: its parts, and the parameters that each uses."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from shardweave.ir import GradientTerm, Graph
from shardweave.ir.recomputation import can_recompute
from shardweave.ir.regions import Region, Regions
from shardweave.plan import buckets
from shardweave.plan.workload import CollectivePart, Dependency, ParamGroup, Part, Structure
from shardweave.state.parameter import Parameter
from shardweave.state.sharding import Sharding, Unit

_Parts = dict[Parameter, set[Part]]


class _Uses:
    """The parts that use each parameter, by how they use it."""

    def __init__(self, regions: Regions) -> None:
        self.readers: _Parts = defaultdict(set)
        self.writers: _Parts = defaultdict(set)
        self.shard_readers: _Parts = defaultdict(set)
        self.shard_writers: _Parts = defaultdict(set)
        with_backward = {p.segment for p, r in regions.items() if p.kind != "F" and r.inputs}
        for part, region in regions.items():
            self._note(region)
            if part.segment in with_backward:
                self._note_recomputation(region)

    def _note(self, region: Region) -> None:
        for parameter in region.parameters():
            self.readers[parameter].add(region.part)
        for output in region.outputs:
            if isinstance(output, GradientTerm):
                self.writers[output.parameter].add(region.part)
        if region.collective and (collective := region.collective.collective):
            if collective.reads_shards_of:
                self.shard_readers[collective.reads_shards_of].add(region.part)
            if collective.trains:
                self.shard_writers[collective.trains].add(region.part)

    def _note_recomputation(self, region: Region) -> None:
        """B counts as a reader of all that it could recompute, so any level needs the same gathers."""
        for node in region.nodes:
            if node.task.kind != "F" or can_recompute(node):
                for parameter in node.parameters():
                    self.readers[parameter].add(Part("B", region.part.segment))

    def segments_of(self, parameter: Parameter) -> frozenset[int]:
        kinds = (self.readers, self.writers, self.shard_readers, self.shard_writers)
        return frozenset(part.segment for parts in kinds for part in parts[parameter])


def structure_of(graph: Graph, regions: Regions, sharding: Sharding) -> Structure:
    """`regions` are those without recomputation."""
    uses, trained = _Uses(regions), graph.trained()
    groups = []
    for unit in sharding.units:
        alike = defaultdict(list)
        for parameter in unit.parameters:
            alike[uses.segments_of(parameter), parameter.owners].append(parameter)
        groups += [_group(unit, members, uses, trained) for members in alike.values()]
    groups.sort(key=lambda group: min((part.segment for part in group.users), default=0))
    dependencies = {
        Dependency(edge.producer, part) for part, region in regions.items() for edge in region.edges
    }
    collectives = [
        CollectivePart(part, collective.name, collective.axis, collective.purpose)
        for part, region in regions.items()
        if region.collective and (collective := region.collective.collective)
    ]
    return Structure(
        tuple(graph.segments),
        tuple(groups),
        tuple(sorted(dependencies)),
        tuple(collectives),
        graph.training,
    )


def _group(
    unit: Unit, members: Sequence[Parameter], uses: _Uses, trained: set[Parameter]
) -> ParamGroup:
    def parts(by_parameter: _Parts) -> tuple[Part, ...]:
        return tuple(sorted({part for member in members for part in by_parameter[member]}))

    read = [member for member in members if uses.readers[member]]
    written = [member for member in members if uses.writers[member]]
    early = [p for p in written if any(part.kind == "B" for part in uses.writers[p])]
    with_gradient = [member for member in members if member in trained]
    return ParamGroup(
        name=unit.name,
        parameters=tuple(member.name for member in members),
        trained=tuple(member.name for member in with_gradient),
        readers=parts(uses.readers),
        writers=parts(uses.writers),
        shard_readers=parts(uses.shard_readers),
        shard_writers=parts(uses.shard_writers),
        keep=None if unit.reshard is None else not unit.reshard,
        stored_bytes=_stored_bytes(members),
        trained_bytes=_stored_bytes(with_gradient),
        gathered_bytes=_weight_bytes(p for p in read if p.split),
        cast_bytes=_weight_bytes(p for p in read if not p.split and p.compute_dtype != p.dtype),
        packed_weight_bytes=_weight_bytes(p for p in read if _is_packed(p, p.compute_dtype)),
        scattered_bytes=_gradient_bytes(p for p in written if p.split),
        replicated_bytes=_gradient_bytes(p for p in written if not p.split),
        early_gradient_bytes=_gradient_bytes(early),
        packed_gradient_bytes=_gradient_bytes(
            p for p in written if _is_packed(p, p.reduce_dtype) or _needs_padding(p)
        ),
    )


def _stored_bytes(parameters: Iterable[Parameter]) -> int:
    return sum(math.prod(p.placements.storage.padded_shape) * p.dtype.itemsize for p in parameters)


def _weight_bytes(parameters: Iterable[Parameter]) -> int:
    return sum(_computed_values(p) * p.compute_dtype.itemsize for p in parameters)


def _gradient_bytes(parameters: Iterable[Parameter]) -> int:
    return sum(_computed_values(p) * p.reduce_dtype.itemsize for p in parameters)


def _computed_values(parameter: Parameter) -> int:
    """In its compute placement, with the padding that a gather brings."""
    stored = math.prod(parameter.placements.storage.padded_shape)
    return stored * parameter.split.ranks if parameter.split else stored


def _is_packed(parameter: Parameter, dtype: torch.dtype) -> bool:
    """Whether it is copied on its way through NCCL: for being small, or for not being cut by rows."""
    if (split := parameter.split) is None:
        return False
    return math.prod(split.padded) * dtype.itemsize < buckets.UNPACKED_BYTES or split.dim > 0


def _needs_padding(parameter: Parameter) -> bool:
    split = parameter.split
    return split is not None and split.shape[split.dim] % split.ranks > 0
