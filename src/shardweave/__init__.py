"""Train an unmodified PyTorch model across many devices."""

import importlib
from typing import TYPE_CHECKING

from shardweave.errors import ShardweaveError, ShardweaveWarning

if TYPE_CHECKING:
    from shardweave import schedules, wrap
    from shardweave.api import parallelize, shard
    from shardweave.capture.loss import Result
    from shardweave.checkpoint.loading import load
    from shardweave.checkpoint.saving import save
    from shardweave.eager.dropin import no_sync, unsharded
    from shardweave.eager.leaves import is_leaf
    from shardweave.mesh import data_rank, init
    from shardweave.runtime.step import Step
    from shardweave.state.clipping import clip_grad_norm_
    from shardweave.state.state_dicts import full_state_dict
    from shardweave.wrap.precision import Precision

__all__ = [
    "Precision",
    "Result",
    "ShardweaveError",
    "ShardweaveWarning",
    "Step",
    "clip_grad_norm_",
    "data_rank",
    "full_state_dict",
    "init",
    "is_leaf",
    "load",
    "no_sync",
    "parallelize",
    "save",
    "schedules",
    "shard",
    "unsharded",
    "wrap",
]

# Names are imported on first use, so that the command's help and the planner start without torch.
_NAMES_BY_MODULE = {
    "api": ("parallelize", "shard"),
    "capture.loss": ("Result",),
    "checkpoint.loading": ("load",),
    "checkpoint.saving": ("save",),
    "mesh": ("data_rank", "init"),
    "runtime.step": ("Step",),
    "eager.dropin": ("no_sync", "unsharded"),
    "eager.leaves": ("is_leaf",),
    "state.clipping": ("clip_grad_norm_",),
    "state.state_dicts": ("full_state_dict",),
    "wrap.precision": ("Precision",),
}


def _load(name: str) -> object:
    if name in ("schedules", "wrap"):
        return importlib.import_module(f"{__name__}.{name}")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:
    __getattr__ = _load


def __dir__() -> list[str]:
    return __all__
