"""Ranks and GPUs under torchrun, Slurm and `mp.spawn`."""

import os
import platform

import pytest
import torch
import torch.distributed as dist

import shardweave as sw
from shardweave.mesh import launch


@pytest.mark.parametrize(
    ("visible", "local_rank", "chosen", "expected"),
    [(4, "3", 0, 3), (1, "3", 0, 0), (4, None, 0, 2), (4, None, 1, 1)],
    ids=["torchrun", "one visible each", "by its place on the host", "by the user's set_device"],
)
def test_each_rank_finds_its_own_gpu(visible, local_rank, chosen, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(chosen))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: chosen)
    monkeypatch.setattr(os, "environ", {"LOCAL_RANK": local_rank} if local_rank else {})
    store = dist.HashStore()
    for earlier, host in enumerate(["a", "b", "a", "b", "a", "b"]):
        monkeypatch.setattr(platform, "node", lambda host=host: host)
        index = launch.gpu_index(store, earlier)
    assert index == expected


def test_srun_without_a_meeting_place_warns(monkeypatch):
    monkeypatch.setattr(os, "environ", {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "1"})
    with pytest.warns(sw.ShardweaveWarning, match="each runs alone.*MASTER_ADDR"):
        assert launch.world_size() == 1
