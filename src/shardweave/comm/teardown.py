"""Ending native communicators without waiting for ever."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Sequence
from typing import NoReturn

from shardweave._torch import Backend

ABORT_SECONDS = 20.0


def abort_together(backends: Sequence[Backend]) -> bool:
    """Abort all at once, and return whether they ended in time.

    One by one would deadlock, since an abort waits for the whole GPU.
    """
    threads = [threading.Thread(target=_abort, args=(each,), daemon=True) for each in backends]
    try:
        for thread in threads:
            thread.start()
    except RuntimeError:  # The interpreter is exiting, and starts no more threads.
        return False
    deadline = time.monotonic() + ABORT_SECONDS
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
    return not any(thread.is_alive() for thread in threads)


def _abort(backend: Backend) -> None:
    with contextlib.suppress(RuntimeError):  # It has failed already.
        backend.abort()


def end_process(fault: str) -> NoReturn:
    """Print a fault that the training thread will never get to raise, and exit at once."""
    print(f"shardweave: {fault}", file=sys.stderr, flush=True)
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(1)
