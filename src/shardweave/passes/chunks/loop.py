"""The node that runs a head and its loss, a chunk of tokens at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.devices import Device
from shardweave.ir import Graph, Node, Opaque, Value, restrided
from shardweave.ir.codegen import Listing
from shardweave.ir.opaque import Compiler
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
        self._size, self.most_tokens = size, _torch.example_value(size)
        results = [ref for output in body.outputs for ref in output.operands]
        self._listing = Listing(body.nodes, results, [size])
        self._places = [inputs.index(value) for value in self._listing.inputs]
        self._uncompiled = self._compiled = self._listing.module().forward
        self._sizes: dict[int, tuple[list[int], bool]] = {}

    def __repr__(self) -> str:
        return f"{self.name} {self._listing.key}"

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
        self._compiled = compiler(self._listing, self._body.mode)
        self._sizes.clear()

    def __call__(self, *operands: Any) -> list[Tensor]:
        scored, rows, constants = operands
        count = len(rows[0])
        totals: list[Any] = [None] * len(self._kinds)
        for chunk in self._chunks(scored, count):
            inputs = [*(tensor[chunk].contiguous() for tensor in rows), *constants]
            self._add(totals, self._run(inputs), chunk, count, has_gaps=scored is not None)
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

    def _run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        tokens = len(inputs[0])
        if tokens not in self._sizes:
            self._sizes[tokens] = self._evaluated(tokens)
        sizes, can_use_compiled = self._sizes[tokens]
        kernel: Callable[..., Sequence[Tensor]] = self._uncompiled
        tensors = [inputs[place] for place in self._places]
        if can_use_compiled:
            kernel = self._compiled
            strides = (meta.concrete().stride for meta in self._listing.metas)
            tensors = list(map(restrided, tensors, strides))
        return kernel(*sizes, *tensors)

    def _evaluated(self, tokens: int) -> tuple[list[int], bool]:
        """The listing's sizes, and whether the conditions hold under which it was compiled."""
        import sympy

        bound = {_torch.original_symbol(self._size): sympy.Integer(tokens)}
        sizes = [int(_torch.original_symbol(size).xreplace(bound)) for size in self._listing.sizes]
        conditions = _torch.size_conditions(self._body.mode)
        return sizes, tokens > 1 and all(each.xreplace(bound) for each in conditions)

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
