"""The one exchange between hosts in a steady step. Its size does not grow with the ranks."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from shardweave.capture import batches
from shardweave.capture.batches import Microbatch
from shardweave.comm.control import union
from shardweave.errors import RankError
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.runtime.fallback import Refusal


class Proposal(NamedTuple):
    """What one rank brings to a step."""

    refusal: Refusal | None  # Why it cannot be captured.
    microbatches: int
    cores: list[str]  # Digests of its graphs' structures, without their links.
    keys: list[str]  # Digests of all in them that a plan depends on.
    accumulates: bool  # Whether `.grad` still holds an earlier step's gradients.
    toggled: dict[str, bool]  # Its parameters' `requires_grad`, where other stages are yet to hear.


def occasion_of(training: bool) -> str:
    return "starting a training step" if training else "starting an evaluation step"


def batch_checksum(parts: Sequence[Microbatch], on_host: bool, on_device: bool) -> int:
    """Of the tensors' shapes, and of the values of those that lie where the flags say."""
    checksum = 0
    for data, _ in parts:
        for tensor in batches.tensors_in(data):
            checksum = zlib.crc32(repr(tensor.shape).encode(), checksum)
            if on_host if tensor.is_cpu else on_device:
                flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
                checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return checksum


def exchange(
    mesh: ParallelMesh, training: bool, own: Proposal, checksum: int, failure: Exception | None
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

    control, occasion = mesh.control, occasion_of(training)
    merged = control.fold(occasion, {"proposals": [own], "balance": balance}, merge, failure)
    if merged["balance"]:
        checksums, width = control.share(occasion, checksum), mesh.data.size
        stray = next(at for at, each in enumerate(checksums) if each != checksums[at % width])
        raise RankError(
            f"Rank {control.ranks[stray]} got another batch than the first rank of its pipeline. "
            "Choose each rank's data by data_rank(mesh), not by its rank."
        )
    return [Proposal(each[0] and Refusal(*each[0]), *each[1:]) for each in merged["proposals"]]
