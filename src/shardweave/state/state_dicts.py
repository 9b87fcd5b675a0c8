"""Whole state dicts, out of a sharded model and into it."""

import contextlib
import copy
import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from shardweave import _torch
from shardweave.errors import UsageError
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.state import transfer
from shardweave.state.adoption import current_shardings
from shardweave.state.sharding import BINDING, Sharding, shardings_in
from shardweave.state.tensors import kinds, layout, operands
from shardweave.state.tensors.quantized import is_composite


def full_state_dict(model: nn.Module, *, rank0_only: bool = False) -> dict[str, Any]:
    """The unsharded model's state dict, as plain CPU tensors. Call it on every rank.

    With `rank0_only` the other ranks get an empty dict, and never hold more than one unit.
    """
    current_shardings(model)
    return collected(model, rank0_only)


def named_state(model: nn.Module) -> dict[str, Any]:
    """The unsharded model's keys, each with the object that stands for it on this rank."""
    with contextlib.ExitStack() as stack:
        for sharding in shardings_in(model):
            stack.enter_context(sharding.complete())
        state = model.state_dict(keep_vars=True)
    return {key.replace("_orig_mod.", ""): value for key, value in state.items()}


def collected(model: nn.Module, rank0_only: bool) -> dict[str, Any]:
    state = named_state(model)
    wanted = {id(value) for value in state.values()}
    wholes: dict[int, Tensor] = {}
    keep = True
    for sharding in shardings_in(model):
        mesh = sharding.mesh
        mesh.control.share("collecting the full state dict", rank0_only)
        keep = not (rank0_only and mesh.control.index)
        for unit in sharding.units:
            for owner in sorted({parameter.owners[0] for parameter in unit.parameters}):
                group = [
                    p for p in unit.parameters if p.owners[0] == owner and id(p.tensor) in wanted
                ]
                if not group:
                    continue
                if owner == mesh.pipeline_rank:
                    tensors = transfer.gather(
                        mesh, group, f"gather {unit.name}", as_stored=True
                    ).wait()
                else:
                    tensors = [p.local.new_empty(p.shape, device=mesh.device) for p in group]
                for parameter, tensor in zip(group, tensors):
                    pipeline = mesh.along("pipeline")
                    pipeline.broadcast(tensor, owner, f"whole {parameter.name}").wait()
                    if keep:
                        wholes[id(parameter.tensor)] = parameter.decoded(
                            tensor.to("cpu", copy=True)
                        )
        for buffer in sharding.buffers:
            if id(buffer.tensor) in wanted:
                wholes[id(buffer.tensor)] = _savers_copy(
                    mesh,
                    layout.gathered_if_stored(buffer.tensor.detach()),
                    buffer.owner,
                    buffer.name,
                )
        mesh.require_sound("collecting the full state dict")
    for value in state.values():
        if id(value) not in wholes and layout.home_of(value) and not operands.owner_of(value):
            wholes[id(value)] = layout.gathered_if_stored(value.detach()).to("cpu", copy=True)

    def plain(value: Any) -> Any:
        if id(value) in wholes:
            return wholes[id(value)]
        return (
            value.detach().to("cpu", copy=True) if type(value) in (Tensor, nn.Parameter) else value
        )

    return {key: plain(value) for key, value in state.items()} if keep else {}


def _savers_copy(mesh: ParallelMesh, tensor: Tensor, owner: int, name: str) -> Tensor:
    values = tensor.clone(memory_format=torch.contiguous_format)
    mesh.everyone.broadcast(values, mesh.first_index_of(owner), f"whole {name}").wait()
    return values.cpu()


def methods(original: Any) -> dict[str, Any]:
    """What a sharded module does in place of its class's methods that load and save."""

    def _load_from_state_dict(
        self: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        bound: Any = vars(self).get(BINDING)
        for attribute, (unit, index) in bound.places.items() if bound else ():
            parameter, key = unit.parameters[index], prefix + attribute
            if not bound.sharding.holds(parameter):
                state.pop(key, None)
            elif parameter.encoding and key in state and is_composite(state[key]):
                state[key] = kinds.packed(state[key], getattr(parameter.tensor, layout.HOME))
        # Assigning would replace the parameters that optimizers and the plan hold.
        metadata = metadata | {"assign_to_params_buffers": False}
        _torch.load_own_state(original, self, state, prefix, metadata, *rest)

    def __reduce_ex__(self: nn.Module, protocol: int) -> Any:
        if not any(map(_torch.is_called_from, (copy.deepcopy, copy.copy))):
            raise UsageError(
                f"A sharded {original.__name__} cannot be pickled. Save its state_dict(), or call "
                "shardweave.save()."
            )
        return original.__reduce_ex__(self, protocol)

    found: dict[str, Any] = {
        "_load_from_state_dict": _load_from_state_dict,
        "__reduce_ex__": __reduce_ex__,
    }
    if save := getattr(original, "save_pretrained", None):

        @functools.wraps(save)
        def save_pretrained(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            call = inspect.signature(save).bind(self, *args, **kwargs)
            given = call.arguments.get("state_dict") or kwargs.get("state_dict")
            if given is not None and not any(map(layout.home_of, given.values())):
                return save(self, *args, **kwargs)
            return _save_whole(self, save, call, given, current_shardings(self))

        if _takes_state_dict(save):
            found["save_pretrained"] = save_pretrained
    return found


def _takes_state_dict(save: Any) -> bool:
    """transformers names that argument, and PEFT reads it from its keywords."""
    return "state_dict" in inspect.signature(save).parameters or save.__module__.startswith("peft.")


def _save_whole(
    model: nn.Module,
    save: Any,
    call: inspect.BoundArguments,
    given: dict[str, Any] | None,
    shardings: list[Sharding],
) -> Any:
    """All ranks gather, and those that are told to, or else the first, write."""
    control = shardings[0].mesh.control
    writes = call.arguments.get("is_main_process", not control.index)
    only_the_first = control.share("saving the model", writes)[1:].count(True) == 0
    whole = collected(model, only_the_first)
    if given is not None and whole:
        whole = {
            key: whole[key] if layout.home_of(value) else value for key, value in given.items()
        }
    arguments = dict(zip(list(call.signature.parameters), call.args)) | call.kwargs
    del arguments[next(iter(call.signature.parameters))]
    result = None
    with control.together("saving the model"), contextlib.ExitStack() as stack:
        for sharding in shardings:
            stack.enter_context(sharding.complete())
        if writes:
            result = save(model, **arguments | {"state_dict": whole})
    return result
