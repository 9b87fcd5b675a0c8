"""Which network interface each rank would use. A wrong one hangs gloo, so only the store is used."""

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

_SIOCGIFADDR = 0x8915


class Place(NamedTuple):
    host: str  # Containers with networks of their own count as hosts, even under one name.
    addresses: dict[str, str]  # IPv4, by interface. Empty for one that has none.
    named: str  # The address that the host's name resolves to, which is gloo's default.
    outward: str  # The address from which the first host is reached.
    gloo: str  # GLOO_SOCKET_IFNAME.
    nccl: str  # NCCL_SOCKET_IFNAME.


def _own_place() -> Place:
    addresses = {name: "" for _, name in socket.if_nameindex()}
    named, outward, network = "127.0.0.1", "", ""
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
        network = os.readlink("/proc/self/ns/net")
    gloo, nccl = (os.environ.get(f"{name}_SOCKET_IFNAME", "") for name in ("GLOO", "NCCL"))
    return Place(f"{platform.node()} {network}", addresses, named, outward, gloo, nccl)


def survey(store: _torch.Store, rank: int, world: int) -> list[Place]:
    keys = [f"doctor/place/{each}" for each in range(world)]
    store.set(keys[rank], json.dumps([world, _own_place()]))
    try:
        store.wait(keys)
    except RuntimeError as error:
        # The first rank reports only once all have connected, so it is the last to be blamed.
        absent = [str(at) for at, key in enumerate(keys) if at and not store.check([key])]
        raise RankError(f"These ranks never arrived: {listing(absent or ['0'])}.") from error
    worlds, places = zip(*(json.loads(store.get(key)) for key in keys))
    for other, theirs in enumerate(worlds):
        if theirs != world:
            raise RankError(f"WORLD_SIZE is {world} here, but {theirs} on rank {other}.")
    return [Place(*place) for place in places]


def leave_together(store: _torch.Store, rank: int, world: int) -> None:
    """The first rank prints the report, and may host the store that the others still read."""
    with contextlib.suppress(RuntimeError):
        store.set(f"doctor/read/{rank}", "")
        store.wait([f"doctor/read/{each}" for each in range(1 if rank else world)])


def check(places: Sequence[Place]) -> Iterator[Finding]:
    is_spread = len({place.host for place in places}) > 1
    # Ranks of one host with the same settings get one line.
    distinct = {(p.host, p.gloo, p.nccl): (rank, p) for rank, p in reversed([*enumerate(places)])}
    for rank, place in sorted(distinct.values(), key=lambda pair: pair[0]):
        yield _judge(f"Rank {rank} on {place.host.split()[0]}", place, is_spread)


def _judge(who: str, place: Place, is_spread: bool) -> Finding:
    outer = [name for name, ip in place.addresses.items() if ip and not _is_loopback(ip)]
    routed = [name for name in outer if place.addresses[name] == place.outward]
    choice = " or ".join(routed or outer) if is_spread else "lo"

    def failure(text: str, variable: str) -> Finding:
        remedy = f"Set {variable}_SOCKET_IFNAME there to {choice or 'an interface that is up'}."
        return Finding("interfaces", Status.FAILED, f"{who} {text}", remedy)

    known = listing(place.addresses, 12)
    if absent := [name for name in place.gloo.split(",") if name and name not in place.addresses]:
        return failure(f"has no interface {absent[0]}, only {known}.", "GLOO")
    # NCCL reads a list of prefixes; "^" makes it a list to leave out, and "=" one of whole names.
    if place.nccl and not place.nccl.startswith("^"):
        prefixes = tuple(place.nccl.removeprefix("=").split(","))
        matches = [name for name in place.addresses if name.startswith(prefixes)]
        if not matches or (is_spread and all(_is_loopback(place.addresses[n]) for n in matches)):
            return failure(f"has no interface like {place.nccl} that reaches the others.", "NCCL")
    address = place.addresses[place.gloo.split(",")[0]] if place.gloo else place.named
    if is_spread and _is_loopback(address):
        return failure(f"would listen on {address}, which other hosts cannot reach.", "GLOO")
    return Finding("interfaces", Status.OK, f"{who} listens on {address or place.gloo}.")


def _is_loopback(address: str) -> bool:
    return bool(address) and ipaddress.ip_address(address).is_loopback
