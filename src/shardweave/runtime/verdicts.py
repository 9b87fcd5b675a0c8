"""What a step's sums say beyond its loss: failed checks, surprises and unreached parameters.

Only a graph with an assertion or an eager region has any of these, and its Python would have made
the host wait too. So here, and only then, the host reads the sums.
"""

from collections.abc import Sequence
from typing import NamedTuple

from shardweave.capture import failures
from shardweave.capture.eager_regions.effects import Surroundings
from shardweave.capture.eager_regions.nodes import Forward
from shardweave.capture.journal import Journal
from shardweave.comm.control import union
from shardweave.errors import listing
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.runtime.graphs import Call
from shardweave.runtime.tallies import Entries, Sums, entries_of_all


class Tallied(NamedTuple):
    """What the graphs of all ranks add up in a step."""

    kinds: list[Entries]
    uncertain: frozenset[str]  # The parameters that have a gradient only if a region reaches them.

    @classmethod
    def of_all(cls, mesh: ParallelMesh, occasion: str, calls: Sequence[Call]) -> "Tallied":
        own = [call.prepared.graph.tallied() for call in calls]
        kinds = entries_of_all(mesh, occasion, (each for kinds in own for each in kinds))
        uncertain = _counted(kinds)
        certain = {
            term.parameter.name
            for call, counted in zip(calls, map(_counted, own))
            for term in call.prepared.graph.gradient_terms()
            if term.parameter.name not in counted
        }
        certain = set(mesh.control.fold(occasion, sorted(certain & uncertain), union))
        return cls(kinds, frozenset(uncertain - certain))

    @property
    def may_fail(self) -> bool:
        """Whether a step may have to be taken back."""
        return any(
            entry.kind in ("surprise", "check") for entries in self.kinds for entry in entries
        )

    def unreached(self, sums: Sums) -> frozenset[str]:
        reached = (name for names in sums.nonzero("reached") for name in names.splitlines())
        return self.uncertain.difference(reached)


def _counted(kinds: Sequence[Entries]) -> set[str]:
    entries = (entry for each in kinds for entry in each if entry.kind == "reached")
    return {name for entry in entries for name in entry.name.splitlines()}


def raise_failed_check(sums: Sums, calls: Sequence[Call]) -> None:
    for text in sums.nonzero("check"):
        known = (call.graph_call.captured.values.raises.get(text) for call in calls)
        kind = next(filter(None, known), None)
        raise failures.fatal(kind, text) if kind else failures.Fatal(text)


class SavedState:
    """What a step of these calls may change, but for gradients, so that it can be taken back."""

    def __init__(self, calls: Sequence[Call]) -> None:
        updated = {id(each): each for call in calls for each in call.graph_call.updated_state()}
        self._tensors = [(each.detach(), each.detach().clone()) for each in updated.values()]
        graphs = dict.fromkeys(call.prepared.graph for call in calls)
        operators = (node.op for graph in graphs for node in graph.nodes)
        self._regions = {op.call.name: op for op in operators if isinstance(op, Forward)}
        self._journal = Journal() if self._regions else None
        self._before = self._surroundings(self._journal)

    def _surroundings(self, journal: Journal | None = None) -> dict[str, Surroundings]:
        return {
            name: Surroundings(op.call.module, op.target, op.behaviour.stashes, journal)
            for name, op in self._regions.items()
        }

    def strayed(self) -> list[str]:
        """The eager modules that have since changed a global, or anything else around them."""
        return [
            name
            for name, now in self._surroundings().items()
            if now.facts != self._before[name].facts or not now.same_tensors(self._before[name])
        ]

    def restore(self) -> None:
        for tensor, copy in self._tensors:
            tensor.copy_(copy)
        if self._journal:
            self._journal.undo()


def note_deferred(error: BaseException, calls: Sequence[Call]) -> None:
    """An operator may crash on the very values that an assertion was there to stop."""
    texts = {text for call in calls for text in call.graph_call.captured.values.raises}
    if texts:
        error.add_note(f"A deferred assertion may have failed first: {listing(sorted(texts), 3)}")
