"""Decides which collectives merge and where each bucket starts.

Operators that do real work, or have effects, are fixed: they keep their order and are the clock
by which everything else is placed. Sizes and dependencies alone decide, never timings, so ranks
that compile at different moments reach the same answer.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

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
    members: list[Collective]
    start: int = 0  # Just before this fixed operator.

    @property
    def nbytes(self) -> int:
        return sum(member.nbytes for member in self.members)


def entry_of(module: str, entries: Sequence[Sequence[str]]) -> int | None:
    """The manual bucket whose name is the longest run of components in `module`."""
    parts = module.split(".")
    matches = [
        (len(wanted), -index)
        for index, entry in enumerate(entries)
        for wanted in (pattern.split(".") for pattern in entry)
        for first in range(len(parts) - len(wanted) + 1)
        if all(map(fnmatchcase, parts[first:], wanted))
    ]
    return -max(matches)[1] if matches else None


def _is_fence(node: fx.Node) -> bool:
    """An operator with an effect that the graph does not show. No collective moves across one."""
    if node.target is torch.ops.higher_order.with_effects:
        return True
    is_foreign = isinstance(node.target, _torch.OpOverload) and node.target.namespace not in (
        "aten",
        "prims",
        "_c10d_functional",
    )
    return is_foreign and node.is_impure()


class Arrangement:
    def __init__(self, graph: fx.Graph, options: Options) -> None:
        found = reading.collectives(graph)
        self.buckets: list[Bucket] = []
        self.fixed: list[fx.Node] = []
        self._of_start = {each.start: each for each in found}
        self._movable: list[fx.Node] = []
        self._ready: dict[fx.Node, int] = {}  # The first position at which a node can be had.
        self._needed: dict[fx.Node, float] = defaultdict(lambda: math.inf)
        depths = self._survey(graph, {each.wait for each in found})
        link = _NOMINAL_LINKS.get(
            found[0].result.device.type if found else "", _NOMINAL_LINKS["cpu"]
        )
        self._entries = options.buckets
        self._bucket_bytes = options.bucket_bytes or buckets.natural_bucket_bytes(link)
        self.window_bytes = options.max_inflight_bytes or 3 * self._bucket_bytes
        if options.max_inflight_bytes and not options.bucket_bytes:
            self._bucket_bytes = min(self._bucket_bytes, self.window_bytes // 2)
        # A collective that feeds another has a lower depth, so equal depths are independent.
        for depth in sorted({depths[each.start] for each in found}):
            self._place([each for each in found if depths[each.start] == depth])

    def _survey(self, graph: fx.Graph, waits: set[fx.Node]) -> dict[fx.Node, int]:
        edited = reading.edited_inputs(graph)
        depths = dict.fromkeys(
            (node for node in graph.find_nodes(op="placeholder") if node not in edited), 0
        )
        fence, unfenced = 0, []
        for node in graph.nodes:
            sources = node.all_input_nodes
            if node.op == "placeholder":
                self._ready[node] = 0
            elif node in self._of_start or node in waits or self._follows(node, depths):
                depths[node] = max(depths.get(source, 0) for source in sources) + (node in waits)
                self._ready[node] = fence if node in self._of_start else 0
                self._movable.append(node)
                unfenced += [node] if node in waits else []
            else:
                position = len(self.fixed)
                self.fixed.append(node)
                self._ready[node] = position + 1
                if _is_fence(node):
                    fence, sources, unfenced = position + 1, sources + unfenced, []
                for source in sources:
                    self._needed[source] = min(self._needed[source], position)
        for node in reversed(self._movable):
            self._needed[node] = min(self._needed[node], len(self.fixed) - 1)
            for source in node.all_input_nodes:
                self._needed[source] = min(self._needed[source], self._needed[node])
        return depths

    def _follows(self, node: fx.Node, movable: dict[fx.Node, int]) -> bool:
        """Light work on inputs and on collectives' results is done when it is asked for."""
        sources = node.all_input_nodes
        if not sources or not all(source in movable for source in sources):
            return False
        # Summing two reduced gradients must not make either of them urgent.
        return reading.is_light(node) or (
            node.target is torch.ops.aten.add.Tensor and all(map(movable.get, sources))
        )

    def needed(self, bucket: Bucket) -> int:
        return int(min(self._needed[member.wait] for member in bucket.members))

    def _place(self, level: Sequence[Collective]) -> None:
        for node in self._movable:
            self._ready[node] = max(
                self._ready[node], *(self._ready[n] for n in node.all_input_nodes)
            )
        families = defaultdict(list)
        for each in level:
            mixes_dtypes = each.kind == GATHER
            families[
                each.kind,
                each.group,
                each.average,
                each.result.device,
                mixes_dtypes or each.result.dtype,
            ].append(each)
        for (kind, *_), family in families.items():
            clock = self._needed if kind == GATHER else self._ready
            family.sort(key=lambda each: clock[each.start])
            made = [Bucket(members) for members in self._merge(family, kind == GATHER)]
            made.sort(key=self.needed)
            for bucket in made:
                bucket.start = max(self._ready[member.start] for member in bucket.members)
            if kind == GATHER:
                sizes = [bucket.nbytes for bucket in made]
                for bucket, start in zip(
                    made, buckets.prefetch(list(map(self.needed, made)), sizes, self.window_bytes)
                ):
                    bucket.start = max(bucket.start, start)
            # What follows from a bucket starts with the next one, so as not to wait for it at once.
            starts = sorted(bucket.start for bucket in made)
            for bucket in made:
                later = starts[min(bisect_right(starts, bucket.start), len(starts) - 1)]
                self._ready.update(
                    (m.wait, min(later, self.needed(bucket))) for m in bucket.members
                )
            self.buckets += made

    def _merge(self, family: Sequence[Collective], gathering: bool) -> Iterator[list[Collective]]:
        by_entry = defaultdict(list)
        for each in family:
            by_entry[entry_of(each.module, self._entries) if self._entries else None].append(each)
        for entry, members in by_entry.items():
            for run in self._independent(members):
                demands = [buckets.Demand(each.nbytes, None) for each in run]
                merge = buckets.merge if gathering else buckets.merge_towards_end
                for part in (
                    merge(demands, self._bucket_bytes) if entry is None else [range(len(run))]
                ):
                    yield run[part.start : part.stop]

    def _independent(self, members: Sequence[Collective]) -> Iterator[list[Collective]]:
        """Runs in which every input exists before any result is needed."""
        run: list[Collective] = []
        ready, needed = 0, math.inf
        for each in members:
            own = self._ready[each.start], self._needed[each.wait]
            if max(ready, own[0]) > min(needed, own[1]):
                yield run
                run, ready, needed = [], 0, math.inf
            run.append(each)
            ready, needed = max(ready, own[0]), min(needed, own[1])
        yield run
