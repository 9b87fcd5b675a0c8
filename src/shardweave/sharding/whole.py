"""Operations over a whole model, however its parameters are spread."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from shardweave import _torch
from shardweave.comm.fabric import Fabric
from shardweave.errors import UsageError
from shardweave.sharding import transfer
from shardweave.sharding.state import shardings_in


def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Scale gradients to a global 2-norm of at most `max_norm`, and return the norm they had."""
    if not isinstance(model, nn.Module):
        raise UsageError("clip_grad_norm_ takes the model itself, not its parameters.")
    shardings = shardings_in(model)
    if not shardings:
        return torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    fabric = shardings[0].fabric
    stage, replica, shard = fabric.place
    known = {p.tensor: p for sharding in shardings for p in sharding.parameters}
    gradients, counted = [], []
    for tensor in model.parameters():
        if tensor.grad is not None and (local := _torch.local_tensor(tensor.grad)).numel():
            gradients.append(local)
            parameter = known.get(tensor)
            first_holder = parameter.holders[0] if parameter else 0
            # Of all copies of a value, one counts.
            if (
                stage == first_holder
                and not replica
                and (not shard or (parameter and parameter.split))
            ):
                counted.append(local if local.element_size() >= 4 else local.float())
    counted = counted or [torch.zeros((), device=fabric.device)]  # Or the norm would be the host's.
    squares = torch.nn.utils.get_total_norm(counted).to(fabric.device, torch.float64).square()
    norm = (
        fabric.everyone.all_reduce([squares.view(1)], "gradient norm").wait()[0][0].sqrt().float()
    )
    if gradients:
        _torch.scale_each(gradients, (max_norm / (norm + 1e-6)).clamp(max=1.0))
    return norm


def named_state(model: nn.Module) -> dict[str, Any]:
    """The unsharded model's keys, each with the object that stands for it on this rank."""
    with contextlib.ExitStack() as stack:
        for sharding in shardings_in(model):
            stack.enter_context(sharding.complete())
        state = model.state_dict(keep_vars=True)
    return {key.replace("_orig_mod.", ""): value for key, value in state.items()}


def full_state_dict(model: nn.Module, *, rank0_only: bool = False) -> dict[str, Any]:
    """The unsharded model's state dict, as plain CPU tensors. Call it on every rank.

    With `rank0_only` the other ranks get an empty dict, and never hold more than one unit.
    """
    state = named_state(model)
    wanted = {id(value) for value in state.values()}
    wholes: dict[int, Tensor] = {}
    keep = True
    for sharding in shardings_in(model):
        fabric = sharding.fabric
        fabric.control.share("collecting the full state dict", rank0_only)
        keep = not (rank0_only and fabric.control.index)
        for unit in sharding.units:
            for holder in sorted({parameter.holders[0] for parameter in unit.parameters}):
                group = [
                    p for p in unit.parameters if p.holders[0] == holder and id(p.tensor) in wanted
                ]
                if holder == fabric.place.pipeline:
                    tensors = transfer.gather(
                        fabric, group, f"gather {unit.name}", as_stored=True
                    ).wait()
                else:
                    tensors = [p.local.new_empty(p.shape, device=fabric.device) for p in group]
                for parameter, tensor in zip(group, tensors):
                    pipeline = fabric.across("data", range(fabric.layout.pipeline))
                    pipeline.broadcast(tensor, holder, f"whole {parameter.name}").wait()
                    if keep:
                        wholes[id(parameter.tensor)] = tensor.to("cpu", copy=True)
        for buffer in sharding.buffers:
            if id(buffer.tensor) in wanted:
                wholes[id(buffer.tensor)] = _savers_copy(
                    fabric, buffer.tensor, buffer.holder, buffer.name
                )
        fabric.require_sound("collecting the full state dict")

    def plain(value: Any) -> Any:
        if id(value) in wholes:
            return wholes[id(value)]
        return (
            value.detach().to("cpu", copy=True) if type(value) in (Tensor, nn.Parameter) else value
        )

    return {key: plain(value) for key, value in state.items()} if keep else {}


def _savers_copy(fabric: Fabric, tensor: Tensor, holder: int, name: str) -> Tensor:
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    fabric.everyone.broadcast(copy, holder * fabric.data.size, f"whole {name}").wait()
    return copy.cpu()
