"""The state dict that a sharded model would have if it were unsharded."""

import contextlib
from collections.abc import Container, Iterator, Mapping, Set
from typing import Any

import torch
from torch import Tensor, nn

from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.state import transfer
from shardweave.state.adoption import current_shardings
from shardweave.state.parameter import Parameter
from shardweave.state.sharding import Buffer, Unit, shardings_in
from shardweave.state.tensors import layout, operands

_OCCASION = "collecting the full state dict"


def full_state_dict(model: nn.Module, *, rank0_only: bool = False) -> dict[str, Any]:
    """The unsharded model's state dict, as plain CPU tensors. Call it on every rank.

    With `rank0_only` the other ranks get an empty dict, and never hold more than one unit.
    """
    current_shardings(model)
    return collected(model, rank0_only)


def named_state(model: nn.Module, without: Container[str] = ()) -> dict[str, Any]:
    """The unsharded model's keys, each with the object that stands for it on this rank."""
    with contextlib.ExitStack() as stack:
        for sharding in shardings_in(model):
            stack.enter_context(sharding.complete())
        state = model.state_dict(keep_vars=True)
    named = {key.replace("_orig_mod.", ""): value for key, value in state.items()}
    return {key: value for key, value in named.items() if key not in without}


def collected(model: nn.Module, rank0_only: bool, without: Container[str] = ()) -> dict[str, Any]:
    """`full_state_dict` of a model whose shardings are up to date."""
    state = named_state(model, without)
    wanted = {id(value) for value in state.values()}
    copies: dict[int, Tensor] = {}  # Unsharded and on the CPU, by the `id` of the model's tensor.
    keep = True
    for sharding in shardings_in(model):
        mesh = sharding.mesh
        mesh.control.share(_OCCASION, rank0_only)
        keep = not rank0_only or mesh.control.index == 0
        for unit in sharding.units:
            for parameter, tensor in _gathered_everywhere(mesh, unit, wanted):
                if keep:
                    copies[id(parameter.tensor)] = parameter.decoded(tensor.to("cpu", copy=True))
        for buffer in sharding.buffers:
            if id(buffer.tensor) in wanted:
                copies[id(buffer.tensor)] = _owners_copy(mesh, buffer)
        mesh.require_sound(_OCCASION)
    for value in state.values():  # A state dict hook may have made tensors from parameters.
        if id(value) not in copies and layout.home_of(value) and not operands.owner_of(value):
            copies[id(value)] = layout.gathered_if_stored(value.detach()).to("cpu", copy=True)
    if not keep:
        return {}
    return {key: _plain(value, copies) for key, value in state.items()}


@contextlib.contextmanager
def holding(model: nn.Module, state: Mapping[str, Any]) -> Iterator[None]:
    """In here the model has the tensors of a `collected` state, so one rank alone may read them.

    PEFT runs a prompt's encoder to save it, which would otherwise wait for the other ranks.
    """
    copies = {id(value): state.get(key) for key, value in named_state(model).items()}
    with contextlib.ExitStack() as stack:
        for sharding in shardings_in(model):
            stack.enter_context(sharding.standing_in(sharding.parameters, ()))
            for parameter in sharding.parameters:
                copy = copies.get(id(parameter.tensor))
                if copy is None:
                    copy = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
                parameter.put(nn.Parameter(copy, parameter.is_trained))
        yield


def _gathered_everywhere(
    mesh: ParallelMesh, unit: Unit, wanted: Set[int]
) -> Iterator[tuple[Parameter, Tensor]]:
    """The stage that owns a parameter gathers it, and broadcasts it to the other stages."""
    for owner in sorted({parameter.owners[0] for parameter in unit.parameters}):
        group = [p for p in unit.parameters if p.owners[0] == owner and id(p.tensor) in wanted]
        if not group:
            continue
        if owner == mesh.pipeline_rank:
            label = f"gather {unit.name}"
            tensors = transfer.gather_whole(mesh, group, label, as_stored=True).wait()
        else:
            tensors = [p.local.new_empty(p.shape, device=mesh.device) for p in group]
        for parameter, tensor in zip(group, tensors):
            mesh.along("pipeline").broadcast(tensor, owner, f"unsharded {parameter.name}").wait()
            yield parameter, tensor


def _owners_copy(mesh: ParallelMesh, buffer: Buffer) -> Tensor:
    # A buffer that was made from a sharded parameter, as a pruning mask is, is sharded too.
    own = layout.gathered_if_stored(buffer.tensor.detach())
    values = own.clone(memory_format=torch.contiguous_format)
    source = mesh.first_index_of(buffer.owner)
    mesh.everyone.broadcast(values, source, f"unsharded {buffer.name}").wait()
    return values.cpu()


def _plain(value: object, copies: Mapping[int, Tensor]) -> object:
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, Tensor) and type(value) in (Tensor, nn.Parameter):
        return value.detach().to("cpu", copy=True)
    return value
