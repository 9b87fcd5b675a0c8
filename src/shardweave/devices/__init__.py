"""All that differs between a CPU and a GPU. Other code asks a `Device`, whatever its type."""

import functools

import torch

from shardweave.devices.base import Device, Event
from shardweave.devices.cpu import Cpu
from shardweave.devices.cuda import Cuda

__all__ = ["HOST", "KINDS", "Device", "Event", "current", "of"]

KINDS: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Cuda}
# Where control messages live, whichever device computes.
HOST = Cpu(torch.device("cpu"))


def of(place: torch.device) -> Device:
    """The one object for a device. A GPU must be named with its index."""
    return _made(KINDS[place.type], place)


@functools.cache
def _made(kind: type[Device], place: torch.device) -> Device:
    return kind(place)


def current(kind: str) -> Device:
    """This thread's device of a kind."""
    if kind == "cuda":
        return of(torch.device(kind, torch.cuda.current_device()))
    return of(torch.device(kind))
