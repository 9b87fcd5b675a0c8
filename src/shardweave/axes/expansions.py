"""Operators written as simpler ones, for when a split falls where their own rule has none.

A softmax over a split vocabulary is a reduction and a subtraction, each of which can be split. An
expansion is used only when it is needed, since the operator itself is faster.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardweave import _torch
from shardweave.axes.building import Builder, arguments_of, operands_of, shape_of
from shardweave.axes.operators import ATTENTIONS, overloads
from shardweave.axes.rules import is_one
from shardweave.ir import Node, Ref, Value, aten
from shardweave.state.cuts import size_key

_Named = dict[str, Any]  # A node's arguments, with values for tensors.
_Expansion = Callable[[Builder, Node, _Named], Sequence[Value | None] | None]
EXPANSIONS: dict[_torch.OpOverload, _Expansion] = {}
_NONE, _MEAN = 0, 1  # As ATen numbers the `reduction` of a loss.


def expand(builder: Builder, node: Node) -> list[Node] | None:
    """Flat nodes that make this node's results in its place, if it has an expansion."""
    expansion = None if node.opaque or node.collective else EXPANSIONS.get(node.operator)
    if expansion is None or any(ref.views for ref in node.refs()):
        return None
    outer, builder.nodes = builder.nodes, []
    builder.at(node.task, node.origin)
    named = _torch.named_arguments(node.operator, *arguments_of(node, operands_of(node)))
    results = expansion(builder, node, named)
    for old, new in zip(node.outputs, results or ()):
        if old and new:
            builder.redefine(old, builder.cast(new, old.meta.dtype))
    nodes, builder.nodes = builder.nodes, outer
    return nodes if results else None


def _expansion(names: str) -> Callable[[_Expansion], _Expansion]:
    def register(expansion: _Expansion) -> _Expansion:
        EXPANSIONS.update(dict.fromkeys(overloads(names), expansion))
        return expansion

    return register


def _widened(b: Builder, value: Value) -> Value:
    """As torch's kernels compute in fp32 what they read in half precision."""
    return b.cast(value, torch.promote_types(value.meta.dtype, torch.float32))


def _sum(b: Builder, value: Value, dims: Sequence[int], keepdim: bool = False) -> Value:
    return b(aten.sum.dim_IntList, value, list(dims), keepdim)


def _all_dims(value: Value) -> list[int]:
    return list(range(len(value.meta.shape)))


@_expansion("addmm baddbmm")
def _biased_product(b: Builder, node: Node, named: _Named) -> list[Value]:
    bias, left, right = operands_of(node)
    product = b(aten.mm.default if node.op is aten.addmm.default else aten.bmm.default, left, right)
    alpha, beta = named.get("alpha", 1), named.get("beta", 1)
    if alpha != 1:
        product = b(aten.mul.Tensor, product, alpha)
    return [b(aten.add.Tensor, product, bias, alpha=beta) if beta else product]


@_expansion("mean mean.dim")
def _mean(b: Builder, node: Node, named: _Named) -> list[Value]:
    value = b.cast(named["self"], node.results()[0].meta.dtype)
    dims = named.get("dim") or _all_dims(value)
    total = _sum(b, _widened(b, value), dims, named.get("keepdim", False))
    return [b(aten.div.Tensor, total, math.prod(shape_of(value)[dim] for dim in dims))]


@_expansion("_log_softmax _softmax")
def _softmax(b: Builder, node: Node, named: _Named) -> list[Value]:
    value, dims = _widened(b, named["self"]), [named["dim"]]
    logs = b(aten.sub.Tensor, value, b(aten.logsumexp.default, value, dims, True))
    return [logs if node.op is aten._log_softmax.default else b(aten.exp.default, logs)]


@_expansion("_log_softmax_backward_data _softmax_backward_data")
def _softmax_gradient(b: Builder, node: Node, named: _Named) -> list[Value]:
    gradient, output = (_widened(b, value) for value in operands_of(node))
    if node.op is aten._softmax_backward_data.default:
        gradient = b(aten.mul.Tensor, gradient, output)
    else:
        output = b(aten.exp.default, output)
    total = _sum(b, gradient, [named["dim"]], keepdim=True)
    return [b(aten.sub.Tensor, gradient, b(aten.mul.Tensor, output, total))]


