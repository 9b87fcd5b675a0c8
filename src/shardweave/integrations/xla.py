"""`shard` on a torch_xla SPMD mesh: the same units, as sharding annotations (FSDPv2)."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol

from torch import Tensor, nn

from shardweave.capture.batches import tensors_in
from shardweave.errors import UsageError
from shardweave.wrap.policies import Settings, policy
from shardweave.wrap.units import assign, settings_by_module

_MARK = "_shardweave_xla"  # An attribute of each module and output that has been annotated.
Axes = str | tuple[str, ...]  # The mesh axes over which one dimension of a tensor is split.


class Mesh(Protocol):
    """What is read of a `torch_xla.distributed.spmd.Mesh`."""

    axis_names: tuple[str, ...] | None


def is_mesh(mesh: object) -> bool:
    """Whether it is torch_xla's, which this finds out without importing torch_xla."""
    return any(base.__module__.startswith("torch_xla.") for base in type(mesh).__mro__)


def annotate(
    model: nn.Module,
    mesh: Mesh,
    wrap: object,
    shard_output: Callable[[Any, Mesh], None] | None,
    extra_data_axis: str | None,
) -> None:
    """Move `model` to XLA, and shard its parameters and its units' outputs over the axis "fsdp"."""
    spmd = importlib.import_module("torch_xla.distributed.spmd")
    _check(model, mesh, extra_data_axis)
    units = assign(model, wrap)
    settings = settings_by_module(model, wrap, Settings())
    largest_dim = policy(wrap).largest_dim

    model.to("xla")
    for unit in units:
        for name, *aliases in unit.parameters:
            tensor = model.get_parameter(name)
            for alias in aliases:  # The move to XLA has untied them.
                owner, _, attribute = alias.rpartition(".")
                setattr(model.get_submodule(owner), attribute, tensor)
            owner, _, _ = name.rpartition(".")
            if tensor.dim() and not settings[owner].ignored:
                dim = list(tensor.shape).index(max(tensor.shape)) if largest_dim else 0
                _split(spmd, tensor, mesh, dim, "fsdp")

    batch_axes: Axes = (extra_data_axis, "fsdp") if extra_data_axis else "fsdp"

    def after_forward(module: nn.Module, args: object, output: object) -> None:
        if shard_output:
            shard_output(output, mesh)
        else:
            _split_batch(spmd, output, mesh, batch_axes)

    for name in dict.fromkeys(["", *(name for unit in units for name in unit.modules)]):
        module = model.get_submodule(name)
        vars(module)[_MARK] = True
        module.register_forward_hook(after_forward)
        # Keeps the compiler from holding every unit's gathered weights through backward.
        spmd.xla_sharding.apply_backward_optimization_barrier(module)


def _check(model: nn.Module, mesh: Mesh, extra_data_axis: str | None) -> None:
    for axis in ("fsdp", extra_data_axis or "fsdp"):
        if axis not in (mesh.axis_names or ()):
            raise UsageError(f"The XLA mesh has axes {mesh.axis_names}. Name one of them {axis!r}.")
    if any(_MARK in vars(module) for module in model.modules()):
        raise UsageError("The model is already sharded. Shard once, at the root.")
    if meta := [name for name, tensor in model.named_parameters() if tensor.is_meta]:
        raise UsageError(f"{meta[0]} is on the meta device. For XLA, build the model on the CPU.")


def _split_batch(spmd: ModuleType, output: object, mesh: Mesh, axes: Axes) -> None:
    for tensor in tensors_in(output):
        # One that passes through several units is annotated by the first.
        if tensor.dim() and tensor.device.type == "xla" and not hasattr(tensor, _MARK):
            _split(spmd, tensor, mesh, 0, axes)
            setattr(tensor, _MARK, True)


def _split(spmd: ModuleType, tensor: Tensor, mesh: Mesh, dim: int, axes: Axes) -> None:
    spec = tuple(axes if each == dim else None for each in range(tensor.dim()))
    spmd.mark_sharding(tensor, mesh, spec)
