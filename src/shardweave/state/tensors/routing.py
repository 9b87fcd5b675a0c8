"""Decides how a torch function runs on the tensors of a sharded model.

In this order: a question about the object is answered as it is; while the model computes or is
captured, a parameter gives way to its substitute; what can run on shards does (`shardwise`); and
anything else runs on gathered tensors (`unsharding`).
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.errors import CaptureError, UsageError
from shardweave.state.tensors import layout, shardwise, stages, unsharding
from shardweave.state.tensors.layout import Home
from shardweave.state.tensors.operands import (
    Call,
    TorchFunction,
    is_derived,
    name_of,
    owner_of,
    replaced,
    tensors_in,
)

_VIEW_ATTRIBUTES = {"T", "mT", "H", "mH", "real", "imag"}
# These ask about a tensor, or about its place in autograd, and touch no value.
_ABOUT_THE_OBJECT = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "stride", "get_device"),
    *("is_contiguous", "is_floating_point", "is_complex", "is_inference", "is_pinned", "is_shared"),
    *("is_conj", "is_neg", "is_signed", "_is_view", "_use_count", "has_names", "result_type"),
    *("untyped_storage", "storage", "_typed_storage", "storage_offset", "data_ptr", "detach_"),
    *("requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "retain_grad"),
    *("backward", "grad", "_has_compatible_shallow_copy_type", "record_stream", "share_memory_"),
    *("__set__", "__delete__", "__len__", "__hash__", "__repr__", "__dir__"),
}


def route(
    function: TorchFunction,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    derived_type: type[Tensor],
) -> object:
    """The result of `function`. An unsharded one that all ranks share gets `derived_type`."""
    name = getattr(function, "__name__", "")
    is_attribute = name == "__get__" and name_of(function) not in _VIEW_ATTRIBUTES
    if name == "backward" and any(map(is_derived, tensors_in(args))):
        # Outside `without_torch_function`, which would last for all the hooks that backward calls.
        return function(*replaced(args, _as_plain), **kwargs)
    if function is torch.autograd.grad and _torch.is_capturing():
        args = replaced(args, _substitute_or_itself)
    with _torch.without_torch_function():
        if is_attribute or name in _ABOUT_THE_OBJECT or is_being_compiled():
            return function(*args, **kwargs)
        if name == "type" and len(args) == 1 and not kwargs:
            return function(*args)
        if not any(map(layout.home_of, tensors_in([*args, *kwargs.values()]))):
            return function(*args, **kwargs)
        call = Call(function, args, kwargs, derived_type)
        substitutes = {id(t): s for t in call.stored if (s := substitute_for(t)) is not None}
        if not substitutes:
            return _run(call)
    return call.with_tensors(lambda tensor: substitutes.get(id(tensor), tensor))


def _as_plain(tensor: Tensor) -> object:
    return tensor.full_tensor() if is_derived(tensor) else tensor  # type: ignore[attr-defined]


def is_being_compiled() -> bool:
    """A compiler takes our tensors apart as it does any DTensor."""
    return torch.compiler.is_compiling()


def substitute_for(tensor: Tensor) -> Tensor | None:
    """What stands for a parameter while its model computes or is captured, or else None."""
    owner = owner_of(tensor)
    return owner.substitute() if owner else None


def _substitute_or_itself(tensor: Tensor) -> Tensor:
    substitute = substitute_for(tensor)
    return tensor if substitute is None else substitute


def _run(call: Call) -> object:
    if _torch.is_capturing():
        if call.stored:
            raise CaptureError(f"it reads a sharded tensor made from {call.home.name}")
        return call.function(*call.args, **call.kwargs)
    stages.watch(call)
    if call.name in ("to", "type_as") and not call.is_stored(call.args[0]) and call.stored:
        return _converted_like(call)
    if call.is_stored(call.target) and _changes_layout(call.name):
        refuse_new_layout(call.name, call.home)
    if call.name == "_amp_foreach_non_finite_check_and_unscale_":
        shardwise.unscale(call)
        return None
    if call.name == "new" or call.name.startswith("new_"):
        made = call.function(_torch.local_tensor(call.args[0]), *call.args[1:], **call.kwargs)
        return made if call.name in ("new", "new_tensor") else call.derived(made)
    if call.stored and not call.is_tracked:
        is_pinned_read = call.is_pinned and call.target is None and call.name != "detach"
        if not is_pinned_read and (result := shardwise.run(call)) is not NotImplemented:
            return result
    elif shardwise.stays_sharded(call) and not any(owner.is_managed for owner in call.owners):
        return call.function(*call.args, **call.kwargs)
    return unsharding.run(call)


def _converted_like(call: Call) -> object:
    """`x.to(parameter)` reads only a dtype and a device, and so needs no other rank."""
    if call.home.encoding:
        return unsharding.run(call)
    with _torch.with_torch_function():
        return call.with_tensors(
            lambda t: _torch.local_tensor(t).new_empty(0) if call.is_stored(t) else t
        )


@functools.cache
def _changes_layout(name: str) -> bool:
    operator = getattr(torch.ops.aten, name, None)
    overloads = operator.overloads() if operator else ()
    return any(torch.Tag.inplace_view in getattr(operator, each).tags for each in overloads)


def refuse_new_layout(function: str, home: Home) -> NoReturn:
    raise UsageError(
        f"{function}() would change the shape or the memory of a sharded tensor made from "
        f"{home.name}. Use the form that returns a new tensor, and assign that to .data."
    )
