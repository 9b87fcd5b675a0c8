"""Turns every hang into an error on every rank.

The training thread only notes what it is doing. A background thread publishes those notes through
the rendezvous store, looks into any long wait, and on a fault closes this rank's communicators,
which wakes the training thread to raise. On a GPU it watches the device's queue too, since the host
may be far ahead.
"""

import atexit
import contextlib
import functools
import json
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from types import FrameType, TracebackType
from typing import Any, Protocol

import torch.distributed as dist

from shardweave import _torch
from shardweave.comm import diagnosis, teardown, user_calls
from shardweave.comm.diagnosis import History, Report, TimedWait, Wait
from shardweave.comm.queued import DeviceQueue
from shardweave.comm.store import SILENCE, BackgroundThread, Connection
from shardweave.devices import Device
from shardweave.errors import RankError, ShardweaveWarning, user_line

DEFAULT_TIMEOUT = 1800.0
# How long a rank that has lost a connection waits to learn why. All these are in seconds.
GRACE = 5.0
_TICK = 0.5
_STORE_PATIENCE = 2.0
_SHUTDOWN_SECONDS = 10.0
_SUSPICIOUS_SECONDS = 15.0


class Watched(Protocol):
    """What the watchdog needs of an `Endpoint`."""

    name: str
    ranks: tuple[int, ...]
    started: int
    labels: deque[str]
    hardware: Device
    native: bool

    @property
    def has_backend(self) -> bool: ...

    @property
    def backend(self) -> _torch.Backend: ...

    def hang_up(self) -> None: ...

    def is_gone(self, rank: int) -> bool: ...


