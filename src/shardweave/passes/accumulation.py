"""Adds a weight's gradient straight into its sum, so that no tensor of the weight's size is made."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from shardweave.devices import Device
from shardweave.ir import GradientTerm, Graph, GraphOutput, Ref, Work, aten
from shardweave.passes.context import Context


def accumulate_in_place(graph: Graph, context: Context) -> None:
    """Let a gradient term take the operands of the product or the embedding that makes it."""
    uses = Counter(ref.value for node in graph.nodes for ref in node.refs())
    uses.update(ref.value for output in graph.outputs for ref in output.operands)

    def fused(output: GraphOutput) -> GraphOutput:
        if type(output) is not GradientTerm or uses[output.operands[0].value] > 1:
            return output
        if rows := embedding_gradient(output):
            operands = rows.gradients, rows.indices
            return RowsTerm(operands, output.task, output.parameter, rows.padding)
        if factors := _factors(output):
            return ProductTerm(factors, output.task, output.parameter)
        return output

    graph.outputs = list(map(fused, graph.outputs))


def _factors(term: GradientTerm) -> tuple[Ref, Ref] | None:
    (ref,) = term.operands
    maker = ref.value.node
    if not maker or maker.op is not aten.mm.default or maker.task != term.task:
        return None
    left, right = maker.refs()
    if not ref.views:
        return left, right
    is_transposed = [view.op for view in ref.views] == [aten.t.default]
    return (right.transposed(), left.transposed()) if is_transposed else None


class EmbeddingGradient(NamedTuple):
    gradients: Ref  # Of the rows that were read.
    indices: Ref
    padding: int  # The row that gets no gradient, or -1.


def embedding_gradient(term: GradientTerm) -> EmbeddingGradient | None:
    """What a term is made from, if it is just some rows of a table that are summed by index."""
    (ref,) = term.operands
    maker = ref.value.node
    if not maker or maker.op is not aten.embedding_dense_backward.default:
        return None
    gradients, indices, _, padding, scales_by_frequency = maker.args
    if ref.views or scales_by_frequency or maker.task != term.task:
        return None
    return EmbeddingGradient(gradients, indices, padding)


@dataclass(eq=False)
class ProductTerm(GradientTerm):
    """The product of two matrices."""

    def add_to(
        self, total: Tensor | None, operands: Sequence[Tensor], hardware: Device, may_keep: bool
    ) -> Tensor:
        left, right = operands
        return hardware.add_product(total, left, right, self.parameter.reduce_dtype)

    def work(self) -> Work:
        left, right = (ref.meta.concrete() for ref in self.operands)
        return Work(2 * math.prod(left.shape) * right.shape[1], left.nbytes + right.nbytes)

    def formula(self, operands: Sequence[str]) -> str:
        return " @ ".join(operands)


@dataclass(eq=False)
class RowsTerm(GradientTerm):
    """The gradients of some rows of a gathered table, and their indices."""

    padding: int

    def add_to(
        self, total: Tensor | None, operands: Sequence[Tensor], hardware: Device, may_keep: bool
    ) -> Tensor:
        gradients, indices = operands
        table = self.parameter
        if total is None:
            total = gradients.new_zeros(table.compute_shape, dtype=table.reduce_dtype)
        rows = indices.flatten()
        flat = gradients.reshape(len(rows), total.shape[1]).to(total.dtype)
        if self.padding >= 0:
            flat = flat.masked_fill((rows == self.padding)[:, None], 0)
        hardware.add_rows(total, rows, flat)
        return total

    def work(self) -> Work:
        return Work(moved_bytes=3 * self.operands[0].meta.nbytes)

    def formula(self, operands: Sequence[str]) -> str:
        return f"rows({', '.join(operands)})"
