"""Passes that choose how matrix products are computed."""

import functools
import math

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.devices.base import transposed_product
from shardweave.ir import Graph, Node, aten
from shardweave.passes.context import Context

# Multiplications. In a smaller product, oneDNN's set-up costs more than it saves.
_SMALLEST = 2**24

_library = torch.library.Library("shardweave", "FRAGMENT")
_library.define("mm(Tensor left, Tensor right) -> Tensor")
_library.define("addmm(Tensor bias, Tensor left, Tensor right) -> Tensor")
_library.define("narrow_mm(Tensor left, Tensor right) -> Tensor")


def _addmm(bias: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    # oneDNN reads a dense matrix in either order, and a compiler may hand over any strides.
    weight = right.t() if right.is_contiguous() else right.t().contiguous()
    return _torch.onednn_linear(left, weight, None if bias is None else bias.contiguous())


def _result(*operands: Tensor) -> Tensor:
    left, right = operands[-2:]
    return left.new_empty(left.shape[0], right.shape[1])


_library.impl("mm", functools.partial(_addmm, None), "CPU")
_library.impl("addmm", _addmm, "CPU")
_library.impl("narrow_mm", transposed_product, "CPU")
_library.impl("narrow_mm", _result, "Meta")
_library.impl("mm", _result, "Meta")
_library.impl("addmm", _result, "Meta")
_REPLACEMENTS = {
    aten.mm.default: torch.ops.shardweave.mm.default,
    aten.addmm.default: torch.ops.shardweave.addmm.default,
}


def multiply_outer_products(graph: Graph, context: Context) -> None:
    """Rotary angles are positions times frequencies. TF32 would round positions above 2,048."""
    for node in graph.nodes:
        if node.op is aten.bmm.default and node.task.kind == "F":
            traced = next(node.refs()).meta
            is_outer = str(traced.shape[2]) == "1" and traced.dtype is torch.float32
            left, right = (ref.meta.concrete() for ref in node.refs())
            # Only then is the result laid out as the product's was.
            in_order = not (
                0 < left.stride[0] < left.stride[1] or 0 < right.stride[0] < right.stride[2]
            )
            if is_outer and in_order:
                node.op = aten.mul.Tensor


def choose_matmul_library(graph: Graph, context: Context) -> None:
    """Give large fp32 products to oneDNN, on the processors that prefer it."""
    if context.mesh.hardware.prefers_onednn():
        for node in graph.nodes:
            if node.op in _REPLACEMENTS and not node.kwargs and _gains(node):
                node.op = _REPLACEMENTS[node.op]


def transpose_narrow_products(graph: Graph, context: Context) -> None:
    """Compute a product with few columns, as an adapter's, by its transpose where that is faster."""
    for node in graph.nodes:
        if node.op is aten.mm.default:
            result = node.results()[0].meta.concrete()
            if context.mesh.hardware.prefers_transposed(result.shape, result.dtype):
                node.op = torch.ops.shardweave.narrow_mm.default


def _gains(node: Node) -> bool:
    """A transposed left side, as in a weight's gradient, would have to be copied first."""
    *bias, left, right = (ref.meta.concrete() for ref in node.refs())
    return (
        (left.device.type, left.dtype) == ("cpu", torch.float32)
        and left.stride[1] == 1
        and all(each.shape == right.shape[1:] for each in bias)
        and math.prod(left.shape) * right.shape[1] >= _SMALLEST
    )