class Watchdog:
    """This process's record of what it is doing, and the thread that watches it.

    `fault` is set once and never cleared. From then on every wait raises it as a `RankError`. Ranks
    that can reach the store all get the text of the first fault that was written there.
    """

    def __init__(self) -> None:
        self.timeout = DEFAULT_TIMEOUT
        self.activity: object = None  # Anything whose str() says what this rank is doing.
        self.waiting: TimedWait | None = None
        self.queue = DeviceQueue()
        self.communicators: list[Watched] = []
        self.lifelines: list[Watched] = []  # Never closed, so only death breaks them.
        self.fault: str | None = None
        self._reports: dict[int, Report] = {}
        self._posted: Wait | None = None  # The oldest unfinished post at the last look.
        self._warned_of: Wait | None = None
        self._next_read = 0.0  # The earliest time to read the other ranks' reports again.
        self._lost_connection = self._connecting = self._lost_store = False
        self._world: weakref.ref[dist.ProcessGroup] | None = None
        self._tripped, self._stopping = threading.Event(), threading.Event()
        self._tripping = threading.Lock()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Connect to the store, once for each default process group, and start the thread."""
        world = dist.group.WORLD
        assert world is not None
        if not self._world or self._world() is not world:
            self._world, self.rank = weakref.ref(world), dist.get_rank()
            self.store = Connection()
            report = json.dumps(self._report())
            self.store.ask("set", f"report/{self.rank}", report, patience=self.timeout)
        if self._thread:
            return
        self._connector = BackgroundThread()
        self._thread = threading.Thread(target=self._watch, name="shardweave watchdog", daemon=True)
        self._thread.start()
        atexit.register(self._stop)
        sys.excepthook = functools.partial(self._on_uncaught, sys.excepthook)

    def check(self) -> None:
        """Raise the fault, if there is one."""
        if self.fault:
            raise RankError(self.fault)

    @contextlib.contextmanager
    def doing(self, activity: object) -> Iterator[None]:
        """A block in which reports and errors say that this rank is doing `activity`."""
        previous, self.activity = self.activity, activity
        try:
            yield
        finally:
            self.activity = previous

    @contextlib.contextmanager
    def waiting_for(self, wait: Wait) -> Iterator[None]:
        """A block that other ranks can hold up. A backend's error in it becomes a `RankError`."""
        self.waiting = TimedWait(wait, time.monotonic())
        try:
            yield
        except RuntimeError as error:
            raise self._explain(wait, error) from error
        finally:
            self.waiting = None
        self.check()

    def connect(self, wait: Wait, attempt: Callable[[], None]) -> None:
        """Run `attempt` on another thread: until it returns, a fault has nothing to close."""
        self._connecting = True
        try:
            with self.waiting_for(wait):
                made = self._connector.submit(attempt)
                while not futures.wait([made], _TICK).done:
                    self.check()
                made.result()
        finally:
            self._connecting = False

    def announce(self, error: BaseException) -> None:
        """Tell the other ranks that this one will not be joining them."""
        if self._thread and not self.fault:
            what = "".join(traceback.format_exception_only(error)).strip()
            where = self.activity or f"at {user_line(traceback.extract_tb(error.__traceback__))}"
            self._trip(f"Rank {self.rank} raised {what}\n  rank {self.rank}: {where}")

    def _explain(self, wait: Wait, error: Exception) -> RankError:
        """Give the watching thread time to find the cause, such as a dead rank, of an error."""
        self._lost_connection = True
        if not self._tripped.wait(GRACE):
            self._trip(self._failure(wait, f"The backend said: {error}"))
        return RankError(self.fault)

    def _failure(self, wait: Wait, detail: str) -> str:
        """The message for a backend's error that no rank can be blamed for."""
        advice = (
            "It cannot reach the rendezvous store either. Check the network and the first host"
            if self._lost_store
            else "Run `shardweave doctor` on the same hosts, with NCCL_DEBUG=WARN on GPUs"
        )
        return (
            f"Rank {self.rank} lost contact with ranks {list(wait.members)} during {wait.label}. "
            f"{advice}. {detail}{diagnosis.who_did_what(self._reports)}"
        )

    def _on_uncaught(
        self,
        previous: Callable[[type[BaseException], BaseException, TracebackType | None], object],
        kind: type[BaseException],
        error: BaseException,
        trace: TracebackType | None,
    ) -> None:
        self.announce(error)
        previous(kind, error, trace)

    def _native(self) -> list[Watched]:
        return [each for each in self.communicators if each.native and each.has_backend]

    def _stop(self) -> None:
        """At exit, finish what is queued, which other ranks may need, and then shut down."""
        if (native := self._native()) and not self.fault:
            with self.doing("exiting"):
                for hardware in {communicator.hardware for communicator in native}:
                    hardware.synchronize()
            if self.fault:
                teardown.end_process(self.fault)
            self._stopping.set()
            ended = [
                self._connector.submit(communicator.backend.shutdown) for communicator in native
            ]
            futures.wait(ended, _SHUTDOWN_SECONDS)
        self._stopping.set()
        if self._thread:
            self._thread.join(teardown.ABORT_SECONDS + GRACE if self.fault else 1.0)

    def _report(self, wait: Wait | None = None) -> Report:
        frame = _main_frame()
        activity = self.activity or f"running {user_line(traceback.extract_stack(frame))}"
        history = {}
        for communicator in list(self.communicators):
            started = communicator.started
            labels = list(communicator.labels) if wait else []
            if started != communicator.started:  # It has moved on, so they would be misnumbered.
                labels = []
            history[communicator.name] = History(started, labels)
        call = None if self.activity else user_calls.current(frame)
        return Report(str(activity), wait, history, user_calls.counts(), call)

    def _watch(self) -> None:
        while not self.fault and not self._stopping.wait(_TICK):
            if fault := self._find_fault():
                self._trip(fault)

    def _find_fault(self) -> str | None:
        """One look: publish this rank's report, and examine the wait that it is stuck in."""
        if native := self._native():
            native[0].hardware.activate()  # Otherwise a query takes memory on the first GPU.
        current, now = self.queue.oldest_wait() or self.waiting, time.monotonic()
        stuck = None
        if current and (now - current.since > _TICK or self._lost_connection):
            stuck = current
        self._reports[self.rank] = self._report(stuck.wait if stuck else None)
        try:
            self._ask("set", f"report/{self.rank}", json.dumps(self._reports[self.rank]))
            if self._ask("check", ["fault"]):
                self._trip(self._ask("get", "fault").decode())
            elif stuck:
                if now < self._next_read and not self._lost_connection:
                    return None
                # Larger jobs read less often, to spare the store.
                self._next_read = now + min(5.0, dist.get_world_size() / 32)
                self._read_reports()
        except (RuntimeError, ValueError):
            pass  # The store went down with its host; the lifelines still tell who is gone.
        if stuck and (fault := self._diagnose(stuck.wait, now - stuck.since)):
            return fault
        return self._device_fault()

    def _device_fault(self) -> str | None:
        """A fault that no wait shows, though it blocks whatever needs the whole GPU."""
        posted = self.queue.oldest_post()
        if posted and posted is self._posted and (death := self._death(posted.members)):
            return death
        self._posted = posted
        for communicator in self._native():
            if _torch.has_failed(communicator.backend):
                latest = Wait(
                    communicator.name,
                    communicator.ranks,
                    communicator.started,
                    communicator.labels[-1],
                )
                detail = "NCCL reported an error, which it has printed."
                return self._death(communicator.ranks) or self._failure(latest, detail)
        return None

    def _ask(self, method: str, *arguments: object) -> Any:
        """Call a method of the store, and note whether it answers."""
        try:
            answer = self.store.ask(method, *arguments, patience=_STORE_PATIENCE)
        except RuntimeError:
            self._lost_store = True
            raise
        self._lost_store = False
        return answer

    def _read_reports(self) -> None:
        others = sorted({rank for line in self.lifelines for rank in line.ranks} - {self.rank})
        keys = [f"report/{rank}" for rank in others]
        if keys and self._ask("check", keys):
            for rank, text in zip(others, self._ask("multi_get", keys)):
                self._reports[rank] = Report.from_data(json.loads(text))

    def _is_gone(self, rank: int) -> bool:
        return any(rank in line.ranks and line.is_gone(rank) for line in self.lifelines)

    def _death(self, needed: Sequence[int]) -> str | None:
        """The message, if any of the `needed` ranks has died."""
        gone = [rank for rank in needed if self._is_gone(rank)]
        if not gone:
            return None
        return (
            f"{_ranks(gone)} died or exited early. See its output, and the system log for an "
            f"out-of-memory kill. Last reports:{diagnosis.who_did_what(self._reports, gone)}"
        )

    def _diagnose(self, wait: Wait, waited: float) -> str | None:
        """The fault behind a long wait, or None if it may yet end."""
        reports = self._reports
        # A host that did its part of this operation is free to finish and exit.
        needs_all = wait.on_device or self._lost_connection or self._connecting
        needed = wait.members if needs_all else diagnosis.absentees(reports, self.rank)
        if death := self._death(needed):
            return death
        if fault := diagnosis.divergence(reports, self.rank):
            return fault
        # A host that only its device holds up may still go on to join torch's collective.
        # Gloo counts sends too, so a report that is a moment old could mislead.
        is_settled = not wait.on_device and waited > GRACE
        if is_settled and (fault := diagnosis.deadlock_with_user_call(reports, self.rank)):
            return fault
        if waited > _SUSPICIOUS_SECONDS:
            self._warn_if_suspicious(wait)
        return self._stall(wait) if waited > self.timeout else None

    def _warn_if_suspicious(self, wait: Wait) -> None:
        if wait != self._warned_of and (text := diagnosis.suspicion(self._reports, self.rank)):
            self._warned_of = wait
            with contextlib.suppress(ShardweaveWarning):  # A filter may make it an error.
                warnings.warn(text, ShardweaveWarning, stacklevel=1)

    def _stall(self, wait: Wait) -> str:
        """The message for a wait that has outlasted the timeout."""
        reports = self._reports
        overdue = f"{self.rank} waited more than {self.timeout:g} s for {wait.label}"
        if self._lost_store:  # The reports are too old to blame a rank by.
            return f"Rank {overdue}, and {SILENCE}. Last reports:{diagnosis.who_did_what(reports)}"
        late = diagnosis.culprits(reports, self.rank)
        if late:
            cause = _ranks(late)
        elif reports.keys() >= set(wait.members):
            cause = "The network"
        else:
            cause = "A rank's start"
        return (
            f"{cause} stalled: rank {overdue}. If that is expected, "
            f"raise init(timeout=...).{diagnosis.who_did_what(reports, late)}"
        )

    def _trip(self, fault: str) -> None:
        """Publish a fault, and close every communicator so that the training thread raises it."""
        with self._tripping:
            if self.fault:
                return
            with contextlib.suppress(RuntimeError):  # The first explanation stands for all ranks.
                patience = 0 if self._lost_store else GRACE
                answer = self.store.ask("compare_set", "fault", "", fault, patience=patience)
                fault = answer.decode()
            self.fault = fault
            for communicator in self.communicators:
                communicator.hang_up()
            if user_calls.current(_main_frame()):
                user_calls.interrupt(fault)
            backends = [communicator.backend for communicator in self._native()]
            for hardware in {communicator.hardware for communicator in self._native()}:
                hardware.poison()
                backends += _torch.process_group_backends(hardware.place)
            if not teardown.abort_together(backends):
                teardown.end_process(fault)
            self._tripped.set()


def _main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def _ranks(ranks: Sequence[int]) -> str:
    noun = "Ranks" if len(ranks) > 1 else "Rank"
    return f"{noun} {', '.join(map(str, ranks))}"


watchdog = Watchdog()
