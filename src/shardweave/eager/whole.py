"""Operations over a whole model, however its parameters are spread."""

from typing import Any

import torch
from torch import Tensor, nn

from shardweave import _torch
from shardweave.eager.modules import current_shardings
from shardweave.errors import UsageError
from shardweave.state import state_dicts


def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Scale gradients to a global 2-norm of at most `max_norm`, and return the norm they had."""
    if not isinstance(model, nn.Module):
        raise UsageError("clip_grad_norm_ takes the model itself, not its parameters.")
    shardings = current_shardings(model)
    if not shardings:
        return torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    mesh = shardings[0].mesh
    known = {p.tensor: p for sharding in shardings for p in sharding.parameters}
    gradients, counted = [], []
    for tensor in model.parameters():
        gradient = tensor.grad
        if gradient is not None and (local := _torch.local_tensor(gradient)).numel():
            gradients.append(local)
            parameter = known.get(tensor)
            owner = parameter.owners[0] if parameter else 0
            split_axes = parameter.placements.storage.axes if parameter else ()
            if mesh.is_first_copy(owner, split_axes):
                counted.append(local if local.element_size() >= 4 else local.float())
    counted = counted or [torch.zeros((), device=mesh.device)]  # Or the norm would be the host's.
    squares = torch.nn.utils.get_total_norm(counted).to(mesh.device, torch.float64).square()
    (total,) = mesh.everyone.all_reduce([squares.view(1)], "gradient norm").wait()
    is_double = any(parameter.dtype == torch.float64 for parameter in known.values())
    norm = total[0].sqrt().to(torch.float64 if is_double else torch.float32)
    if gradients:
        _torch.scale_each(gradients, (max_norm / (norm + 1e-6)).clamp(max=1.0))
    return norm


def full_state_dict(model: nn.Module, *, rank0_only: bool = False) -> dict[str, Any]:
    """The unsharded model's state dict, as plain CPU tensors. Call it on every rank.

    With `rank0_only` the other ranks get an empty dict, and never hold more than one unit.
    """
    current_shardings(model)
    return state_dicts.collected(model, rank0_only)
