"""Joins the tensors of all data ranks, which may differ in their number of rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardweave.capture import on_use
from shardweave.errors import CaptureError, RankError
from shardweave.mesh.parallel_mesh import ParallelMesh

_OCCASION = "gathering results"


def joined(tensors: Sequence[Tensor], mesh: ParallelMesh) -> list[Tensor]:
    """Each tensor, on dimension 0 and in the order of the data ranks. Call it on every rank."""
    tensors = [torch.atleast_1d(tensor.detach()) for tensor in tensors]
    if mesh.data.size == 1:
        return tensors
    if on_use.is_tracing():
        raise CaptureError("it gathers tensors from all ranks")
    own = [[len(each), f"{each.dtype} rows of shape {tuple(each.shape[1:])}"] for each in tensors]
    by_rank = dict(zip(mesh.control.ranks, mesh.control.share(_OCCASION, own)))
    kinds = {rank: [kind for _, kind in told] for rank, told in by_rank.items()}
    first = mesh.control.ranks[0]
    for rank, kind in kinds.items():
        if kind != kinds[first]:
            raise RankError(
                f"Cannot join {kinds[first]} of rank {first} with {kind} of rank {rank}. "
                "Make them alike, as pad_across_processes(tensor, dim=1) does for lengths."
            )
    return [
        _joined(tensor, [by_rank[rank][position][0] for rank in mesh.data.ranks], mesh)
        for position, tensor in enumerate(tensors)
    ]


def _joined(tensor: Tensor, lengths: Sequence[int], mesh: ParallelMesh) -> Tensor:
    padded = tensor.new_zeros(len(lengths), max(lengths), *tensor.shape[1:], device=mesh.device)
    padded[mesh.data.index, : len(tensor)] = tensor
    if padded.numel():
        mesh.data.all_gather([padded.flatten(1).view(torch.uint8)], _OCCASION).wait()
    return torch.cat([rows[:length] for rows, length in zip(padded, lengths)])
