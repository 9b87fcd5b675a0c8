"""The ways in which a loss picks some of the tokens. Each works on rows, one for each token."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardweave.axes.building import Builder, shape_of
from shardweave.ir import Value, aten


@dataclass(frozen=True)
class Selection(ABC):
    """It keeps `kept` of the tokens, which lie in a `grid`, and none of them twice."""

    key: Hashable
    grid: Sequence[Any] = field(compare=False)
    kept: Any = field(compare=False)

    def select(self, builder: Builder, rows: Value) -> Value:
        each = shape_of(rows)[1:]
        selected = self._select(builder, builder.reshape(rows, [*self.grid, *each]))
        return builder.reshape(selected, [self.kept, *each])

    def spread(self, builder: Builder, rows: Value) -> Value:
        """The other tokens get zeros."""
        each = shape_of(rows)[1:]
        return builder.reshape(self._spread(builder, rows, each), [math.prod(self.grid), *each])

    @abstractmethod
    def _select(self, builder: Builder, laid_out: Value) -> Value: ...

    @abstractmethod
    def _spread(self, builder: Builder, rows: Value, each: Sequence[Any]) -> Value: ...


@dataclass(frozen=True)
class Slice(Selection):
    """As in `logits[:, :-1]`. It slices the middle one of the grid's three dimensions."""

    start: Any = field(compare=False)
    length: Any = field(compare=False)
    step: int

    def _bounds(self) -> tuple[Any, ...]:
        return 1, self.start, self.start + (self.length - 1) * self.step + 1, self.step

    def _select(self, builder: Builder, laid_out: Value) -> Value:
        return builder(aten.slice.Tensor, laid_out, *self._bounds())

    def _spread(self, builder: Builder, rows: Value, each: Sequence[Any]) -> Value:
        sliced = builder.reshape(rows, [self.grid[0], self.length, self.grid[2], *each])
        return builder(aten.slice_backward.default, sliced, [*self.grid, *each], *self._bounds())


@dataclass(frozen=True)
class Masked(Selection):
    """As in `logits[mask]`. Its key is the mask, and `indices` say where that is true."""

    indices: Sequence[Value] = field(compare=False)

    def _select(self, builder: Builder, laid_out: Value) -> Value:
        return builder(aten.index.Tensor, laid_out, list(self.indices))

    def _spread(self, builder: Builder, rows: Value, each: Sequence[Any]) -> Value:
        zeros = builder.full([*self.grid, *each], 0, rows)
        return builder(aten.index_put.default, zeros, list(self.indices), rows)
