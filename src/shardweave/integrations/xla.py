"""`shard` on a torch_xla SPMD mesh: the same units, as sharding annotations (FSDPv2)."""

import importlib
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from shardweave.capture.batches import tensors_in
from shardweave.errors import UsageError
from shardweave.wrap.policies import Settings, policy
from shardweave.wrap.units import assign, settings_by_module

_MARK = "_shardweave_xla"


def is_mesh(mesh: object) -> bool:
    return any(base.__module__.startswith("torch_xla.") for base in type(mesh).__mro__)


def annotate(
    model: nn.Module,
    mesh: Any,
    wrap: Any,
    shard_output: Callable[[Any, Any], None] | None,
    extra_data_axis: str | None,
) -> None:
    spmd = importlib.import_module("torch_xla.distributed.spmd")
    for axis in ("fsdp", extra_data_axis or "fsdp"):
        if axis not in (mesh.axis_names or ()):
            raise UsageError(f"The XLA mesh has axes {mesh.axis_names}. Name one of them {axis!r}.")
    if any(_MARK in vars(module) for module in model.modules()):
        raise UsageError("The model is already sharded. Shard once, at the root.")
    if meta := [name for name, tensor in model.named_parameters() if tensor.is_meta]:
        raise UsageError(f"{meta[0]} is on the meta device. For XLA, build the model on the CPU.")
    units = assign(model, wrap)
    settings = settings_by_module(model, wrap, Settings())
    largest_dim = policy(wrap).largest_dim

    model.to("xla")
    for unit in units:
        for known_as in unit.parameters:
            tensor = model.get_parameter(known_as[0])
            for owner, _, attribute in (name.rpartition(".") for name in known_as[1:]):
                setattr(model.get_submodule(owner), attribute, tensor)  # The move to XLA unties.
            if tensor.dim() and not settings[known_as[0].rpartition(".")[0]].ignored:
                dim = list(tensor.shape).index(max(tensor.shape)) if largest_dim else 0
                spmd.mark_sharding(tensor, mesh, _spec(tensor, dim, "fsdp"))

    def shard_batch(output: Any, mesh: Any) -> None:
        axes = (extra_data_axis, "fsdp") if extra_data_axis else "fsdp"
        for tensor in tensors_in(output):
            # One that passes through several units is annotated by the first.
            if tensor.dim() and tensor.device.type == "xla" and not hasattr(tensor, _MARK):
                spmd.mark_sharding(tensor, mesh, _spec(tensor, 0, axes))
                setattr(tensor, _MARK, True)

    def after_forward(module: nn.Module, args: Any, output: Any) -> None:
        (shard_output or shard_batch)(output, mesh)

    for name in dict.fromkeys(["", *(name for unit in units for name in unit.modules)]):
        module = model.get_submodule(name)
        vars(module)[_MARK] = True
        module.register_forward_hook(after_forward)
        # Keeps the compiler from holding every unit's gathered weights through backward.
        spmd.xla_sharding.apply_backward_optimization_barrier(module)


def _spec(tensor: Tensor, dim: int, axes: Any) -> tuple[Any, ...]:
    return tuple(axes if each == dim else None for each in range(tensor.dim()))
