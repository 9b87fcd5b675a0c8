"""Shards the dense part of a TorchRec model, while TorchRec shards the tables."""

import torch
from torch.distributed.device_mesh import DeviceMesh

from shardweave.eager.dropin import shard_in_place
from shardweave.errors import UsageError
from shardweave.wrap.precision import Precision

try:
    from torchrec.distributed import model_parallel
    from torchrec.distributed.types import ShardedModule, ShardingEnv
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
        wrap: object = "auto",
        precision: Precision | None = None,
        reshard_after_forward: bool = True,
    ) -> None:
        self._mesh, self._policy, self._precision = mesh, wrap, precision
        self._reshard_after_forward = reshard_after_forward

    def wrap(
        self, dmp: model_parallel.DistributedModelParallel, env: ShardingEnv, device: torch.device
    ) -> None:
        """TorchRec calls this once it has sharded the tables, which are left as they are."""
        model = dmp.module
        tables = frozenset(
            name for name, module in model.named_modules() if isinstance(module, ShardedModule)
        )
        shard_in_place(
            model,
            self._mesh,
            self._policy,
            self._precision,
            self._reshard_after_forward,
            leave=tables,
        )
