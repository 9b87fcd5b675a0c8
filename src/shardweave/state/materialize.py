"""Turns the model's tensors into this rank's shards, wherever their values come from."""

import warnings
import zlib
from collections.abc import Iterator, Sequence, Set
from os import PathLike
from typing import NamedTuple

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.errors import ShardweaveWarning, UsageError, listing
from shardweave.state.census import Census
from shardweave.state.initialize import ModelTensor, initialized
from shardweave.state.parameter import Parameter
from shardweave.state.placement import Placement
from shardweave.state.sharding import Sharding
from shardweave.state.sources import Source
from shardweave.state.weights import Weights

_OCCASION = "loading the model's weights"


class _Report(NamedTuple):
    """What a rank tells the others about the tensors that no file gives."""

    seed: int  # For initialisers. Only the first rank's is used.
    checksums: list[int | None]  # None for a tensor on the meta device.


class _Agreement(NamedTuple):
    """What all ranks conclude from those reports."""

    seed: int
    on_meta: set[ModelTensor]  # On the first rank, so they are initialised.
    differing: set[ModelTensor]  # Between ranks, so the first rank's values are broadcast.


def materialize(sharding: Sharding, weights: str | PathLike[str] | None) -> None:
    """Store the model's tensors. It is collective, and a refusal leaves the model as it was.

    Values come from `weights` if it has them, else from rank 0, else from initialisers. If the
    model is stored already, only the parameters that it has gained since are stored.
    """
    mesh, control = sharding.mesh, sharding.mesh.control
    is_late = sharding.stored
    if mesh.layout.tensor > 1:
        cuts = {p.name: str(p.cut) for p in sharding.parameters}
        control.agree(_OCCASION, {"the cuts along the tensor axis": cuts})
    unstored: list[ModelTensor] = [p for p in sharding.parameters if not p.is_stored]
    if not is_late:
        unstored += sharding.buffers
    values: dict[ModelTensor, Tensor] = {}  # What this rank will store.
    sources: dict[ModelTensor, list[Source]] = {}
    files = None
    with control.together(_OCCASION):
        _refuse_stray_meta_tensors(sharding)
        if weights is not None:
            files = Weights(sharding.model, weights)
            sources = _sources(files, unstored)
            values.update(_read(sharding, files, sources))
        rest = [member for member in unstored if member not in sources]
        checksums = [_checksum(member, len(control.ranks)) for member in rest]
    agreed = _compare_with_other_ranks(sharding, rest, checksums)
    with control.together(_OCCASION):
        if agreed.on_meta:
            values.update(_initialize(sharding, agreed.on_meta, agreed.seed))

    # Nothing can be refused from here on, so each original is freed as soon as it is sharded.
    for member in unstored:
        value = values.pop(member, None)
        if member not in agreed.on_meta and member not in sources:
            value = _own_part_of_current(sharding, member, member in agreed.differing)
        if isinstance(member, Parameter):
            member.store(value if sharding.holds(member) else None, mesh, is_late=is_late)
        elif value is not None:
            vars(value).update(vars(member.tensor))
            member.put(value)
    if files:
        files.note_loaded()
    sharding.stored, sharding.census = True, Census(sharding.model)


def reload(sharding: Sharding, weights: str | PathLike[str]) -> None:
    """Read `weights` into a model that is stored. It is collective, and a refusal changes nothing."""
    with sharding.mesh.control.together(_OCCASION), sharding.complete():
        files = Weights(sharding.model, weights)
        sources = _sources(files, [*sharding.parameters, *sharding.buffers])
        values = dict(_read(sharding, files, sources))
    with torch.no_grad():
        for member, value in values.items():
            (member.local if isinstance(member, Parameter) else member.tensor).copy_(value)


def _compare_with_other_ranks(
    sharding: Sharding, tensors: Sequence[ModelTensor], checksums: list[int | None]
) -> _Agreement:
    seed = int(torch.randint(2**31, (), device="cpu")) if None in checksums else 0
    shared = sharding.mesh.control.share(_OCCASION, _Report(seed, checksums))
    reports = [_Report(*fields) for fields in shared]  # JSON has made lists of them.
    on_meta, differing = set(), set()
    for member, by_rank in zip(tensors, zip(*(report.checksums for report in reports))):
        if by_rank[0] is None:
            on_meta.add(member)
        elif len(set(by_rank)) > 1:
            differing.add(member)
    return _Agreement(reports[0].seed, on_meta, differing)


