"""Batches are any nesting of containers and dataclasses, with tensors and other things inside."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.devices import Device
from shardweave.errors import UsageError


class Microbatch(NamedTuple):
    data: Any
    share: float  # Its part of this rank's loss, if `loss_fn` returns a plain mean.


def map_tensors(function: Callable[[Tensor], Any], item: Any) -> Any:
    if isinstance(item, Tensor):
        return function(item)
    if isinstance(item, MutableMapping):
        mapping = copy.copy(item)
        for key, value in item.items():
            mapping[key] = map_tensors(function, value)
        return mapping
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        record = copy.copy(item)
        for field in dataclasses.fields(item):
            object.__setattr__(record, field.name, map_tensors(function, getattr(item, field.name)))
        return record
    children, spec = _torch.pytree.tree_flatten(item, is_leaf=lambda each: each is not item)
    if len(children) == 1 and children[0] is item:
        return item
    return _torch.pytree.tree_unflatten([map_tensors(function, child) for child in children], spec)


def tensors_in(item: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, item)
    return found


def with_tensors(item: Any, tensors: Sequence[Any]) -> Any:
    replacements = iter(tensors)
    return map_tensors(lambda _: next(replacements), item)


def split(batch: Any, count: int) -> list[Microbatch]:
    """Up to `count` parts, cut on dimension 0. A tensor of one row goes to every part."""
    if count == 1:
        return [Microbatch(batch, 1.0)]
    sizes = sorted({len(tensor) for tensor in tensors_in(batch) if tensor.dim()})
    if not sizes or not sizes[0] or len(set(sizes) - {1}) > 1:
        raise UsageError(
            f"Cannot split a batch whose tensors have {sizes or 'no'} rows. Give them all the same "
            "number, or split it yourself and call step(microbatches=[...])."
        )
    rows, parts = sizes[-1], []
    count = min(count, rows)
    shortest, longer = divmod(rows, count)
    for index in range(count):
        start, length = index * shortest + min(index, longer), shortest + (index < longer)

        def cut(tensor: Tensor, start: int = start, length: int = length) -> Tensor:
            return (
                tensor.narrow(0, start, length) if tensor.dim() and len(tensor) == rows else tensor
            )

        parts.append(Microbatch(map_tensors(cut, batch), length / rows))
    return parts


def listed(microbatches: Sequence[Any]) -> list[Microbatch]:
    if not isinstance(microbatches, list | tuple) or not microbatches:
        raise UsageError("microbatches must be a list with at least one batch in it.")
    return [Microbatch(data, 1 / len(microbatches)) for data in microbatches]


def on_device(tensor: Tensor, hardware: Device) -> Tensor:
    """Laid out as a new tensor would be, which is what the graph was traced with."""
    tensor = hardware.upload(tensor)
    fresh = (
        not tensor.storage_offset()
        and tensor.stride() == torch.empty(tensor.shape, device="meta").stride()
    )
    return tensor if fresh else tensor.clone(memory_format=torch.contiguous_format)
