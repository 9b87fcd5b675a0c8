"""A quantised tensor as one row of bytes, which can be cut anywhere and so shards evenly."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardweave import _torch
from shardweave.comm.packing import Row


def is_composite(tensor: Tensor) -> bool:
    """Whether it is a subclass made of plain tensors, as torchao's are."""
    return _torch.is_wrapper_subclass(tensor) and not isinstance(tensor, DTensor)


@dataclass(frozen=True)
class Encoding:
    """How to build one such tensor from its plain ones. A plain tensor has no `members`."""

    kind: Any  # The class. torch has no type for those that can be flattened.
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    members: dict[str, "Encoding"]
    context: object = None

    @classmethod
    def of(cls, tensor: Tensor) -> "Encoding":
        shape, stride, dtype = tuple(tensor.shape), tensor.stride(), tensor.dtype
        if not is_composite(tensor):
            return cls(Tensor, shape, stride, dtype, {})
        names, context = tensor.__tensor_flatten__()  # type: ignore[attr-defined]
        members = {name: cls.of(getattr(tensor, name)) for name in names}
        return cls(type(tensor), shape, stride, dtype, members, context)

    def _leaves(self) -> list["Encoding"]:
        if not self.members:
            return [self]
        return [leaf for member in self.members.values() for leaf in member._leaves()]

    @functools.cached_property
    def row(self) -> Row:
        leaves = self._leaves()
        return Row([leaf.shape for leaf in leaves], [leaf.dtype for leaf in leaves])

    def fits(self, tensor: Tensor) -> bool:
        """Whether `tensor` is quantised in the same way, so that it packs into the same row."""
        other = Encoding.of(tensor)
        ours = [(leaf.shape, leaf.dtype) for leaf in self._leaves()]
        theirs = [(leaf.shape, leaf.dtype) for leaf in other._leaves()]
        return self.kind == other.kind and self.shape == other.shape and ours == theirs

    def pack(self, tensor: Tensor) -> Tensor:
        data = self.row.allocate(tensor.device).zero_()
        _torch.copy_each(self.row.views(data), self._plain_tensors(tensor))
        return data

    def _plain_tensors(self, tensor: Tensor) -> list[Tensor]:
        if not self.members:
            return [tensor.detach()]
        return [
            plain
            for name, member in self.members.items()
            for plain in member._plain_tensors(getattr(tensor, name))
        ]

    def unpack(self, data: Tensor) -> Tensor:
        """The result is made of views of `data`."""
        return self._built(iter(self.row.views(data)))

    def _built(self, leaves: Iterator[Tensor]) -> Tensor:
        if not self.members:
            return next(leaves)
        members = {name: member._built(leaves) for name, member in self.members.items()}
        built: Tensor = self.kind.__tensor_unflatten__(
            members, self.context, torch.Size(self.shape), self.stride
        )
        return built
