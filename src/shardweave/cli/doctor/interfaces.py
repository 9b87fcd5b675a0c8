"""Which network interface each rank would use.

A wrong one makes gloo hang, so ranks talk only through the rendezvous store here.
"""

import contextlib
import fcntl
import ipaddress
import json
import os
import platform
import socket
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardweave import _torch
from shardweave.cli.doctor.findings import Finding, Status
from shardweave.errors import RankError, listing

_SIOCGIFADDR = 0x8915  # Linux's ioctl for an interface's IPv4 address.


class Network(NamedTuple):
    """The network as one rank sees it."""

    host: str  # Containers with networks of their own count as hosts, even under one name.
    addresses: dict[str, str]  # IPv4, by interface. Empty for one that has none.
    named: str  # The address that the host's name resolves to, which is gloo's default.
    outward: str  # The address from which the first host is reached.
    gloo: str  # GLOO_SOCKET_IFNAME.
    nccl: str  # NCCL_SOCKET_IFNAME.


def _own_network() -> Network:
    addresses = {name: "" for _, name in socket.if_nameindex()}
    named, outward, namespace = "127.0.0.1", "", ""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for name in addresses:
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                addresses[name] = socket.inet_ntoa(reply[20:24])
        with contextlib.suppress(OSError):  # This only looks up the route, and sends nothing.
            probe.connect((os.environ.get("MASTER_ADDR", "127.0.0.1"), 9))
            outward = probe.getsockname()[0]
    with contextlib.suppress(OSError):
        resolved = socket.gethostbyname(platform.node())
        named = resolved if resolved in addresses.values() else named
    with contextlib.suppress(OSError):
        namespace = os.readlink("/proc/self/ns/net")
    gloo, nccl = (os.environ.get(f"{name}_SOCKET_IFNAME", "") for name in ("GLOO", "NCCL"))
    return Network(f"{platform.node()} {namespace}", addresses, named, outward, gloo, nccl)


def survey(store: _torch.Store, rank: int, world: int) -> list[Network]:
    """Every rank's network. Raises if a rank never arrives, or has another WORLD_SIZE."""
    keys = [f"doctor/network/{each}" for each in range(world)]
    store.set(keys[rank], json.dumps({"world": world, "network": _own_network()}))
    try:
        store.wait(keys)
    except RuntimeError as error:
        # The first rank reports only once all have connected, so it is the last to be blamed.
        absent = [str(other) for other in range(1, world) if not store.check([keys[other]])]
        raise RankError(f"These ranks never arrived: {listing(absent or ['0'])}.") from error
    reports = [json.loads(store.get(key)) for key in keys]
    for other, report in enumerate(reports):
        if report["world"] != world:
            raise RankError(f"WORLD_SIZE is {world} here, but {report['world']} on rank {other}.")
    return [Network(*report["network"]) for report in reports]


def leave_together(store: _torch.Store, rank: int, world: int) -> None:
    """All wait for rank 0 to print the report. It waits for all, as it may host the store."""
    with contextlib.suppress(RuntimeError):
        store.set(f"doctor/read/{rank}", "")
        awaited = range(world) if rank == 0 else [0]
        store.wait([f"doctor/read/{each}" for each in awaited])


def check(networks: Sequence[Network]) -> Iterator[Finding]:
    is_spread = len({network.host for network in networks}) > 1
    judged = set()
    for rank, network in enumerate(networks):
        settings = network.host, network.gloo, network.nccl
        if settings not in judged:  # Ranks of one host with the same settings get one line.
            judged.add(settings)
            yield _judge(f"Rank {rank} on {network.host.split()[0]}", network, is_spread)


def _judge(who: str, network: Network, is_spread: bool) -> Finding:
    """`is_spread` says whether the job has several hosts, so that loopback will not do."""
    outer = [name for name, ip in network.addresses.items() if ip and not _is_loopback(ip)]
    routed = [name for name in outer if network.addresses[name] == network.outward]
    choice = " or ".join(routed or outer) if is_spread else "lo"

    def failure(text: str, variable: str) -> Finding:
        remedy = f"Set {variable}_SOCKET_IFNAME there to {choice or 'an interface that is up'}."
        return Finding("interfaces", Status.FAILED, f"{who} {text}", remedy)

    known = listing(network.addresses, 12)
    if absent := [
        name for name in network.gloo.split(",") if name and name not in network.addresses
    ]:
        return failure(f"has no interface {absent[0]}, only {known}.", "GLOO")
    # NCCL reads a list of prefixes; "^" makes it a list to leave out, and "=" one of exact names.
    if network.nccl and not network.nccl.startswith("^"):
        prefixes = tuple(network.nccl.removeprefix("=").split(","))
        matches = [name for name in network.addresses if name.startswith(prefixes)]
        if not matches or (is_spread and all(_is_loopback(network.addresses[n]) for n in matches)):
            return failure(f"has no interface like {network.nccl} that reaches the others.", "NCCL")
    address = network.addresses[network.gloo.split(",")[0]] if network.gloo else network.named
    if is_spread and _is_loopback(address):
        return failure(f"would listen on {address}, which other hosts cannot reach.", "GLOO")
    return Finding("interfaces", Status.OK, f"{who} listens on {address or network.gloo}.")


def _is_loopback(address: str) -> bool:
    return bool(address) and ipaddress.ip_address(address).is_loopback
