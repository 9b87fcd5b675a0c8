"""Inputs on which a region can run before any step has.

Activations are made up. An index, a mask or a kernel's seed never is: on a GPU a bad one ruins the
context or the process. Those are computed, from the real batch and from made-up activations.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from shardweave import ir
from shardweave.devices import Device
from shardweave.ir import GraphInput, Node, Ref, Value, aten, restrided
from shardweave.ir.codegen import Listing
from shardweave.ir.regions import Region
from shardweave.runtime.graphs import Call
from shardweave.state.parameter import Parameter
from shardweave.state.sharding import Buffer

# Operators that refuse some floats, or whose work depends on them, by a part of their names.
_PARTICULAR = (
    *("linalg", "cholesky", "solve", "inverse", "ormqr", "hist", "ctc_loss", "grouped"),
    *("binary_cross_entropy.", "binary_cross_entropy_backward", "masked_scatter"),
    *("multinomial", "bernoulli.default", "bernoulli.Tensor", "bernoulli_.Tensor", "binomial"),
    *("normal.Tensor", "normal.float_Tensor", "poisson", "gamma.", "dirichlet"),
)
_CASTS = (aten._to_copy.default, aten.copy_.default, aten.copy.default)


def _is_continuous(value: Value) -> bool:
    return value.meta.dtype.is_floating_point or value.meta.dtype.is_complex


class TrialInputs:
    """Makes any value of one micro-batch's graph, with no weights and no communication."""

    def __init__(self, call: Call, hardware: Device) -> None:
        self._call, self._hardware = call, hardware
        self._from_batch: set[Node] = set()  # What no weight has a part in.
        for node in call.prepared.graph.nodes:
            is_plain = not (node.collective or node.opaque)
            if is_plain and all(self._is_real(ref.value) for ref in node.refs()):
                self._from_batch.add(node)

    def _outside(self, value: Value) -> Tensor | None:
        """None for what has no value yet, or not on this rank."""
        source = value.source
        if source is None or isinstance(source, Parameter):
            return None
        if isinstance(source, GraphInput):
            return self._call.inputs[source.position]
        tensor = source.tensor if isinstance(source, Buffer) else source
        return None if tensor.is_meta else tensor

    def _is_real(self, value: Value) -> bool:
        return value.node in self._from_batch if value.node else self._outside(value) is not None

    def _is_computed(self, value: Value) -> bool:
        return self._is_real(value) or not _is_continuous(value)

    def _ancestry(self, values: Iterable[Value]) -> list[Node]:
        return ir.ancestry(values, through=self._is_computed)

    def can_run(self, region: Region) -> bool:
        """Whether the region has no effect, and takes whatever floats are made up for it."""
        nodes = [*self._ancestry(region.inputs), *region.nodes]
        read = [*region.inputs, *(ref.value for node in nodes for ref in node.refs())]
        if any(not (v.node or self._is_real(v) or _is_continuous(v)) for v in read):
            return False  # Integers that are not loaded yet.
        if any(node.opaque for node in self._ancestry(region.inputs)):
            return False
        return all(map(self._takes_any_floats, nodes))

    def _takes_any_floats(self, node: Node) -> bool:
        if node.opaque:
            return node.opaque.is_pure
        if node.collective or not node.results():  # It may have any effect.
            return False
        if node in self._from_batch:
            return True
        if node.op in _CASTS and any(_is_continuous(ref.value) for ref in node.refs()):
            return all(_is_continuous(v) or v.meta.dtype is torch.bool for v in node.results())
        is_known = node.operator.namespace in ("aten", "prims", "shardweave")
        return is_known and not any(part in node.operator.__name__ for part in _PARTICULAR)

    def tensor(self, value: Value) -> Tensor:
        sizes = self._call.sizes
        meta = value.meta.concrete(sizes)
        if not self._is_computed(value):
            return self._hardware.fill_for_timing(meta.empty())
        if value.node is None:
            outside = self._outside(value)
            assert outside is not None
            return restrided(outside.detach().to(meta.device), meta.stride)
        listing = Listing(self._ancestry([value]), [Ref.to(value)], ())
        inputs = [*map(sizes, listing.sizes), *map(self.tensor, listing.inputs)]
        return restrided(listing.module().forward(*inputs)[0], meta.stride)
