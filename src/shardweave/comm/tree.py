"""JSON between hosts, merged up a binomial tree and sent back down.

No rank sends or receives more than log2(size) + 1 values, nothing is unpickled and no GPU waits.
"""

import functools
import json
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardweave.comm.endpoint import Endpoint, tag_of
from shardweave.comm.gloo import UNUSED_TAG
from shardweave.comm.watchdog import watchdog

_LENGTH_BYTES = 8
_FIRST_MESSAGE_BYTES = 512  # Most values are this short, and need no second message.


def _as_tensors(data: bytearray) -> list[Tensor]:
    return [torch.frombuffer(data, dtype=torch.uint8)]


class Tree(Endpoint):
    """An endpoint with blocking collectives on JSON values. The first member is the root."""

    def fold(
        self, value: object, merge: Callable[[Any, Any], object], label: str = "the other ranks"
    ) -> Any:
        """The same result for all: the members' values, merged in their order."""
        value = json.loads(json.dumps(value))  # So that `merge` sees it as another rank would.
        if self.size == 1 or self.is_dry:
            return functools.reduce(merge, [value] * self.size)
        wait = self._next(label)
        tag = tag_of(wait)
        # A member's subtree is the `span` members from itself on: the lowest set bit of its index.
        is_root = self.index == 0
        span = self.size if is_root else self.index & -self.index
        hops = (2**level for level in range((span - 1).bit_length()))
        children = [self.index + hop for hop in hops if self.index + hop < self.size]
        with watchdog.waiting_for(wait):
            for child in children:
                value = merge(value, json.loads(self._receive(child, tag)))
            text = json.dumps(value).encode()
            if not is_root:
                parent = self.index - span
                self._send(text, parent, tag)
                text = self._receive(parent, tag)
            for child in reversed(children):
                self._send(text, child, tag)
        return json.loads(text)

    def swap(self, value: object) -> list[Any]:
        """Every member's `value`."""
        values: list[Any] = self.fold([value], operator.add)
        return values

    def _send(self, text: bytes, peer: int, tag: int) -> None:
        data = bytearray(len(text).to_bytes(_LENGTH_BYTES, "big") + text)
        first = data[:_FIRST_MESSAGE_BYTES].ljust(_FIRST_MESSAGE_BYTES)
        self._await_host([self._host.send(_as_tensors(first), peer, tag)])
        if rest := data[_FIRST_MESSAGE_BYTES:]:
            self._await_host([self._host.send(_as_tensors(rest), peer, (tag + 1) % UNUSED_TAG)])

    def _receive(self, peer: int, tag: int) -> bytes:
        first = bytearray(_FIRST_MESSAGE_BYTES)
        self._await_host([self._host.recv(_as_tensors(first), peer, tag)])
        end = _LENGTH_BYTES + int.from_bytes(first[:_LENGTH_BYTES], "big")
        if rest := bytearray(max(0, end - _FIRST_MESSAGE_BYTES)):
            self._await_host([self._host.recv(_as_tensors(rest), peer, (tag + 1) % UNUSED_TAG)])
        return bytes((first + rest)[_LENGTH_BYTES:end])
