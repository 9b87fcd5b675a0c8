"""The tensors of one pipeline message, as bytes and back, with their strides intact."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.comm.communicator import Communicator
from shardweave.comm.endpoint import Pending
from shardweave.comm.packing import Row
from shardweave.ir import TensorMeta


def _memory(tensor: Tensor) -> Tensor:
    """All the storage that a tensor spans, as one row."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.as_strided((last + 1 if tensor.numel() else 0,), (1,))


def _row(parts: Sequence[Tensor]) -> Row:
    return Row([part.shape for part in parts], [part.dtype for part in parts])


def send(communicator: Communicator, tensors: Sequence[Tensor], label: str) -> Pending[None]:
    parts = list(map(_memory, tensors))
    if len(parts) == 1 and parts[0].device == communicator.device:
        return communicator.transfer(parts[0].view(torch.uint8), label)
    row = _row(parts)
    wire = row.allocate(communicator.device)
    _torch.copy_each(row.views(wire), parts)
    return communicator.transfer(wire, label)


def receive(
    communicator: Communicator, metas: Sequence[TensorMeta], label: str
) -> Pending[list[Tensor]]:
    tensors = [meta.empty() for meta in metas]
    parts = list(map(_memory, tensors))
    if len(parts) == 1 and parts[0].device == communicator.device:
        return communicator.transfer(parts[0].view(torch.uint8), label).then(lambda _: tensors)
    row = _row(parts)
    wire = row.allocate(communicator.device)

    def unpack(_: None) -> list[Tensor]:
        _torch.copy_each(parts, row.views(wire))
        return tensors

    return communicator.transfer(wire, label).then(unpack)
