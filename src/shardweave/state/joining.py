"""Puts the tensor ranks' parts of cut tensors together, for code that needs them whole."""

from collections.abc import Sequence

from torch import Tensor

from shardweave.comm import collectives
from shardweave.comm.communicator import Communicator
from shardweave.comm.packing import Split
from shardweave.state.cuts import Along


def joined(
    communicator: Communicator, parts: Sequence[Tensor], cuts: Sequence[Along], label: str
) -> list[Tensor]:
    """The whole tensors of which this rank has `parts`. It is one collective, and blocks."""
    padded = list(map(_padded, parts, cuts))
    splits = [
        Split(_resized(part, dim, part.shape[dim] * cut.ranks), dim, cut.ranks)
        for part, (dim, cut) in zip(padded, cuts)
    ]
    dtypes = [part.dtype for part in parts]
    by_rank = collectives.gather(communicator, padded, splits, dtypes, label).wait()
    return list(map(_in_order, by_rank, cuts))


def _resized(tensor: Tensor, dim: int, length: int) -> tuple[int, ...]:
    return (*tensor.shape[:dim], length, *tensor.shape[dim + 1 :])


def _padded(part: Tensor, along: Along) -> Tensor:
    """As long as the first rank's part, which is the longest."""
    dim, longest = along.dim, along.cut.length_on(0)
    if part.shape[dim] == longest:
        return part
    padded = part.new_zeros(_resized(part, dim, longest))
    padded.narrow(dim, 0, part.shape[dim]).copy_(part)
    return padded


def _in_order(by_rank: Tensor, along: Along) -> Tensor:
    """The whole tensor, from all ranks' padded parts end to end."""
    dim, cut = along
    if by_rank.shape[dim] == cut.length and len(cut.extents(0)) == 1:
        return by_rank
    whole = by_rank.new_empty(_resized(by_rank, dim, cut.length))
    for rank, padded in enumerate(by_rank.chunk(cut.ranks, dim)):
        cut.put(whole, dim, rank, padded.narrow(dim, 0, cut.length_on(rank)))
    return whole
