"""Closing and probing gloo's connections, for which it has no call of its own.

Both post a receive that no send will ever match.
"""

import contextlib
from collections.abc import Iterable
from datetime import timedelta

import torch
from torch import Tensor

from shardweave import _torch

# Gloo's largest tag. Every message's tag is taken modulo this, so no message has it.
UNUSED_TAG = 2**31 - 1


def token() -> list[Tensor]:
    """The buffer for a message whose content does not matter."""
    return [torch.empty(1, dtype=torch.uint8, device="cpu")]


def disconnect(backend: _torch.Backend, peers: Iterable[int]) -> None:
    """From any thread: fail every pending operation. Gloo drops its connections on a timeout."""
    for peer in peers:
        with contextlib.suppress(RuntimeError):
            backend.recv(token(), peer, UNUSED_TAG).wait(timedelta(milliseconds=1))


def is_closed(backend: _torch.Backend, peer: int) -> bool:
    """Whether the connection to `peer` is closed. It does not wait."""
    try:
        backend.recv(token(), peer, UNUSED_TAG)
    except RuntimeError:
        return True
    return False
