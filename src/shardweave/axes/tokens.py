"""Follows the token axis through a node. Unlike a cut, it may span dimensions: batch and sequence."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardweave.axes.building import operands_of, shape_of
from shardweave.axes.operators import Rules
from shardweave.axes.rules import Einsum, Lookup, Reshape, Stretches, can_split, is_one
from shardweave.axes.selections import Masked, Selection, Slice
from shardweave.ir import Node, Value, aten
from shardweave.state.cuts import size_key


class Tokens(NamedTuple):
    """Which dimensions of a tensor count tokens, and which of all tokens those are, in order."""

    dims: tuple[int, ...]  # None of them has the size 1.
    selections: tuple[Selection, ...] = ()


class Flow(NamedTuple):
    """The tokens of all of a node's tensors.

    A result without token dimensions is a sum over tokens. An operand with too few is broadcast.
    """

    tokens: Sequence[Tokens]
    # If all that the node does is to select tokens, or to put them back: the operand that has them.
    passed: int | None = None


class Follower:
    def __init__(self, rules: Rules, masks: Mapping[Value, Value]) -> None:
        """`masks` leads from what `nonzero` has given to its operand."""
        self._rules, self._masks = rules, masks
        self._masked: dict[Value, Masked] = {}

    def follow(self, node: Node, position: int, tokens: Tokens) -> Flow | None:
        """From the tokens of one of a node's tensors. None if the node mixes tokens."""
        rule = self._rules[node]
        if node.op in (aten.index.Tensor, aten.index_put.default):
            return self._through_mask(node, position, tokens)
        if isinstance(rule, Reshape):
            return _through_reshape(rule, position, tokens)
        if isinstance(rule, Stretches) and rule.dim in tokens.dims:
            return None if node.op is aten.cat.default else _through_slice(rule, position, tokens)
        return _by_labels(rule, position, tokens) if isinstance(rule, Einsum) else None

    def _through_mask(self, node: Node, position: int, tokens: Tokens) -> Flow | None:
        operands = operands_of(node)
        result = len(operands)
        if None in node.args[1]:
            return None
        if node.op is aten.index.Tensor:
            masked, long, short = self._selection_of(node), 0, result
        else:  # Its backward has the mask itself.
            is_onto_zeros = operands[0].node and _is_zeros(operands[0].node) and result == 3
            masked = self._masked.get(operands[1]) if is_onto_zeros else None
            long, short = result, result - 1
        if masked is None or position not in (long, short):
            return None
        shapes = [shape_of(value) for value in (*operands, *node.results())]
        kept = [masked.kept, *shapes[long][len(masked.grid) :]]
        dims = tuple(dim for dim, size in enumerate(masked.grid) if not is_one(size))
        if tokens.dims != (dims if position == long else (0,)) or _keys(kept) != _keys(
            shapes[short]
        ):
            return None
        if (pair := _selected(masked, tokens, is_long=position == long)) is None:
            return None
        found = [Tokens(())] * (result + 1)
        found[long], found[short] = Tokens(dims, pair[0]), Tokens((0,), pair[1])
        return Flow(found, passed=min(long, short))

    def _selection_of(self, node: Node) -> Masked | None:
        """If its indices are the columns of a mask's `nonzero`, as capture writes `x[mask]`."""
        source, *indices = operands_of(node)
        makers = [
            index.node for index in indices if index.node and index.node.op is aten.select.int
        ]
        found = {operands_of(maker)[0] for maker in makers}
        columns = [(1, column) for column in range(len(indices))]
        if len(found) != 1 or [maker.args[1:] for maker in makers] != columns:
            return None
        mask, grid = self._masks.get(found.pop()), shape_of(source)[: len(indices)]
        if mask is None or _keys(shape_of(mask)) != _keys(grid):
            return None
        return self._masked.setdefault(mask, Masked(mask, grid, shape_of(indices[0])[0], indices))


def _keys(shape: Sequence[Any]) -> list[object]:
    return list(map(size_key, shape))


def _is_zeros(node: Node) -> bool:
    return node.op is aten.full.default and size_key(node.args[1]) == 0


def _by_labels(rule: Einsum, position: int, tokens: Tokens) -> Flow | None:
    own = rule.labels[position]
    wanted = [own[dim] if own else None for dim in tokens.dims]
    if not all(map(can_split, wanted)) or (isinstance(rule, Lookup) and "table" in wanted):
        return None
    found = []
    for at, labels in enumerate(rule.labels):
        dims = [labels.index(label) for label in wanted if labels and label in labels]
        may_lack_some = rule.broadcasts and at < rule.operand_count
        if dims != sorted(dims) or (0 < len(dims) < len(wanted) and not may_lack_some):
            return None
        found.append(tokens._replace(dims=tuple(dims)))
    return Flow(found)


def _through_reshape(rule: Reshape, position: int, tokens: Tokens) -> Flow | None:
    covered, other = list[int](), list[int]()
    for group in rule.groups():
        if set(group[position]) & set(tokens.dims):
            covered += group[position]
            other += group[1 - position]
    if tuple(covered) != tokens.dims:
        return None
    found = [tokens, tokens._replace(dims=tuple(other))]
    return Flow(found[::-1] if position else found)


def _through_slice(rule: Stretches, position: int, tokens: Tokens) -> Flow | None:
    ((_, start, length, step),), shape = rule.stretches, rule.shapes[rule.long]
    if size_key(length) == size_key(shape[rule.dim]):
        return Flow([tokens, tokens], passed=0)
    if is_one(length):
        return None
    before = math.prod(shape[dim] for dim in tokens.dims if dim < rule.dim)
    after = math.prod(shape[dim] for dim in tokens.dims if dim > rule.dim)
    grid = before, shape[rule.dim], after
    key = tuple(_keys([*grid, start, length]))
    taken = Slice(key, grid, before * length * after, start, length, step)
    if (pair := _selected(taken, tokens, is_long=position == rule.long)) is None:
        return None
    found = [Tokens(tokens.dims, selections) for selections in pair]
    return Flow(found[::-1] if rule.long else found, passed=0)


def _selected(
    selection: Selection, tokens: Tokens, is_long: bool
) -> tuple[tuple[Selection, ...], tuple[Selection, ...]] | None:
    """The selections of a tensor before and after one more, given the tokens of either."""
    if size_key(selection.kept) in (0, 1):
        return None
    if is_long:
        return tokens.selections, (*tokens.selections, selection)
    if tokens.selections[-1:] != (selection,):  # It would move tokens to the places of others.
        return None
    return tokens.selections[:-1], tokens.selections


def of_one_token(shape: Sequence[Any], tokens: Tokens) -> list[Any]:
    """The shape of what a tensor holds for each token."""
    return [size for dim, size in enumerate(shape) if dim not in tokens.dims]
