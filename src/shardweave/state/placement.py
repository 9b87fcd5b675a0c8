"""How a parameter lies on the mesh: as it is stored, and as operators read it."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from shardweave.comm.packing import Split
from shardweave.plan.layout import DATA_AXES

# With fewer values than this, a tensor that has fewer rows than there are shards is replicated.
_SMALL = 2**10


class AxisSplit(NamedTuple):
    """One dimension of a tensor, split along one mesh axis as `torch.chunk` would."""

    axis: str
    dim: int
    ranks: int


@dataclass(frozen=True)
class Placement:
    """A tensor that is split along some mesh axes, the outermost first, and replicated along the rest."""

    shape: tuple[int, ...]  # Unsharded.
    splits: tuple[AxisSplit, ...] = ()

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(split.axis for split in self.splits)

    @property
    def padded_shape(self) -> tuple[int, ...]:
        """The shape of the largest part that any rank has."""
        shape = self.shape
        for split in self.splits:
            shape = Split(shape, split.dim, split.ranks).padded
        return shape

    def local_shape(self, coordinate: Mapping[str, int]) -> tuple[int, ...]:
        """The shape of the part that the rank at `coordinate` has."""
        shape = self.shape
        for axis, dim, ranks in self.splits:
            _, length = Split(shape, dim, ranks).extent(coordinate[axis])
            shape = (*shape[:dim], length, *shape[dim + 1 :])
        return shape

    def dim_along(self, axis: str) -> int | None:
        """The dimension that is split along a mesh axis, or None if the tensor is replicated."""
        return next((split.dim for split in self.splits if split.axis == axis), None)

    def part(self, unsharded: Tensor, coordinate: Mapping[str, int]) -> Tensor:
        """A view of what the rank at `coordinate` has."""
        part = unsharded
        for axis, dim, ranks in self.splits:
            part = Split(tuple(part.shape), dim, ranks).part(part, coordinate[axis])
        return part


@dataclass(frozen=True)
class Placements:
    """A parameter's storage and compute placements, and the collectives that lead between them.

    Storage is always the compute placement, or that split along one more axis. So one gather makes
    the tensor that operators read, and one reduce-scatter takes its gradient back.
    """

    storage: Placement
    compute: Placement

    def __post_init__(self) -> None:
        assert self.compute.splits in (self.storage.splits, self.storage.splits[:-1])

    @classmethod
    def replicated(cls, shape: tuple[int, ...]) -> "Placements":
        return cls(Placement(shape), Placement(shape))

    @classmethod
    def sharded(cls, shape: tuple[int, ...], ranks: int, largest_dim: bool = False) -> "Placements":
        """As in FSDP: stored by rows if there are enough, or else along the longest dimension."""
        if not shape or ranks == 1:
            return cls.replicated(shape)
        longest = shape.index(max(shape))
        dim = longest if largest_dim else 0
        if shape[dim] < ranks:
            if math.prod(shape) < _SMALL:
                return cls.replicated(shape)
            dim = longest
        return cls(Placement(shape, (AxisSplit("shard", dim, ranks),)), Placement(shape))

    @functools.cached_property
    def gathered_axis(self) -> str | None:
        """The axis along which it is gathered, or None if it computes as it is stored."""
        return None if self.storage == self.compute else self.storage.splits[-1].axis

    @functools.cached_property
    def split(self) -> Split | None:
        """The split that the gather along `gathered_axis` undoes."""
        if self.gathered_axis is None:
            return None
        last = self.storage.splits[-1]
        return Split(self.compute.padded_shape, last.dim, last.ranks)

    @functools.cached_property
    def summed_axes(self) -> tuple[str, ...]:
        """The axes along which ranks store the same values, and so all-reduce their gradient."""
        return tuple(axis for axis in DATA_AXES if axis not in self.storage.axes)
