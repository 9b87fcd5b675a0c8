"""One rank's end of a watched communicator: connecting, starting, matching and waiting."""

import contextlib
import enum
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Generic, TypeVar

import torch
import torch.distributed as dist

from shardweave import _torch, devices
from shardweave._torch import Backend, Work
from shardweave.comm import gloo
from shardweave.comm.diagnosis import Wait
from shardweave.comm.store import own_store
from shardweave.comm.watchdog import DEFAULT_TIMEOUT, GRACE, watchdog

T = TypeVar("T")
U = TypeVar("U")
# The most operations that may start before hosts compare them. Twice as many labels are kept, so
# that an error can still name the first that differs.
_MOST_UNMATCHED = 128
_opened: Counter[str] = Counter()  # Numbers the endpoints that have one purpose and the same ranks.


class Pending(Generic[T]):
    """The result of an operation that may still be running.

    `finish` runs once, in the first `wait`. It is then dropped, which frees the buffers it held.
    """

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish: Callable[[], T] | None = finish

    def wait(self) -> T:
        if self._finish is not None:
            self._result, self._finish = self._finish(), None
        return self._result

    def then(self, function: Callable[[T], U]) -> "Pending[U]":
        """`function` of this result. It is called by `wait`, on the waiting thread."""
        return Pending(lambda: function(self.wait()))


class Matching(enum.Enum):
    """When hosts compare the labels of operations that carry no tag."""

    BEFORE = enum.auto()  # Each one, before it starts.
    LATER = enum.auto()  # Many at once, in `match`, which must precede any use of their results.
    PROVEN = enum.auto()  # Never, since all ranks run one checked plan.


def is_dry_run() -> bool:
    """Under torch's `fake` process group there are no other ranks, and values mean nothing."""
    return dist.is_initialized() and dist.get_backend() == "fake"


