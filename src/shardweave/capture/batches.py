"""Finds, replaces and splits the tensors of a batch.

A batch is any nesting of containers and dataclasses, with tensors and other things inside. Its
tensors are always visited in the same order, and the user's batch is never changed.
"""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.devices import Device
from shardweave.errors import ShardweaveWarning, UsageError

_BLANK = torch.empty(0, device="meta")


class Microbatch(NamedTuple):
    data: Any
    share: float  # Its part of this rank's loss, if `loss_fn` returns a plain mean.


class Parts(list[Any]):
    """An example batch that is split already, into micro-batches that need not be of one width."""


def map_tensors(
    function: Callable[[Tensor], object],
    item: Any,
    others: Callable[[object], object] = lambda leaf: leaf,
) -> Any:
    """A copy of `item` with `function(tensor)` for each tensor, and `others(leaf)` for the rest."""
    if isinstance(item, Tensor):
        return function(item)
    mapped = functools.partial(map_tensors, function, others=others)
    if isinstance(item, MutableMapping):
        mapping = copy.copy(item)
        for key, value in item.items():
            mapping[key] = mapped(value)
        return mapping
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        record = copy.copy(item)
        for field in dataclasses.fields(item):
            object.__setattr__(record, field.name, mapped(getattr(item, field.name)))
        return record
    # One level at a time, since dataclasses and mappings further in are unknown to pytree.
    children, spec = _torch.pytree.tree_flatten(item, is_leaf=lambda each: each is not item)
    if len(children) == 1 and children[0] is item:
        return others(item)
    return _torch.pytree.tree_unflatten(list(map(mapped, children)), spec)


def tensors_in(item: object) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, item)
    return found


def form_of(item: object) -> Any:
    """A copy of `item` that keeps none of its tensors alive, for `with_tensors` to fill."""
    return map_tensors(lambda _: _BLANK, item)


def with_tensors(item: object, tensors: Sequence[object]) -> Any:
    """A copy of `item` with other tensors, given in the order of `tensors_in`."""
    replacements = iter(tensors)
    return map_tensors(lambda _: next(replacements), item)


def split(batch: object, count: int) -> list[Microbatch]:
    """Up to `count` parts, cut on dimension 0. A tensor of one row goes to every part."""
    if isinstance(batch, Parts):
        return listed(batch)
    if count == 1:
        return [Microbatch(batch, 1.0)]
    sizes = sorted({len(tensor) for tensor in tensors_in(batch) if tensor.dim()})
    if not sizes or not sizes[0] or len(set(sizes) - {1}) > 1:
        raise UsageError(
            f"Cannot split a batch whose tensors have {sizes or 'no'} rows. Give them all the same "
            "number, or split it yourself and call step(microbatches=[...])."
        )
    rows = sizes[-1]
    count = min(count, rows)
    if count > 1:
        _warn_of_lists(batch, rows)
    shortest, remainder = divmod(rows, count)
    parts = []
    start = 0
    for index in range(count):
        length = shortest + 1 if index < remainder else shortest
        cut = functools.partial(_cut, rows=rows, start=start, length=length)
        parts.append(Microbatch(map_tensors(cut, batch), length / rows))
        start += length
    return parts


def _warn_of_lists(batch: object, rows: int) -> None:
    """Collators give lengths or names as lists. Another list may have that many entries by chance."""
    fields = list(batch.values()) if isinstance(batch, Mapping) else batch
    for field in fields if isinstance(fields, list | tuple) else ():
        if isinstance(field, list) and len(field) == rows and not tensors_in(field):
            warnings.warn(
                f"The batch has {rows} rows and a list of as many entries, which is not cut, but "
                "goes whole to every micro-batch. If it has an entry for each row, make it a tensor, "
                "or call step(microbatches=[...]). If not, make it a tuple.",
                ShardweaveWarning,
                stacklevel=1,
            )


def _cut(tensor: Tensor, rows: int, start: int, length: int) -> Tensor:
    if tensor.dim() and len(tensor) == rows:
        return tensor.narrow(0, start, length)
    return tensor


def listed(microbatches: Sequence[object]) -> list[Microbatch]:
    """Micro-batches that the user has split, with equal shares of the loss."""
    if not isinstance(microbatches, list | tuple) or not microbatches:
        raise UsageError("microbatches must be a list with at least one batch in it.")
    return [Microbatch(data, 1 / len(microbatches)) for data in microbatches]


def on_device(tensor: Tensor, hardware: Device) -> Tensor:
    """The tensor on the device, with a new tensor's strides, which the graph was traced with."""
    tensor = hardware.upload(tensor)
    if (
        tensor.storage_offset()
        or tensor.stride() != torch.empty(tensor.shape, device="meta").stride()
    ):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor
