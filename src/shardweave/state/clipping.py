"""Gradient clipping by the norm of all of a model's gradients, across shards and pipeline stages."""

import torch
from torch import Tensor, nn

from shardweave import _torch
from shardweave.errors import UsageError
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.state.adoption import current_shardings
from shardweave.state.parameter import Parameter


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
            if _is_counted_here(known.get(tensor), mesh):
                counted.append(local if local.element_size() >= 4 else local.float())
    is_double = any(parameter.dtype == torch.float64 for parameter in known.values())
    norm = _global_norm(counted, mesh).to(torch.float64 if is_double else torch.float32)
    if gradients:
        _torch.scale_each(gradients, (max_norm / (norm + 1e-6)).clamp(max=1.0))
    return norm


def _is_counted_here(parameter: Parameter | None, mesh: ParallelMesh) -> bool:
    """Of the ranks that store the same values, only the first adds them to the norm."""
    if parameter is None:  # No sharding covers it, so it counts as replicated.
        return mesh.is_first_copy(0, ())
    return mesh.is_first_copy(parameter.owners[0], parameter.placements.storage.axes)


def _global_norm(parts: list[Tensor], mesh: ParallelMesh) -> Tensor:
    """The 2-norm of all ranks' `parts` together, in float64."""
    if not parts:  # torch would put the norm of no tensors on the CPU.
        parts = [torch.zeros((), device=mesh.device)]
    squares = torch.nn.utils.get_total_norm(parts).to(mesh.device, torch.float64).square()
    (total,) = mesh.everyone.all_reduce([squares.view(1)], "gradient norm").wait()
    return total[0].sqrt()
