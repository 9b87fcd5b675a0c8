"""The rendezvous store, for callers that must not hang with it.

Over a dead link a call to the store neither fails nor returns, and cannot be interrupted. So such
calls run on a thread that can be left behind.
"""

import functools
import os
import queue
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

import torch.distributed as dist

from shardweave import _torch

T = TypeVar("T")
SILENCE = "the rendezvous store does not answer. Check the network and the first host"


def own_store() -> _torch.Store:
    """The default store under a prefix of this attempt, since the store may outlive a restart."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"shardweave/{attempt}", _torch.default_store())


class BackgroundThread:
    """Runs calls in order on a daemon thread. Unlike a thread pool, it never delays the exit."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="shardweave store", daemon=True).start()

    def submit(self, call: Callable[[], T]) -> futures.Future[T]:
        future: futures.Future[T] = futures.Future()
        self._queue.put(functools.partial(_fulfil, future, call))
        return future

    def _serve(self) -> None:
        while True:
            run = self._queue.get()
            run()


def _fulfil(future: futures.Future[T], call: Callable[[], T]) -> None:
    try:
        future.set_result(call())
    except Exception as error:
        future.set_exception(error)


class Connection:
    """A connection to the store on which every call has a time limit.

    It is a second one, since torch's is busy for as long as a communicator connects.
    """

    def __init__(self) -> None:
        self._store, self._thread = _torch.second_connection(own_store()), BackgroundThread()

    def ask(self, method: str, *arguments: object, patience: float) -> Any:
        """Call a method of the store. After `patience` seconds, fail as it does: RuntimeError."""
        answer = self._thread.submit(lambda: getattr(self._store, method)(*arguments))
        if not futures.wait([answer], patience).done:
            raise RuntimeError(SILENCE)
        return answer.result()
