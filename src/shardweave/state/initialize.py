"""Gives values to a model built on the meta device, one group of tensors at a time.

Each module's initialiser gets a seed from its name, so the result depends on no layout.
"""

import inspect
import zlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from shardweave import _torch, devices
from shardweave.devices import Device
from shardweave.errors import UsageError, listing
from shardweave.state.parameter import Parameter
from shardweave.state.sharding import Buffer, Sharding
from shardweave.wrap import names

ModelTensor = Parameter | Buffer


def _blank(like: Tensor, device: torch.device) -> Tensor:
    """Filled with a value that no initialiser gives, to show what they have missed."""
    if like.dtype == torch.bool:
        return torch.full(like.shape, 2, dtype=torch.uint8, device=device).view(torch.bool)
    is_inexact = like.is_floating_point() or like.is_complex()
    mark = torch.nan if is_inexact else torch.iinfo(like.dtype).max
    return torch.full(like.shape, mark, dtype=like.dtype, device=device)


def _is_blank(tensor: Tensor) -> bool:
    if tensor.is_meta:
        return True
    if tensor.dtype == torch.bool:
        return bool((tensor.view(torch.uint8) == 2).any())
    if tensor.is_floating_point() or tensor.is_complex():
        parts = tensor.flatten().split(2**20)
        return bool(torch.stack([part.isnan().any() for part in parts]).any())
    return bool((tensor == torch.iinfo(tensor.dtype).max).all()) and tensor.numel() > 0


def _current(member: ModelTensor) -> Tensor:
    module, attribute = member.slots[0]
    slots = _torch.parameter_slots if isinstance(member, Parameter) else _torch.buffer_slots
    value: Tensor = slots(module)[attribute]
    return value


def _put(member: ModelTensor, value: Tensor) -> None:
    member.put(nn.Parameter(value, requires_grad=False) if isinstance(member, Parameter) else value)


def _run_initialisers(
    model: nn.Module, group: Sequence[ModelTensor], seed: int, hardware: Device
) -> None:
    owners = {module for member in group for module, _ in member.slots}
    modules = dict(model.named_modules())
    involved = {
        a for name, module in modules.items() if module in owners for a in names.ancestors(name)
    }
    # Children first, as in a constructor, so that a parent can overwrite their values.
    for name in sorted(involved, key=lambda name: (-len(names.ancestors(name)), name)):
        module = modules[name]
        for generator in hardware.generators:
            generator.manual_seed(zlib.crc32(name.encode(), seed))
        hooks = (getattr(modules[above], "_init_weights", None) for above in names.ancestors(name))
        init_weights = next((hook for hook in hooks if _takes_module(hook)), None)
        if init_weights:
            init_weights(module)
        own = (_current(member) for member in group if any(m is module for m, _ in member.slots))
        reset = getattr(module, "reset_parameters", None)
        if not reset:
            reset = getattr(module, "_reset_parameters", None)
        if reset and (not init_weights or any(map(_is_blank, own))):
            reset()


def _takes_module(hook: object) -> bool:
    """Whether this is an initialiser in Hugging Face's style: `_init_weights(module)`."""
    return inspect.ismethod(hook) and len(inspect.signature(hook).parameters) == 1


def initialized(
    sharding: Sharding, groups: Sequence[Sequence[ModelTensor]], seed: int
) -> Iterator[tuple[ModelTensor, Tensor]]:
    """Each tensor of `groups`, unsharded. Only one group is in memory at a time."""
    # GPUs of different models draw different numbers from one seed.
    hardware = sharding.mesh.hardware if len(set(sharding.mesh.models)) == 1 else devices.HOST
    everything: list[ModelTensor] = [*sharding.parameters, *sharding.buffers]
    originals = {member: _current(member) for member in everything}
    try:
        for member, original in originals.items():  # A parent's initialiser may touch any of them.
            _put(member, torch.empty_like(original, device="meta"))
        for group in groups:
            devices.HOST.return_freed_memory()
            for member in group:
                _put(member, _blank(originals[member], hardware.place))
            with torch.no_grad(), hardware.keeping_random_state(), hardware.place:
                _run_initialisers(sharding.model, group, seed, hardware)
            if missed := [member.name for member in group if _is_blank(_current(member))]:
                raise UsageError(
                    f"Nothing initialises {listing(missed)}, built on the meta device. Give the "
                    "module a reset_parameters() that fills it, or create it on the CPU."
                )
            for member in group:
                yield member, _current(member).detach()
                _put(member, torch.empty_like(originals[member], device="meta"))
    finally:
        for member, original in originals.items():
            member.put(original)