class Endpoint:
    """This rank's connections to a group of ranks, and the record of what it started on them.

    Members must create their endpoints, and start operations on each, in the same order. Every
    operation has a label, and ranks whose labels differ get an error. Hosts are always joined by
    gloo. An asynchronous device also has its own backend, such as NCCL, which is called native.
    A group of one rank has no backend.
    """

    def __init__(
        self, purpose: str, ranks: Sequence[int], hardware: devices.Device = devices.HOST
    ) -> None:
        self.purpose, self.ranks, self.size = purpose, tuple(ranks), len(ranks)
        self.hardware, self.device = hardware, hardware.place
        self.native = hardware.is_asynchronous
        self.index = self.ranks.index(dist.get_rank()) if self.size > 1 else 0
        name = f"{purpose} {zlib.crc32(repr(self.ranks).encode()):x}"
        _opened[name] += 1
        self.name = f"{name} {_opened[name]}"
        self.started = 0
        self.labels: deque[str] = deque(maxlen=2 * _MOST_UNMATCHED)
        self.matching = Matching.BEFORE
        self.is_dry = self.size > 1 and is_dry_run()
        self._backend: Backend | None = None
        self._host_backend: Backend | None = None
        self._peers = [(self.index + hop) % self.size for hop in range(1, self.size)]
        self._unmatched: list[int] = []  # The tags of operations that hosts have yet to compare.
        if self.is_dry:
            self._backend = self._host_backend = _torch.new_fake_backend(self.index, self.size)
        elif self.size > 1:
            watchdog.start()
            if purpose == "lifeline":
                watchdog.lifelines.append(self)
            else:
                watchdog.communicators.append(self)
            watchdog.connect(self._next("a connection"), self._connect)

    @property
    def has_backend(self) -> bool:
        """False for a group of one rank, and early in connecting."""
        return self._backend is not None

    @property
    def backend(self) -> Backend:
        """The backend for the device's tensors. Unless that is native, it is the host's."""
        assert self._backend is not None
        return self._backend

    @property
    def _host(self) -> Backend:
        assert self._host_backend is not None
        return self._host_backend

    def _connect(self) -> None:
        limit = timedelta(seconds=max(watchdog.timeout, DEFAULT_TIMEOUT) + 2 * GRACE)

        def backend_of(hardware: devices.Device, kind: str) -> Backend:
            store = dist.PrefixStore(f"{self.name} {kind}", own_store())
            return hardware.new_backend(store, self.index, self.size, limit)

        self._host_backend = backend_of(devices.HOST, "host")
        self._backend = backend_of(self.hardware, "device") if self.native else self._host
        if self.native:
            self.hardware.activate()
            self._warm_up()
            self.hardware.record_event().synchronize()

    def _warm_up(self) -> None:
        """NCCL connects, and takes its memory, at the first operation of each kind."""
        rows = torch.zeros(self.size, dtype=torch.float32, device=self.device)
        own = rows.new_zeros(1)
        if self.purpose == "hop":  # From one pipeline stage to another, which only sends.
            move = self.backend.recv if self.index else self.backend.send
            move([own], 1 - self.index, 0).wait()
        else:
            _torch.all_gather(self.backend, rows, own).wait()
            _torch.reduce_scatter(self.backend, own, rows).wait()
            self.backend.allreduce([rows]).wait()

    def hang_up(self) -> None:
        """Fail every pending operation of the host, from any thread."""
        if self._host_backend is not None:
            gloo.disconnect(self._host_backend, self._peers)

    def is_gone(self, rank: int) -> bool:
        """Whether a member has closed its end. On a lifeline, only its death does that."""
        if rank == self.ranks[self.index] or self._host_backend is None:
            return False
        return gloo.is_closed(self._host_backend, self.ranks.index(rank))

    def _next(self, label: str, on_device: bool = False) -> Wait:
        """Record that one more operation starts. If there has been a fault, raise it instead."""
        watchdog.check()
        self.labels.append(label)
        self.started += 1
        return Wait(self.name, self.ranks, self.started, label, on_device)

    def _start(self, label: str, post: Callable[[int], list[Work]], tagged: bool) -> Pending[None]:
        """Start an operation: `post` gets a tag that stands for it, and returns its works.

        If its messages carry that tag (`tagged`), only the same operation can receive them.
        Otherwise hosts must compare tags themselves, when `matching` says.
        """
        if self.size == 1:
            return Pending(lambda: None)
        wait = self._next(label, self.native)
        tag = tag_of(wait)
        with watchdog.waiting_for(wait):  # Even posting may block.
            if not tagged and self.matching is not Matching.PROVEN:
                self._unmatched.append(tag)
                # Gloo's own collectives end the process if their sizes differ.
                may_defer = self.native and self.matching is Matching.LATER
                if not may_defer or len(self._unmatched) >= _MOST_UNMATCHED:
                    self._meet()
            works = post(tag)
        if self.native and not self.is_dry:
            watchdog.queue.post(wait, works)
        return Pending(lambda: self._finish(works, wait))

    def _finish(self, works: list[Work], wait: Wait) -> None:
        with watchdog.waiting_for(wait):
            if not self.native:
                self._await_host(works)
                return
            for work in works:
                work.wait()
            if not self.is_dry:
                watchdog.queue.awaited(wait, self.hardware.record_event())

    def _await_host(self, works: Sequence[Work]) -> None:
        for work in works:
            work.wait(timedelta(seconds=watchdog.timeout + GRACE))

    def match(self) -> None:
        """Return only if all members have started the same operations so far."""
        if self._unmatched:
            with watchdog.waiting_for(self._next("the end of a pass")):
                self._meet()

    def _meet(self) -> None:
        """A barrier of log2(size) rounds, whose tag stands for all the unmatched operations.

        If a member's tag differs, it never ends, and the watchdog names the labels that differ.
        """
        tag = zlib.crc32(repr(self._unmatched).encode()) % gloo.UNUSED_TAG
        self._unmatched = []
        for hop in (2**level for level in range((self.size - 1).bit_length())):
            self._await_host(
                [
                    self._host.recv(gloo.token(), (self.index - hop) % self.size, tag),
                    self._host.send(gloo.token(), (self.index + hop) % self.size, tag),
                ]
            )


def tag_of(wait: Wait) -> int:
    """A tag on which ranks agree if they have started the same operation at the same point."""
    return zlib.crc32(f"{wait.number} {wait.label}".encode()) % gloo.UNUSED_TAG


@contextlib.contextmanager
def matching(endpoints: Sequence[Endpoint], when: Matching) -> Iterator[None]:
    """A block in which `endpoints` compare their labels as `when` says."""
    before = [endpoint.matching for endpoint in endpoints]
    for endpoint in endpoints:
        endpoint.matching = when
    try:
        yield
    finally:
        for endpoint, previous in zip(endpoints, before):
            endpoint.matching = previous
