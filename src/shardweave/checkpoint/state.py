"""What a checkpoint holds, as seen from one rank, under names that no layout changes."""

import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardweave.comm.control import Control
from shardweave.eager.modules import current_shardings
from shardweave.errors import CheckpointError
from shardweave.state.optimizers import follow_successors
from shardweave.state.sharding import shardings_in
from shardweave.state.state_dicts import named_state


def control_of(model: nn.Module) -> Control:
    if not isinstance(model, nn.Module):
        raise CheckpointError(f"Expected the model after the path, not {type(model).__name__}.")
    shardings = current_shardings(model)
    return shardings[0].mesh.control if shardings else Control([0])


class State:
    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        shardings = shardings_in(model)
        self._mesh = shardings[0].mesh if shardings else None
        self._parameters = {id(p.tensor): p for each in shardings for p in each.parameters}
        self._buffers = {id(b.tensor): b for each in shardings for b in each.buffers}
        self.tensors: dict[str, Tensor] = {}  # Each once, under its first name.
        self.aliases: dict[str, str] = {}
        self.objects: dict[str, Any] = {}  # What modules give through get_extra_state.
        self._names: dict[int, str] = {}
        for key, value in named_state(model).items():
            if key.endswith("_extra_state") or not isinstance(value, Tensor):
                self.objects[key] = value
            elif (first := self._names.setdefault(id(value), key)) == key:
                self.tensors[key] = value
            else:
                self.aliases[key] = first
        self.optimizers = list(_plain_optimizers(optimizer))
        for each in self.optimizers:
            follow_successors(each)

    def name(self, parameter: Tensor, optimizer: Optimizer) -> str:
        if id(parameter) in self._names:
            return self._names[id(parameter)]
        for name, tensor in keyed_parameters(optimizer).items():
            if tensor is parameter:
                return name
        raise CheckpointError(
            f"The optimizer has a parameter of shape {tuple(parameter.shape)} that is not in the "
            "model. Pass a module that contains all that is trained."
        )

    def is_here(self, tensor: Tensor) -> bool:
        """False for the parameters of other pipeline stages."""
        parameter = self._parameters.get(id(tensor))
        return not (parameter and self._mesh) or self._mesh.pipeline_rank in parameter.owners

    def writes(self, owner: Tensor, value: Any) -> bool:
        """Whether this rank saves its part of `value`, which is `owner` or optimizer state of it."""
        if self._mesh is None or hasattr(value, "local_shards"):  # TorchRec's have no copies.
            return True
        holder = self._buffers[id(owner)].owner if id(owner) in self._buffers else 0
        if id(owner) in self._parameters:
            holder = self._parameters[id(owner)].owners[0]
        is_split = any(placement.is_shard() for placement in getattr(value, "placements", ()))
        return self._mesh.is_first_copy(holder, ["shard"] if is_split else [])


def _plain_optimizers(optimizer: Any) -> Iterator[Optimizer]:
    """Opens lists, and TorchRec's combined and wrapped optimizers."""
    if isinstance(optimizer, list | tuple):
        for each in optimizer:
            yield from _plain_optimizers(each)
    elif hasattr(optimizer, "optimizers"):
        yield from _plain_optimizers([each for _, each in optimizer.optimizers])
    elif isinstance(getattr(optimizer, "_optimizer", None), Optimizer):
        yield from _plain_optimizers(optimizer._optimizer)
    elif isinstance(optimizer, Optimizer):
        yield optimizer
    elif optimizer is not None:
        raise CheckpointError(
            f"Expected an optimizer or a list of them, not {type(optimizer).__name__}."
        )


def keyed_parameters(optimizer: Optimizer) -> Mapping[str, Tensor]:
    """Those of a fused TorchRec optimizer, whose state lives in its tables and is loaded in place."""
    return getattr(optimizer, "params", {})


def random_state() -> dict[str, Any]:
    on_gpu = torch.cuda.is_available() and torch.cuda.is_initialized()
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "cpu": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if on_gpu else None,
    }


def restore_random_state(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
