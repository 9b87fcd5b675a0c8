"""The operations that a host has handed to its device, and that the device has not finished."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from shardweave.comm.diagnosis import Wait
from shardweave.devices import Event


class DeviceQueue:
    """The training thread adds to it, and the watchdog's thread takes from it.

    Once an operation is awaited only an event stands for it. NCCL's `Work` owns its outputs, and
    counts as completed after an error.
    """

    def __init__(self) -> None:
        self._posted: dict[tuple[str, int], tuple[Wait, Sequence[Any]]] = {}
        self._awaited: deque[tuple[Wait, Event]] = deque()
        self._oldest: tuple[Wait, float] | None = None

    def post(self, wait: Wait, works: Sequence[Any]) -> None:
        self._posted[wait.communicator, wait.number] = wait, works

    def awaited(self, wait: Wait, event: Event) -> None:
        self._awaited.append((wait, event))
        self._posted.pop((wait.communicator, wait.number), None)

    def oldest_wait(self) -> tuple[Wait, float] | None:
        """What the device must finish next, and since when that has been so."""
        while self._awaited and self._awaited[0][1].query():
            self._awaited.popleft()
        if not self._awaited:
            self._oldest = None
        elif not self._oldest or self._oldest[0] is not self._awaited[0][0]:
            self._oldest = self._awaited[0][0], time.monotonic()
        return self._oldest

    def oldest_post(self) -> Wait | None:
        """An unfinished operation that nothing awaits yet. Loading a kernel still waits for it."""
        for key in list(self._posted):
            wait, works = self._posted.get(key, (None, ()))
            if not all(work.is_completed() for work in works):
                return wait
            self._posted.pop(key, None)
        return None
