"""`shardweave doctor`: whether these hosts can train together, and what to change if not."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent import futures
from datetime import timedelta
from functools import partial
from pathlib import Path

from shardweave import _torch
from shardweave.cli.doctor import checks, interfaces, training
from shardweave.cli.doctor.findings import Finding, Status
from shardweave.comm.store import Errands
from shardweave.comm.watchdog import GRACE, watchdog
from shardweave.errors import RankError, ShardweaveError, ShardweaveWarning
from shardweave.mesh import init, launch
from shardweave.mesh.parallel_mesh import ParallelMesh

_MEETING_REMEDY = (
    "Start every rank with the same MASTER_ADDR, MASTER_PORT and WORLD_SIZE, and a RANK of its "
    "own. The address must be the first "
    "host's, and the port free there and open to the others. If ranks start slowly, raise --timeout."
)
_CONNECTION_REMEDY = (
    "Let the hosts reach each other on all TCP ports. Set GLOO_SOCKET_IFNAME and "
    "NCCL_SOCKET_IFNAME to the interface that joins them. NCCL_DEBUG=INFO shows what NCCL tried."
)


def examine(folder: Path, device: str | None, timeout: float, least_bandwidth: float) -> int:
    """Print the findings, and return the exit status, which is the same on all ranks."""
    failures = 0
    for finding in _findings(folder, device, timeout, least_bandwidth):
        failures += finding.status is Status.FAILED
        if finding.is_own:
            print(f"On rank {os.environ.get('RANK', 0)}:\n{finding}", file=sys.stderr, flush=True)
        elif _is_first():
            print(finding, flush=True)
    if _is_first():
        print(
            f"\nChecks that failed: {failures}." if failures else "\nAll checks passed.", flush=True
        )
    return int(failures > 0)


def _is_first() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


def _findings(
    folder: Path, device: str | None, timeout: float, least_bandwidth: float
) -> Iterator[Finding]:
    def meet() -> tuple[_torch.Store, int, list[interfaces.Place]]:
        store, rank = launch.rendezvous(world, timedelta(seconds=timeout))
        return store, rank, interfaces.survey(store, rank, world)

    try:
        with warnings.catch_warnings(action="error", category=ShardweaveWarning):
            world = launch.world_size()
        # Aside, since torch waits for ever if some other program answers at that port.
        meeting = Errands().submit(meet)
        if not futures.wait([meeting], 2 * timeout + GRACE).done:
            raise RankError("No rendezvous store answers at MASTER_ADDR and MASTER_PORT.")
        store, rank, places = meeting.result()
    except (ShardweaveError, ShardweaveWarning, RuntimeError) as error:
        yield Finding("launch", Status.FAILED, _said(error), _MEETING_REMEDY, is_own=True)
        return
    yield checks.launch(places)
    found = list(interfaces.check(places))
    yield from found
    if any(finding.status is Status.FAILED for finding in found):
        interfaces.leave_together(store, rank, world)
        return
    try:
        mesh = ParallelMesh.of(init(device=device, timeout=timeout))
    except ShardweaveError as error:
        remedy = _CONNECTION_REMEDY if watchdog.fault else ""
        yield Finding("connections", Status.FAILED, str(error), remedy, is_own=True)
        return
    except RuntimeError as error:
        yield Finding("connections", Status.FAILED, _said(error), _CONNECTION_REMEDY, is_own=True)
        return
    rest: dict[str, Callable[[], Iterator[Finding]]] = {
        "devices": partial(checks.devices, mesh),
        "links": partial(checks.links, mesh, [place.host for place in places], least_bandwidth),
        "folder": partial(checks.folder, mesh, folder),
        "training": partial(training.check, mesh),
    }
    for name, check in rest.items():
        try:
            yield from check()
        except (ShardweaveError, RuntimeError) as error:
            watchdog.announce(error)
            remedy = "Look at the device of the rank that is named, and at its system log."
            yield Finding(name, Status.FAILED, str(error), remedy, is_own=True)
            return
    mesh.control.share("finishing the checks")  # A launcher stops all ranks when one has failed.


def _said(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
