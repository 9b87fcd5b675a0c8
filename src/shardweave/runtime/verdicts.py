"""What a step's sums say beyond its loss: failed checks, surprises and unreached parameters.

Only a graph with an assertion or an eager region has any of these, and its Python would have made
the host wait too. So here, and only then, the host reads the sums.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shardweave.capture import failures
from shardweave.comm.control import union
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
    def may_surprise(self) -> bool:
        return any(entry.kind == "surprise" for entries in self.kinds for entry in entries)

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


def saved_state(calls: Sequence[Call]) -> Callable[[], None]:
    """A function that takes back what a step of these calls will have changed, but for gradients."""
    graphs = dict.fromkeys(call.prepared.graph for call in calls)
    undos = [node.opaque.saved_state() for each in graphs for node in each.nodes if node.opaque]
    updated = {id(each): each for call in calls for each in call.graph_call.updated_state()}
    undos += [functools.partial(t.detach().copy_, t.detach().clone()) for t in updated.values()]

    def undo_all() -> None:
        for undo in undos:
            undo()

    return undo_all
