"""A region made runnable."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.cache import digest
from shardweave.capture.captured import Sizes
from shardweave.ir import GraphOutput, Ref, Value
from shardweave.ir.codegen import Listing
from shardweave.ir.regions import Region
from shardweave.runtime.kernels import Kernel, Kernels


class Computed(NamedTuple):
    """What one run of a region has made."""

    values: dict[Value, Tensor]
    operands: Sequence[Tensor]  # Of its collective, or of its outputs one after another.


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
        self._body = Listing(region.nodes, list(map(Ref.to, self._results)), symbols)
        self._views = Listing([], operands, symbols)
        # What an output may keep for itself, because nothing else will read it.
        self.spare = {value for value in self._results if uses[value] == 1}
        self._strides: dict[Sizes, list[tuple[int, ...]]] = {}
        self._largest: dict[Sizes, int] = {}

    def signature(self, sizes: Sizes) -> str:
        """Equal for regions that do the same work."""
        kinds = [type(output).__name__ for output in self.region.outputs]
        return digest([self._body.key, self._views.key, kinds, list(map(sizes, self._symbols))])

    def largest_bytes(self, sizes: Sizes) -> int:
        """Of the tensors that the body makes."""
        if sizes not in self._largest:
            metas = (value.meta for node in self.region.nodes for value in node.results())
            self._largest[sizes] = max((meta.concrete(sizes).nbytes for meta in metas), default=0)
        return self._largest[sizes]

    def compile(self, kernels: Kernels) -> "CompiledRegion":
        self._run_body: Kernel = kernels.get(self._body, self._mode)
        self._run_views: Kernel = kernels.get(self._views, self._mode)
        return self

    def run(self, fetch: Callable[[Value], Tensor], sizes: Sizes) -> Computed:
        """`fetch` gives the region's inputs."""
        body, views = self._body, self._views
        values: dict[Value, Tensor] = {}
        if body.steps:
            if sizes not in self._strides:
                self._strides[sizes] = [v.meta.concrete(sizes).stride for v in self._results]
            tensors = self._run_body(*map(sizes, body.sizes), *map(fetch, body.inputs))
            for value, tensor, stride in zip(self._results, tensors, self._strides[sizes]):
                values[value] = restrided(tensor, stride)
        if not views.results:
            return Computed(values, ())
        inputs = [values[value] if value in values else fetch(value) for value in views.inputs]
        return Computed(values, self._run_views(*map(sizes, views.sizes), *inputs))


def restrided(tensor: Tensor, stride: tuple[int, ...]) -> Tensor:
    """Other regions were compiled for the traced strides, which a kernel need not keep."""
    if tensor.stride() == stride:
        return tensor
    if all(size < 2 or a == b for size, a, b in zip(tensor.shape, tensor.stride(), stride)):
        return tensor.as_strided(tensor.shape, stride)
    return tensor.new_empty_strided(tensor.shape, stride).copy_(tensor)
