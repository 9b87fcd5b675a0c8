"""Collectives over buckets: many tensors, one transfer."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.comm.communicator import Communicator
from shardweave.comm.endpoint import Pending
from shardweave.comm.packing import Row, Split
from shardweave.plan import buckets

# Gloo takes many tensors in one exchange, and from this size one is quicker sent than copied.
_UNPACKED_BYTES = 2**16


class Bucket:
    """Which tensors travel from their own memory, and where the others lie in one packed piece."""

    def __init__(
        self, communicator: Communicator, splits: Sequence[Split], dtypes: Sequence[torch.dtype]
    ) -> None:
        sizes = [math.prod(split.padded) * dtype.itemsize for split, dtype in zip(splits, dtypes)]
        smallest = buckets.UNPACKED_BYTES if communicator.native else _UNPACKED_BYTES
        if len(splits) == 1:
            smallest = 1
        self.splits = splits
        self.loose = [index for index, nbytes in enumerate(sizes) if nbytes >= smallest]
        self.packed = [index for index, nbytes in enumerate(sizes) if nbytes < smallest]
        self.row = Row([splits[i].padded for i in self.packed], [dtypes[i] for i in self.packed])

    def parts(self, pieces: Sequence[Tensor]) -> list[Tensor]:
        """Each tensor's padded part, from one row of every piece."""
        found = {i: piece.view(self.splits[i].padded) for i, piece in zip(self.loose, pieces)}
        found.update(zip(self.packed, self.row.views(pieces[-1]) if self.packed else ()))
        return [found[index] for index in range(len(found))]


def gather(
    communicator: Communicator,
    parts: Sequence[Tensor],
    splits: Sequence[Split],
    dtypes: Sequence[torch.dtype],
    label: str,
) -> Pending[list[Tensor]]:
    """The whole tensors of which this rank has `parts`, cast as they are copied in."""
    if communicator.size == 1 or not parts:
        return Pending(lambda: [part.to(dtype) for part, dtype in zip(parts, dtypes)])
    own, device, bucket = (
        communicator.index,
        communicator.device,
        Bucket(communicator, splits, dtypes),
    )

    def stack_for(index: int) -> Tensor:
        return torch.empty(
            communicator.size, *splits[index].padded, dtype=dtypes[index], device=device
        )

    stacks = {index: stack_for(index) for index in bucket.loose}
    pieces = [stack.view(communicator.size, -1) for stack in stacks.values()]
    pieces += [bucket.row.allocate(device, communicator.size)] if bucket.packed else []
    slots = bucket.parts([piece[own] for piece in pieces])
    _torch.copy_each([split.trim(slot, own) for split, slot in zip(splits, slots)], list(parts))

    def unpack(_: None) -> list[Tensor]:
        if bucket.packed:  # Into tensors of their own, so that each is freed when it is done with.
            stacks.update((index, stack_for(index)) for index in bucket.packed)
            _torch.copy_each(
                [stacks[index] for index in bucket.packed], bucket.row.views(pieces[-1])
            )
        return [split.join(stacks[index]) for index, split in enumerate(splits)]

    return communicator.all_gather([piece.view(torch.uint8) for piece in pieces], label).then(
        unpack
    )


def _fill(slots: Sequence[Tensor], tensors: Sequence[Tensor | None]) -> None:
    for slot, tensor in zip(slots, tensors):
        if tensor is None:
            slot.zero_()
    if pairs := [(slot, tensor) for slot, tensor in zip(slots, tensors) if tensor is not None]:
        _torch.copy_each([slot for slot, _ in pairs], [tensor for _, tensor in pairs])


def reduce_scatter(
    communicator: Communicator,
    wholes: Sequence[Tensor | None],
    splits: Sequence[Split],
    dtype: torch.dtype,
    label: str,
) -> tuple[Pending[list[Tensor]], Bucket]:
    """This rank's row of each summed piece, and the bucket that reads them. None is zeros."""
    bucket = Bucket(communicator, splits, [dtype] * len(splits))
    pieces = []
    for index in bucket.loose:
        split = splits[index]
        if (whole := wholes[index]) is None:
            stack = torch.zeros(
                communicator.size, *split.padded, dtype=dtype, device=communicator.device
            )
        else:
            stack = split.stack(whole)
        pieces.append(stack.to(dtype).contiguous().view(communicator.size, -1))
    if bucket.packed:
        buffer, pairs = bucket.row.allocate(communicator.device, communicator.size), []
        for index, slot in zip(bucket.packed, bucket.row.views(buffer)):
            if (whole := wholes[index]) is None:
                slot.zero_()
            else:
                pairs += splits[index].spread(whole, slot)
        _torch.copy_each([target for target, _ in pairs], [source for _, source in pairs])
        pieces.append(buffer.view(dtype))
    return communicator.reduce_scatter(pieces, label), bucket


def all_reduce(
    communicator: Communicator,
    tensors: Sequence[Tensor | None],
    shapes: Sequence[Sequence[int]],
    dtype: torch.dtype,
    label: str,
) -> Pending[list[Tensor]]:
    """The sum of each tensor over the communicator, in new memory. None is zeros."""
    row = Row(shapes, [dtype] * len(shapes))
    buffer = row.allocate(communicator.device)
    views = row.views(buffer)
    _fill(views, tensors)
    return communicator.all_reduce([buffer.view(dtype)], label).then(lambda _: views)
