"""The doctor's checks of the launch, the devices, the links and the shared folder."""

import contextlib
import os
import secrets
import shutil
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from shardweave.cli.doctor.findings import Finding, Status
from shardweave.comm.control import union
from shardweave.errors import listing
from shardweave.mesh.calibration import measure_device, measure_link
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.report.units import duration, size

_OCCASION = "checking the hosts"
# A device or link with less than this share of the median speed holds all the others up.
_LAGGING = 0.5
_MOST_LINKS_SHOWN = 16


class _DeviceReport(NamedTuple):
    torch_version: str
    flops: float
    free_bytes: int
    has_compiler: bool
    has_unchecked_gpu: bool


class _LinkReport(NamedTuple):
    first: int
    second: int
    bandwidth: float
    latency: float


def launch(hosts: Sequence[str]) -> Finding:
    """`hosts` has each rank's host."""
    if len(hosts) > 1:
        count = len(set(hosts))
        noun = "host" if count == 1 else "hosts"
        return Finding("launch", Status.OK, f"{len(hosts)} ranks on {count} {noun}.")
    remedy = "To check several, start this under torchrun, or under srun with MASTER_ADDR set."
    return Finding("launch", Status.WARNING, "This is one rank, so no link is checked.", remedy)


def devices(mesh: ParallelMesh) -> Iterator[Finding]:
    """Measure every rank's device, and name the ranks that differ from the rest."""
    hardware = mesh.hardware
    own = _DeviceReport(
        torch_version=str(torch.__version__),
        flops=measure_device(hardware).flops,
        free_bytes=hardware.free_bytes(mesh.ranks_on_host),
        has_compiler=hardware.has_compiler(),
        has_unchecked_gpu=not hardware.is_asynchronous and torch.cuda.is_available(),
    )
    reports = [_DeviceReport(*each) for each in mesh.control.share(_OCCASION, own)]
    flops = [report.flops for report in reports]
    free = [report.free_bytes for report in reports]
    yield Finding(
        "devices",
        Status.OK,
        f"{listing(dict.fromkeys(mesh.models))}: each rank has at least "
        f"{min(flops) / 1e12:.3g} TFLOP/s and {size(min(free))} free.",
    )
    versions = [report.torch_version for report in reports]
    if len(set(versions)) > 1:
        distinct = dict.fromkeys(reversed(versions))
        text = listing(f"rank {versions.index(name)} has torch {name}" for name in distinct)
        yield Finding("devices", Status.FAILED, f"{text}.", "Install one version on every host.")
    yield from _device_warning(
        _are_lagging(flops),
        "much less speed than the rest",
        "Stop other work on those devices, and check their temperature and power limit.",
    )
    yield from _device_warning(
        _are_lagging(free),
        "much less free memory than the rest",
        "Stop the other processes on those devices. A plan must fit the fullest.",
    )
    yield from _device_warning(
        [not report.has_compiler for report in reports],
        "no compiler",
        f"They lack a {hardware.compiler}. Install it, or train uncompiled.",
    )
    yield from _device_warning(
        [report.has_unchecked_gpu for report in reports],
        "a GPU that was not checked",
        "Leave out --device cpu.",
    )


def _are_lagging(figures: Sequence[float]) -> list[bool]:
    least = _LAGGING * statistics.median(figures)
    return [figure < least for figure in figures]


def _device_warning(affected: Sequence[bool], complaint: str, remedy: str) -> Iterator[Finding]:
    """One warning if any rank is `affected`."""
    if ranks := [str(rank) for rank, is_affected in enumerate(affected) if is_affected]:
        text = f"Ranks with {complaint}: {listing(ranks)}."
        yield Finding("devices", Status.WARNING, text, remedy)


def _pairs(hosts: Sequence[str]) -> list[tuple[int, int]]:
    """The pairs of ranks to time, so that every network card is used.

    They form a ring within each host, and a ring across the hosts for each local rank.
    """
    within: dict[str, list[int]] = defaultdict(list)
    across: dict[int, list[int]] = defaultdict(list)
    for rank, host in enumerate(hosts):
        local_rank = len(within[host])
        across[local_rank].append(rank)
        within[host].append(rank)
    # Every other pair of a ring takes the same turn: they share no rank, so they run side by side.
    turns: dict[tuple[int, int], tuple[bool, int]] = {}
    for is_across, rings in ((False, within.values()), (True, across.values())):
        for ring in rings:
            for at, (first, second) in enumerate(zip(ring, [*ring[1:], ring[0]])):
                if first != second:
                    turns.setdefault((min(first, second), max(first, second)), (is_across, at % 2))
    return sorted(turns, key=turns.__getitem__)


