"""What a launcher has told this process: its rank, where ranks meet, and which GPU is its own."""

import os
import platform
import warnings
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from shardweave import _torch
from shardweave.errors import ShardweaveWarning, UsageError

_DEFAULT_PORT = "29500"


class Rendezvous(NamedTuple):
    store: _torch.Store
    rank: int


def adopt_slurm() -> None:
    """Under a bare `srun`, give Slurm's numbers the names that torch reads."""
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    if "RANK" in os.environ or tasks == 1:
        return
    if "MASTER_ADDR" not in os.environ:
        warnings.warn(
            f"srun started {tasks} tasks, and each runs alone. To join them, set MASTER_ADDR to "
            "the name of the job's first host.",
            ShardweaveWarning,
            stacklevel=3,
        )
        return
    os.environ["RANK"] = os.environ["SLURM_PROCID"]
    os.environ.setdefault("WORLD_SIZE", str(tasks))
    os.environ.setdefault("MASTER_PORT", _DEFAULT_PORT)


def is_launched() -> bool:
    """Whether torchrun or Slurm has started this process as a rank."""
    adopt_slurm()
    has_local_rank = "LOCAL_RANK" in os.environ or {"RANK", "SLURM_LOCALID"} <= os.environ.keys()
    return has_local_rank and "WORLD_SIZE" in os.environ


def world_size() -> int:
    if dist.is_initialized():
        return dist.get_world_size()
    adopt_slurm()
    return int(os.environ.get("WORLD_SIZE", 1))


def rendezvous(world: int, timeout: timedelta) -> Rendezvous:
    """The store at which ranks meet, and this rank."""
    if dist.is_initialized():
        return Rendezvous(_torch.default_store(), dist.get_rank())
    if world == 1:
        return Rendezvous(dist.HashStore(), 0)
    if missing := [n for n in ("RANK", "MASTER_ADDR", "MASTER_PORT") if n not in os.environ]:
        raise UsageError(
            f"WORLD_SIZE is {world}, but {' and '.join(missing)} must be set too. Start the ranks "
            "with torchrun, or set them."
        )
    for name, limit in (("RANK", world), ("MASTER_PORT", 2**16)):
        if not (os.environ[name].isdecimal() and int(os.environ[name]) < limit):
            raise UsageError(f"{name} is {os.environ[name]!r}. Set it to a number below {limit}.")
    store, rank, _ = next(dist.rendezvous("env://", timeout=timeout))
    # torchrun's store outlives a restart, and still holds the dead ranks' addresses.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return Rendezvous(dist.PrefixStore(attempt, store), rank)


def gpu_index(store: _torch.Store, rank: int) -> int:
    """The GPU of a rank that was not given one.

    It is the only one visible, the launcher's choice, the user's current device, or else this
    rank's position among those of its host.
    """
    store.set(f"shardweave/host/{rank}", platform.node())
    if torch.cuda.device_count() == 1:  # As when Slurm shows each task its own.
        return 0
    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"])
    if torch.cuda.is_initialized() and (chosen := torch.cuda.current_device()):
        return chosen
    hosts = [store.get(f"shardweave/host/{other}").decode() for other in range(rank)]
    return hosts.count(platform.node())
