"""The half of the strategy that starts the ranks, and gives Lightning its collectives."""

import operator
import os
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric.utilities.distributed import _sync_ddp_if_available
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor

from shardweave.errors import UsageError
from shardweave.mesh import init, launch
from shardweave.mesh.parallel_mesh import ParallelMesh

T = TypeVar("T")


class ConnectedStrategy(ParallelStrategy):
    """Owns the mesh. Ranks meet through shardweave, so one that is out of step gets an error."""

    _mesh: ParallelMesh  # It exists once a run has started the ranks.

    def __init__(self, mesh_options: Mapping[str, Any]) -> None:
        super().__init__()
        self._mesh_options = mesh_options
        self.num_nodes = 1  # Lightning sets it.

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices is not None
        return self.parallel_devices[self.local_rank]

    @property
    def num_processes(self) -> int:
        return len(self.parallel_devices or ())

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def set_world_ranks(self) -> None:
        assert self.cluster_environment is not None
        rank = self.node_rank * self.num_processes + self.local_rank
        self.cluster_environment.set_global_rank(rank)
        self.cluster_environment.set_world_size(self.num_nodes * self.num_processes)
        rank_zero_only.rank = self.global_rank  # type: ignore[attr-defined]

    def _configure_launcher(self) -> None:
        assert self.cluster_environment is not None
        if self.world_size > 1:  # One rank also runs in a notebook.
            self._launcher = _SubprocessScriptLauncher(
                self.cluster_environment, self.num_processes, self.num_nodes
            )

    def setup_environment(self) -> None:
        is_told = dist.is_initialized() or self.world_size == 1
        if is_told and launch.world_size() != self.world_size:
            raise UsageError(
                f"The Trainer's devices and num_nodes make {self.world_size} ranks, but the job has "
                f"{launch.world_size()}. Make them match, and do not call shardweave.init() before "
                "Lightning has started the ranks."
            )
        super().setup_environment()
        options, cluster = dict(self._mesh_options), self.cluster_environment
        asked = options.pop("device", None)
        if asked is not None and str(asked) not in (self.root_device.type, str(self.root_device)):
            raise UsageError(
                f"device={asked!r}, but Lightning has chosen {self.root_device}. Leave it out, "
                "and pass Trainer(accelerator=..., devices=...)."
            )
        if cluster and self.world_size > 1 and not dist.is_initialized():
            os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
            os.environ.update(RANK=str(self.global_rank), WORLD_SIZE=str(self.world_size))
        self._device_mesh = init(**options, device=self.root_device)
        self._mesh = ParallelMesh.of(self._device_mesh)

    # Lightning's collectives. It calls some of them before the ranks have started.

    @property
    def _is_connected(self) -> bool:
        return self.world_size > 1 and hasattr(self, "_mesh")

    def barrier(self, name: str | None = None) -> None:
        if self._is_connected:
            self._mesh.control.settle("waiting at Lightning's barrier")

    def broadcast(self, obj: T, src: int = 0) -> T:
        carried = [obj]
        if self._is_connected:
            self._mesh.control.settle("broadcasting through Lightning")
            dist.broadcast_object_list(carried, src)
        return carried[0]

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self._is_connected and isinstance(tensor, Tensor):
            return _sync_ddp_if_available(tensor, group, reduce_op)
        return tensor

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if not self._is_connected:
            return decision
        merge = operator.and_ if all else operator.or_
        return bool(self._mesh.control.fold("deciding to save or stop", bool(decision), merge))

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self._is_connected and group in (None, dist.group.WORLD):
            shapes = self._mesh.control.share("calling all_gather", list(tensor.shape))
            if other := next((shape for shape in shapes if shape != shapes[0]), None):
                raise UsageError(
                    f"all_gather got the shapes {shapes[0]} and {other}. No row is repeated to "
                    "even out the ranks, so pad the tensors, or use torchmetrics' CatMetric."
                )
        return super().all_gather(tensor, group, sync_grads)
