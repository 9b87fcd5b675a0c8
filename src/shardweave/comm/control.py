"""Control messages between ranks: JSON on the host, so nothing is unpickled and no GPU waits."""

import contextlib
import json
import operator
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict, TypeVar

from shardweave import errors
from shardweave.cache import digest
from shardweave.comm.endpoint import Endpoint
from shardweave.comm.tree import Tree
from shardweave.comm.watchdog import watchdog
from shardweave.errors import RankError, ShardweaveError

T = TypeVar("T")


class _Failure(NamedTuple):
    rank: int
    kind: str  # The name of a class in `errors`.
    text: str


class _Envelope(TypedDict):
    """What some ranks have sent to one `fold`, merged."""

    doing: dict[str, int]  # Each occasion that was given, and the first rank that gave it.
    failure: _Failure | None  # Of the first rank with an error. JSON turns it into a list.
    value: object


class _Difference(NamedTuple):
    path: list[str]
    ours: object
    theirs: object


def union(ours: list[T], theirs: list[T]) -> list[T]:
    """A merge whose result grows with the distinct values, not with the ranks."""
    return ours + [each for each in theirs if each not in ours]


class Control:
    """Collectives on small Python values, by which ranks agree, or fail together.

    Each call names its `occasion`, a phrase such as "saving a checkpoint". If the ranks' occasions
    differ, or one passes an error, all raise, and the connections stay usable. Values travel as
    JSON, so tuples come back as lists, and keys as strings.
    """

    def __init__(self, ranks: Sequence[int]) -> None:
        self._communicator = Tree("control", ranks)
        # It carries nothing and is never closed, so it breaks only when a rank dies.
        self._lifeline = Endpoint("lifeline", ranks)
        self.ranks, self.index = self._communicator.ranks, self._communicator.index

    def is_gone(self, rank: int) -> bool:
        return self._lifeline.is_gone(rank)

    def fold(
        self,
        occasion: str,
        value: object,
        merge: Callable[[Any, Any], object],
        error: Exception | None = None,
    ) -> Any:
        """All ranks' values merged into one, in the order of the ranks."""

        def merge_envelopes(ours: _Envelope, theirs: _Envelope) -> _Envelope:
            doing = theirs["doing"] | ours["doing"]
            failure = ours["failure"] or theirs["failure"]
            is_sound = len(doing) == 1 and not failure
            merged = merge(ours["value"], theirs["value"]) if is_sound else None
            return {"doing": doing, "failure": failure, "value": merged}

        rank = self.ranks[self.index]
        own: _Envelope = {
            "doing": {occasion: rank},
            "failure": _failure_of(rank, error) if error else None,
            "value": value,
        }
        with watchdog.doing(watchdog.activity or occasion):
            outcome: _Envelope = self._communicator.fold(own, merge_envelopes)
        if len(outcome["doing"]) > 1:
            doers = sorted((rank, doing) for doing, rank in outcome["doing"].items())
            doings = ", while ".join(f"rank {rank} is {doing}" for rank, doing in doers)
            raise RankError(f"Ranks are out of step: {doings}. Make this call on every rank.")
        if error:
            raise error
        if outcome["failure"]:
            failure = _Failure(*outcome["failure"])
            kind: type[ShardweaveError] = getattr(errors, failure.kind)
            raise kind(f"Rank {failure.rank} failed while {occasion}: {failure.text}")
        return outcome["value"]

    def share(self, occasion: str, value: object = None) -> list[Any]:
        """Every rank's `value`. That grows with the ranks, so a steady step uses `fold`."""
        values: list[Any] = self.fold(occasion, [value], operator.add)
        return values

    def agree(self, occasion: str, facts: Mapping[str, object]) -> None:
        """Raise on every rank, with the first difference, unless all hold the same facts."""
        if len(self.fold(occasion, [digest(facts)], union)) > 1:
            views = self.share(occasion, json.loads(json.dumps(facts, default=str)))
            rank, view = next((r, view) for r, view in zip(self.ranks, views) if view != views[0])
            found = _first_difference(views[0], view)
            raise RankError(
                f"Ranks disagree on {' > '.join(found.path)}: rank {self.ranks[0]} has "
                f"{found.ours}, rank {rank} has {found.theirs}. Build the same model and pass the "
                "same options on every rank."
            )

    def settle(self, occasion: str, error: Exception | None = None) -> None:
        """A barrier. If any rank passes an error, all raise."""
        self.fold(occasion, [], union, error)

    @contextlib.contextmanager
    def together(self, occasion: str) -> Iterator[None]:
        """A block of local work that fails on every rank if it fails on one."""
        failure = None
        try:
            with watchdog.doing(occasion):
                yield
        except Exception as error:
            failure = error
        self.settle(occasion, failure)


def _failure_of(rank: int, error: Exception) -> _Failure:
    """One of shardweave's errors keeps its class on the other ranks. Any other is a `RankError`."""
    for kind in type(error).__mro__:
        if kind.__module__ == errors.__name__:
            return _Failure(rank, kind.__name__, str(error))
    text = "".join(traceback.format_exception_only(error)).strip()
    return _Failure(rank, RankError.__name__, text)


def _first_difference(ours: object, theirs: object) -> _Difference:
    if isinstance(ours, list) and isinstance(theirs, list):
        ours, theirs = dict(enumerate(ours)), dict(enumerate(theirs))
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in {**ours, **theirs}:
            left, right = ours.get(key, "nothing"), theirs.get(key, "nothing")
            if left != right:
                inner = _first_difference(left, right)
                return inner._replace(path=[str(key), *inner.path])
    return _Difference([], ours, theirs)
