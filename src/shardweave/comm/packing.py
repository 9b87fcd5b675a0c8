"""The one bucket layout: tensors of any dtypes side by side in a row of bytes, a row per rank."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Enough for every dtype and for vector loads. Each tensor starts on it, and so does each row.
ALIGNMENT = 16


class Copy(NamedTuple):
    target: Tensor
    source: Tensor


class Split(NamedTuple):
    """A tensor cut along `dim` as `torch.chunk` would: equal parts, then a short one, then none."""

    shape: tuple[int, ...]
    dim: int
    ranks: int

    @property
    def chunk(self) -> int:
        """The length of a full part along `dim`."""
        return -(-self.shape[self.dim] // self.ranks)

    @property
    def padded(self) -> tuple[int, ...]:
        """The shape of one rank's part on the wire."""
        return (*self.shape[: self.dim], self.chunk, *self.shape[self.dim + 1 :])

    def extent(self, rank: int) -> tuple[int, int]:
        """Where a rank's part starts, and its length."""
        start = min(rank * self.chunk, self.shape[self.dim])
        return start, min(self.chunk, self.shape[self.dim] - start)

    def part(self, unsharded: Tensor, rank: int) -> Tensor:
        """A view of one rank's part."""
        return unsharded.narrow(self.dim, *self.extent(rank))

    def trim(self, padded: Tensor, rank: int) -> Tensor:
        """One rank's part without its padding."""
        _, length = self.extent(rank)
        return padded if length == self.chunk else padded.narrow(self.dim, 0, length)

    def join(self, parts: Tensor) -> Tensor:
        """The unsharded tensor from its padded parts, which are stacked on dimension 0."""
        unsharded = parts.movedim(0, self.dim).flatten(self.dim, self.dim + 1)
        return unsharded.narrow(self.dim, 0, self.shape[self.dim]).contiguous()

    def spread(self, unsharded: Tensor, parts: Tensor) -> list[Copy]:
        """Zero the padding in `parts`, and list the copies that make it `stack(unsharded)`."""
        full, rest = divmod(self.shape[self.dim], self.chunk or 1)
        even = unsharded.narrow(self.dim, 0, full * self.chunk).unflatten(
            self.dim, (full, self.chunk)
        )
        copies = [Copy(parts[:full], even.movedim(self.dim, 0))]
        if full < self.ranks:
            parts[full:].zero_()
        if rest:
            copies.append(Copy(self.trim(parts[full], full), self.part(unsharded, full)))
        return copies

    def stack(self, unsharded: Tensor) -> Tensor:
        """The inverse of `join`, padded with zeros."""
        if missing := self.chunk * self.ranks - self.shape[self.dim]:
            zeros = unsharded.new_zeros(
                *self.shape[: self.dim], missing, *self.shape[self.dim + 1 :]
            )
            unsharded = torch.cat([unsharded, zeros], self.dim)
        return torch.unflatten(unsharded, self.dim, (self.ranks, self.chunk)).movedim(self.dim, 0)


class _Slot(NamedTuple):
    offset: int
    nbytes: int
    dtype: torch.dtype
    shape: tuple[int, ...]


class Row:
    """Where each tensor lies in a row of bytes. It owns no memory, and every offset is aligned."""

    def __init__(self, shapes: Sequence[Sequence[int]], dtypes: Sequence[torch.dtype]) -> None:
        self._slots: list[_Slot] = []
        self.nbytes = 0
        for shape, dtype in zip(shapes, dtypes, strict=True):
            nbytes = math.prod(shape) * dtype.itemsize
            self._slots.append(_Slot(self.nbytes, nbytes, dtype, tuple(shape)))
            self.nbytes += -(-nbytes // ALIGNMENT) * ALIGNMENT

    def allocate(self, device: torch.device, *rows: int) -> Tensor:
        """An uninitialized buffer of one row, or with the leading dimensions `rows`."""
        return torch.empty(*rows, max(self.nbytes, ALIGNMENT), dtype=torch.uint8, device=device)

    def views(self, buffer: Tensor) -> list[Tensor]:
        """The tensors inside a buffer. If it has several rows, each view has as many."""
        data, rows = buffer.view(torch.uint8), buffer.shape[:-1]
        return [
            data.narrow(-1, slot.offset, slot.nbytes).view(slot.dtype).view((*rows, *slot.shape))
            for slot in self._slots
        ]
