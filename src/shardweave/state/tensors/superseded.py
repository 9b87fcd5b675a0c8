"""What becomes of a parameter that is added to a model after sharding, once its shard replaces it."""

from typing import Any

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.state.tensors.operands import replaced

_SUCCESSOR = "_shardweave_successor"


class Superseded(Tensor):
    """An emptied parameter that forwards every use to its successor, the shard.

    An optimizer may hold it already, and Python cannot turn it into a DTensor in place.
    """

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = {key: replaced(value, successor_of) for key, value in (kwargs or {}).items()}
        return function(*replaced(args, successor_of), **kwargs)

    def __hash__(self) -> int:
        return id(self)

    def __getattribute__(self, name: str) -> object:
        if name in ("grad", "data", "full_tensor", "to_local"):
            return getattr(successor_of(self), name)
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(successor_of(self), name, value)


def successor_of(tensor: Tensor) -> Tensor:
    successor: Tensor = vars(tensor).get(_SUCCESSOR, tensor)
    return successor


def supersede(old: Tensor, new: Tensor) -> None:
    _torch.set_gradient(old, None)
    _torch.set_data(old, torch.empty(0, dtype=old.dtype, device=old.device))
    vars(_torch.as_parameter(old))[_SUCCESSOR] = new
    old.__class__ = Superseded
