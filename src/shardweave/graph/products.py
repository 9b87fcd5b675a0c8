"""Gives large fp32 matrix products to oneDNN, on the processors that prefer it."""

import functools
import math

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.devices import Device
from shardweave.graph.ir import Graph, Node, aten

# Multiplications. In a smaller product, oneDNN's set-up costs more than it saves.
_SMALLEST = 2**24

_library = torch.library.Library("shardweave", "FRAGMENT")
_library.define("mm(Tensor left, Tensor right) -> Tensor")
_library.define("addmm(Tensor bias, Tensor left, Tensor right) -> Tensor")


def _addmm(bias: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    # oneDNN reads a dense matrix in either order, and a compiler may hand over any strides.
    weight = right.t() if right.is_contiguous() else right.t().contiguous()
    return _torch.onednn_linear(left, weight, None if bias is None else bias.contiguous())


def _result(*operands: Tensor) -> Tensor:
    left, right = operands[-2:]
    return left.new_empty(left.shape[0], right.shape[1])


_library.impl("mm", functools.partial(_addmm, None), "CPU")
_library.impl("addmm", _addmm, "CPU")
_library.impl("mm", _result, "Meta")
_library.impl("addmm", _result, "Meta")
_REPLACEMENTS = {
    aten.mm.default: torch.ops.shardweave.mm.default,
    aten.addmm.default: torch.ops.shardweave.addmm.default,
}


def choose_library(graph: Graph, hardware: Device) -> None:
    if hardware.prefers_onednn():
        for node in graph.nodes:
            if node.op in _REPLACEMENTS and not node.kwargs and _gains(node):
                node.op = _REPLACEMENTS[node.op]


def _gains(node: Node) -> bool:
    """A transposed left side, as in a weight's gradient, would have to be copied first."""
    *bias, left, right = (ref.meta.concrete() for ref in node.refs())
    return (
        (left.device.type, left.dtype) == ("cpu", torch.float32)
        and left.stride[1] == 1
        and all(each.shape == right.shape[1:] for each in bias)
        and math.prod(left.shape) * right.shape[1] >= _SMALLEST
    )
