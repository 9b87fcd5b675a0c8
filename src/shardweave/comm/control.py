"""Small talk between ranks: JSON on the host, so nothing is unpickled and no GPU waits."""

import contextlib
import json
import operator
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypedDict

from shardweave import errors
from shardweave.cache import digest
from shardweave.comm.endpoint import Endpoint
from shardweave.comm.tree import Tree
from shardweave.comm.watchdog import watchdog
from shardweave.errors import RankError, ShardweaveError


class _Envelope(TypedDict):
    doing: dict[str, int]  # Each occasion that ranks came for, and the first to come for it.
    failure: tuple[int, str, str] | None  # The first rank with an error, its class and its text.
    value: Any


def union(ours: list[Any], theirs: list[Any]) -> list[Any]:
    """A merge whose result grows with the distinct values, not with the ranks."""
    return ours + [each for each in theirs if each not in ours]


class Control:
    """Ranks that come for different occasions, or with an error, all raise, and all can go on."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self._communicator = Tree("control", ranks)
        self._lifeline = Endpoint("lifeline", ranks)
        self.ranks, self.index = self._communicator.ranks, self._communicator.index

    def is_gone(self, rank: int) -> bool:
        return self._lifeline.is_gone(rank)

    def fold(
        self,
        occasion: str,
        value: Any,
        merge: Callable[[Any, Any], Any],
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
            "failure": (rank, *_described(error)) if error else None,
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
            rank, name, text = outcome["failure"]
            kind: type[ShardweaveError] = getattr(errors, name)
            raise kind(f"Rank {rank} failed while {occasion}: {text}")
        return outcome["value"]

    def share(self, occasion: str, value: Any = None) -> list[Any]:
        """Every rank's `value`. That grows with the ranks, so a steady step uses `fold`."""
        values: list[Any] = self.fold(occasion, [value], operator.add)
        return values

    def agree(self, occasion: str, facts: Mapping[str, Any]) -> None:
        """Raise on every rank, with the first difference, unless all hold the same facts."""
        if len(self.fold(occasion, [digest(facts)], union)) > 1:
            views = self.share(occasion, json.loads(json.dumps(facts, default=str)))
            rank, view = next((r, view) for r, view in zip(self.ranks, views) if view != views[0])
            path, ours, theirs = _first_difference(views[0], view)
            raise RankError(
                f"Ranks disagree on {' > '.join(path)}: rank {self.ranks[0]} has {ours}, rank "
                f"{rank} has {theirs}. Build the same model and pass the same options on every rank."
            )

    def settle(self, occasion: str, error: Exception | None = None) -> None:
        """Meet with no value. If any rank brings an error, all raise."""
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


def _described(error: Exception) -> tuple[str, str]:
    for kind in type(error).__mro__:
        if kind.__module__ == errors.__name__:
            return kind.__name__, str(error)
    return RankError.__name__, "".join(traceback.format_exception_only(error)).strip()


def _first_difference(ours: Any, theirs: Any) -> tuple[list[str], Any, Any]:
    if isinstance(ours, list) and isinstance(theirs, list):
        ours, theirs = dict(enumerate(ours)), dict(enumerate(theirs))
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in {**ours, **theirs}:
            left, right = ours.get(key, "nothing"), theirs.get(key, "nothing")
            if left != right:
                path, left, right = _first_difference(left, right)
                return [str(key), *path], left, right
    return [], ours, theirs
