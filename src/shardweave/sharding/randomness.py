"""Random numbers that differ between ranks, even when all were seeded alike."""

import contextlib
import zlib
from collections.abc import Iterator

import torch

from shardweave.devices import Device


@contextlib.contextmanager
def own_stream(hardware: Device, rank: int, *, always_advance: bool = False) -> Iterator[None]:
    """Draw from a stream derived from the user's generator and the rank.

    The user's generator moves on by one draw, so it stays in step across ranks, and it is all
    that a checkpoint needs to hold.
    """
    source = hardware.generator
    users = source.get_state()
    source.manual_seed(zlib.crc32(users.numpy().tobytes(), rank))
    fresh = source.get_state()
    try:
        yield
    finally:
        advance = always_advance or not torch.equal(source.get_state(), fresh)
        source.set_state(users)
        if advance:
            torch.rand(1, device=hardware.place)
