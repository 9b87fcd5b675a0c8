"""Shards the dense part of a TorchRec model, while TorchRec shards the tables."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from shardweave.eager.dropin import shard_in_place
from shardweave.errors import UsageError
from shardweave.wrap.precision import Precision

try:
    from torchrec.distributed import model_parallel
    from torchrec.distributed.types import ShardedModule
except ModuleNotFoundError as error:
    raise UsageError(
        f"This needs {error.name}. Install TorchRec with: pip install torchrec fbgemm-gpu "
        "(fbgemm-gpu-cpu without a GPU)"
    ) from error


class DataParallelWrapper(model_parallel.DataParallelWrapper):  # type: ignore[misc]
    """Pass it as `DistributedModelParallel(data_parallel_wrapper=...)`. Options are `shard`'s."""

    def __init__(
        self,
        mesh: DeviceMesh,
        *,
        wrap: Any = "auto",
        precision: Precision | None = None,
        reshard_after_forward: bool = True,
    ) -> None:
        self._arguments = mesh, wrap, precision, reshard_after_forward

    def wrap(self, dmp: Any, env: Any, device: torch.device) -> None:
        model = dmp.module
        tables = frozenset(
            name for name, module in model.named_modules() if isinstance(module, ShardedModule)
        )
        shard_in_place(model, *self._arguments, leave=tables)
