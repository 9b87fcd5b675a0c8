"""The operations that a host has handed to its device, and that the device has not finished."""

import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from shardweave._torch import Work
from shardweave.comm.diagnosis import TimedWait, Wait
from shardweave.devices import Event


class _Posted(NamedTuple):
    wait: Wait
    works: Sequence[Work]


class _Awaited(NamedTuple):
    wait: Wait
    event: Event  # Recorded right after the stream was told to wait for the operation.


class DeviceQueue:
    """The native collectives that the device may not have finished.

    The training thread adds them, and the watchdog's thread removes those that have ended. Once one
    is awaited, an event replaces its works: NCCL's `Work` keeps its outputs alive, and counts as
    completed after an error.
    """

    def __init__(self) -> None:
        self._posted: dict[tuple[str, int], _Posted] = {}
        self._awaited: deque[_Awaited] = deque()
        self._oldest: TimedWait | None = None

    def post(self, wait: Wait, works: Sequence[Work]) -> None:
        self._posted[wait.communicator, wait.number] = _Posted(wait, works)

    def awaited(self, wait: Wait, event: Event) -> None:
        self._awaited.append(_Awaited(wait, event))
        self._posted.pop((wait.communicator, wait.number), None)

    def oldest_wait(self) -> TimedWait | None:
        """What the device must finish next, and since when that has been so."""
        while self._awaited and self._awaited[0].event.query():
            self._awaited.popleft()
        if not self._awaited:
            self._oldest = None
        elif self._oldest is None or self._oldest.wait is not self._awaited[0].wait:
            self._oldest = TimedWait(self._awaited[0].wait, time.monotonic())
        return self._oldest

    def oldest_post(self) -> Wait | None:
        """An unfinished operation that nothing awaits yet. Loading a kernel still waits for it."""
        for key in list(self._posted):
            posted = self._posted.get(key)  # The training thread may have removed it since.
            if posted and not all(work.is_completed() for work in posted.works):
                return posted.wait
            self._posted.pop(key, None)
        return None
