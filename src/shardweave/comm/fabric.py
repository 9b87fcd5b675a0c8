"""A device mesh as shardweave uses it: three axes, and our own channels along them."""

import platform
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardweave import devices
from shardweave.comm import endpoint
from shardweave.comm.channel import Channel
from shardweave.comm.control import Control
from shardweave.comm.watchdog import watchdog
from shardweave.errors import UsageError
from shardweave.plan.machine import Layout

_ROLES = {
    "pipeline": ("pipeline", "pp"),
    "replicate": ("replicate", "dp_replicate", "ddp"),
    "shard": ("shard", "dp_shard", "fsdp", "dp", "data"),
}
_fabrics: dict[Any, "Fabric"] = {}


def _roles(mesh: DeviceMesh) -> list[str]:
    names = mesh.mesh_dim_names or ()
    roles = [role for name in names for role, known in _ROLES.items() if name in known]
    if len(set(roles)) == mesh.ndim:
        return roles
    if not roles and mesh.ndim <= 2:  # As FSDP2 reads a mesh.
        return ["replicate", "shard"][-mesh.ndim :]
    raise UsageError(
        f"Cannot tell what the mesh dimensions {names or tuple(mesh.shape)} are for. Name them "
        "'pipeline', 'replicate' and 'shard', or pass the sub-mesh that has only those."
    )


class Fabric:
    def __init__(self, mesh: DeviceMesh) -> None:
        roles = _roles(mesh)
        absent = [role for role in _ROLES if role not in roles]
        grid = mesh.mesh.reshape(*mesh.shape, *[1] * len(absent))
        self.grid = grid.permute([(roles + absent).index(role) for role in _ROLES])
        self.layout = Layout(*self.grid.shape)
        if endpoint.is_dry_run() and (self.layout.pipeline > 1 or dist.get_rank()):
            raise UsageError(
                "Under torch's fake process group, only the first rank of a job without a pipeline "
                "can be played. Use rank=0 and pipeline=1."
            )
        self.place = Layout(*(self.grid == dist.get_rank()).nonzero()[0].tolist())
        self.hardware = devices.current(mesh.device_type)
        self.device = self.hardware.place
        # Parameters live on the data axes alone, and on no axis of one rank if they can help it.
        data_roles = [role for role in roles if role != "pipeline"]
        self.data_roles = [r for r in data_roles if getattr(self.layout, r) > 1] or data_roles[-1:]
        self.data_mesh: DeviceMesh | None = mesh if self.data_roles else None
        if self.data_roles and self.data_roles != roles:
            names = mesh.mesh_dim_names or ()
            if names:
                self.data_mesh = mesh[tuple(names[roles.index(role)] for role in self.data_roles)]
            else:
                self.data_roles = roles

        stage, replica, shard = self.place
        self._channels: dict[tuple[str, tuple[int, ...]], Channel] = {}
        self.control = Control(self.grid.flatten().tolist())
        own = [platform.node(), self.hardware.model(), self.hardware.serial_number()]
        self.hosts, self.models, serial_numbers = zip(*self.control.share("starting", own))
        if not endpoint.is_dry_run():
            self._refuse_shared_devices(serial_numbers)
        self.shards = self.channel("data", self.grid[stage, replica, :].tolist())
        self.replicas = self.channel("data", self.grid[stage, :, shard].tolist())
        self.data = self.channel("data", self.grid[stage].flatten().tolist())
        self.everyone = self.channel("data", self.control.ranks)

    def _refuse_shared_devices(self, serial_numbers: Sequence[str | None]) -> None:
        owners: dict[tuple[str, str], int] = {}
        for rank, host, number in zip(self.control.ranks, self.hosts, serial_numbers):
            if number and (owner := owners.setdefault((host, number), rank)) != rank:
                raise UsageError(
                    f"Ranks {owner} and {rank} have the same GPU on {host}, which NCCL refuses. "
                    "Start at most one rank per GPU, and check CUDA_VISIBLE_DEVICES."
                )

    @property
    def ranks_on_host(self) -> int:
        return self.hosts.count(self.hosts[self.control.index])

    @staticmethod
    def of(mesh: DeviceMesh) -> "Fabric":
        if not isinstance(mesh, DeviceMesh):
            raise UsageError(
                f"Expected a DeviceMesh, not {type(mesh).__name__}. Get one from init()."
            )
        hardware = devices.current(mesh.device_type)
        key = hardware, str(mesh.mesh.tolist()), mesh.mesh_dim_names, id(dist.group.WORLD)
        if key not in _fabrics:
            _fabrics[key] = Fabric(mesh)
        return _fabrics[key]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Fabric":
        return self

    def channel(self, purpose: str, ranks: Sequence[int]) -> Channel:
        key = purpose, tuple(ranks)
        if key not in self._channels:
            self._channels[key] = Channel(purpose, ranks, self.hardware)
        return self._channels[key]

    def across(self, purpose: str, pipeline_ranks: Sequence[int]) -> Channel:
        """A channel between the ranks of this pipeline at the given positions."""
        pipeline = self.grid[:, self.place.replicate, self.place.shard].tolist()
        return self.channel(purpose, [pipeline[position] for position in pipeline_ranks])

    def matching(self, when: endpoint.Matching) -> AbstractContextManager[None]:
        return endpoint.matching(list(self._channels.values()), when)

    def match(self) -> None:
        """Return only if all ranks have started the same collectives so far."""
        for channel in self._channels.values():
            channel.match()

    def require_sound(self, occasion: str) -> None:
        """Wait for every rank's device, and raise any fault that has made its values junk."""
        self.match()
        with watchdog.doing(occasion):
            self.hardware.synchronize()
        self.control.settle(occasion)  # A rank with a fault raises instead of joining.
