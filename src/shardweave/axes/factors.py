"""A model's axes, by union-find over the dimensions of its tensors.

A reshape makes an axis a product of factors, such as heads × head size. Slicing makes it a sum of
stretches, such as Q + K + V. What is found here guides choices. No result depends on it being right.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from shardweave.axes.building import operands_of
from shardweave.axes.operators import Rules
from shardweave.axes.rules import Attention, Einsum, Reshape, Stretches, Whole, tensors_of
from shardweave.ir import Node, Value, aten


@dataclass(eq=False, slots=True)
class Axis:
    """Only the one that `root` gives speaks for those that have been united."""

    size: int
    factors: list["Axis"] = field(default_factory=list)  # The outermost first.
    stretches: list["Axis"] = field(default_factory=list)
    is_indivisible: bool = False  # Single items are picked from it, or a kernel needs all of it.
    parent: "Axis | None" = None

    def root(self) -> "Axis":
        root = self
        while root.parent:
            root = root.parent
        if self is not root:
            self.parent = root
        return root

    def prime_factors(self) -> list["Axis"]:
        """Those that are no products themselves."""
        root = self.root()
        return [prime for factor in root.factors for prime in factor.prime_factors()] or [root]

    def descendants(self) -> Iterator["Axis"]:
        """Itself, and all that it is made of."""
        root = self.root()
        yield root
        for part in (*root.factors, *root.stretches):
            yield from part.descendants()


class Axes:
    """The axis of each dimension of each value that some flat nodes read or make."""

    def __init__(self, nodes: Iterable[Node], rules: Rules) -> None:
        self._axes: dict[Value, list[Axis]] = {}
        for node in nodes:
            rule, tensors = rules[node], tensors_of(node)
            if isinstance(rule, Reshape):
                before, after = map(self.__getitem__, tensors)
                _unite_products(before, after)
            elif isinstance(rule, Einsum):
                self._by_labels(node, rule, tensors)
            elif node.results() and operands_of(node):
                # Most operators that keep a shape keep its meaning too.
                first, last = self[tensors[0]], self[node.results()[0]]
                if [axis.size for axis in first] == [axis.size for axis in last]:
                    _unite_products(first, last)

    def __getitem__(self, value: Value) -> list[Axis]:
        if value not in self._axes:
            self._axes[value] = list(map(Axis, value.meta.concrete().shape))
        return self._axes[value]

    def _by_labels(self, node: Node, rule: Einsum, tensors: Sequence[Value]) -> None:
        first: dict[Hashable, Axis] = {}
        is_heavy = node.is_heavy
        for value, labels in zip(tensors, rule.labels):
            for axis, label in zip(self[value], labels or ()):
                if label is not None:
                    _unite(first.setdefault(label, axis), axis)
                if is_heavy and (label is None or _is_depth(rule, label)):
                    axis.root().is_indivisible = True
        if isinstance(rule, Attention) and rule.repeats > 1:
            for position in rule.shared:
                _unite_products([first["heads"]], [self[tensors[position]][1], Axis(rule.repeats)])
        elif isinstance(rule, Stretches):
            long = self[tensors[rule.long]][rule.dim]
            for position, start, _, step in rule.stretches:
                if isinstance(start, int):
                    _place(self[tensors[position]][rule.dim], long, start, step)
        elif node.op is aten.select.int:
            self[tensors[0]][node.args[1]].root().is_indivisible = True


def _is_depth(rule: Einsum, label: Hashable) -> bool:
    return isinstance(rule, Attention) and isinstance(label, Whole)


def _unite(first: Axis, second: Axis) -> None:
    first, second = first.root(), second.root()
    if first is second or first.size != second.size or first.size == 1:
        return
    if not (first.factors or first.stretches):
        first, second = second, first
    second.parent = first
    first.is_indivisible |= second.is_indivisible
    if first.factors and second.factors:
        _unite_products(first.factors, second.factors)
    elif first.stretches:
        start = 0
        for stretch in second.stretches:
            _place(stretch, first, start)
            start += stretch.size


def _unite_products(first: Sequence[Axis], second: Sequence[Axis]) -> None:
    """Two ways to factor one number, matched from the outside for as long as sizes divide."""
    longer, shorter = (
        [axis for axis in reversed(each) if axis.size > 1] for each in (first, second)
    )
    while longer and shorter:
        if longer[-1].size < shorter[-1].size:
            longer, shorter = shorter, longer
        whole, outer = longer.pop(), shorter.pop()
        if whole.size == outer.size:
            _unite(whole, outer)
        elif whole.size % outer.size == 0:
            longer.append(Axis(whole.size // outer.size))
            _unite(whole, Axis(whole.size, factors=[outer, longer[-1]]))
        else:
            return


def _place(short: Axis, long: Axis, start: int, step: int = 1) -> None:
    long = long.root()
    if step > 1 and short.size * step == long.size:
        _unite_products([long], [short, Axis(step, is_indivisible=True)])
    elif step > 1 or not short.size:
        return
    elif short.size == long.size:
        _unite(short, long)
    elif long.stretches:
        for stretch in long.stretches:
            if 0 <= start <= stretch.size - short.size:
                _place(short, stretch, start)
            start -= stretch.size
    elif not long.factors:
        around = Axis(start), short, Axis(long.size - start - short.size)
        long.stretches = [axis for axis in around if axis.size]


def size_of(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)
