"""Lightning's own checkpoint files, with unsharded tensors, to and from a sharded model."""

import copy
import os
import zipfile
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardweave import _torch
from shardweave.state.tensors import layout
from shardweave.state.tensors.kinds import Sharded


def state_with_ties(module: nn.Module) -> dict[str, Any]:
    """The state dict, with one object for all names of a tied weight, so that it is saved once."""
    state, first_names = module.state_dict(), dict[int, str]()
    for name, value in module.state_dict(keep_vars=True).items():
        if isinstance(value, nn.Parameter):
            state[name] = state[first_names.setdefault(id(value), name)]
    return state


def unsharded(checkpoint: dict[str, Any], keep: bool) -> dict[str, Any]:
    """Gather each sharded tensor in turn. Only a rank that is to `keep` them holds more than one.

    This comes after the user's hooks, which thus see the same on every rank, and may add tensors.
    """
    copies: dict[int, Tensor | None] = {}

    def visit(value: Any) -> Any:
        if home := layout.home_of(value):
            if id(value) not in copies:
                whole = layout.gathered_if_stored(value.detach())
                whole = whole.to("cpu", copy=True) if keep else whole
                if keep and home.encoding:
                    whole = home.encoding.unpack(whole)
                copies[id(value)] = whole if keep else None
            return copies[id(value)]
        if isinstance(value, dict):
            entries = {key: visit(each) for key, each in value.items()}
            value = copy.copy(value)  # It keeps its class, and a state dict its versions.
            value.update(entries)
        elif type(value) in (list, tuple):
            value = type(value)(map(visit, value))
        return value

    result: dict[str, Any] = visit(checkpoint)
    return result


def can_be_mapped(path: Any) -> bool:
    return os.path.isfile(path) and zipfile.is_zipfile(path)


def mapped(path: Any, weights_only: bool | None, module: nn.Module) -> dict[str, Any]:
    """A checkpoint whose large tensors stay in the file, so that a rank reads only its parts."""
    checkpoint: dict[str, Any] = torch.load(path, "cpu", weights_only=weights_only, mmap=True)
    # Whatever may be kept as it is must not depend on a file that a later save overwrites.
    for key in checkpoint.keys() - {"state_dict", "optimizer_states"}:
        checkpoint[key] = copy.deepcopy(checkpoint[key])
    state = checkpoint.get("state_dict", {})
    for key in state.keys() - dict(module.named_parameters(remove_duplicate=False)).keys():
        state[key] = copy.deepcopy(state[key])
    return checkpoint


def load_optimizer(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    """The state is cut first, as the optimizer would move all of it to the device."""
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
    parameters = dict(zip(numbers, tensors))
    state = {
        number: {key: _own_part(value, parameters.get(number)) for key, value in entries.items()}
        for number, entries in saved["state"].items()
    }
    rest = copy.deepcopy({key: value for key, value in saved.items() if key != "state"})
    optimizer.load_state_dict({**rest, "state": state})


def _own_part(value: object, parameter: Tensor | None) -> object:
    home = layout.home_of(parameter)
    if not (home and isinstance(parameter, Sharded) and isinstance(value, Tensor)):
        return copy.deepcopy(value)
    if not value.dim() or value.shape != parameter.shape:
        return value.clone()
    with _torch.without_torch_function():
        part = layout.own_part(value, parameter, home).to(home.mesh.device, copy=True)
        return layout.stored_like(part.contiguous(), parameter)
