"""What the planner is told of a path: its parts, and the groups of parameters that each uses."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch

from shardweave.plan import buckets
from shardweave.plan.workload import ParamGroup, Part, Structure
from shardweave.runtime.paths import Path
from shardweave.state.parameter import Parameter
from shardweave.state.sharding import Sharding, Unit


def structure_of(path: Path, sharding: Sharding) -> Structure:
    uses, segments = path.parts_by_use(), defaultdict(set)
    for use in path.uses:
        segments[use.parameter].add(use.part.segment)
    groups, has_tensor_axis = [], sharding.mesh.layout.tensor > 1
    for unit in sharding.units:
        alike = defaultdict(list)
        for parameter in unit.parameters:
            alike[frozenset(segments[parameter.name]), parameter.owners].append(parameter)
        groups += [_group(unit, members, uses, has_tensor_axis) for members in alike.values()]
    groups.sort(key=lambda group: min((part.segment for part in group.users), default=0))
    dependencies = tuple(sorted(path.dependencies))
    return Structure(path.segments, tuple(groups), dependencies, path.collectives, path.training)


def _group(
    unit: Unit,
    members: Sequence[Parameter],
    uses: Mapping[tuple[str, str], set[Part]],
    has_tensor_axis: bool,
) -> ParamGroup:
    def parts(how: str) -> tuple[Part, ...]:
        return tuple(sorted({part for member in members for part in uses[member.name, how]}))

    read = [p for p in members if uses[p.name, "readers"]]
    written = [p for p in members if uses[p.name, "writers"]]
    early = [p for p in written if any(part.kind == "B" for part in uses[p.name, "writers"])]
    with_gradient = [p for p in members if p in written or uses[p.name, "shard_writers"]]
    tensor_summed = [p for p in written if has_tensor_axis and not p.cut]
    return ParamGroup(
        name=unit.name,
        parameters=tuple(member.name for member in members),
        trained=tuple(member.name for member in with_gradient),
        readers=parts("readers"),
        writers=parts("writers"),
        shard_readers=parts("shard_readers"),
        shard_writers=parts("shard_writers"),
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
        tensor_summed_bytes=sum(_stored_values(p) * p.reduce_dtype.itemsize for p in tensor_summed),
    )


def _stored_values(parameter: Parameter) -> int:
    """On the rank that has most. Like all sizes here it is the same on every rank, as plans must be."""
    return math.prod(parameter.placements.storage.padded_shape)


def _stored_bytes(parameters: Iterable[Parameter]) -> int:
    return sum(_stored_values(p) * p.dtype.itemsize for p in parameters)


def _weight_bytes(parameters: Iterable[Parameter]) -> int:
    return sum(_computed_values(p) * p.compute_dtype.itemsize for p in parameters)


def _gradient_bytes(parameters: Iterable[Parameter]) -> int:
    return sum(_computed_values(p) * p.reduce_dtype.itemsize for p in parameters)


def _computed_values(parameter: Parameter) -> int:
    """In its compute placement, with the padding that a gather brings."""
    stored = _stored_values(parameter)
    return stored * parameter.split.ranks if parameter.split else stored


def _is_packed(parameter: Parameter, dtype: torch.dtype) -> bool:
    """Whether it is copied on its way through NCCL: for being small, or for not being cut by rows."""
    if (split := parameter.placements.largest.split) is None:
        return False
    return math.prod(split.padded) * dtype.itemsize < buckets.UNPACKED_BYTES or split.dim > 0


def _needs_padding(parameter: Parameter) -> bool:
    split = parameter.placements.largest.split
    return split is not None and split.shape[split.dim] % split.ranks > 0
