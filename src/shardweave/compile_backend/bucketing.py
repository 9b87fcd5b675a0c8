"""Decides which collectives merge and where each bucket starts.

Operators that do real work, or have effects, are fixed: they keep their order. Collectives, and
the light operators around them, are movable. Each is given a position, which is the index of the
fixed operator that it comes just before. Sizes and dependencies alone decide, never timings, so
ranks that compile at different moments reach the same answer.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import fx

from shardweave import _torch
from shardweave.compile_backend import reading
from shardweave.compile_backend.operators import GATHER
from shardweave.compile_backend.options import Options
from shardweave.compile_backend.reading import Collective
from shardweave.plan import buckets
from shardweave.plan.machine import Link

_NOMINAL_LINKS = {"cpu": Link(4e-4, 1e9), "cuda": Link(3e-5, 1e11)}


@dataclass(eq=False)
class Bucket:
    """Collectives of one kind and group that run as one."""

    members: list[Collective]
    start: int = 0  # The position at which it starts.

    @property
    def nbytes(self) -> int:
        return sum(member.nbytes for member in self.members)


class _Family(NamedTuple):
    """What collectives must have in common to merge."""

    kind: str
    group: str
    average: bool
    device: torch.device
    dtype: torch.dtype | None  # None for gathers, which move bytes and so may mix dtypes.


def entry_of(module: str, entries: Sequence[Sequence[str]]) -> int | None:
    """The index of the manual bucket that a module belongs to, if any.

    A pattern matches a run of components of the module's name. The longest pattern wins, and of
    equally long ones the first.
    """
    parts = module.split(".")
    best, longest = None, 0
    for index, entry in enumerate(entries):
        for pattern in entry:
            wanted = pattern.split(".")
            firsts = range(len(parts) - len(wanted) + 1)
            matches = any(all(map(fnmatchcase, parts[first:], wanted)) for first in firsts)
            if matches and len(wanted) > longest:
                best, longest = index, len(wanted)
    return best


def _is_fence(node: fx.Node) -> bool:
    """An operator with an effect that the graph does not show. No collective moves across one."""
    if node.target is torch.ops.higher_order.with_effects:
        return True
    if not isinstance(node.target, _torch.OpOverload):
        return False
    return node.target.namespace not in ("aten", "prims", "_c10d_functional") and node.is_impure()


def _is_movable(node: fx.Node, depths: dict[fx.Node, int]) -> bool:
    """Whether it is light work on the nodes in `depths`: inputs, and other movable nodes."""
    sources = node.all_input_nodes
    if not sources or not all(source in depths for source in sources):
        return False
    if reading.is_light(node):
        return True
    # Summing two reduced gradients must not make either of them urgent.
    is_sum = node.target is torch.ops.aten.add.Tensor
    return is_sum and all(depths[source] > 0 for source in sources)


class Arrangement:
    """A graph's buckets and fixed operators, worked out on construction. The graph is not edited.

    Every bucket starts once all its inputs exist, and no later than its first result is needed.
    The last fixed operator is the graph's output.
    """

    def __init__(self, graph: fx.Graph, options: Options) -> None:
        found = reading.collectives(graph)
        self.buckets: list[Bucket] = []
        self.fixed: list[fx.Node] = []
        self._movable: list[fx.Node] = []
        # For each node, the first position at which it can exist, and the last by which it must.
        self._ready: dict[fx.Node, int] = {}
        self._needed: dict[fx.Node, float] = defaultdict(lambda: math.inf)
        depths = self._classify(graph, found)
        device = found[0].result.device.type if found else "cpu"
        link = _NOMINAL_LINKS.get(device, _NOMINAL_LINKS["cpu"])
        self._entries = options.buckets
        self._bucket_bytes = options.bucket_bytes or buckets.natural_bucket_bytes(link)
        self.window_bytes = options.max_inflight_bytes or 3 * self._bucket_bytes
        if options.max_inflight_bytes and not options.bucket_bytes:
            self._bucket_bytes = min(self._bucket_bytes, self.window_bytes // 2)
        # A collective that feeds another has a lower depth, so equal depths are independent.
        for depth in sorted({depths[each.start] for each in found}):
            self._place([each for each in found if depths[each.start] == depth])

    def needed(self, bucket: Bucket) -> int:
        """The position by which a bucket must have finished."""
        return int(min(self._needed[member.wait] for member in bucket.members))

    def _classify(self, graph: fx.Graph, found: Sequence[Collective]) -> dict[fx.Node, int]:
        """Sort nodes into fixed and movable, and note when each is ready and needed.

        Returns each movable node's depth: the most waits on a path of movable nodes to it.
        """
        starts, waits = {each.start for each in found}, {each.wait for each in found}
        edited = reading.edited_inputs(graph)
        depths = {node: 0 for node in graph.find_nodes(op="placeholder") if node not in edited}
        after_fence = 0
        waits_since_fence: list[fx.Node] = []
        for node in graph.nodes:
            sources = node.all_input_nodes
            if node.op == "placeholder":
                self._ready[node] = 0
            elif node in starts or node in waits or _is_movable(node, depths):
                depths[node] = max(depths.get(source, 0) for source in sources)
                self._ready[node] = after_fence if node in starts else 0
                self._movable.append(node)
                if node in waits:
                    depths[node] += 1
                    waits_since_fence.append(node)
            else:
                position = len(self.fixed)
                self.fixed.append(node)
                self._ready[node] = position + 1
                if _is_fence(
                    node
                ):  # Earlier collectives end before it, and later ones start after.
                    sources = sources + waits_since_fence
                    after_fence, waits_since_fence = position + 1, []
                for source in sources:
                    self._needed[source] = min(self._needed[source], position)
        for node in reversed(self._movable):
            self._needed[node] = min(self._needed[node], len(self.fixed) - 1)
            for source in node.all_input_nodes:
                self._needed[source] = min(self._needed[source], self._needed[node])
        return depths

    def _place(self, level: Sequence[Collective]) -> None:
        """Make the buckets of the collectives of one depth. Lower depths are already placed."""
        for node in self._movable:
            sources_ready = max(self._ready[source] for source in node.all_input_nodes)
            self._ready[node] = max(self._ready[node], sources_ready)
        families = defaultdict(list)
        for each in level:
            dtype = None if each.kind == GATHER else each.result.dtype
            family = _Family(each.kind, each.group, each.average, each.result.device, dtype)
            families[family].append(each)
        for family, members in families.items():
            gathering = family.kind == GATHER
            # Gathers merge in the order of their use, and reductions in that of their inputs.
            positions = self._needed if gathering else self._ready
            members.sort(key=lambda each: positions[each.start])
            made = [Bucket(merged) for merged in self._merge(members, gathering)]
            made.sort(key=self.needed)
            self._choose_starts(made, gathering)
            self._delay_users(made)
            self.buckets += made

    def _choose_starts(self, made: Sequence[Bucket], gathering: bool) -> None:
        """As early as their inputs allow, except that gathers stay within the window."""
        for bucket in made:
            bucket.start = max(self._ready[member.start] for member in bucket.members)
        if gathering:
            needed_at = [self.needed(bucket) for bucket in made]
            sizes = [bucket.nbytes for bucket in made]
            for bucket, start in zip(made, buckets.prefetch(needed_at, sizes, self.window_bytes)):
                bucket.start = max(bucket.start, start)

    def _delay_users(self, made: Sequence[Bucket]) -> None:
        """What reads a bucket starts with the next one, so that it is not waited for at once."""
        starts = sorted(bucket.start for bucket in made)
        for bucket in made:
            next_start = starts[min(bisect_right(starts, bucket.start), len(starts) - 1)]
            ready = min(next_start, self.needed(bucket))
            for member in bucket.members:
                self._ready[member.wait] = ready

    def _merge(self, family: Sequence[Collective], gathering: bool) -> Iterator[list[Collective]]:
        """The members of each bucket: by the user's entries, and by size where none matches."""
        by_entry = defaultdict(list)
        for each in family:
            by_entry[entry_of(each.module, self._entries) if self._entries else None].append(each)
        merge = buckets.merge if gathering else buckets.merge_towards_end
        for entry, members in by_entry.items():
            for run in self._independent(members):
                if entry is not None:
                    yield run
                    continue
                demands = [buckets.Demand(each.nbytes, None) for each in run]
                for part in merge(demands, self._bucket_bytes):
                    yield run[part.start : part.stop]

    def _independent(self, members: Sequence[Collective]) -> Iterator[list[Collective]]:
        """Runs in which every input exists before any result is needed."""
        run: list[Collective] = []
        run_ready, run_needed = 0, math.inf
        for each in members:
            ready, needed = self._ready[each.start], self._needed[each.wait]
            if max(run_ready, ready) > min(run_needed, needed):
                yield run
                run, run_ready, run_needed = [], 0, math.inf
            run.append(each)
            run_ready, run_needed = max(run_ready, ready), min(run_needed, needed)
        yield run
