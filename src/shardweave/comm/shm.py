"""Shared memory between the CPU ranks of one host, where a socket would cost several copies.

A sender leaves a parcel on its own shelf and sends only its place. Each receiver reads the parcel
there and clears its own mark. Order, matching and faults remain the communicator's business.
"""

import contextlib
import mmap
import os
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.comm.packing import Row

# Below this a copy saves nothing, and above it a place would tie up too much memory.
_PARCEL_BYTES = range(2**16, 2**25)
_ADDRESS_SPACE = 2**36  # Only the pages that are written take memory.
_MARK_BYTES = 256  # Before each parcel, one for each member: 1 until that member has read it.


def _host() -> list[str]:
    """Ranks in different containers count as on different hosts."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return [boot, *(os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net"))]


def _mapped(path: str, name: str) -> mmap.mmap:
    if name not in os.readlink(path):
        raise FileNotFoundError(path)
    with open(path, "r+b", buffering=0) as file:
        memory = mmap.mmap(file.fileno(), _ADDRESS_SPACE)
    memory.madvise(mmap.MADV_DONTDUMP)
    return memory


class ShmTransport:
    def __init__(self, memories: Sequence[mmap.mmap], index: int) -> None:
        self._memories, self._index = memories, index
        self._places: dict[int, list[int]] = defaultdict(list)  # By size, a power of two.
        self._used = 0

    @classmethod
    def open(cls, index: int, share: Callable[[Any], list[Any]]) -> "ShmTransport | None":
        """None, for every member, unless all can map each other's. `share` swaps JSON among them."""
        name, offer, memories = f"shardweave-{secrets.token_hex(8)}", None, None
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, AttributeError):  # Only Linux has these.
                descriptor = os.memfd_create(name)
                stack.callback(os.close, descriptor)
                os.ftruncate(descriptor, _ADDRESS_SPACE)
                offer = [_host(), f"/proc/{os.getpid()}/fd/{descriptor}", name]
            offers = share(offer)
            together = offer and all(other and other[0] == offer[0] for other in offers)
            if together and len(offers) <= _MARK_BYTES:
                with contextlib.suppress(OSError):
                    memories = [_mapped(*other[1:]) for other in offers]
            return cls(memories, index) if all(share(bool(memories))) and memories else None

    @staticmethod
    def suit(parcel: Sequence[Tensor]) -> bool:
        return sum(tensor.nbytes for tensor in parcel) in _PARCEL_BYTES

    def put(self, parcel: Sequence[Tensor], readers: Sequence[int]) -> Tensor:
        """Returns the place, to be sent to the readers."""
        row, memory = _row(parcel), self._memories[self._index]
        size = 1 << (row.nbytes - 1).bit_length()
        free = (at for at in self._places[size] if memory.find(b"\1", at, at + _MARK_BYTES) < 0)
        if (place := next(free, None)) is None:
            place, self._used = self._used, self._used + _MARK_BYTES + size
            self._places[size].append(place)
        for reader in readers:
            memory[place + reader] = 1
        _torch.copy_each(_views(memory, place, row), list(parcel))
        return torch.tensor([place], device="cpu")

    @contextlib.contextmanager
    def read(self, sender: int, place: Tensor, like: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """The parcel where it lies. Afterwards the sender may write over it."""
        memory = self._memories[sender]
        yield _views(memory, int(place), _row(like))
        memory[int(place) + self._index] = 0


def _row(parcel: Sequence[Tensor]) -> Row:
    return Row([tensor.shape for tensor in parcel], [tensor.dtype for tensor in parcel])


def _views(memory: mmap.mmap, place: int, row: Row) -> list[Tensor]:
    start = place + _MARK_BYTES
    return row.views(torch.frombuffer(memory, dtype=torch.uint8, count=row.nbytes, offset=start))
