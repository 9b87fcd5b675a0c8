"""A region made runnable."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor, fx

from shardweave import _torch
from shardweave.cache import digest
from shardweave.capture.captured import Sizes
from shardweave.ir import GraphOutput, Node, Ref, Value, restrided
from shardweave.ir.codegen import Listing
from shardweave.ir.regions import Region
from shardweave.runtime.kernels import Kernel, Kernels


class Computed(NamedTuple):
    """What one run of a region has made."""

    values: dict[Value, Tensor]
    operands: Sequence[Tensor]  # Of its collective, or of its outputs one after another.


class _Stretch:
    """Nodes that are compiled together, or one opaque node with the views that it reads."""

    def __init__(
        self, nodes: Sequence[Node], results: Sequence[Value], symbols: Sequence[torch.SymInt]
    ) -> None:
        self._opaque = nodes[0] if nodes[0].opaque else None
        if self._opaque:
            self._results = self._opaque.results()
            self.listing = Listing([], list(self._opaque.refs()), symbols)
        else:
            self._results = list(results)
            self.listing = Listing(nodes, list(map(Ref.to, results)), symbols)
        self._strides: dict[Sizes, list[tuple[int, ...]]] = {}
        self.kernel: Kernel

    def run(
        self, values: dict[Value, Tensor], fetch: Callable[[Value], Tensor], sizes: Sizes
    ) -> None:
        """Adds its results to `values`, which has those of the stretches before it."""
        listing = self.listing
        if sizes not in self._strides:
            self._strides[sizes] = [value.meta.concrete(sizes).stride for value in self._results]
        inputs = (values[value] if value in values else fetch(value) for value in listing.inputs)
        tensors = self.kernel(*map(sizes, listing.sizes), *inputs)
        if self._opaque and (op := self._opaque.opaque):
            operands = iter(tensors)
            arguments = fx.node.map_aggregate(
                self._opaque.args, lambda a: next(operands) if isinstance(a, Ref) else sizes(a)
            )
            tensors = op(*arguments)
        for value, tensor, stride in zip(self._results, tensors, self._strides[sizes]):
            values[value] = restrided(tensor, stride)


def _stretches(
    nodes: Sequence[Node], results: Sequence[Value], symbols: Sequence[torch.SymInt]
) -> list[_Stretch]:
    """Cut at each opaque node. A stretch gives what later ones read, and its part of `results`."""
    runs = [list(run) for _, run in groupby(nodes, key=lambda node: node.opaque and node)]
    stretches, wanted = list[_Stretch](), dict.fromkeys(results)
    for run in reversed(runs):
        own = {value for node in run for value in node.results()}
        stretches.insert(0, _Stretch(run, [value for value in wanted if value in own], symbols))
        wanted.update(dict.fromkeys(ref.value for node in run for ref in node.refs()))
    return stretches


class CompiledRegion:
    """A body that computes a region's nodes, then views that shape what leaves the graph.

    Its values always have the strides that were traced. It can run once it has been `compile`d.
    """

    def __init__(
        self, region: Region, symbols: Sequence[torch.SymInt], mode: _torch.FakeTensorMode
    ) -> None:
        self.region, self._symbols, self._mode = region, symbols, mode
        operands = list(region.collective.refs()) if region.collective else []
        self.outputs: list[tuple[GraphOutput, slice]] = []  # With where its operands are.
        for output in region.outputs:
            self.outputs.append(
                (output, slice(len(operands), len(operands) + len(output.operands)))
            )
            operands += output.operands
        own = {value for node in region.nodes for value in node.results()}
        uses = Counter([*region.exports, *(ref.value for ref in operands)])
        self._results = [value for value in uses if value in own]
        self._body = _stretches(region.nodes, self._results, symbols)
        self._views = Listing([], operands, symbols)
        # What an output may keep for itself, because nothing else will read it.
        self.spare = {value for value in self._results if uses[value] == 1}
        self._largest: dict[Sizes, int] = {}

    def signature(self, sizes: Sizes) -> str:
        """Equal for regions that do the same work."""
        kinds = [type(output).__name__ for output in self.region.outputs]
        body = [stretch.listing.key for stretch in self._body]
        body += [repr(node.op) for node in self.region.nodes if node.opaque]
        return digest([*body, self._views.key, kinds, list(map(sizes, self._symbols))])

    def largest_bytes(self, sizes: Sizes) -> int:
        """Of the tensors that the body makes."""
        if sizes not in self._largest:
            metas = (value.meta for node in self.region.nodes for value in node.results())
            self._largest[sizes] = max((meta.concrete(sizes).nbytes for meta in metas), default=0)
        return self._largest[sizes]

    def compile(self, kernels: Kernels) -> "CompiledRegion":
        for stretch in self._body:
            stretch.kernel = kernels.get(stretch.listing, self._mode)
        for node in self.region.nodes:
            if node.opaque:
                node.opaque.compile(kernels.get)
        self._run_views: Kernel = kernels.get(self._views, self._mode)
        return self

    def run(self, fetch: Callable[[Value], Tensor], sizes: Sizes) -> Computed:
        """`fetch` gives the region's inputs."""
        views = self._views
        values: dict[Value, Tensor] = {}
        for stretch in self._body:
            stretch.run(values, fetch, sizes)
        if not views.results:
            return Computed(values, ())
        inputs = [values[value] if value in values else fetch(value) for value in views.inputs]
        return Computed(values, self._run_views(*map(sizes, views.sizes), *inputs))
