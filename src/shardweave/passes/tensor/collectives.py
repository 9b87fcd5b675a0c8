"""The three ways in which tensor ranks pass activations to each other."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardweave.comm.endpoint import Pending
from shardweave.ir import Collective, CollectiveCall, Node, TensorMeta
from shardweave.state.cuts import Along, Cut


class TensorCollective(Collective):
    """Parts may differ in length. On the wire each has that of the first, which is the longest."""

    axis = "tensor"
    verb: str

    def __init__(self, module: str, whole: TensorMeta, along: Along | None = None) -> None:
        self.name, self._whole, self._along = f"{self.verb} in {module}", whole, along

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

    def _stack(self, call: CollectiveCall, like: Tensor) -> tuple[Tensor, list[Tensor]]:
        """A row for each rank, and a view of that rank's part in it."""
        along, shape = self._concrete(call.sizes), self._whole.concrete(call.sizes).shape
        shapes = [torch.Size(along.shape_on(shape, rank)) for rank in range(along.cut.ranks)]
        allocate = like.new_empty if shapes[0] == shapes[-1] else like.new_zeros
        stack = allocate(len(shapes), max(1, shapes[0].numel()))
        return stack, [row[: own.numel()].view(own) for row, own in zip(stack, shapes)]


class AllGather(TensorCollective):
    verb = "all-gather"

    def start(self, call: CollectiveCall, operands: Sequence[Tensor]) -> Pending[Sequence[Tensor]]:
        (own,), (dim, cut) = operands, self._concrete(call.sizes)
        stack, parts = self._stack(call, own)
        parts[call.communicator.index].copy_(own)

        def join(_: None) -> Sequence[Tensor]:
            whole = self._whole.concrete(call.sizes).empty()
            for rank, part in enumerate(parts):
                cut.put(whole, dim, rank, part)
            return [whole]

        return call.communicator.all_gather([stack.view(torch.uint8)], call.label).then(join)


class ReduceScatter(TensorCollective):
    verb = "reduce-scatter"

    def start(self, call: CollectiveCall, operands: Sequence[Tensor]) -> Pending[Sequence[Tensor]]:
        (term,), (dim, cut) = operands, self._concrete(call.sizes)
        stack, parts = self._stack(call, term)
        for rank, part in enumerate(parts):
            cut.take(term, dim, rank, part)
        shape = parts[call.communicator.index].shape
        started = call.communicator.reduce_scatter([_summable(stack)], call.label)
        return started.then(lambda rows: [rows[0].view(term.dtype)[: shape.numel()].view(shape)])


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
