"""The three ways in which tensor ranks pass activations to each other."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardweave.comm.endpoint import Pending
from shardweave.ir import Collective, CollectiveCall, ConcreteMeta, Node, TensorMeta
from shardweave.state.cuts import Along, Cut


class _Wire:
    """How a tensor travels: as a stack, with each rank's part in a row.

    Parts may differ in length. Every row has that of the first, which is the longest.
    """

    def __init__(self, whole: ConcreteMeta, along: Along) -> None:
        self._whole, (self._dim, self._cut) = whole, along
        self._shapes = [torch.Size(along.shape_on(whole.shape, r)) for r in range(along.cut.ranks)]
        self._is_even = self._shapes[0] == self._shapes[-1]
        # Then a contiguous tensor is its own stack, and nothing is copied.
        self._is_in_order = (
            self._is_even
            and self._shapes[0].numel() > 0
            and math.prod(whole.shape[: along.dim]) == 1
            and [run.outer for run in along.cut.runs] == [1]
        )

    def new_stack(self) -> Tensor:
        allocate, whole = torch.empty if self._is_even else torch.zeros, self._whole
        shape = len(self._shapes), max(1, self._shapes[0].numel())
        return allocate(shape, dtype=whole.dtype, device=whole.device)

    def part(self, row: Tensor, rank: int) -> Tensor:
        return row[: self._shapes[rank].numel()].view(self._shapes[rank])

    def stacked(self, whole: Tensor) -> Tensor:
        if self._is_in_order:
            return whole.contiguous().view(len(self._shapes), -1)
        stack = self.new_stack()
        for rank, row in enumerate(stack):
            self._cut.take(whole, self._dim, rank, self.part(row, rank))
        return stack

    def joined(self, stack: Tensor) -> Tensor:
        if self._is_in_order:
            return stack.view(self._whole.shape)
        whole = self._whole.empty()
        for rank, row in enumerate(stack):
            self._cut.put(whole, self._dim, rank, self.part(row, rank))
        return whole


class TensorCollective(Collective):
    axis = "tensor"
    verb: str

    def __init__(self, module: str, whole: TensorMeta, along: Along | None = None) -> None:
        self.name, self._whole, self._along = f"{self.verb} in {module}", whole, along
        self._wires: dict[object, _Wire] = {}  # By sizes.

    def payload_bytes(self, node: Node) -> int:
        return self._whole.nbytes

    def peak_bytes(self, node: Node) -> int:
        return 2 * self._whole.nbytes

    def description(self, sizes: Callable[[Any], Any]) -> object:
        """What all ranks along the axis must agree on."""
        whole = self._whole.concrete(sizes)
        return self.name, whole.shape, str(whole.dtype), self._along and self._concrete(sizes)

    def _concrete(self, sizes: Callable[[Any], Any]) -> Along:
        assert self._along is not None
        dim, cut = self._along
        return Along(dim, Cut.of([list(map(sizes, run)) for run in cut.runs], cut.ranks))

    def _wire(self, sizes: Callable[[Any], Any]) -> _Wire:
        if sizes not in self._wires:
            self._wires[sizes] = _Wire(self._whole.concrete(sizes), self._concrete(sizes))
        return self._wires[sizes]


class AllGather(TensorCollective):
    verb = "all-gather"

    def start(self, call: CollectiveCall, operands: Sequence[Tensor]) -> Pending[Sequence[Tensor]]:
        (own,), wire = operands, self._wire(call.sizes)
        stack = wire.new_stack()
        wire.part(stack[call.communicator.index], call.communicator.index).copy_(own)
        started = call.communicator.all_gather([stack.view(torch.uint8)], call.label)
        return started.then(lambda _: [wire.joined(stack)])


class ReduceScatter(TensorCollective):
    verb = "reduce-scatter"

    def start(self, call: CollectiveCall, operands: Sequence[Tensor]) -> Pending[Sequence[Tensor]]:
        (term,), wire, rank = operands, self._wire(call.sizes), call.communicator.index
        dtype = term.dtype
        started = call.communicator.reduce_scatter([_summable(wire.stacked(term))], call.label)
        return started.then(lambda rows: [wire.part(rows[0].view(dtype), rank)])


class AllReduce(TensorCollective):
    verb = "all-reduce"

    def payload_bytes(self, node: Node) -> int:
        return 2 * self._whole.nbytes

    def start(self, call: CollectiveCall, operands: Sequence[Tensor]) -> Pending[Sequence[Tensor]]:
        total = operands[0].clone(memory_format=torch.contiguous_format)
        started = call.communicator.all_reduce([_summable(total.view(-1))], call.label)
        return started.then(lambda _: [total])


def _summable(tensor: Tensor) -> Tensor:
    """No backend sums complex numbers."""
    return tensor.view(tensor.dtype.to_real()) if tensor.is_complex() else tensor
