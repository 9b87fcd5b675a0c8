"""Detects edits of a tensor after it was assigned to a parameter's `.data`.

In one process the two would share memory. A shard is a copy, so such an edit would be lost.
"""

import weakref
from typing import NamedTuple

from torch import Tensor

from shardweave import _torch
from shardweave.errors import UsageError


class _Source(NamedTuple):
    tensor: weakref.ref[Tensor]
    version: int
    name: str  # Of the parameter that has copied its part of it.


_sources: dict[int, _Source] = {}  # By the `id` of the parameter.


def note(parameter: Tensor, name: str, value: Tensor) -> None:
    """Record that `parameter.data = value` has stored a copy."""
    base = _torch.base_of(value)
    _sources[id(parameter)] = _Source(weakref.ref(base), _torch.version(base), name)


def forget(parameter: Tensor) -> None:
    _sources.pop(id(parameter), None)


def refuse_lost_edits() -> None:
    edited = []
    for key, source in list(_sources.items()):
        tensor = source.tensor()
        with _torch.without_torch_function():
            is_edited = tensor is not None and _torch.version(tensor) != source.version
        if is_edited:
            edited.append(source.name)
        if is_edited or tensor is None:
            del _sources[key]
    if edited:
        raise UsageError(
            f"A tensor was assigned to the .data of {edited[0]}, and edited later. A sharded "
            "parameter keeps a copy, which that edit has not reached. Assign the tensor again, or "
            "edit the parameter itself."
        )
