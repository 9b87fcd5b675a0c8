"""Between a tensor's own shape and rows: one for every token of the head, in the head's order."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from shardweave.axes.building import Builder, shape_of
from shardweave.axes.tokens import Slice, Tokens, of_one_token
from shardweave.ir import Value, aten


def to_rows(builder: Builder, value: Value, tokens: Tokens) -> Value:
    """The tokens that were sliced away get zeros."""
    shape = shape_of(value)
    each = of_one_token(shape, tokens)
    rows = _permuted(builder, value, _tokens_first(len(shape), tokens))
    for taken in reversed(tokens.slices):
        sliced = builder.reshape(rows, [*taken.sliced_grid, *each])
        rows = builder(aten.slice_backward.default, sliced, [*taken.grid, *each], *taken.bounds)
    count = math.prod(tokens.slices[0].grid if tokens.slices else (shape[d] for d in tokens.dims))
    return builder.reshape(rows, [count, *each])


def from_rows(builder: Builder, rows: Value, tokens: Tokens, shape: Sequence[Any]) -> Value:
    each = of_one_token(shape, tokens)
    for taken in tokens.slices:
        rows = builder(
            aten.slice.Tensor, builder.reshape(rows, [*taken.grid, *each]), *taken.bounds
        )
    order = _tokens_first(len(shape), tokens)
    spread = builder.reshape(rows, [shape[dim] for dim in order])
    return _permuted(builder, spread, [order.index(dim) for dim in range(len(shape))])


def is_present(builder: Builder, slices: tuple[Slice, ...], like: Value) -> Value:
    """For each row, whether its token is among those that some slices keep."""
    kept = builder.full([math.prod(slices[-1].sliced_grid)], True, like, torch.bool)
    return to_rows(builder, kept, Tokens((0,), slices))


def _tokens_first(ndim: int, tokens: Tokens) -> list[int]:
    return [*tokens.dims, *(dim for dim in range(ndim) if dim not in tokens.dims)]


def _permuted(builder: Builder, value: Value, order: list[int]) -> Value:
    return value if order == sorted(order) else builder(aten.permute.default, value, order)
