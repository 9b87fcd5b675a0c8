"""Collectives over buckets: many tensors, one transfer."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.comm.communicator import Communicator
from shardweave.comm.endpoint import Pending
from shardweave.comm.packing import Copy, Row, Split
from shardweave.plan import buckets

# Gloo takes many tensors in one exchange, and from this size one is quicker sent than copied.
_UNPACKED_BYTES = 2**16


class Bucket:
    """How some tensors are laid out as pieces, the buffers that a collective moves.

    Each large tensor is a piece of its own. The small ones are packed into one more, which comes
    last. `unpacked` and `packed` are indices into `splits`.
    """

    def __init__(
        self, communicator: Communicator, splits: Sequence[Split], dtypes: Sequence[torch.dtype]
    ) -> None:
        sizes = [math.prod(split.padded) * dtype.itemsize for split, dtype in zip(splits, dtypes)]
        smallest = buckets.UNPACKED_BYTES if communicator.native else _UNPACKED_BYTES
        if len(splits) == 1:
            smallest = 1
        self.splits = splits
        self.unpacked = [index for index, nbytes in enumerate(sizes) if nbytes >= smallest]
        self.packed = [index for index, nbytes in enumerate(sizes) if nbytes < smallest]
        self.row = Row([splits[i].padded for i in self.packed], [dtypes[i] for i in self.packed])

    def parts(self, pieces: Sequence[Tensor]) -> list[Tensor]:
        """Each tensor's padded part, from one row of every piece."""
        found = {i: piece.view(self.splits[i].padded) for i, piece in zip(self.unpacked, pieces)}
        if self.packed:
            found.update(zip(self.packed, self.row.views(pieces[-1])))
        return [found[index] for index in range(len(found))]


def gather(
    communicator: Communicator,
    parts: Sequence[Tensor],
    splits: Sequence[Split],
    dtypes: Sequence[torch.dtype],
    label: str,
) -> Pending[list[Tensor]]:
    """The unsharded tensors of which this rank has `parts`, cast as they are copied in."""
    if communicator.size == 1 or not parts:
        return Pending(lambda: [part.to(dtype) for part, dtype in zip(parts, dtypes)])
    own, device = communicator.index, communicator.device
    bucket = Bucket(communicator, splits, dtypes)

    def stack_for(index: int) -> Tensor:
        shape = communicator.size, *splits[index].padded
        return communicator.hardware.empty(shape, dtypes[index])

    stacks = {index: stack_for(index) for index in bucket.unpacked}
    pieces = [stack.view(communicator.size, -1) for stack in stacks.values()]
    if bucket.packed:
        pieces.append(bucket.row.allocate(device, communicator.size))
    slots = bucket.parts([piece[own] for piece in pieces])
    _torch.copy_each([split.trim(slot, own) for split, slot in zip(splits, slots)], list(parts))

    def unpack(_: None) -> list[Tensor]:
        if bucket.packed:  # Into tensors of their own, so that each is freed when it is done with.
            stacks.update((index, stack_for(index)) for index in bucket.packed)
            _torch.copy_each(
                [stacks[index] for index in bucket.packed], bucket.row.views(pieces[-1])
            )
        return [split.join(stacks[index]) for index, split in enumerate(splits)]

    started = communicator.all_gather([piece.view(torch.uint8) for piece in pieces], label)
    return started.then(unpack)


def _copy_all(copies: Sequence[Copy]) -> None:
    _torch.copy_each([copy.target for copy in copies], [copy.source for copy in copies])


def _fill(slots: Sequence[Tensor], tensors: Sequence[Tensor | None]) -> None:
    copies = []
    for slot, tensor in zip(slots, tensors):
        if tensor is None:
            slot.zero_()
        else:
            copies.append(Copy(slot, tensor))
    _copy_all(copies)


def reduce_scatter(
    communicator: Communicator,
    tensors: Sequence[Tensor | None],
    splits: Sequence[Split],
    dtype: torch.dtype,
    label: str,
) -> tuple[Pending[list[Tensor]], Bucket]:
    """This rank's row of each summed piece, and the bucket whose `parts` unpacks them.

    `tensors` are unsharded, and None stands for zeros.
    """
    bucket = Bucket(communicator, splits, [dtype] * len(splits))
    pieces = []
    for index in bucket.unpacked:
        split = splits[index]
        if (unsharded := tensors[index]) is None:
            stack = torch.zeros(
                communicator.size, *split.padded, dtype=dtype, device=communicator.device
            )
        else:
            stack = split.stack(unsharded)
        pieces.append(stack.to(dtype).contiguous().view(communicator.size, -1))
    if bucket.packed:
        buffer = bucket.row.allocate(communicator.device, communicator.size)
        copies: list[Copy] = []
        for index, slot in zip(bucket.packed, bucket.row.views(buffer)):
            if (unsharded := tensors[index]) is None:
                slot.zero_()
            else:
                copies += splits[index].spread(unsharded, slot)
        _copy_all(copies)
        pieces.append(buffer.view(dtype))
    return communicator.reduce_scatter(pieces, label), bucket


def all_reduce(
    communicator: Communicator,
    tensors: Sequence[Tensor | None],
    shapes: Sequence[Sequence[int]],
    dtype: torch.dtype,
    label: str,
) -> Pending[list[Tensor]]:
    """The sum of each tensor over the communicator, in new memory. None stands for zeros."""
    row = Row(shapes, [dtype] * len(shapes))
    buffer = row.allocate(communicator.device)
    views = row.views(buffer)
    _fill(views, tensors)
    return communicator.all_reduce([buffer.view(dtype)], label).then(lambda _: views)
