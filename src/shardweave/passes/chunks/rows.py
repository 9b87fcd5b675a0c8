"""Between a tensor's own shape and rows: one for every token of the head, in the head's order."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from shardweave.axes.building import Builder, shape_of
from shardweave.axes.selections import Selection
from shardweave.axes.tokens import Tokens, of_one_token
from shardweave.ir import Value, aten


def to_rows(builder: Builder, value: Value, tokens: Tokens) -> Value:
    """The tokens that were not selected get zeros."""
    shape = shape_of(value)
    count = math.prod(shape[dim] for dim in tokens.dims)
    permuted = _permuted(builder, value, _tokens_first(len(shape), tokens))
    rows = builder.reshape(permuted, [count, *of_one_token(shape, tokens)])
    for selection in reversed(tokens.selections):
        rows = selection.spread(builder, rows)
    return rows


def from_rows(builder: Builder, rows: Value, tokens: Tokens, shape: Sequence[Any]) -> Value:
    for selection in tokens.selections:
        rows = selection.select(builder, rows)
    order = _tokens_first(len(shape), tokens)
    spread = builder.reshape(rows, [shape[dim] for dim in order])
    return _permuted(builder, spread, [order.index(dim) for dim in range(len(shape))])


def is_present(builder: Builder, selections: tuple[Selection, ...], like: Value) -> Value:
    """For each row, whether some selections keep its token."""
    kept = builder.full([selections[-1].kept], True, like, torch.bool)
    return to_rows(builder, kept, Tokens((0,), selections))


def _tokens_first(ndim: int, tokens: Tokens) -> list[int]:
    return [*tokens.dims, *(dim for dim in range(ndim) if dim not in tokens.dims)]


def _permuted(builder: Builder, value: Value, order: list[int]) -> Value:
    return value if order == sorted(order) else builder(aten.permute.default, value, order)
