"""One rank's end of a watched communicator: connecting, starting, matching and waiting."""

import contextlib
import enum
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from shardweave import _torch, devices
from shardweave.comm.diagnosis import Wait
from shardweave.comm.store import own_store
from shardweave.comm.watchdog import DEFAULT_TIMEOUT, GRACE, watchdog

T = TypeVar("T")
U = TypeVar("U")
UNUSED_TAG = 2**31 - 1
# Labels are kept for twice as long, so the first that differs is still there to be named.
_MOST_UNMATCHED = 128
_opened: Counter[str] = Counter()


class Pending(Generic[T]):
    """A result on its way. Waiting again is free, and waiting drops the buffers in between."""

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish: Callable[[], T] | None = finish

    def wait(self) -> T:
        if self._finish is not None:
            self._result, self._finish = self._finish(), None
        return self._result

    def then(self, function: Callable[[T], U]) -> "Pending[U]":
        return Pending(lambda: function(self.wait()))


class Matching(enum.Enum):
    """When hosts compare the labels of operations that carry no tag."""

    BEFORE = enum.auto()  # Each one, before it starts.
    LATER = enum.auto()  # Many at once, in `match`, which must precede any use of their results.
    PROVEN = enum.auto()  # Never, since all ranks run one checked plan.


def is_dry_run() -> bool:
    """Under torch's `fake` process group there are no other ranks, and values mean nothing."""
    return dist.is_initialized() and dist.get_backend() == "fake"


def _token() -> list[Tensor]:
    return [torch.empty(1, dtype=torch.uint8, device="cpu")]


class Endpoint:
    """Members must create their endpoints, and start operations on each, in the same order.

    Every operation has a label, and ranks whose labels differ get an error. Hosts are always joined
    by gloo. An asynchronous device also has its own, native, communicator.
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
        self.backend: Any = None
        self._host: Any = None
        self._peers = [(self.index + hop) % self.size for hop in range(1, self.size)]
        self._unmatched: list[int] = []  # Tags.
        if self.is_dry:
            self.backend = self._host = _torch.new_fake_backend(self.index, self.size)
        elif self.size > 1:
            watchdog.start()
            (watchdog.lifelines if purpose == "lifeline" else watchdog.communicators).append(self)
            watchdog.connect(self._next("a connection"), self._connect)

    def _connect(self) -> None:
        limit = timedelta(seconds=max(watchdog.timeout, DEFAULT_TIMEOUT) + 2 * GRACE)

        def backend_of(hardware: devices.Device, kind: str) -> Any:
            store = dist.PrefixStore(f"{self.name} {kind}", own_store())
            return hardware.new_backend(store, self.index, self.size, limit)

        self._host = backend_of(devices.HOST, "host")
        self.backend = backend_of(self.hardware, "device") if self.native else self._host
        if self.native:
            self.hardware.activate()
            self._warm_up()
            self.hardware.record_event().synchronize()

    def _warm_up(self) -> None:
        """NCCL connects, and takes its memory, at the first operation of each kind."""
        rows = torch.zeros(self.size, dtype=torch.float32, device=self.device)
        own = rows.new_zeros(1)
        if self.purpose == "hop":
            move = self.backend.recv if self.index else self.backend.send
            move([own], 1 - self.index, 0).wait()
        else:
            _torch.all_gather(self.backend, rows, own).wait()
            _torch.reduce_scatter(self.backend, own, rows).wait()
            self.backend.allreduce([rows]).wait()

    def hang_up(self) -> None:
        """Fail every pending operation of the host, from any thread."""
        for peer in self._peers if self._host is not None else ():
            with contextlib.suppress(RuntimeError):  # Gloo drops its connections on a timeout.
                self._host.recv(_token(), peer, UNUSED_TAG).wait(timedelta(milliseconds=1))

    def is_gone(self, rank: int) -> bool:
        """Whether a member's end of the connection is closed, which only its death does."""
        if rank != self.ranks[self.index] and self._host is not None:
            try:
                self._host.recv(_token(), self.ranks.index(rank), UNUSED_TAG)
            except RuntimeError:
                return True
        return False

    def _next(self, label: str, on_device: bool = False) -> Wait:
        watchdog.check()
        self.labels.append(label)
        self.started += 1
        return Wait(self.name, self.ranks, self.started, label, on_device)

    def _start(self, label: str, post: Callable[[int], list[Any]], tagged: bool) -> Pending[None]:
        """`post` gets a tag that stands for the label, and returns the works it has started."""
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

    def _finish(self, works: list[Any], wait: Wait) -> None:
        with watchdog.waiting_for(wait):
            if not self.native:
                self._await_host(works)
                return
            for work in works:
                work.wait()
            if not self.is_dry:
                watchdog.queue.awaited(wait, self.hardware.record_event())

    def _await_host(self, works: Sequence[Any]) -> None:
        for work in works:
            work.wait(timedelta(seconds=watchdog.timeout + GRACE))

    def match(self) -> None:
        """Return only if all members have started the same operations so far."""
        if self._unmatched:
            with watchdog.waiting_for(self._next("the end of a pass")):
                self._meet()

    def _meet(self) -> None:
        """Pass one tag round in log(size) hops. If any differs, the watchdog names the labels."""
        tag = zlib.crc32(repr(self._unmatched).encode()) % UNUSED_TAG
        self._unmatched = []
        for hop in (2**level for level in range((self.size - 1).bit_length())):
            self._await_host(
                [
                    self._host.recv(_token(), (self.index - hop) % self.size, tag),
                    self._host.send(_token(), (self.index + hop) % self.size, tag),
                ]
            )


def tag_of(wait: Wait) -> int:
    return zlib.crc32(f"{wait.number} {wait.label}".encode()) % UNUSED_TAG


@contextlib.contextmanager
def matching(endpoints: Sequence[Endpoint], when: Matching) -> Iterator[None]:
    before = [endpoint.matching for endpoint in endpoints]
    for endpoint in endpoints:
        endpoint.matching = when
    try:
        yield
    finally:
        for endpoint, previous in zip(endpoints, before):
            endpoint.matching = previous
