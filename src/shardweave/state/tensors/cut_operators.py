"""The operators that reach a cut tensor without being routed, as those of autograd's engine do.

DTensor has no rules for a cut. So what copies or adds runs here on the parts, and the rest is refused.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.errors import UsageError
from shardweave.state.tensors import layout, shardwise
from shardweave.state.tensors.dealt import cut_of
from shardweave.state.tensors.layout import HOME, Home
from shardweave.state.tensors.operands import replaced, tensors_in

aten = torch.ops.aten
# Given the tensor's own shape, each of these means the same as a pointwise operator.
_WITH_OWN_SHAPE = {
    aten.view.default: aten.alias.default,
    aten.new_empty_strided.default: aten.empty_like.default,
}


class LocalPart(torch.autograd.Function):
    """`to_local` of a cut tensor. DTensor's own would have to infer the gradient's shape."""

    @staticmethod
    def forward(ctx: Any, stored: Tensor) -> Tensor:
        ctx.like = layout.stored_like(_torch.local_tensor(stored), stored)
        return _torch.local_tensor(stored).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        with _torch.without_torch_function():
            return layout.stored_like(gradient.contiguous(), ctx.like)


def refusal(what: str, home: Home | None) -> UsageError:
    origin = f"made from {home.name}" if home else "of a sharded model"
    return UsageError(
        f"{what} cannot follow a tensor {origin} that is cut along the tensor axis. Use its "
        "full_tensor(), or take it from full_state_dict(model)."
    )


def run(
    op: _torch.OpOverload,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    home: Home | None,
    kind: type[Tensor],
) -> object:
    """The result of `op`, of which at least one argument is cut. A new tensor has the class `kind`."""
    operands = list(tensors_in([*args, *kwargs.values()]))
    like = next(filter(cut_of, operands))
    with _torch.without_torch_function():
        if op is aten.is_same_size.default:
            return bool(args[0].shape == args[1].shape)
        if op in _WITH_OWN_SHAPE and tuple(args[1]) == like.shape:
            op, args = _WITH_OWN_SHAPE[op], args[:1]
        name = op.overloadpacket.__name__
        is_pointwise = name in ("alias", "_to_copy") or shardwise.is_pointwise(name)
        are_matched = all(not each.dim() or shardwise.are_alike(each, like) for each in operands)
        if not is_pointwise or not are_matched or "out" in kwargs or "foreach" in name:
            raise refusal(str(op), home)
        result = op(*replaced(args, _torch.local_tensor), **kwargs)
        if name.endswith("_"):
            return args[0]
        wrapped = _torch.wrap_like(result, like, kind)
    if home:
        setattr(wrapped, HOME, home)
    return wrapped
