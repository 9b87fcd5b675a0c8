"""The one bucket layout: tensors of any dtypes side by side in a row of bytes, a row per rank."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Enough for every dtype and for vector loads. Each tensor starts on it, and so does each row.
ALIGNMENT = 16


class Split(NamedTuple):
    """A tensor cut along `dim` as `torch.chunk` would: equal parts, then a short one, then none."""

    shape: tuple[int, ...]
    dim: int
    ranks: int

    @property
    def chunk(self) -> int:
        return -(-self.shape[self.dim] // self.ranks)

    @property
    def padded(self) -> tuple[int, ...]:
        """The shape of one rank's part on the wire."""
        return (*self.shape[: self.dim], self.chunk, *self.shape[self.dim + 1 :])

    def extent(self, rank: int) -> tuple[int, int]:
        """Where a rank's part starts, and its length."""
        start = min(rank * self.chunk, self.shape[self.dim])
        return start, min(self.chunk, self.shape[self.dim] - start)

    def part(self, whole: Tensor, rank: int) -> Tensor:
        return whole.narrow(self.dim, *self.extent(rank))

    def trim(self, padded: Tensor, rank: int) -> Tensor:
        length = self.extent(rank)[1]
        return padded if length == self.chunk else padded.narrow(self.dim, 0, length)

    def join(self, parts: Tensor) -> Tensor:
        """The whole tensor from its padded parts, which are stacked on dimension 0."""
        whole = parts.movedim(0, self.dim).flatten(self.dim, self.dim + 1)
        return whole.narrow(self.dim, 0, self.shape[self.dim]).contiguous()

    def spread(self, whole: Tensor, parts: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Zero the padding in `parts`, and list the targets and sources that copy `whole` there."""
        full, rest = divmod(self.shape[self.dim], self.chunk or 1)
        even = whole.narrow(self.dim, 0, full * self.chunk).unflatten(self.dim, (full, self.chunk))
        pairs = [(parts[:full], even.movedim(self.dim, 0))]
        if full < self.ranks:
            parts[full:].zero_()
        if rest:
            pairs.append((self.trim(parts[full], full), self.part(whole, full)))
        return pairs

    def stack(self, whole: Tensor) -> Tensor:
        """The inverse of `join`, padded with zeros."""
        if missing := self.chunk * self.ranks - self.shape[self.dim]:
            zeros = whole.new_zeros(*self.shape[: self.dim], missing, *self.shape[self.dim + 1 :])
            whole = torch.cat([whole, zeros], self.dim)
        return torch.unflatten(whole, self.dim, (self.ranks, self.chunk)).movedim(self.dim, 0)


class Row:
    """Where each tensor lies in a row of bytes."""

    def __init__(self, shapes: Sequence[Sequence[int]], dtypes: Sequence[torch.dtype]) -> None:
        self._slots = []
        self.nbytes = 0
        for shape, dtype in zip(shapes, dtypes, strict=True):
            nbytes = math.prod(shape) * dtype.itemsize
            self._slots.append((self.nbytes, nbytes, dtype, tuple(shape)))
            self.nbytes += -(-nbytes // ALIGNMENT) * ALIGNMENT

    def allocate(self, device: torch.device, *rows: int) -> Tensor:
        return torch.empty(*rows, max(self.nbytes, ALIGNMENT), dtype=torch.uint8, device=device)

    def views(self, buffer: Tensor) -> list[Tensor]:
        """The tensors inside a buffer. If it has several rows, each view has as many."""
        data, rows = buffer.view(torch.uint8), buffer.shape[:-1]
        return [
            data.narrow(-1, offset, nbytes).view(dtype).view((*rows, *shape))
            for offset, nbytes, dtype, shape in self._slots
        ]
