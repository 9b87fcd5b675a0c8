"""`shardweave doctor`: whether these hosts can train together, and what to change if not."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent import futures
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

from shardweave import _torch
from shardweave.cli.doctor import checks, interfaces, training
from shardweave.cli.doctor.findings import Finding, Status
from shardweave.comm.store import BackgroundThread
from shardweave.comm.watchdog import GRACE, watchdog
from shardweave.errors import RankError, ShardweaveError, ShardweaveWarning
from shardweave.mesh import init, launch
from shardweave.mesh.parallel_mesh import ParallelMesh

_RENDEZVOUS_REMEDY = (
    "Start every rank with the same MASTER_ADDR, MASTER_PORT and WORLD_SIZE, and a RANK of its "
    "own. The address must be the first host's, and the port free there and open to the others. "
    "If ranks start slowly, raise --timeout."
)
_CONNECTION_REMEDY = (
    "Let the hosts reach each other on all TCP ports. Set GLOO_SOCKET_IFNAME and "
    "NCCL_SOCKET_IFNAME to the interface that joins them. NCCL_DEBUG=INFO shows what NCCL tried."
)


class _Rendezvous(NamedTuple):
    store: _torch.Store
    rank: int
    world: int
    networks: list[interfaces.Network]  # By rank.


def examine(folder: Path, device: str | None, timeout: float, least_bandwidth: float) -> int:
    """Print the findings, and return the exit status, which is the same on all ranks."""
    failures = 0
    for finding in _findings(folder, device, timeout, least_bandwidth):
        if finding.status is Status.FAILED:
            failures += 1
        if finding.is_own:
            print(f"On rank {os.environ.get('RANK', 0)}:\n{finding}", file=sys.stderr, flush=True)
        elif _is_rank0():
            print(finding, flush=True)
    if _is_rank0():
        verdict = f"Checks that failed: {failures}." if failures else "All checks passed."
        print(f"\n{verdict}", flush=True)
    return 1 if failures else 0


def _is_rank0() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


def _rendezvous(timeout: float) -> _Rendezvous:
    """Reach the other ranks through the store alone, and learn their networks."""
    with warnings.catch_warnings(action="error", category=ShardweaveWarning):
        world = launch.world_size()

    def meet() -> _Rendezvous:
        store, rank = launch.rendezvous(world, timedelta(seconds=timeout))
        return _Rendezvous(store, rank, world, interfaces.survey(store, rank, world))

    # On another thread, since torch waits for ever if some other program answers at that port.
    meeting: futures.Future[_Rendezvous] = BackgroundThread().submit(meet)
    if not futures.wait([meeting], 2 * timeout + GRACE).done:
        raise RankError("No rendezvous store answers at MASTER_ADDR and MASTER_PORT.")
    return meeting.result()


def _findings(
    folder: Path, device: str | None, timeout: float, least_bandwidth: float
) -> Iterator[Finding]:
    """Every check in turn, up to the first failure that would make the later ones hang."""
    try:
        met = _rendezvous(timeout)
    except (ShardweaveError, ShardweaveWarning, RuntimeError) as error:
        yield Finding("launch", Status.FAILED, _first_line(error), _RENDEZVOUS_REMEDY, is_own=True)
        return
    hosts = [network.host for network in met.networks]
    yield checks.launch(hosts)
    found = list(interfaces.check(met.networks))
    yield from found
    if any(finding.status is Status.FAILED for finding in found):
        interfaces.leave_together(met.store, met.rank, met.world)
        return
    try:
        mesh = ParallelMesh.of(init(device=device, timeout=timeout))
    except ShardweaveError as error:
        remedy = _CONNECTION_REMEDY if watchdog.fault else ""
        yield Finding("connections", Status.FAILED, str(error), remedy, is_own=True)
        return
    except RuntimeError as error:
        text = _first_line(error)
        yield Finding("connections", Status.FAILED, text, _CONNECTION_REMEDY, is_own=True)
        return
    yield from _findings_on_mesh(mesh, hosts, folder, least_bandwidth)


def _findings_on_mesh(
    mesh: ParallelMesh, hosts: list[str], folder: Path, least_bandwidth: float
) -> Iterator[Finding]:
    remaining: dict[str, Callable[[], Iterator[Finding]]] = {
        "devices": partial(checks.devices, mesh),
        "links": partial(checks.links, mesh, hosts, least_bandwidth),
        "folder": partial(checks.folder, mesh, folder),
        "training": partial(training.check, mesh),
    }
    for name, check in remaining.items():
        try:
            yield from check()
        except (ShardweaveError, RuntimeError) as error:
            watchdog.announce(error)
            remedy = "Look at the device of the rank that is named, and at its system log."
            yield Finding(name, Status.FAILED, str(error), remedy, is_own=True)
            return
    # A launcher stops all ranks once one exits with a failure, so none leaves before rank 0 prints.
    mesh.control.share("finishing the checks")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
