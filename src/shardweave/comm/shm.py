"""Shared memory between the CPU ranks of one host, where a socket would cost several copies.

A sender copies a message, which is a list of tensors, into a slot of its own memory, and sends only
the slot's offset through the socket. Each receiver reads the message in place, and then clears its
unread flag. The communicator still orders and matches operations, and reports faults.
"""

import contextlib
import mmap
import os
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.comm.packing import Row

# Smaller messages are as quick through a socket, and larger ones would tie up too much memory.
_MESSAGE_BYTES = range(2**16, 2**25)
_ADDRESS_SPACE = 2**36  # Only the pages that are written take memory.
_FLAG_BYTES = (
    256  # A slot starts with a byte for each member, which is 1 until that one has read it.
)


class _Offer(NamedTuple):
    """How the other members can find one member's memory."""

    host: list[str]
    path: str
    name: str  # Random, so that no other file at that path is mistaken for it.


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


def _map_all(offers: Sequence[_Offer | None]) -> list[mmap.mmap] | None:
    """Every member's memory, or None if this rank cannot map them all."""
    made = [offer for offer in offers if offer is not None]
    if len(made) < len(offers) or len(made) > _FLAG_BYTES:
        return None
    if any(offer.host != made[0].host for offer in made):
        return None
    try:
        return [_mapped(offer.path, offer.name) for offer in made]
    except OSError:
        return None


class ShmTransport:
    """This rank's mapping of every member's memory, and the slots in its own.

    Only a memory's owner writes messages to it. A slot is reused once all its readers have cleared
    their flags, and is never freed.
    """

    def __init__(self, memories: Sequence[mmap.mmap], index: int) -> None:
        self._memories, self._index = memories, index
        self._slots: dict[int, list[int]] = defaultdict(list)  # Offsets by size, a power of two.
        self._used = 0

    @classmethod
    def open(cls, index: int, share: Callable[[object], list[Any]]) -> "ShmTransport | None":
        """None, for every member, unless all can map each other's memory.

        `share` is a collective that returns every member's value, through JSON.
        """
        name, own = f"shardweave-{secrets.token_hex(8)}", None
        with contextlib.ExitStack() as stack:  # The file stays open until all have mapped it.
            with contextlib.suppress(OSError, AttributeError):  # Only Linux has these.
                descriptor = os.memfd_create(name)
                stack.callback(os.close, descriptor)
                os.ftruncate(descriptor, _ADDRESS_SPACE)
                own = _Offer(_host(), f"/proc/{os.getpid()}/fd/{descriptor}", name)
            memories = _map_all([_Offer(*offer) if offer else None for offer in share(own)])
            all_have_mapped = all(share(memories is not None))
        if memories is None or not all_have_mapped:
            return None
        return cls(memories, index)

    @staticmethod
    def carries(message: Sequence[Tensor]) -> bool:
        """Whether a message goes through shared memory. Its size decides, so both ends agree."""
        return sum(tensor.nbytes for tensor in message) in _MESSAGE_BYTES

    def write(self, message: Sequence[Tensor], readers: Sequence[int]) -> Tensor:
        """Copy a message into a slot, and return the slot's offset, to be sent to the readers."""
        row, memory = _row(message), self._memories[self._index]
        offset = self._free_slot(row.nbytes)
        for reader in readers:
            memory[offset + reader] = 1
        _torch.copy_each(_views(memory, offset, row), list(message))
        return torch.tensor([offset], device="cpu")

    @contextlib.contextmanager
    def read(self, sender: int, offset: Tensor, like: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Views of a message in the sender's memory. After the block it may be overwritten."""
        memory = self._memories[sender]
        yield _views(memory, int(offset), _row(like))
        memory[int(offset) + self._index] = 0

    def _free_slot(self, nbytes: int) -> int:
        """The offset of a slot that no member has yet to read. It is added if there is none."""
        memory = self._memories[self._index]
        size = 1 << (nbytes - 1).bit_length()
        for offset in self._slots[size]:
            if memory.find(b"\1", offset, offset + _FLAG_BYTES) < 0:
                return offset
        offset = self._used
        self._used += _FLAG_BYTES + size
        self._slots[size].append(offset)
        return offset


def _row(message: Sequence[Tensor]) -> Row:
    return Row([tensor.shape for tensor in message], [tensor.dtype for tensor in message])


def _views(memory: mmap.mmap, offset: int, row: Row) -> list[Tensor]:
    start = offset + _FLAG_BYTES
    return row.views(torch.frombuffer(memory, dtype=torch.uint8, count=row.nbytes, offset=start))
