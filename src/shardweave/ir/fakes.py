"""Operators on fake tensors, put right where torch's fake kernel differs from its real one."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardweave import _torch
from shardweave.ir.nodes import aten
from shardweave.state.tensors.operands import tensors_in

_NORMS = (
    aten.native_layer_norm.default,
    aten.native_group_norm.default,
    aten.native_batch_norm.default,
)


def run_fake(op: _torch.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if op.__name__ == "_grouped_mm.default" and args[0].dtype != torch.bfloat16:
        # Its fake kernel knows only bf16 in some releases, though the real one takes any float.
        left, right, *rest = args
        offsets = rest[0] if rest else kwargs.get("offs")
        groups = (
            [(left if offsets is None else offsets).shape[0]] if left.dim() == right.dim() else []
        )
        return left.new_empty(*groups, left.shape[-2], right.shape[-1])
    result = op(*args, **kwargs)
    is_half_norm = op in _NORMS and args[0].is_cpu and args[0].element_size() == 2
    if is_half_norm and any(each.dtype == torch.float32 for each in tensors_in(args[1:])):
        # With fp32 weights the real kernels keep their statistics in fp32, and the fake ones do not.
        return result[0], *(statistic.float() for statistic in result[1:])
    return result
