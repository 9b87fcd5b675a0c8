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

Held = Parameter | Buffer


def _blank(like: Tensor, device: torch.device) -> Tensor:
    """Filled with a value that no initialiser gives, to show what they have missed."""
    if like.dtype == torch.bool:
        return torch.full(like.shape, 2, dtype=torch.uint8, device=device).view(torch.bool)
    mark = (
        torch.nan if like.is_floating_point() or like.is_complex() else torch.iinfo(like.dtype).max
    )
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


def _current(held: Held) -> Tensor:
    module, attribute = held.slots[0]
    slots = _torch.parameter_slots if isinstance(held, Parameter) else _torch.buffer_slots
    value: Tensor = slots(module)[attribute]
    return value


def _show(held: Held, value: Tensor) -> None:
    held.put(nn.Parameter(value, requires_grad=False) if isinstance(held, Parameter) else value)


def _run_initialisers(model: nn.Module, group: Sequence[Held], seed: int, hardware: Device) -> None:
    owners = {module for held in group for module, _ in held.slots}
    modules = dict(model.named_modules())
    involved = {
        a for name, module in modules.items() if module in owners for a in names.ancestors(name)
    }
    # Children first, as in a constructor, so that a parent has the last word.
    for name in sorted(involved, key=lambda name: (-len(names.ancestors(name)), name)):
        module = modules[name]
        for generator in (torch.default_generator, hardware.generator):
            generator.manual_seed(zlib.crc32(name.encode(), seed))
        hooks = (getattr(modules[above], "_init_weights", None) for above in names.ancestors(name))
        family = next((hook for hook in hooks if _takes_module(hook)), None)
        if family:
            family(module)
        own = (_current(held) for held in group if any(m is module for m, _ in held.slots))
        reset = getattr(module, "reset_parameters", None) or getattr(
            module, "_reset_parameters", None
        )
        if reset and (not family or any(map(_is_blank, own))):
            reset()


def _takes_module(hook: object) -> bool:
    """Whether this is an initialiser in Hugging Face's style: `_init_weights(module)`."""
    return inspect.ismethod(hook) and len(inspect.signature(hook).parameters) == 1


def initialized(
    sharding: Sharding, groups: Sequence[Sequence[Held]], seed: int
) -> Iterator[tuple[Held, Tensor]]:
    """Each tensor of `groups`, whole. Only one group is in memory at a time."""
    # GPUs of different models draw different numbers from one seed.
    hardware = sharding.mesh.hardware if len(set(sharding.mesh.models)) == 1 else devices.HOST
    everything: list[Held] = [*sharding.parameters, *sharding.buffers]
    originals = {held: _current(held) for held in everything}
    try:
        for held, original in originals.items():  # A parent's initialiser may touch any of them.
            _show(held, torch.empty_like(original, device="meta"))
        for group in groups:
            devices.HOST.return_freed_memory()
            for held in group:
                _show(held, _blank(originals[held], hardware.place))
            with torch.no_grad(), hardware.keeping_random_state(), hardware.place:
                _run_initialisers(sharding.model, group, seed, hardware)
            if missed := [held.name for held in group if _is_blank(_current(held))]:
                raise UsageError(
                    f"Nothing initialises {listing(missed)}, built on the meta device. Give the "
                    "module a reset_parameters() that fills it, or create it on the CPU."
                )
            for held in group:
                yield held, _current(held).detach()
                _show(held, torch.empty_like(originals[held], device="meta"))
    finally:
        for held, original in originals.items():
            held.put(original)
