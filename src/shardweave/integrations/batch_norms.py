"""BatchNorm in a framework, where each data rank sees only its own rows."""

import warnings

from torch import nn

from shardweave.errors import ShardweaveWarning, listing
from shardweave.mesh.parallel_mesh import ParallelMesh

_KINDS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def names_in(model: nn.Module) -> list[str]:
    """Of those that take statistics from one rank's rows."""
    return [name for name, m in model.named_modules() if isinstance(m, _KINDS) and m.training]


def warn_of(model: nn.Module, remedy: str) -> None:
    if names := names_in(model):
        warnings.warn(
            f"BatchNorm ({listing(names)}) normalises each rank's rows by themselves, unlike one "
            f"process. On GPUs, {remedy}.",
            ShardweaveWarning,
            stacklevel=1,
        )


def take_first_ranks_statistics(model: nn.Module, mesh: ParallelMesh) -> None:
    """Those are the ones that get saved, so an evaluation should score them."""
    if mesh.data.size > 1:
        for module in model.modules():
            for buffer in module.buffers(recurse=False) if isinstance(module, _KINDS) else ():
                mesh.data.broadcast(buffer, 0, "BatchNorm's statistics").wait()
