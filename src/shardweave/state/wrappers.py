"""The names that a model's modules and tensors had before PEFT or torch wrapped them."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from shardweave import _torch

# The attributes under which wrappers keep what they wrap.
TORCH_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
_PEFT_WRAPPED = ("base_model", "model", "base_layer", "original_module", "token_adapter")


class Located(NamedTuple):
    """A module under one of its names."""

    module: nn.Module
    path: str
    base_path: str | None  # Without the wrappers. None for a module that PEFT has added.
    is_active: bool  # False for the versions of one of PEFT's `modules_to_save` that do not run.

    @property
    def is_base(self) -> bool:
        """Whether the module, or the one that it is a copy of, was there before PEFT."""
        return self.base_path is not None and not is_peft(self.module)

    def tensor_attributes(self) -> list[str]:
        """Those of other pipeline stages too, whose slots hold None."""
        return [*_torch.parameter_slots(self.module), *_torch.buffer_slots(self.module)]


def joined(*parts: str | None) -> str:
    return ".".join(part for part in parts if part)


def is_peft(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def walk(model: nn.Module) -> Iterator[Located]:
    """Every module under each of its names, parents first."""
    return _walk(Located(model, "", "", is_active=True))


def _walk(parent: Located) -> Iterator[Located]:
    yield parent
    for child in _children(parent):
        yield from _walk(child)


def _children(parent: Located) -> Iterator[Located]:
    module, path, base_path, is_active = parent
    children = {name: c for name, c in _torch.module_slots(module).items() if c is not None}
    is_wrapper = is_peft(module)
    copies = children.pop("modules_to_save", {}) if is_wrapper else {}
    running = [name for name in copies if name in getattr(module, "active_adapters", ())]
    for name, child in children.items():
        if base_path is None or name in (_PEFT_WRAPPED if is_wrapper else TORCH_WRAPPED):
            own_base_path = base_path
        else:
            own_base_path = None if is_wrapper else joined(base_path, name)
        yield Located(child, joined(path, name), own_base_path, is_active and not running)
    for name in copies:
        own_path = joined(path, "modules_to_save", name)
        yield Located(copies[name], own_path, base_path, is_active and name in running)


def base_names(model: nn.Module) -> dict[str, str]:
    """By each name of a tensor, the one in a base model's files. What PEFT has added is left out."""
    return {
        joined(each.path, attribute): joined(each.base_path, attribute)
        for each in walk(model)
        if each.is_base
        for attribute in each.tensor_attributes()
    }
