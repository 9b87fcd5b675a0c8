"""Refuses sums over "all" parameters in a pipeline, where a rank has only its own stages'."""

import warnings

import torch
from torch.optim.swa_utils import AveragedModel

from shardweave import _torch
from shardweave.errors import ShardweaveWarning, UsageError
from shardweave.state.tensors.layout import Home
from shardweave.state.tensors.operands import Call

# How many numbers have been read to the host from the tensors of pipelined models.
numbers_read = 0
_HOST_READS = {"item", "tolist", "__float__"}


def watch(call: Call) -> None:
    """Count reads to the host, and refuse calls that assume that this rank has every stage."""
    global numbers_read
    if call.home.mesh.layout.pipeline == 1:
        return
    if call.name in _HOST_READS:
        numbers_read += 1
    if "norm" in call.name and _torch.is_called_from(torch.nn.utils.clip_grad_norm_):
        raise UsageError(
            "In a pipeline, torch's clip_grad_norm_ would see only this rank's stages. Call "
            "shardweave.clip_grad_norm_(model, max_norm) instead."
        )
    if call.overwrites_by_collective and call.stored:
        raise UsageError(
            f"In a pipeline, {call.name}() would mix {call.home.name} with other stages' tensors. "
            "Leave it out: shardweave already averages gradients and keeps ranks' weights alike."
        )
    is_copied_out = any(tensor.dim() for tensor in call.foreign)
    if is_copied_out and _torch.is_called_from(AveragedModel.update_parameters):
        raise UsageError(
            "In a pipeline, an AveragedModel of the unsharded model would be paired with only "
            "this rank's parameters. Make it after parallelize(), or average "
            "full_state_dict(model)."
        )


def warn_of_partial_file(home: Home) -> None:
    if home.mesh.layout.pipeline > 1:
        warnings.warn(
            "In a pipeline, a rank has only its own stages' tensors to pickle. For the whole "
            "model, save full_state_dict(model), or call shardweave.save().",
            ShardweaveWarning,
            stacklevel=1,
        )
