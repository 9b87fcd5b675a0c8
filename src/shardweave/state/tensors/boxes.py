"""A cut tensor as torch's distributed checkpoints see it: several boxes on each rank, and not one."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from shardweave import _torch
from shardweave.state.placement import Box
from shardweave.state.tensors import cut_operators, layout


def _boxes(tensor: Tensor) -> list[Box]:
    home = layout.home_of(tensor)
    if home is None:
        raise cut_operators.refusal("A checkpoint", home)
    return layout.placement_of(tensor).boxes(home.mesh.coordinate)


def chunks(tensor: Tensor) -> list[ChunkStorageMetadata]:
    return [
        ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes))
        for box in _boxes(tensor)
    ]


def write_items(tensor: Tensor, key: str) -> list[WriteItem]:
    properties = TensorProperties.create_from_tensor(_torch.local_tensor(tensor))
    return [
        WriteItem(
            index=MetadataIndex(key, chunk.offsets),
            type=WriteItemType.SHARD,
            tensor_data=TensorWriteData(chunk, properties, tensor.shape),
        )
        for chunk in chunks(tensor)
    ]


def values_at(tensor: Tensor, offsets: Sequence[int]) -> Tensor:
    """A view of this rank's box that begins at `offsets` in the unsharded tensor."""
    (box,) = (box for box in _boxes(tensor) if box.offsets == tuple(offsets))
    return box.within(_torch.local_tensor(tensor).detach())
