"""The doctor's verdicts on sound jobs and on faulty ones."""

import contextlib
import io
import os
from pathlib import Path

import pytest
from ranks import rank, run_fresh

from shardweave.cli import doctor
from shardweave.cli.doctor import checks, interfaces, training
from shardweave.cli.doctor.findings import Status


def examine(folder, fault=None):
    """Under a bare srun."""
    own = rank()
    os.environ.update(SLURM_PROCID=os.environ.pop("RANK"), CXX="none")
    os.environ["SLURM_STEP_NUM_TASKS"] = os.environ.pop("WORLD_SIZE")
    if fault is None:
        checks._LAGGING = 0  # Or the verdict would depend on what else the machine is doing.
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
    def network(host, gloo=""):
        addresses = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "ib0": f"10.0.0.{host}"}
        return interfaces.Network(f"node{host}", addresses, "127.0.1.1", addresses["ib0"], gloo, "")

    named, unnamed = interfaces.check([network(1, "ib0"), network(1, "ib0"), network(2)])
    assert (named.status, unnamed.status) == (Status.OK, Status.FAILED)
    assert "Rank 2 on node2" in unnamed.text and unnamed.remedy.endswith("there to ib0.")


def test_links_are_timed_within_hosts_and_from_every_rank_to_another_host():
    assert sorted(checks._pairs("aabb")) == [(0, 1), (0, 2), (1, 3), (2, 3)]


def test_a_link_far_below_the_median_gets_a_warning():
    reports = [
        checks._LinkReport(0, at, speed, 1e-5) for at, speed in enumerate([9e9, 1e9, 8e9], 1)
    ]
    found = checks._judge_links(reports, "within a host", 0, "")
    assert [each.status for each in found] == [Status.OK, Status.WARNING, Status.OK]
