"""Works out which tokens are scored. For the others, every result of a loop is zero.

A zero starts at a mask, or at a gradient that was masked, and lasts through whatever is linear.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Literal

import torch

from shardweave.axes.building import Builder, is_view, operands_of, shape_of
from shardweave.axes.operators import Rules
from shardweave.ir import Node, Value, aten
from shardweave.passes.chunks.body import Body
from shardweave.passes.chunks.loop import Result

# For which tokens a value of the body may be other than zero: all, none, or those that are flagged.
Support = Value | Literal[True, False]
_CONJUNCTIONS = ("logical_and", "bitwise_and", "__and__")


class Scoring:
    def __init__(self, outer: Builder, body: Body, may_mask: Callable[[Value], bool]) -> None:
        """`outer` writes the flags, outside the loop."""
        self._outer, self._rows, self._may_mask = outer, body.rows, may_mask
        self._gradients = body.gradients
        self._rules = Rules()
        self._known: dict[Value, Support] = {}

    def of_results(self, results: Iterable[Result]) -> Support:
        return self.any(self.all(map(self._support, result.operands)) for result in results)

    def any(self, supports: Iterable[Support]) -> Support:
        return self._combined(supports, True, aten.logical_or.default)

    def all(self, supports: Iterable[Support]) -> Support:
        return self._combined(supports, False, aten.logical_and.default)

    def _combined(self, supports: Iterable[Support], decisive: bool, op: object) -> Support:
        listed = dict.fromkeys(supports)
        flags = [each for each in listed if isinstance(each, Value)]
        if decisive in listed or not flags:
            return decisive if decisive in listed else not decisive
        return functools.reduce(functools.partial(self._outer, op), flags)  # type: ignore[arg-type]

    def _support(self, value: Value) -> Support:
        if value not in self._known:
            self._known[value] = self._of_node(value.node) if value.node else self._of_input(value)
        return self._known[value]

    def _of_input(self, value: Value) -> Support:
        """A gradient may have a few numbers for each token, which one mask has made zero."""
        if value not in self._gradients or not self._may_mask(self._rows[value]):
            return self._flags(value)
        count, *each = shape_of(self._rows[value])
        numbers = self._outer.reshape(self._rows[value], [count, math.prod(each)])
        return self._outer(aten.any.dim, numbers, 1)

    def _flags(self, value: Value) -> Support:
        """Exactly where a value is not zero, if it is just a view of one number for each token."""
        while value.node and is_view(value.node):
            (value,) = operands_of(value.node)
        rows = self._rows.get(value)
        if rows is None or math.prod(shape_of(rows)[1:]) != 1 or not self._may_mask(rows):
            return True
        return self._outer.cast(self._outer.reshape(rows, shape_of(rows)[:1]), torch.bool)

    def _unless(self, condition: Value) -> Support:
        flags = self._flags(condition)
        return True if flags is True else self._outer(aten.logical_not.default, flags)

    def _of_node(self, node: Node) -> Support:
        operands, rule = operands_of(node), self._rules[node]
        if node.op in (aten.full.default, aten.zeros.default):
            return bool(node.named_arguments().get("fill_value", 0))
        if node.op is aten.where.self:
            condition, chosen, other = map(self._support, operands)
            otherwise = self.all([self._unless(operands[0]), other])
            return self.any([self.all([condition, chosen]), otherwise])
        if node.op is aten.masked_fill.Scalar and node.args[2] == 0:
            return self.all([self._support(operands[0]), self._unless(operands[1])])
        if node.name in _CONJUNCTIONS or node.op is aten._to_copy.default:
            return self.all(map(self._support, operands))
        groups = rule.linear if rule else ()
        return self.all(self.any(self._support(operands[at]) for at in group) for group in groups)
