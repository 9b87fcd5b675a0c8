"""Finds the gradients that exist only if an eager region reaches them.

An expert that no token chose has no gradient in one process, and an optimizer then skips it. The
graph gives it zeros, so a step also counts who reached it.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from shardweave.capture.assembly import Gradient
from shardweave.capture.recorder import Recorder
from shardweave.ir import Entry, Ref, Tally, Value


class Flag(NamedTuple):
    """One entry of the vector in which a region's backward says what it has reached."""

    vector: Value
    position: int


Flags = frozenset[Flag]  # A gradient exists if any of them is set.


class Reach:
    """Follows backward through one trace. A value that it has no flags for always exists."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._followed = recorder, 0
        self._flags: dict[Value, Flags] = {}
        self.vectors: dict[Value, Tensor] = {}

    def note(self, vector: Value, gradients: Sequence[Value], fake: Tensor) -> None:
        """Of the node that was recorded last. `fake` is the vector as the trace holds it."""
        self._follow()
        self.vectors[vector] = fake
        for position, gradient in enumerate(gradients):
            self._flags[gradient] = frozenset([Flag(vector, position)])

    def flags_of(self, ref: Ref) -> list[Flag]:
        self._follow()
        flags = self._flags.get(ref.value, ())
        return sorted(flags, key=lambda flag: (flag.vector.number, flag.position))

    def _follow(self) -> None:
        injections, nodes = self._recorder.injections, self._recorder.nodes
        assert injections is not None
        for node in nodes[self._followed :] if self._flags else ():
            terms = [ref.value for ref in node.refs() if injections.is_gradient(ref.value)]
            if terms and all(term in self._flags for term in terms):
                flags = frozenset[Flag]().union(*(self._flags[term] for term in terms))
                self._flags.update(dict.fromkeys(node.results(), flags))
        self._followed = len(nodes)

    def tallies(self, gradients: Sequence[Gradient]) -> list[Tally]:
        """Each entry names the parameters that depend on its flag, a line for each."""
        certain = {parameter for parameter, ref in gradients if not self.flags_of(ref)}
        names: dict[Value, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        for parameter, ref in gradients:
            for vector, position in () if parameter in certain else self.flags_of(ref):
                names[vector][position].append(parameter.name)
        tallies = []
        for vector, listed in names.items():
            assert vector.node is not None
            positions = range(vector.meta.concrete().shape[0])
            entries = tuple(Entry("reached", "\n".join(listed[at])) for at in positions)
            tallies.append(Tally((Ref.to(vector),), vector.node.task, entries))
        return tallies
