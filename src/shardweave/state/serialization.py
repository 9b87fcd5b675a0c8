"""The methods with which a sharded module loads and saves, in place of its class's own."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from shardweave import _torch
from shardweave.errors import UsageError
from shardweave.state import state_dicts
from shardweave.state.adoption import current_shardings
from shardweave.state.sharding import Bound, binding_of
from shardweave.state.tensors import kinds, layout
from shardweave.state.tensors.quantized import is_composite

Method = Callable[..., object]


def overrides(original: type[nn.Module]) -> dict[str, Method]:
    """The methods, by name, for a sharded subclass of `original`."""

    def _load_from_state_dict(
        self: nn.Module,
        state: dict[str, Tensor],
        prefix: str,
        metadata: dict[str, object],
        *rest: object,
    ) -> None:
        if bound := binding_of(self):
            _fit_to_storage(state, prefix, bound)
        # Assigning would replace the parameters that optimizers and the plan hold.
        metadata = metadata | {"assign_to_params_buffers": False}
        _torch.load_own_state(original, self, state, prefix, metadata, *rest)

    def __reduce_ex__(self: nn.Module, protocol: int) -> object:
        if not any(map(_torch.is_called_from, (copy.deepcopy, copy.copy))):
            raise UsageError(
                f"A sharded {original.__name__} cannot be pickled. Save its state_dict(), or call "
                "shardweave.save()."
            )
        return original.__reduce_ex__(self, protocol)

    methods: dict[str, Method] = {
        "_load_from_state_dict": _load_from_state_dict,
        "__reduce_ex__": __reduce_ex__,
    }
    save = getattr(original, "save_pretrained", None)
    if save and _takes_state_dict(save):
        methods["save_pretrained"] = _gathering_first(save)
    return methods


def _fit_to_storage(state: dict[str, Tensor], prefix: str, bound: Bound) -> None:
    """Drop the parameters of other pipeline stages, and turn quantised ones into their bytes."""
    for attribute, (unit, position) in bound.places.items():
        parameter, key = unit.parameters[position], prefix + attribute
        if not bound.sharding.holds(parameter):
            state.pop(key, None)
        elif parameter.encoding and key in state and is_composite(state[key]):
            state[key] = kinds.packed(state[key], getattr(parameter.tensor, layout.HOME))


def _takes_state_dict(save: Method) -> bool:
    """transformers names that argument, and PEFT reads it from its keywords."""
    return "state_dict" in inspect.signature(save).parameters or save.__module__.startswith("peft.")


def _gathering_first(save: Method) -> Method:
    @functools.wraps(save)
    def save_pretrained(self: nn.Module, *args: object, **kwargs: Any) -> object:
        call = inspect.signature(save).bind(self, *args, **kwargs)
        given = call.arguments.get("state_dict") or kwargs.get("state_dict")
        if given is not None and not any(map(layout.home_of, given.values())):
            return save(self, *args, **kwargs)
        return _save_unsharded(self, save, call, given)

    return save_pretrained


def _save_unsharded(
    model: nn.Module, save: Method, call: inspect.BoundArguments, given: Mapping[str, object] | None
) -> object:
    """All ranks gather. Those with `is_main_process`, by default the first alone, write."""
    shardings = current_shardings(model)
    control = shardings[0].mesh.control
    writes = call.arguments.get("is_main_process", control.index == 0)
    _, *others_write = control.share("saving the model", writes)
    state = state_dicts.collected(model, rank0_only=not any(others_write))
    saved = state
    if given is not None and state:
        saved = {
            key: state[key] if layout.home_of(value) else value for key, value in given.items()
        }
    # All by keyword and without `self`, so that `state_dict` can be replaced however it was passed.
    names = list(call.signature.parameters)
    arguments = dict(zip(names, call.args)) | call.kwargs | {"state_dict": saved}
    del arguments[names[0]]
    result = None
    with control.together("saving the model"):
        if writes:
            with state_dicts.holding(model, state):
                result = save(model, **arguments)
    return result