def _initialize(
    sharding: Sharding, on_meta: Set[ModelTensor], seed: int
) -> dict[ModelTensor, Tensor]:
    """This rank's part of each tensor, from initialisers that run for one unit at a time."""
    groups: list[Sequence[ModelTensor]] = [
        [p for p in unit.parameters if p in on_meta]
        for unit in sharding.units
        if any(p in on_meta and sharding.holds(p) for p in unit.parameters)
    ]
    # The largest first, while the shards so far take little room.
    groups.sort(key=lambda group: -sum(member.tensor.nbytes for member in group))
    groups.append([buffer for buffer in sharding.buffers if buffer in on_meta])
    parts = {}
    for member, unsharded in initialized(sharding, groups, seed):
        parts[member] = _own_part(sharding, member, unsharded)
        del unsharded  # Or it would live on while the next group is initialised.
    return parts


def _own_part_of_current(sharding: Sharding, member: ModelTensor, ranks_differ: bool) -> Tensor:
    """This rank's part of the values that the tensor has on the first rank."""
    mesh, unsharded = sharding.mesh, _values(member)
    if ranks_differ:
        if unsharded.is_meta:
            unsharded = torch.empty_like(unsharded, device=mesh.device)
        unsharded = unsharded.to(mesh.device).contiguous()
        mesh.everyone.broadcast(unsharded, 0, f"rank 0's {member.name}").wait()
    return _own_part(sharding, member, unsharded)


def _own_part(sharding: Sharding, member: ModelTensor, unsharded: Tensor) -> Tensor:
    device = sharding.mesh.device
    if not isinstance(member, Parameter):
        return unsharded.to(device)
    if not sharding.holds(member):
        return unsharded.new_empty(0)
    part = member.own_part(unsharded, sharding.mesh)
    return torch.empty(part.shape, dtype=part.dtype, device=device).copy_(part)


def _values(member: ModelTensor) -> Tensor:
    return member.values() if isinstance(member, Parameter) else member.tensor.detach()


def _checksum(member: ModelTensor, ranks: int) -> int | None:
    if member.tensor.is_meta:
        return None
    if ranks == 1:  # There is nothing to compare it with.
        return 0
    return zlib.crc32(_values(member).cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def _sources(files: Weights, everything: Sequence[ModelTensor]) -> dict[ModelTensor, list[Source]]:
    """Those of each tensor that the files have. Quantised parameters are never read from them."""
    wanted = [
        member for member in everything if not (isinstance(member, Parameter) and member.encoding)
    ]
    found = {member: sources for member in wanted if (sources := files.sources(_names(member)))}
    files.refuse_quantised({member.tensor: sources for member, sources in found.items()})
    for member, sources in found.items():
        files.refuse_other_shape(member.name, member.tensor, sources)
    missing = [member for member in wanted if member not in found]
    lost = [
        member.name
        for member in missing
        if isinstance(member, Parameter)
        and (not found or (member.tensor.is_meta and not files.may_initialise(member.name)))
    ]
    if lost:
        raise UsageError(
            f"{files.name} has no weights for {listing(lost)}. Check that the files belong to this "
            "model, and build any new module on the CPU, not on the meta device."
        )
    absent = [member.name for member in missing if _is_saved(member)]
    files.warn_of_stale_adapters(absent)
    quantised = (m for m in everything if isinstance(m, Parameter) and m.encoding)
    files.warn_of_unused(found.values(), (name for each in quantised for name in each.names))
    if unset := [name for name in absent if not files.is_expected_missing(name)]:
        warnings.warn(
            f"{files.name} has no weights for {listing(unset, 12)}. They keep their initial values. "
            "If they are not new, check that the files belong to this model.",
            ShardweaveWarning,
            stacklevel=1,
        )
    return found


def _names(member: ModelTensor) -> Sequence[str]:
    return member.names if isinstance(member, Parameter) else [member.name]


def _is_saved(member: ModelTensor) -> bool:
    return isinstance(member, Parameter) or _torch.is_saved_buffer(*member.slots[0])


def _read(
    sharding: Sharding, files: Weights, found: dict[ModelTensor, list[Source]]
) -> Iterator[tuple[ModelTensor, Tensor]]:
    mesh = sharding.mesh
    for member, sources in found.items():
        if not isinstance(member, Parameter) or sharding.holds(member):
            if isinstance(member, Parameter):
                stored = member.placements.storage
            else:
                stored = Placement(tuple(member.tensor.shape))
            dtype = member.tensor.dtype
            yield member, files.read(sources, stored, mesh.coordinate, dtype, mesh.device)


def _refuse_stray_meta_tensors(sharding: Sharding) -> None:
    for name, module in sharding.model.named_modules():
        for attribute, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta and not value.requires_grad:
                raise UsageError(
                    f"{f'{name}.{attribute}'.lstrip('.')} is on the meta device, but is neither a "
                    "parameter nor a buffer. Register it as a buffer, or create it on the CPU."
                )
