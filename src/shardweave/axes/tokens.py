"""Follows the token axis through a node. Unlike a cut, it may span dimensions: batch and sequence."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardweave.axes.rules import Einsum, Lookup, Reshape, Rule, Stretches, can_split, is_one
from shardweave.ir import Node, aten
from shardweave.state.cuts import size_key


@dataclass(frozen=True)
class Slice:
    """Of tokens laid out as `grid`, those that a slice of its middle dimension keeps."""

    grid: tuple[Any, Any, Any] = field(compare=False)
    start: Any = field(compare=False)
    length: Any = field(compare=False)
    step: int
    key: Hashable

    @property
    def sliced_grid(self) -> tuple[Any, Any, Any]:
        return self.grid[0], self.length, self.grid[2]

    @property
    def bounds(self) -> tuple[Any, ...]:
        """As `slice` takes them."""
        return 1, self.start, self.start + (self.length - 1) * self.step + 1, self.step


class Tokens(NamedTuple):
    """Which dimensions of a tensor count tokens, and which of all tokens those are, in order."""

    dims: tuple[int, ...]  # None of them has the size 1.
    slices: tuple[Slice, ...] = ()


def follow(node: Node, rule: Rule | None, position: int, tokens: Tokens) -> list[Tokens] | None:
    """The tokens of all of a node's tensors, from those of one. None if the node mixes tokens.

    A result without token dimensions is a sum over tokens. An operand with too few is broadcast.
    """
    if isinstance(rule, Reshape):
        return _through_reshape(rule, position, tokens)
    if isinstance(rule, Stretches) and rule.dim in tokens.dims:
        return None if node.op is aten.cat.default else _through_slice(rule, position, tokens)
    if not isinstance(rule, Einsum) or (own := rule.labels[position]) is None:
        return None
    wanted = [own[dim] for dim in tokens.dims]
    if not all(map(can_split, wanted)) or (isinstance(rule, Lookup) and "table" in wanted):
        return None
    found = []
    for at, labels in enumerate(rule.labels):
        dims = [labels.index(label) for label in wanted if labels and label in labels]
        may_lack_some = rule.broadcasts and at < rule.operand_count
        if dims != sorted(dims) or (0 < len(dims) < len(wanted) and not may_lack_some):
            return None
        found.append(tokens._replace(dims=tuple(dims)))
    return found


def _through_reshape(rule: Reshape, position: int, tokens: Tokens) -> list[Tokens] | None:
    covered, other = list[int](), list[int]()
    for group in rule.groups():
        if set(group[position]) & set(tokens.dims):
            covered += group[position]
            other += group[1 - position]
    if tuple(covered) != tokens.dims:
        return None
    return _pair(position, tokens, tokens._replace(dims=tuple(other)))


def _through_slice(rule: Stretches, position: int, tokens: Tokens) -> list[Tokens] | None:
    ((_, start, length, step),), shape = rule.stretches, rule.shapes[rule.long]
    if size_key(length) == size_key(shape[rule.dim]):
        return [tokens, tokens]
    if size_key(length) == 0 or is_one(length):
        return None
    before = math.prod(shape[dim] for dim in tokens.dims if dim < rule.dim)
    after = math.prod(shape[dim] for dim in tokens.dims if dim > rule.dim)
    grid = before, shape[rule.dim], after
    taken = Slice(grid, start, length, step, tuple(map(size_key, (*grid, start, length))))
    if position == rule.long:
        return _pair(position, tokens, tokens._replace(slices=(*tokens.slices, taken)))
    if tokens.slices[-1:] != (taken,):  # It would move tokens to the places of others.
        return None
    return _pair(position, tokens, tokens._replace(slices=tokens.slices[:-1]))


def _pair(position: int, own: Tokens, other: Tokens) -> list[Tokens]:
    return [other, own] if position else [own, other]


def of_one_token(shape: Sequence[Any], tokens: Tokens) -> list[Any]:
    """The shape of what a tensor holds for each token."""
    return [size for dim, size in enumerate(shape) if dim not in tokens.dims]
