"""Refuses a sharded model that is handed to DDP, or to a framework which knows nothing of shards.

Each would average the gradients again, and save one rank's part of the weights. None of them is
imported here. The checks sit where a framework first touches a model, and the stack says which it is.
"""

import functools
import inspect
import traceback
from types import FrameType

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from shardweave.errors import UsageError
from shardweave.state.sharding import binding_of

_DEVICE_MAP = "hf_device_map"
_ACCELERATE = "accelerate.accelerator"
_LIGHTNING = ("lightning.pytorch.strategies.", "pytorch_lightning.strategies.")
_INSTEAD = "in its place, and leave the sharding to that."
# By the modules in whose code a framework runs. A framework comes before those that it builds on.
_ADVICE: dict[tuple[str, ...], str] = {
    ("transformers.trainer",): (
        "transformers' own Trainer. Use shardweave.integrations.transformers.Trainer, or "
        f"with_shardweave(cls) of that module for a subclass such as TRL's, {_INSTEAD}"
    ),
    (_ACCELERATE,): (
        f"accelerate's own Accelerator. Use shardweave.integrations.accelerate.Accelerator {_INSTEAD}"
    ),
    _LIGHTNING: (
        "one of Lightning's own strategies. Use "
        f"Trainer(strategy=shardweave.integrations.lightning.Strategy()) {_INSTEAD}"
    ),
    ("lightning.fabric.", "lightning_fabric."): (
        "Fabric. Sharding already averages the gradients, so leave the model out of fabric.setup(), "
        "or use Lightning's Trainer with shardweave.integrations.lightning.Strategy."
    ),
}
_ADVICE_FOR_DDP = (
    "DistributedDataParallel. Sharding already averages the gradients, so use the model as it is. "
    "For DDP's layout, shard it on init(replicate=-1, shard=1)."
)


@functools.cache
def watch_for_ddp() -> None:
    register_module_module_registration_hook(_refuse_ddp)


def overrides(original: type[nn.Module]) -> dict[str, property]:
    """For a sharded subclass. accelerate looks for this attribute on every module it prepares."""
    if hasattr(original, _DEVICE_MAP):
        return {}
    device_map = property(
        _device_map,
        lambda self, value: vars(self).__setitem__(_DEVICE_MAP, value),
        lambda self: vars(self).__delitem__(_DEVICE_MAP),
    )
    return {_DEVICE_MAP: device_map}


def refuse_move_by_lightning(module: nn.Module) -> None:
    """Lightning's strategies move a model to its device, also where they do not wrap it in DDP."""
    if not _spans_ranks(module):
        return
    for frame in _stack():
        if frame.f_code.co_name == "model_to_device" and _module_of(frame).startswith(_LIGHTNING):
            raise _refusal()


def _refuse_ddp(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or name != "module" or child is None:
        return
    for path, module in child.named_modules():
        if binding_of(module):  # DDP cannot take it even on one rank.
            own = {known_as for known_as, _ in module.named_parameters(path, recurse=False)}
            if own - parent.parameters_to_ignore:
                raise _refusal()


def _device_map(module: nn.Module) -> object:
    is_watched = not torch.compiler.is_compiling() and _spans_ranks(module)
    if is_watched and any(map(_prepares_for_training, _stack())):
        raise _refusal()
    if _DEVICE_MAP not in vars(module):
        raise AttributeError(_DEVICE_MAP)  # Python goes on to the module's `__getattr__`.
    return vars(module)[_DEVICE_MAP]


def _prepares_for_training(frame: FrameType) -> bool:
    if _module_of(frame) != _ACCELERATE:
        return False
    if frame.f_code.co_name == "prepare_model":
        return not frame.f_locals["evaluation_mode"]
    if frame.f_code.co_name == "prepare":  # These backends do not go through `prepare_model`.
        return frame.f_locals["self"].distributed_type in ("FSDP", "DEEPSPEED", "MEGATRON_LM")
    return False


def _spans_ranks(module: nn.Module) -> bool:
    bound = binding_of(module)
    return bound is not None and len(bound.sharding.mesh.control.ranks) > 1


def _stack() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _refusal() -> UsageError:
    callers = list(map(_module_of, _stack()))
    found = (text for homes, text in _ADVICE.items() if any(c.startswith(homes) for c in callers))
    return UsageError(f"A sharded model cannot be handed to {next(found, _ADVICE_FOR_DDP)}")
