"""The doctor's checks of the launch, the devices, the links and the shared folder."""

import contextlib
import os
import secrets
import shutil
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from shardweave.cli.doctor.findings import Finding, Status
from shardweave.cli.doctor.interfaces import Place
from shardweave.comm.control import union
from shardweave.errors import listing
from shardweave.mesh.calibration import measure_device, measure_link
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.report.units import duration, size

_OCCASION = "checking the hosts"
# A device or link with less than this share of its like's speed holds all the others up.
_LAGGING = 0.5
_MOST_LINKS_SHOWN = 16


def launch(places: Sequence[Place]) -> Finding:
    hosts = len({place.host for place in places})
    if len(places) > 1:
        return Finding(
            "launch", Status.OK, f"{len(places)} ranks on {hosts} host{'s' * (hosts > 1)}."
        )
    remedy = "To check several, start this under torchrun, or under srun with MASTER_ADDR set."
    return Finding("launch", Status.WARNING, "This is one rank, so no link is checked.", remedy)


def devices(mesh: ParallelMesh) -> Iterator[Finding]:
    hardware, control = mesh.hardware, mesh.control
    own = {
        "torch": str(torch.__version__),
        "flops": measure_device(hardware).flops,
        "free": hardware.free_bytes(mesh.ranks_on_host),
        "compiles": hardware.has_compiler(),
        "idle GPU": not hardware.is_asynchronous and torch.cuda.is_available(),
    }
    ranks = control.share(_OCCASION, own)
    flops, free = ([rank[key] for rank in ranks] for key in ("flops", "free"))
    yield Finding(
        "devices",
        Status.OK,
        f"{listing(dict.fromkeys(mesh.models))}: each rank has at least "
        f"{min(flops) / 1e12:.3g} TFLOP/s and {size(min(free))} free.",
    )
    versions = {rank["torch"]: index for index, rank in reversed([*enumerate(ranks)])}
    if len(versions) > 1:
        text = listing(f"rank {index} has torch {name}" for name, index in versions.items())
        yield Finding("devices", Status.FAILED, f"{text}.", "Install one version on every host.")
    warnings = {
        "much less speed than the rest": (
            [each < _LAGGING * statistics.median(flops) for each in flops],
            "Stop other work on those devices, and check their temperature and power limit.",
        ),
        "much less free memory than the rest": (
            [each < _LAGGING * statistics.median(free) for each in free],
            "Stop the other processes on those devices. A plan must fit the fullest.",
        ),
        "no compiler": (
            [not rank["compiles"] for rank in ranks],
            f"They lack a {hardware.compiler}. Install it, or train uncompiled.",
        ),
        "a GPU that was not checked": (
            [rank["idle GPU"] for rank in ranks],
            "Leave out --device cpu.",
        ),
    }
    for complaint, (affected, remedy) in warnings.items():
        if names := [str(index) for index, is_so in enumerate(affected) if is_so]:
            yield Finding(
                "devices", Status.WARNING, f"Ranks with {complaint}: {listing(names)}.", remedy
            )


def _pairs(hosts: Sequence[str]) -> list[tuple[int, int]]:
    """A ring within each host, and one across hosts for each place on them: every card is used."""
    within: dict[str, list[int]] = defaultdict(list)
    across: dict[int, list[int]] = defaultdict(list)
    for rank, host in enumerate(hosts):
        across[len(within[host])].append(rank)
        within[host].append(rank)
    turns: dict[tuple[int, int], tuple[bool, int]] = {}
    for is_across, rings in ((False, within.values()), (True, across.values())):
        for ring in rings:
            for at, (first, second) in enumerate(zip(ring, [*ring[1:], ring[0]])):
                if first != second:
                    turns.setdefault((min(first, second), max(first, second)), (is_across, at % 2))
    return sorted(turns, key=turns.__getitem__)  # Pairs that share no rank run side by side.


def links(mesh: ParallelMesh, hosts: Sequence[str], least_bandwidth: float) -> Iterator[Finding]:
    own = []
    for pair in _pairs(hosts):
        if mesh.control.index in pair:
            link = measure_link(mesh.communicator("data", pair), mesh.ranks_on_host)
            if mesh.control.index == pair[0]:
                own.append([*pair, link.bandwidth, link.latency])
    measured = sorted(mesh.control.fold(_OCCASION, own, union))
    for is_across, where in ((False, "within a host"), (True, "between hosts")):
        like = [row for row in measured if (hosts[row[0]] != hosts[row[1]]) == is_across]
        if not like:
            continue
        usual = statistics.median(bandwidth for _, _, bandwidth, _ in like)
        remedy = (
            "Check that the fastest interface is the one in use, then its cable and its switch port."
            if is_across
            else "Check for other work on that host, and on GPUs see `nvidia-smi topo -m`."
        )
        for first, second, bandwidth, latency in like:
            text = (
                f"Ranks {first} and {second}, {where}: a latency of {duration(latency)}, and "
                f"{bandwidth / 1e9:.3g} GB/s each way"
            )
            if bandwidth < least_bandwidth:
                yield Finding("links", Status.FAILED, f"{text}, below --min-bandwidth.", remedy)
            elif bandwidth < _LAGGING * usual:
                yield Finding("links", Status.WARNING, f"{text}, far below its like.", remedy)
            elif len(like) <= _MOST_LINKS_SHOWN:
                yield Finding("links", Status.OK, f"{text}.")
        if len(like) > _MOST_LINKS_SHOWN:
            text = f"{len(like)} links {where}, with a median of {usual / 1e9:.3g} GB/s each way."
            yield Finding("links", Status.OK, text)


def folder(mesh: ParallelMesh, path: Path) -> Iterator[Finding]:
    """As a checkpoint needs: every rank writes a file, and the first sees them all."""
    control = mesh.control
    stem = control.share(_OCCASION, f".shardweave-doctor-{secrets.token_hex(4)}")[0]
    asked = path
    # A run makes its own folder, so one that is not there yet is judged by the nearest that is.
    path = next(
        each for each in (path.absolute(), *path.absolute().parents) if os.path.exists(each)
    )
    files = [path / f"{stem}-{rank}" for rank in control.ranks]
    try:
        try:
            files[control.index].write_bytes(bytes(2**20))
            complaint = None
        except OSError as error:
            complaint = f"Rank {control.index} cannot write to {path}: {error.strerror}."
        if complaint := next(filter(None, control.share(_OCCASION, complaint)), None):
            yield Finding(
                "folder", Status.FAILED, complaint, "Choose a folder that all can write to."
            )
            return
        seen = [
            str(rank) for rank, file in enumerate(files) if not control.index and not file.exists()
        ]
        if unseen := control.share(_OCCASION, seen)[0]:
            text = f"Rank 0 does not see what ranks {listing(unseen)} wrote to {path}."
            remedy = "Choose a folder on a file system that all hosts mount, under the same path."
            yield Finding("folder", Status.FAILED, text, remedy)
        else:
            note = "" if os.path.exists(asked) else f" {asked} does not exist yet."
            free = size(shutil.disk_usage(path).free)
            yield Finding(
                "folder", Status.OK, f"All ranks share {path}, which has {free} free.{note}"
            )
    finally:
        with contextlib.suppress(OSError):
            files[control.index].unlink()