def _positions_along(b: Builder, value: Value, dim: int) -> Value:
    shape = shape_of(value)
    return b.reshape(b.positions(shape[dim], value), [shape[dim], *[1] * (len(shape) - dim - 1)])


@_expansion("argmax max.dim")
def _argmax(b: Builder, node: Node, named: _Named) -> list[Value] | None:
    value = named["self"]
    if named.get("dim") is None or not value.meta.shape:
        return None
    dim = named["dim"] % len(value.meta.shape)
    greatest = b(aten.amax.default, value, [dim], True)
    is_greatest = b(aten.eq.Tensor, value, greatest)
    is_found = b(aten.logical_or.default, is_greatest, b(aten.isnan.default, value))
    positions = _positions_along(b, value, dim)
    found = b(aten.where.self, is_found, positions, b.full([], shape_of(value)[dim], positions))
    first = b(aten.amin.default, found, [dim], named.get("keepdim", False))
    return [b.reshape(greatest, shape_of(first)), first] if node.op is aten.max.dim else [first]


@_expansion("index.Tensor index_put")
def _one_from_each_row(b: Builder, node: Node, named: _Named) -> list[Value] | None:
    table, indices = named["self"], named["indices"]
    if len(table.meta.shape) != 2 or len(indices) != 2 or None in indices:
        return None
    (rows, width), (first, second) = shape_of(table), indices
    counts_rows = first.node is not None and first.node.op is aten.arange.default
    tensors = [first, second, *([named["values"]] if "values" in named else [])]
    if not counts_rows or second.meta[2:] != (torch.int64, table.meta.device):
        return None
    if any(list(map(size_key, each.meta.shape)) != [size_key(rows)] for each in tensors):
        return None
    wrapped = b(
        aten.where.self, b(aten.lt.Scalar, second, 0), b(aten.add.Tensor, second, width), second
    )
    column = b(aten.unsqueeze.default, wrapped, 1)
    if node.op is aten.index.Tensor:
        return [b(aten.select.int, b(aten.gather.default, table, 1, column), 1, 0)]
    if not named.get("accumulate"):
        return None
    return [b(aten.scatter_add.default, table, 1, column, b(aten.unsqueeze.default, tensors[2], 1))]


def _scored(b: Builder, named: _Named) -> tuple[Value, Value, Value]:
    """Whether each target is scored, its class as a valid index, and its weight."""
    target, dtype = named["target"], named["self"].meta.dtype
    is_scored = b(aten.ne.Scalar, target, named["ignore_index"])
    classes = b.cast(b.only_where(is_scored, target), torch.int64)
    if named["weight"] is None:
        return is_scored, classes, b.cast(is_scored, torch.promote_types(dtype, torch.float32))
    flat = b.reshape(classes, [math.prod(shape_of(target))])
    weights = b.reshape(b(aten.index_select.default, named["weight"], 0, flat), shape_of(target))
    return is_scored, classes, b.only_where(is_scored, weights)


@_expansion("nll_loss_forward nll_loss2d_forward")
def _nll_loss(b: Builder, node: Node, named: _Named) -> list[Value] | None:
    if len(named["self"].meta.shape) < 2:
        return None
    is_scored, classes, weights = _scored(b, named)
    picked = b(aten.gather.default, named["self"], 1, b(aten.unsqueeze.default, classes, 1))
    losses = b(aten.neg.default, _widened(b, b(aten.select.int, picked, 1, 0)))
    if named["weight"] is not None:
        losses = b(aten.mul.Tensor, losses, weights)
    losses = b.only_where(is_scored, losses)
    if named["reduction"] == _NONE:
        return [losses, b.full([], 0, losses)]
    total, weight = (_sum(b, _widened(b, each), _all_dims(each)) for each in (losses, weights))
    return [b(aten.div.Tensor, total, weight) if named["reduction"] == _MEAN else total, weight]


