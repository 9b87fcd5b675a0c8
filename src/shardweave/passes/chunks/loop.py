"""The node that runs a head and its loss, a chunk of tokens at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from shardweave.devices import Device
from shardweave.ir import Graph, Node, Opaque, Value
from shardweave.ir.opaque import Compiler
from shardweave.ir.sized import SizedKernel
from shardweave.plan import machine
from shardweave.plan.workload import Cost

Kind = Literal["rows", "sum", "product"]


class Result(NamedTuple):
    """What a chunk gives: its rows of a tensor, a term of a sum, or the two factors of such a term."""

    kind: Kind
    operands: Sequence[Value]


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """Chunks are summed as a kernel sums within one: in fp32 at least."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


class Loop(Opaque):
    """Its arguments are flags for the scored tokens or None, tensors of rows, and constants.

    The rows of a token that is not scored are zeros.
    """

    is_pure = True

    def __init__(
        self,
        name: str,
        body: Graph,
        inputs: Sequence[Value],
        kinds: Sequence[Kind],
        size: torch.SymInt,
        hardware: Device,
    ) -> None:
        """`body` has one output for each of `kinds`. `size` stands for a chunk's, at most as traced."""
        self.name, self._body, self._kinds, self._hardware = name, body, kinds, hardware
        self._kernel = SizedKernel(body, inputs, size)
        self.most_tokens = self._kernel.traced_size

    def __repr__(self) -> str:
        return f"{self.name} {self._kernel.key}"

    def cost(self, node: Node, device: machine.Device, cost_of: Callable[[Graph], Cost]) -> Cost:
        """As if every token were scored."""
        chunk = cost_of(self._body)
        seconds = chunk.seconds
        for kind, output, total in zip(self._kinds, self._body.outputs, node.results()):
            if kind == "product":
                flops = 2 * self.most_tokens * math.prod(total.meta.concrete().shape)
                read = sum(ref.meta.nbytes for ref in output.operands)
                seconds += device.seconds(flops, read + 2 * total.meta.nbytes)
        _, rows, _ = node.args
        return Cost(seconds * rows[0].meta.concrete().shape[0] / self.most_tokens, chunk.peak_bytes)

    def compile(self, compiler: Compiler) -> None:
        self._kernel.compile(compiler)

    def __call__(self, *operands: Any) -> list[Tensor]:
        scored, rows, constants = operands
        count = len(rows[0])
        totals: list[Any] = [None] * len(self._kinds)
        for chunk in self._chunks(scored, count):
            inputs = [*(tensor[chunk].contiguous() for tensor in rows), *constants]
            results = self._kernel(len(inputs[0]), inputs)
            self._add(totals, results, chunk, count, has_gaps=scored is not None)
            del results  # Or two chunks' gradients would be held at once.
        return totals

    def _chunks(self, scored: Tensor | None, count: int) -> Iterator[slice | Tensor]:
        """They are about equal. There is always one, so that every result gets its shape."""
        indices = None if scored is None else scored.nonzero().flatten()
        if indices is not None and len(indices) < count:
            yield from indices.tensor_split(max(1, -(-len(indices) // self.most_tokens)))
            return
        chunks = max(1, -(-count // self.most_tokens))
        for index in range(chunks):
            yield slice(count * index // chunks, count * (index + 1) // chunks)

    def _add(
        self,
        totals: list[Any],
        results: Sequence[Tensor],
        chunk: slice | Tensor,
        count: int,
        has_gaps: bool,
    ) -> None:
        remaining = iter(results)
        for index, (kind, result) in enumerate(zip(self._kinds, remaining)):
            total, dtype = totals[index], sum_dtype(result.dtype)
            if kind == "product":
                total = self._hardware.add_product(total, result, next(remaining), dtype)
            elif kind == "sum":
                total = result.to(dtype, copy=True) if total is None else total.add_(result)
            else:
                if total is None:
                    allocate = result.new_zeros if has_gaps else result.new_empty
                    total = allocate(count, *result.shape[1:])
                total[chunk] = result
            totals[index] = total
