"""Ranks and GPUs under torchrun, Slurm and `mp.spawn`, and the doctor's verdicts on them."""

import contextlib
import io
import os
import platform
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import rank, run_fresh

import shardweave as sw
from shardweave.cli import doctor
from shardweave.cli.doctor import checks, interfaces, training
from shardweave.cli.doctor.findings import Status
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


def examine(folder, fault=None):
    """Under a bare srun."""
    own = rank()
    os.environ.update(SLURM_PROCID=os.environ.pop("RANK"), CXX="none")
    os.environ["SLURM_STEP_NUM_TASKS"] = os.environ.pop("WORLD_SIZE")
    if fault == "interface" and own:
        os.environ["GLOO_SOCKET_IFNAME"] = "nonesuch0"
    if fault == "size" and own:
        os.environ["WORLD_SIZE"] = "3"
    if fault == "port":
        os.environ["MASTER_PORT"] = "abc"
    if fault == "alone":
        del os.environ["MASTER_ADDR"]
    if fault == "absent" and own:
        return None
    if fault == "several":
        folder = folder / str(own)
        folder.mkdir()
        state = training.full_state_dict
        training.full_state_dict = lambda model: {k: v * 1.01 for k, v in state(model).items()}
    os.chdir(folder)
    least, timeout = 1e15 if fault == "several" else 0, 2 if fault in ("absent", "size") else 60
    with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(said):
        return doctor.examine(Path("runs"), "cpu", timeout, least), said.getvalue()


def test_the_doctor_passes_a_sound_job(tmp_path):
    (_, (status, report)), *others = run_fresh(3, examine, folder=tmp_path)
    assert status == 0 and others == [(True, (0, ""))] * 2, report
    assert "3 ranks on 1 host" in report and report.count("ok       links") == 3
    assert "no compiler: 0, 1, 2" in report and "install g++" in report


@pytest.mark.parametrize(
    ("fault", "texts"),
    [
        (
            "interface",
            ["Rank 1 on", "no interface nonesuch0", "Set GLOO_SOCKET_IFNAME there to lo"],
        ),
        ("absent", ["FAILED   launch", "the same MASTER_ADDR"]),
        ("size", ["WORLD_SIZE is 2 here, but 3 on rank 1"]),
        ("port", ["MASTER_PORT is 'abc'"]),
        ("alone", ["each runs alone"]),
        ("several", ["below --min-bandwidth", "does not see what ranks 1 wrote", "by 1.0e-02"]),
    ],
)
def test_the_doctor_names_each_fault_and_its_remedy(fault, texts, tmp_path):
    (_, (status, report)), (_, other) = run_fresh(2, examine, folder=tmp_path, fault=fault)
    assert status == 1 and (fault == "absent" or other[0] == 1)
    assert all(text in report for text in texts), report
    assert report.count("Remedy") >= report.count("FAILED") > 0


def test_a_host_that_would_listen_on_loopback_is_told_which_interface_to_name():
    def place(host, gloo=""):
        addresses = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "ib0": f"10.0.0.{host}"}
        return interfaces.Place(f"node{host}", addresses, "127.0.1.1", addresses["ib0"], gloo, "")

    named, unnamed = interfaces.check([place(1, "ib0"), place(1, "ib0"), place(2)])
    assert (named.status, unnamed.status) == (Status.OK, Status.FAILED)
    assert "Rank 2 on node2" in unnamed.text and unnamed.remedy.endswith("there to ib0.")


def test_links_are_timed_within_hosts_and_from_every_rank_to_another_host():
    assert sorted(checks._pairs("aabb")) == [(0, 1), (0, 2), (1, 3), (2, 3)]
