"""Collectives and transfers, each by the best algorithm for its backend.

NCCL's own collectives are used as they are. Gloo's all-gather and reduce-scatter take up to twice
what their bytes need, so there ranks post their receives, send directly, and sum locally.
CPU ranks of one host pass the bytes through shared memory.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardweave import _torch, devices
from shardweave.comm.endpoint import Pending
from shardweave.comm.gloo import UNUSED_TAG
from shardweave.comm.shm import ShmTransport
from shardweave.comm.tree import Tree

Parcels = Sequence[Sequence[Tensor]]
_BULKY = ("data", "compiled")  # The purposes of communicators that carry weights and gradients.


class Communicator(Tree):
    def __init__(
        self, purpose: str, ranks: Sequence[int], hardware: devices.Device = devices.HOST
    ) -> None:
        super().__init__(purpose, ranks, hardware)
        self.native |= self.is_dry  # The fake backend has collectives, but moves no message.
        self.shelves: ShmTransport | None = None
        if self.size > 1 and purpose in _BULKY and not self.native:
            self.shelves = ShmTransport.open(self.index, self.swap)

    def _start_native(self, label: str, starts: Sequence[Callable[[], Any]]) -> Pending[None]:
        return self._start(label, lambda _: _torch.coalesced(self.backend, starts), tagged=False)

    def _trade(
        self,
        outgoing: Parcels,
        incoming: Parcels,
        label: str,
        use: Callable[[Parcels], None] | None = None,
    ) -> Pending[None]:
        """Send each peer its tensors and receive its own. Both are in the order of `_peers`.

        With `use`, what arrives is shown to it, and need not be in `incoming`.
        """
        if (shelves := self.shelves) is None:
            return self._wire(outgoing, incoming, label).then(lambda _: use and use(incoming))
        sent: list[Sequence[Tensor]] = []
        for _, run in groupby(zip(self._peers, outgoing), key=lambda pair: id(pair[1])):
            readers, (parcel, *_) = zip(*run)  # What several peers get is shelved once.
            shelved = [shelves.put(parcel, readers)] if shelves.suit(parcel) else parcel
            sent += [shelved] * len(readers)
        places = [
            [torch.tensor([0], device="cpu")] if shelves.suit(parcel) else parcel
            for parcel in incoming
        ]

        def take(_: None) -> None:
            with contextlib.ExitStack() as stack:
                arrived = list(incoming)
                for at, (peer, place, parcel) in enumerate(zip(self._peers, places, incoming)):
                    if place is not parcel:
                        arrived[at] = stack.enter_context(shelves.read(peer, place[0], parcel))
                        if not use:
                            _torch.copy_each(list(parcel), list(arrived[at]))
                if use:
                    use(arrived)

        return self._wire(sent, places, label).then(take)

    def _wire(self, outgoing: Parcels, incoming: Parcels, label: str) -> Pending[None]:
        def post(tag: int) -> list[Any]:
            # A send waits for word that its receive is posted; that word must not queue behind data.
            return [
                move([tensor], peer, (tag + number) % UNUSED_TAG)
                for move, parcels in ((self._host.recv, incoming), (self._host.send, outgoing))
                for peer, tensors in zip(self._peers, parcels)
                for number, tensor in enumerate(tensors)
            ]

        return self._start(label, post, tagged=True)

    def all_gather(self, pieces: Sequence[Tensor], label: str) -> Pending[None]:
        """Each piece has a row per member. This rank has written its own; fill the others."""
        if self.size == 1:
            return Pending(lambda: None)
        label, own = _sized(label, *pieces), [rows[self.index] for rows in pieces]
        if not self.native:
            theirs = [[rows[peer] for rows in pieces] for peer in self._peers]
            return self._trade([own] * len(self._peers), theirs, label)
        starts = [
            partial(_torch.all_gather, self.backend, rows.view(-1), row)
            for rows, row in zip(pieces, own)
        ]
        return self._start_native(label, starts)

    def reduce_scatter(self, pieces: Sequence[Tensor], label: str) -> Pending[list[Tensor]]:
        """Each piece has a row per member. Returns this rank's row of each, summed over members."""
        label, own = _sized(label, *pieces), [rows[self.index] for rows in pieces]
        if self.size == 1:
            return Pending(lambda: own)
        totals = list(map(torch.empty_like, own))
        if self.native:
            starts = [
                partial(_torch.reduce_scatter, self.backend, total, rows.view(-1))
                for total, rows in zip(totals, pieces)
            ]
            return self._start_native(label, starts).then(lambda _: totals)
        others = [list(map(torch.empty_like, own)) for _ in self._peers[1:]]

        def add_up(arrived: Parcels) -> None:
            for total, first, mine in zip(totals, arrived[0], own):
                torch.add(first, mine.detach(), out=total)
            for terms in arrived[1:]:
                _torch.add_each(totals, list(terms))

        theirs = [[rows[peer] for rows in pieces] for peer in self._peers]
        return self._trade(theirs, [totals, *others], label, add_up).then(lambda _: totals)

    def all_reduce(self, pieces: list[Tensor], label: str) -> Pending[list[Tensor]]:
        """Sum in place. All members end with the same bits."""
        label = _sized(label, *pieces)
        if self.native:
            starts = [lambda piece=piece: self.backend.allreduce([piece]) for piece in pieces]
            started = self._start_native(label, starts)
        elif self.size == 2:
            other = list(map(torch.empty_like, pieces))
            started = self._trade(
                [pieces], [other], label, lambda arrived: _torch.add_each(pieces, list(arrived[0]))
            )
        else:
            started = self._start(
                label, lambda _: [self.backend.allreduce([t]) for t in pieces], tagged=False
            )
        return started.then(lambda _: pieces)

    def broadcast(self, tensor: Tensor, source: int, label: str) -> Pending[None]:
        """`source` is an index among the members."""
        options = dist.BroadcastOptions()
        options.rootRank = source
        data = tensor.view(-1).view(torch.uint8)
        return self._start(
            _sized(label, data), lambda _: [self.backend.broadcast([data], options)], tagged=False
        )

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int], label: str) -> Tensor:
        """Between hosts: deal out `rows` by the counts in `sent`, and take in by `received`."""
        result = rows.new_empty(sum(received), *rows.shape[1:])
        outgoing, incoming = rows.split(sent), result.split(received)
        started = self._trade(
            [[outgoing[peer]] for peer in self._peers],
            [[incoming[peer]] for peer in self._peers],
            label,
        )
        incoming[self.index].copy_(outgoing[self.index])
        started.wait()
        return result

    def transfer(self, tensor: Tensor, label: str) -> Pending[None]:
        """On a communicator of two: the first member sends `tensor`, the second receives into it."""
        move = self.backend.recv if self.index else self.backend.send
        return self._start(
            _sized(label, tensor),
            lambda tag: [move([tensor], 1 - self.index, tag)],
            not self.native,
        )


def _sized(label: str, *tensors: Tensor) -> str:
    return f"{label} ({sum(tensor.nbytes for tensor in tensors)} bytes)"
