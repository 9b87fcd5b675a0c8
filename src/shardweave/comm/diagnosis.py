"""Works out why ranks are stuck, from what each last reported.

These are pure functions of the reports, which are keyed by rank and may be old or missing.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_MOST_SHOWN = 8
_EVERY_RANK = "Give every rank the same number of batches, and make each call on every rank."
_SAME_ORDER = "All ranks must run the same modules, and call shardweave, in the same order."


class Wait(NamedTuple):
    """One operation on a communicator, for which a rank may have to wait."""

    communicator: str
    members: Sequence[int]
    number: int  # How many operations the communicator had started, this one included.
    label: str
    on_device: bool = False  # If so, a member that has started it may only have queued it.


class TimedWait(NamedTuple):
    wait: Wait
    since: float  # By `time.monotonic`.


class History(NamedTuple):
    """What a rank has started on one communicator."""

    started: int
    latest_labels: Sequence[str]


class UserCall(NamedTuple):
    """A call into `torch.distributed` that the user has made, and that has not returned."""

    function: str
    group: str | None  # Set only if the call cannot return until every member has made it too.


class Report(NamedTuple):
    """What one rank is doing. Its watchdog publishes this through the store, as JSON."""

    activity: str
    wait: Wait | None
    history: Mapping[str, History]  # By the name of the communicator.
    # For each of torch's own process groups, how many collectives it has started.
    group_counts: Mapping[str, int]
    user_call: UserCall | None

    @classmethod
    def from_data(cls, data: Sequence[Any]) -> "Report":
        """The inverse of `json.dumps`, which writes each record as a list."""
        activity, wait, history, group_counts, user_call = data
        return cls(
            activity,
            Wait(*wait) if wait else None,
            {name: History(*each) for name, each in history.items()},
            group_counts,
            UserCall(*user_call) if user_call else None,
        )

    def started(self, communicator: str) -> int:
        return self.history[communicator].started if communicator in self.history else 0

    def labels(self, communicator: str) -> dict[int, str]:
        """The labels of the latest operations, by `Wait.number`."""
        if communicator not in self.history:
            return {}
        history = self.history[communicator]
        first = history.started - len(history.latest_labels) + 1
        return dict(enumerate(history.latest_labels, start=first))

    def __str__(self) -> str:
        return f"{self.activity}, waiting for {self.wait.label}" if self.wait else self.activity


def who_did_what(reports: Mapping[int, Report], first: Sequence[int] = ()) -> str:
    """A line for each of a few ranks, starting with `first`, to end a message with."""
    ranks = list(dict.fromkeys([*first, *sorted(reports)]))[:_MOST_SHOWN]
    return "".join(f"\n  rank {rank}: {reports[rank]}" for rank in ranks if rank in reports)


def absentees(reports: Mapping[int, Report], rank: int) -> list[int]:
    """The ranks that have not yet started what `rank` waits for."""
    wait = reports[rank].wait
    if wait is None:
        return []
    return [
        member
        for member in wait.members
        if member in reports and reports[member].started(wait.communicator) < wait.number
    ]


def culprits(reports: Mapping[int, Report], rank: int) -> list[int]:
    """The ranks at the end of the chain of waits: awaited, and waiting for nobody."""
    seen, frontier = {rank}, [rank]
    while frontier:
        fresh = set(absentees(reports, frontier.pop())) - seen
        seen |= fresh
        frontier += fresh
    ends = [other for other in seen - {rank} if not absentees(reports, other)]
    wait = reports[rank].wait
    if not ends and wait and wait.on_device:  # All have queued it, so look for who is not waiting.
        ends = [member for member in wait.members if member in reports and not reports[member].wait]
    return sorted(ends)


def _groups_ahead(reports: Mapping[int, Report], rank: int, other: int) -> list[str]:
    """The process groups in which `other` has started a collective that `rank` has not."""
    own, theirs = reports[rank].group_counts, reports[other].group_counts
    return [group for group in own if theirs.get(group, 0) > own[group]]


def deadlock_with_user_call(reports: Mapping[int, Report], rank: int) -> str | None:
    """Proof that `rank` waits for a rank that is waiting for it, in one of torch's collectives."""
    for other in absentees(reports, rank):
        call = reports[other].user_call
        if call and call.group in _groups_ahead(reports, rank, other):
            return (
                f"Ranks are waiting for each other: rank {other} is in torch.distributed."
                f"{call.function}, which rank {rank} has not called. {_EVERY_RANK}"
                f"{who_did_what(reports, [rank, other])}"
            )
    return None


def suspicion(reports: Mapping[int, Report], rank: int) -> str | None:
    """A warning about what looks like a deadlock with a call of the user's, but may yet end."""
    for other in culprits(reports, rank):
        call = reports[other].user_call
        if call or _groups_ahead(reports, rank, other):
            what = "has started a collective"
            if call:
                what = f"is in torch.distributed.{call.function}"
            return (
                f"Ranks may be waiting for each other: rank {rank} waits for rank {other}, which "
                f"{what} of its own. {_EVERY_RANK}{who_did_what(reports, [rank, other])}"
            )
    return None


def divergence(reports: Mapping[int, Report], rank: int) -> str | None:
    """Proof that `rank`'s wait cannot end. Old reports cannot fake one, since counts only grow."""
    return _different_labels(reports, rank) or _cycle_of_waits(reports, rank)


def _different_labels(reports: Mapping[int, Report], rank: int) -> str | None:
    wait = reports[rank].wait
    assert wait is not None
    own = reports[rank].labels(wait.communicator)
    for other in (member for member in wait.members if member in reports):
        theirs = reports[other].labels(wait.communicator)
        for number in sorted(own.keys() & theirs.keys()):
            if own[number] != theirs[number]:
                return (
                    f"Ranks took different paths: rank {rank} started {own[number]} where rank "
                    f"{other} started {theirs[number]}. {_SAME_ORDER}"
                    f"{who_did_what(reports, [rank, other])}"
                )
    return None


def _cycle_of_waits(reports: Mapping[int, Report], rank: int) -> str | None:
    seen: set[int] = set()
    frontier = [rank]
    while frontier:
        for other in set(absentees(reports, frontier.pop())) - seen:
            if other == rank:
                lines = who_did_what(reports, [rank, *seen])
                return f"Ranks are waiting for each other. {_SAME_ORDER}{lines}"
            seen.add(other)
            frontier.append(other)
    return None
