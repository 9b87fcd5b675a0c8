"""Turns the model's tensors into this rank's shards, wherever their values come from."""

import warnings
import zlib
from collections.abc import Iterator, Sequence, Set
from os import PathLike

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.errors import ShardweaveWarning, UsageError, listing
from shardweave.state.census import Census
from shardweave.state.initialize import Held, initialized
from shardweave.state.parameter import Parameter
from shardweave.state.placement import Placement
from shardweave.state.sharding import Sharding
from shardweave.state.weights import WeightFiles, adapters

_OCCASION = "loading the model's weights"


def materialize(sharding: Sharding, weights: str | PathLike[str] | None) -> None:
    """Values come from `weights` if it has them, else from rank 0, else from initialisers.

    Of a model that is stored already, only the parameters that it has gained are.
    """
    mesh, control = sharding.mesh, sharding.mesh.control
    is_late = sharding.stored
    everything: list[Held] = [p for p in sharding.parameters if not p.is_stored]
    everything += [] if is_late else sharding.buffers
    values: dict[Held, Tensor] = {}
    keys: dict[Held, str] = {}
    sums: list[int | None] = []
    with control.together(_OCCASION):
        _refuse_stray_meta_tensors(sharding)
        if weights is not None:
            files = WeightFiles(weights, getattr(sharding.model, "base_model_prefix", ""))
            keys = _keys(files, everything, adapters(sharding.model))
            values.update(_read(sharding, files, keys))
        rest = [held for held in everything if held not in keys]
        sums = [_checksum(held) if len(control.ranks) > 1 else 0 for held in rest]
        sums = [None if held.tensor.is_meta else each for held, each in zip(rest, sums)]
    seed = int(torch.randint(2**31, (), device="cpu")) if None in sums else 0
    seeds, tables = zip(*control.share(_OCCASION, [seed, sums]))
    blank = {held for held, first in zip(rest, tables[0]) if first is None}
    with control.together(_OCCASION):
        groups: list[Sequence[Held]] = [
            [p for p in unit.parameters if p in blank]
            for unit in sharding.units
            if any(p in blank and sharding.holds(p) for p in unit.parameters)
        ]
        # The largest first, while the shards so far take little room.
        groups.sort(key=lambda group: -sum(held.tensor.nbytes for held in group))
        groups.append([buffer for buffer in sharding.buffers if buffer in blank])
        for held, whole in initialized(sharding, groups, seeds[0]) if blank else ():
            values[held] = _own(sharding, held, whole)
            del whole

    # Nothing can be refused from here on, so each whole tensor goes as soon as it is cut.
    differing = {held for held, *each in zip(rest, *tables) if len(set(each)) > 1} - blank
    for held in everything:
        if held not in values and held not in blank and held not in keys:
            whole = _values(held)
            if held in differing:
                if whole.is_meta:
                    whole = torch.empty_like(whole, device=mesh.device)
                whole = whole.to(mesh.device).contiguous()
                mesh.everyone.broadcast(whole, 0, f"rank 0's {held.name}").wait()
            values[held] = _own(sharding, held, whole)
            del whole
        value = values.pop(held, None)
        if isinstance(held, Parameter):
            held.store(value if sharding.holds(held) else None, mesh, is_late=is_late)
        elif value is not None:
            vars(value).update(vars(held.tensor))
            held.put(value)
    sharding.stored, sharding.census = True, Census(sharding.model)


def _own(sharding: Sharding, held: Held, whole: Tensor) -> Tensor:
    device = sharding.mesh.device
    if not isinstance(held, Parameter):
        return whole.to(device)
    if not sharding.holds(held):
        return whole.new_empty(0)
    part = held.own_part(whole, sharding.mesh)
    return torch.empty(part.shape, dtype=part.dtype, device=device).copy_(part)


def _values(held: Held) -> Tensor:
    return held.values() if isinstance(held, Parameter) else held.tensor.detach()


def _checksum(held: Held) -> int:
    if held.tensor.is_meta:
        return 0
    return zlib.crc32(_values(held).cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def _keys(files: WeightFiles, everything: Sequence[Held], new: Set[str]) -> dict[Held, str]:
    """Quantised parameters keep their values, which were made from such files."""
    wanted = [held for held in everything if not (isinstance(held, Parameter) and held.encoding)]
    found = {h: files.key(h.names if isinstance(h, Parameter) else [h.name]) for h in wanted}
    missing = [held for held, key in found.items() if key is None]
    parameters = [held for held in missing if isinstance(held, Parameter)]
    lost = [held.name for held in parameters if held.tensor.is_meta or not any(found.values())]
    if lost:
        raise UsageError(
            f"{files.path} has no weights for {listing(lost)}. Check that the files belong to this "
            "model, and build any new module on the CPU, not on the meta device."
        )
    if unset := [held.name for held in missing if _is_saved(held) and held.name not in new]:
        warnings.warn(
            f"{files.path} has no weights for {listing(unset, 12)}. They keep their initial values. "
            "If they are not new, check that the files belong to this model.",
            ShardweaveWarning,
            stacklevel=1,
        )
    return {held: key for held, key in found.items() if key}


def _is_saved(held: Held) -> bool:
    return isinstance(held, Parameter) or _torch.is_saved_buffer(*held.slots[0])


def _read(
    sharding: Sharding, files: WeightFiles, keys: dict[Held, str]
) -> Iterator[tuple[Held, Tensor]]:
    mesh = sharding.mesh
    for held, key in keys.items():
        if not isinstance(held, Parameter) or sharding.holds(held):
            stored = (
                held.placements.storage
                if isinstance(held, Parameter)
                else Placement(tuple(held.tensor.shape))
            )
            part = files.read(key, stored, mesh.coordinate)
            yield held, part.to(mesh.device, held.tensor.dtype).contiguous()


def _refuse_stray_meta_tensors(sharding: Sharding) -> None:
    for name, module in sharding.model.named_modules():
        for attribute, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta and not value.requires_grad:
                raise UsageError(
                    f"{f'{name}.{attribute}'.lstrip('.')} is on the meta device, but is neither a "
                    "parameter nor a buffer. Register it as a buffer, or create it on the CPU."
                )
