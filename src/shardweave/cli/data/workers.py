"""Maps a function over a stream on all cores, in order, holding only a few items at a time."""

import itertools
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import Any, TypeVar

from shardweave.cli import die_with
from shardweave.errors import ShardweaveError

Item = TypeVar("Item")
Result = TypeVar("Result")

_function: Callable[[Any], Any]  # A worker's. It comes with the fork, so it is never pickled.


def _start(function: Callable[[Any], Any], parent: int) -> None:
    global _function
    _function = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads did not survive the fork.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    die_with(parent)


def _call(item: Any) -> Any:
    return _function(item)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def mapped(function: Callable[[Item], Result], items: Iterator[Item]) -> Iterator[Result]:
    """Workers are processes, since much of the work is Python's: templates, and lists of tokens."""
    first = list(itertools.islice(items, _cores()))
    workers, items = len(first), itertools.chain(first, items)
    if workers < 2:
        yield from map(function, items)
        return
    fork = multiprocessing.get_context("fork")
    pending: deque[Future[Result]] = deque()
    try:
        with ProcessPoolExecutor(workers, fork, _start, (function, os.getpid())) as pool:
            for item in items:
                pending.append(pool.submit(_call, item))
                if len(pending) > 2 * workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
    except BrokenExecutor:
        raise ShardweaveError(
            "A process was killed while it tokenised the data. Check that the host has free memory."
        ) from None
