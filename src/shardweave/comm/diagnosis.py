"""From what each rank last reported, to why they are stuck."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

_MOST_SHOWN = 8


class Wait(NamedTuple):
    communicator: str
    members: Sequence[int]
    number: int  # How many operations the communicator had started, this one included.
    label: str
    on_device: bool = False  # If so, a member that has started it may only have queued it.


class UserCall(NamedTuple):
    """A call into `torch.distributed` that the user has made, and that has not returned."""

    function: str
    group: str | None  # Set only if the call cannot return until every member has made it too.


class Report(NamedTuple):
    activity: str
    wait: Wait | None
    # For each communicator, how many operations it has started, and the labels of the latest.
    history: Mapping[str, tuple[int, Sequence[str]]]
    # For each of torch's own process groups, how many collectives it has started.
    group_counts: Mapping[str, int]
    user_call: UserCall | None

    @classmethod
    def from_data(cls, data: Sequence[Any]) -> "Report":
        return cls(
            data[0], data[1] and Wait(*data[1]), data[2], data[3], data[4] and UserCall(*data[4])
        )

    def started(self, communicator: str) -> int:
        return self.history[communicator][0] if communicator in self.history else 0

    def labels(self, communicator: str) -> dict[int, str]:
        count, latest = self.history.get(communicator, (0, ()))
        return dict(enumerate(latest, start=count - len(latest) + 1))

    def __str__(self) -> str:
        return f"{self.activity}, waiting for {self.wait.label}" if self.wait else self.activity


def who_did_what(reports: Mapping[int, Report], first: Sequence[int] = ()) -> str:
    ranks = list(dict.fromkeys([*first, *sorted(reports)]))[:_MOST_SHOWN]
    return "".join(f"\n  rank {rank}: {reports[rank]}" for rank in ranks if rank in reports)


def absentees(reports: Mapping[int, Report], rank: int) -> Iterator[int]:
    """The ranks that have not yet started what `rank` waits for."""
    if wait := reports[rank].wait:
        for member in wait.members:
            if member in reports and reports[member].started(wait.communicator) < wait.number:
                yield member


def culprits(reports: Mapping[int, Report], rank: int) -> list[int]:
    """The ranks at the end of the chain of waits: awaited, and waiting for nobody."""
    seen, frontier = {rank}, [rank]
    while frontier:
        fresh = set(absentees(reports, frontier.pop())) - seen
        seen |= fresh
        frontier += fresh
    ends = [other for other in seen - {rank} if not any(True for _ in absentees(reports, other))]
    wait = reports[rank].wait
    if not ends and wait and wait.on_device:  # All have queued it, so look for who is not waiting.
        ends = [member for member in wait.members if member in reports and not reports[member].wait]
    return sorted(ends)


def _groups_ahead(reports: Mapping[int, Report], rank: int, other: int) -> list[str]:
    """The groups of torch's in which `other` has started a collective that `rank` has not."""
    own, theirs = reports[rank].group_counts, reports[other].group_counts
    return [group for group in own if theirs.get(group, 0) > own[group]]


_EVERY_RANK = "Give every rank the same number of batches, and make each call on every rank."


def deadlock_with_user_call(reports: Mapping[int, Report], rank: int) -> str | None:
    """Proof that a rank which `rank` waits for is itself waiting for `rank`, in torch's collective."""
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
    """What looks like such a deadlock, but may yet end."""
    for other in culprits(reports, rank):
        call = reports[other].user_call
        if call or _groups_ahead(reports, rank, other):
            what = (
                f"is in torch.distributed.{call.function}" if call else "has started a collective"
            )
            return (
                f"Ranks may be waiting for each other: rank {rank} waits for rank {other}, which "
                f"{what} of its own. {_EVERY_RANK}{who_did_what(reports, [rank, other])}"
            )
    return None


def divergence(reports: Mapping[int, Report], rank: int) -> str | None:
    """Proof that `rank` waits in vain. Stale reports cannot fake one, since counts only grow."""
    wait = reports[rank].wait
    assert wait is not None
    remedy = "All ranks must run the same modules, and call shardweave, in the same order."
    own = reports[rank].labels(wait.communicator)
    for other in (member for member in wait.members if member in reports):
        theirs = reports[other].labels(wait.communicator)
        for number in sorted(own.keys() & theirs.keys()):
            if own[number] != theirs[number]:
                return (
                    f"Ranks took different paths: rank {rank} started {own[number]} where rank "
                    f"{other} started {theirs[number]}. {remedy}{who_did_what(reports, [rank, other])}"
                )
    seen: set[int] = set()
    frontier = [rank]
    while frontier:
        for other in set(absentees(reports, frontier.pop())) - seen:
            if other == rank:
                return f"Ranks are waiting for each other. {remedy}{who_did_what(reports, [rank, *seen])}"
            seen.add(other)
            frontier.append(other)
    return None