@_expansion("nll_loss_backward nll_loss2d_backward")
def _nll_loss_gradient(b: Builder, node: Node, named: _Named) -> list[Value] | None:
    if len(named["self"].meta.shape) < 2:
        return None
    is_scored, classes, weights = _scored(b, named)
    gradient = b(aten.neg.default, named["grad_output"])
    if named["reduction"] == _MEAN:
        gradient = b(aten.div.Tensor, gradient, named["total_weight"])
    weighted = b.only_where(is_scored, b(aten.mul.Tensor, weights, gradient))
    column = b(aten.unsqueeze.default, b.cast(weighted, named["self"].meta.dtype), 1)
    positions = _positions_along(b, named["self"], 1)
    is_target = b(aten.eq.Tensor, positions, b(aten.unsqueeze.default, classes, 1))
    return [b.only_where(is_target, column)]


@_expansion("mse_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits")
def _reduced_loss(b: Builder, node: Node, named: _Named) -> list[Value] | None:
    reduction = named.get("reduction", _MEAN)
    if reduction == _NONE:
        return None
    losses = b(node.operator, *_positional(node, named | {"reduction": _NONE}))
    return [b(aten.mean.default if reduction == _MEAN else aten.sum.default, losses)]


@_expansion("mse_loss_backward smooth_l1_loss_backward huber_loss_backward")
def _reduced_loss_gradient(b: Builder, node: Node, named: _Named) -> list[Value] | None:
    if named["reduction"] == _NONE:
        return None
    gradient, shape = named["grad_output"], shape_of(node.results()[0])
    if named["reduction"] == _MEAN:
        gradient = b(aten.div.Tensor, gradient, math.prod(shape))
    changes = {"grad_output": b(aten.expand.default, gradient, shape), "reduction": _NONE}
    return [b(node.operator, *_positional(node, named | changes))]


def _positional(node: Node, named: _Named) -> list[Any]:
    arguments = _torch.schema(node.operator).arguments
    return [named.get(each.name, each.default_value) for each in arguments if not each.kwarg_only]


@_expansion("native_dropout")
def _dropout(b: Builder, node: Node, named: _Named) -> list[Value] | None:
    """Every rank draws the whole mask, as one process would, and uses its part."""
    value = named["input"]
    maker = value.node
    if named["train"] is False or named["p"] == 1 or (maker and maker.op is aten.full.default):
        return None
    scaled, mask = b.call_all(node.operator, b.full(shape_of(value), 1, value), named["p"], True)
    assert scaled and scaled.node and mask
    scaled.node.once = True
    kept = b(aten.mul.Tensor, value, mask)
    return [b(aten.mul.Tensor, kept, 1 / (1 - named["p"])), mask]


@_expansion(ATTENTIONS)
def _attention(b: Builder, node: Node, named: _Named) -> Sequence[Value | None] | None:
    """With keys and values repeated for each query head, any heads can be parted."""
    heads, shared = (shape_of(named[name])[1] for name in ("query", "key"))
    if node.once or is_one(shared) or size_key(heads) == size_key(shared):
        return None

    def grouped(value: Value) -> list[Any]:
        batch, _, *rest = shape_of(value)
        return [batch, shared, heads // shared, *rest]

    def repeated(value: Value) -> Value:
        batch, _, _, *rest = shape = grouped(value)
        expanded = b(aten.expand.default, b(aten.unsqueeze.default, value, 2), shape)
        return b.reshape(expanded, [batch, heads, *rest])

    tensors = (name for name, item in node.named_arguments().items() if isinstance(item, Ref))
    operands = [repeated(named[n]) if n in ("key", "value") else named[n] for n in tensors]
    args, kwargs = arguments_of(node, operands)
    results = b.call_all(node.operator, *args, **kwargs)
    if node.name.endswith("_backward"):
        results[1:3] = (
            each and _sum(b, b.reshape(each, grouped(each)), [2]) for each in results[1:3]
        )
    return results