def links(mesh: ParallelMesh, hosts: Sequence[str], least_bandwidth: float) -> Iterator[Finding]:
    """Time links within hosts and between them, and compare each with others of its kind."""
    own = []
    for first, second in _pairs(hosts):
        if mesh.control.index in (first, second):
            link = measure_link(mesh.communicator("data", (first, second)), mesh.ranks_on_host)
            if mesh.control.index == first:
                own.append([first, second, link.bandwidth, link.latency])
    reports = sorted(_LinkReport(*row) for row in mesh.control.fold(_OCCASION, own, union))
    yield from _judge_links(
        [report for report in reports if hosts[report.first] == hosts[report.second]],
        "within a host",
        least_bandwidth,
        "Check for other work on that host, and on GPUs see `nvidia-smi topo -m`.",
    )
    yield from _judge_links(
        [report for report in reports if hosts[report.first] != hosts[report.second]],
        "between hosts",
        least_bandwidth,
        "Check that the fastest interface is the one in use, then its cable and its switch port.",
    )


def _judge_links(
    reports: Sequence[_LinkReport], where: str, least_bandwidth: float, remedy: str
) -> Iterator[Finding]:
    if not reports:
        return
    median = statistics.median(report.bandwidth for report in reports)
    for first, second, bandwidth, latency in reports:
        text = (
            f"Ranks {first} and {second}, {where}: a latency of {duration(latency)}, and "
            f"{bandwidth / 1e9:.3g} GB/s each way"
        )
        if bandwidth < least_bandwidth:
            yield Finding("links", Status.FAILED, f"{text}, below --min-bandwidth.", remedy)
        elif bandwidth < _LAGGING * median:
            yield Finding("links", Status.WARNING, f"{text}, far below the median.", remedy)
        elif len(reports) <= _MOST_LINKS_SHOWN:
            yield Finding("links", Status.OK, f"{text}.")
    if len(reports) > _MOST_LINKS_SHOWN:
        text = f"{len(reports)} links {where}, with a median of {median / 1e9:.3g} GB/s each way."
        yield Finding("links", Status.OK, text)


def folder(mesh: ParallelMesh, asked: Path) -> Iterator[Finding]:
    """What a checkpoint needs: that every rank can write a file, and that rank 0 sees them all."""
    control = mesh.control
    stem = control.share(_OCCASION, f".shardweave-doctor-{secrets.token_hex(4)}")[0]
    # A run makes its own folder, so one that is not there yet is judged by the nearest that is.
    upwards = asked.absolute(), *asked.absolute().parents
    path = next(each for each in upwards if os.path.exists(each))
    files = [path / f"{stem}-{rank}" for rank in control.ranks]
    try:
        own_complaint = None
        try:
            files[control.index].write_bytes(bytes(2**20))
        except OSError as error:
            own_complaint = f"Rank {control.index} cannot write to {path}: {error.strerror}."
        if complaints := [each for each in control.share(_OCCASION, own_complaint) if each]:
            remedy = "Choose a folder that all can write to."
            yield Finding("folder", Status.FAILED, complaints[0], remedy)
            return
        missing = []
        if control.index == 0:
            missing = [str(rank) for rank, file in enumerate(files) if not file.exists()]
        if unseen := control.share(_OCCASION, missing)[0]:
            text = f"Rank 0 does not see what ranks {listing(unseen)} wrote to {path}."
            remedy = "Choose a folder on a file system that all hosts mount, under the same path."
            yield Finding("folder", Status.FAILED, text, remedy)
        else:
            text = f"All ranks share {path}, which has {size(shutil.disk_usage(path).free)} free."
            if not os.path.exists(asked):
                text += f" {asked} does not exist yet."
            yield Finding("folder", Status.OK, text)
    finally:
        with contextlib.suppress(OSError):
            files[control.index].unlink()
