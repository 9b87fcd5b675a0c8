"""Finds out whether an attention mask is merely causal, or blocks nothing.

A mask has the square of the sequence's length, so it is computed a band of rows at a time.
"""

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from shardweave import ir
from shardweave.ir import Node, Ref, Value, View, aten
from shardweave.ir.codegen import Listing

# Models block a position with minus infinity, or with the least value of some float type.
_BLOCKED = torch.finfo(torch.float16).min
_BAND_ELEMENTS = 2**24  # Of one head of one sequence.
_COPIES = (aten._to_copy.default, aten.clone.default)
_TRIANGLES = (aten.tril.default, aten.triu.default)
_BROADCASTS = (aten.unsqueeze.default, aten.expand.default, aten.slice.Tensor)
_FILLS = (aten.ones.default, aten.zeros.default, aten.full.default)


# Gives a symbolic number its value, and leaves any other argument of an operator as it is.
Evaluate = Callable[[Any], Any]


class Pattern(enum.Enum):
    """A mask that fused attention can do without."""

    CAUSAL = enum.auto()
    OPEN = enum.auto()  # Every position sees every other.


def pattern_of(mask: Ref, evaluate: Evaluate) -> Pattern | None:
    """`mask` must follow from sizes, literals and tensors of the batch that are all ones."""
    meta = mask.meta.concrete(evaluate)
    rows, columns = meta.shape[-2:]
    bands = _Bands(evaluate, rows, columns)
    possible = [Pattern.OPEN, Pattern.CAUSAL] if rows == columns else [Pattern.OPEN]
    height = max(1, _BAND_ELEMENTS // max(columns, 1))
    with torch.autocast(meta.device.type, enabled=False):
        for start in range(0, rows, height):
            span = range(start, min(start + height, rows))
            band = bands.of(mask, span)
            # Heads and sequences that are only broadcast need one look.
            band = band[tuple(slice(None if stride else 1) for stride in band.stride()[:-2])]
            possible = [each for each in possible if _follows(band, span, columns, each)]
            if not possible:
                return None
    return possible[0]


def _follows(band: Tensor, span: range, columns: int, pattern: Pattern) -> bool:
    is_bool = band.dtype is torch.bool
    seen = band if is_bool else band == 0
    if pattern is Pattern.OPEN:
        return bool(seen.all())
    future = band.new_ones(len(span), columns, dtype=torch.bool).triu_(span.start + 1)
    return bool(torch.where(future, ~band if is_bool else band <= _BLOCKED, seen).all())


class _Bands:
    """Computes some rows of a value. Whatever cannot be cut by rows is computed whole, once."""

    def __init__(self, evaluate: Evaluate, rows: int, columns: int) -> None:
        self._evaluate, self._square = evaluate, (rows, columns)
        self._uncut: dict[Ref, Tensor] = {}

    def of(self, ref: Ref, span: range) -> Tensor:
        """The rows in `span`, or the single row of a value that is broadcast over them."""
        node = ref.value.node
        if node and _works_by_rows(node) and self._keeps_square(ref):
            band = self._computed(node, span)
            for view in self._concrete(ref.views, span):
                band = _viewed(band, view)
            return band
        full = self._all_rows(ref)
        is_cut = full.dim() > 1 and full.shape[-2] > 1
        return full.narrow(-2, span.start, len(span)) if is_cut else full

    def _keeps_square(self, ref: Ref) -> bool:
        """Whether the value ends in the mask's rows and columns, and its views leave those alone."""
        made, seen = (meta.concrete(self._evaluate) for meta in (ref.value.meta, ref.meta))
        return (
            all(view.op in _BROADCASTS for view in ref.views)
            and made.shape[-2:] == seen.shape[-2:] == self._square
            and made.stride[-2:] == seen.stride[-2:]
            and min(self._square) > 1
        )

    def _concrete(self, arguments: Any, span: range) -> Any:
        def one(item: Any) -> Any:
            return self.of(item, span) if isinstance(item, Ref) else self._evaluate(item)

        return fx.node.map_aggregate(arguments, one)

    def _computed(self, node: Node, span: range) -> Tensor:
        args, kwargs = self._concrete((node.args, node.kwargs), span)
        if node.op in _FILLS:
            args = [*args[0][:-2], len(span), args[0][-1]], *args[1:]
        elif node.op in _TRIANGLES:
            args = args[0], span.start + (args[1] if len(args) > 1 else 0)
        band: Tensor = node.operator(*args, **kwargs)
        return band

    def _all_rows(self, ref: Ref) -> Tensor:
        if ref not in self._uncut:
            listing = Listing(ir.ancestry([ref.value]), [ref], ())
            sizes = map(self._evaluate, listing.sizes)
            (self._uncut[ref],) = listing.module().forward(
                *sizes, *map(self._input, listing.inputs)
            )
        return self._uncut[ref]

    def _input(self, value: Value) -> Tensor:
        if isinstance(value.source, Tensor):
            return value.source
        return value.meta.concrete(self._evaluate).empty().fill_(1)


def _works_by_rows(node: Node) -> bool:
    is_listed = node.op in (*_COPIES, *_TRIANGLES, *_FILLS)
    is_plain = not node.edits and len(node.outputs) == 1
    return is_plain and (is_listed or node.has_tag(torch.Tag.pointwise))


def _viewed(band: Tensor, view: View) -> Tensor:
    if view.op is aten.expand.default:
        return band.expand(*view.args[0][:-2], -1, -1)
    is_of_rows = (
        view.op is aten.slice.Tensor and (view.args or [0])[0] % band.dim() >= band.dim() - 2
    )
    viewed: Tensor = band if is_of_rows else view.op(band, *view.args)
    return viewed
