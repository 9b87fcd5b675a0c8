"""How ranks come to run the same plan.

A steady step has one exchange between hosts, whose size does not grow with the ranks. Structures
themselves are compared only when a plan is made.
"""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from shardweave.capture import batches
from shardweave.capture.batches import Microbatch
from shardweave.comm.control import union
from shardweave.errors import RankError, listing
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.plan.workload import Structure
from shardweave.runtime.fallback import Refusal


class Proposal(NamedTuple):
    """What one rank brings to a step."""

    refusal: Refusal | None  # Why it cannot be captured.
    microbatches: int
    paths: list[str]  # Those of its graphs. See `PreparedGraph` for these and the keys.
    keys: list[str]
    accumulates: bool  # Whether `.grad` still holds an earlier step's gradients.
    toggled: dict[str, bool]  # Its parameters' `requires_grad`, where other stages are yet to hear.

    @classmethod
    def from_data(cls, data: Sequence[Any]) -> "Proposal":
        refusal, *rest = data
        return cls(Refusal(*refusal) if refusal else None, *rest)


def occasion_of(training: bool, predicts: bool) -> str:
    if predicts:
        return "starting a prediction"
    return "starting a training step" if training else "starting an evaluation step"


def batch_checksum(microbatches: Sequence[Microbatch], on_host: bool, on_device: bool) -> int:
    """Of the tensors' shapes, and of the values of those that lie where the flags say."""
    checksum = 0
    for microbatch in microbatches:
        for tensor in batches.tensors_in(microbatch.data):
            checksum = zlib.crc32(repr(tensor.shape).encode(), checksum)
            if on_host if tensor.is_cpu else on_device:
                flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
                checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return checksum


def exchange(
    mesh: ParallelMesh, occasion: str, own: Proposal, checksum: int, failure: Exception | None
) -> list[Proposal]:
    """The distinct proposals. Raises unless all stages of a pipeline have equal checksums."""
    # Over one pipeline these sum to zero, if and only if its stages agree, but for chance.
    salted = zlib.crc32(f"{mesh.data.index} {checksum}".encode())
    balance = -salted if mesh.pipeline_rank else salted * (mesh.layout.pipeline - 1)

    def merge(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
        return {
            "proposals": union(ours["proposals"], theirs["proposals"]),
            "balance": ours["balance"] + theirs["balance"],
        }

    control = mesh.control
    merged = control.fold(occasion, {"proposals": [own], "balance": balance}, merge, failure)
    if merged["balance"]:
        checksums, width = control.share(occasion, checksum), mesh.first_index_of(1)
        stray = next(at for at, each in enumerate(checksums) if each != checksums[at % width])
        raise RankError(
            f"Rank {control.ranks[stray]} got another batch than the first rank of its pipeline. "
            "Choose each rank's data by data_rank(mesh), not by its rank."
        )
    return list(map(Proposal.from_data, merged["proposals"]))


class _Path(NamedTuple):
    """The way that some micro-batch takes through the model."""

    rank: int
    structure: Structure

    def uses(self) -> set[str]:
        groups = self.structure.groups
        read = {name for group in groups if group.readers for name in group.parameters}
        trained = {f"the gradient of {name}" for group in groups for name in group.trained}
        collectives = {collective.name for collective in self.structure.collectives}
        return {*self.structure.segments, *read, *trained, *collectives}


def common_structure(mesh: ParallelMesh, structures: Iterable[Structure]) -> Structure:
    """One structure for every micro-batch of every rank, with the dependencies of them all."""
    own = [structure.to_data() for structure in dict.fromkeys(structures)]
    shared = zip(mesh.control.ranks, mesh.control.share("planning a step", own))
    paths = [_Path(rank, Structure.from_data(data)) for rank, each in shared for data in each]
    first = paths[0].structure
    for path in paths:
        if replace(path.structure, dependencies=first.dependencies) != first:
            raise RankError(_difference(paths[0], path))
    dependencies = {each for path in paths for each in path.structure.dependencies}
    return replace(first, dependencies=tuple(sorted(dependencies)))


def _difference(first: _Path, second: _Path) -> str:
    for group, twin in zip(first.structure.groups, second.structure.groups):
        if group.parameters == twin.parameters and group.stored_bytes != twin.stored_bytes:
            return (
                f"Ranks {first.rank} and {second.rank} hold {listing(group.parameters, 3)} in "
                "different dtypes. Cast the model alike on every rank, and a pipelined one before "
                "parallelize()."
            )
    if first.uses() <= second.uses():
        first, second = second, first
    only = sorted(first.uses() - second.uses(), key=lambda name: (len(name), name))
    what = f"uses {listing(only, 3)}, which" if only else "runs its modules in an order that"
    return (
        f"Ranks take different paths through the model: rank {first.rank} {what} a micro-batch of "
        f"rank {second.rank} does not. Run the same modules on every rank, if need be on an empty "
        "input."
    )
