"""Refuses sums over "all" parameters in a pipeline, where a rank has only its own stages'."""

import torch

from shardweave import _torch
from shardweave.errors import UsageError
from shardweave.tensors.operands import Call

# How many numbers have been read to the host from the tensors of pipelined models.
numbers_read = 0
_HOST_READS = {"item", "tolist", "__float__"}


def watch(call: Call) -> None:
    global numbers_read
    if call.home.fabric.layout.pipeline == 1:
        return
    numbers_read += call.name in _HOST_READS
    if "norm" in call.name and _torch.is_called_from(torch.nn.utils.clip_grad_norm_):
        raise UsageError(
            "In a pipeline, torch's clip_grad_norm_ would see only this rank's stages. Call "
            "shardweave.clip_grad_norm_(model, max_norm) instead."
        )
