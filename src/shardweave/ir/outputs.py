"""What leaves a graph: numbers to sum, tensors for the user, new state, and terms of gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from shardweave.devices import Device
from shardweave.ir.nodes import Ref, Value
from shardweave.plan.workload import Task
from shardweave.state.parameter import Parameter


@dataclass(eq=False)
class GraphOutput:
    """Something that is handed over at the end of `task`, by when its operands exist."""

    operands: tuple[Ref, ...]
    task: Task


class Entry(NamedTuple):
    """What one number of a tally stands for."""

    kind: str
    name: str = ""


@dataclass(eq=False)
class Tally(GraphOutput):
    """Its operand is a vector in fp64, which is summed over all micro-batches of all ranks."""

    entries: tuple[Entry, ...]


@dataclass(eq=False)
class Returned(GraphOutput):
    """Its operand is one tensor of the user's outputs."""


@dataclass(eq=False)
class StateUpdate(GraphOutput):
    """Its operand is copied into a buffer, or into another tensor that outlives the step."""

    target: Value  # One with a source.


class Work(NamedTuple):
    flops: float = 0.0
    moved_bytes: float = 0.0


@dataclass(eq=False)
class GradientTerm(GraphOutput):
    """One term of a parameter's gradient, which is added to what the rank has summed so far.

    Here the operand is the term itself. A subclass may take what the term is made from instead,
    and so never make it.
    """

    parameter: Parameter

    def add_to(
        self, total: Tensor | None, operands: Sequence[Tensor], hardware: Device, may_keep: bool
    ) -> Tensor:
        """The new sum, contiguous. With `may_keep`, nothing else will read the first operand."""
        (term,) = operands
        if total is not None:
            return total.add_(term)
        copy = not (may_keep and term.is_contiguous())
        layout = torch.contiguous_format
        return term.to(self.parameter.reduce_dtype, copy=copy, memory_format=layout)

    def work(self) -> Work | None:
        """What `add_to` costs, if that is worth planning for."""
        return None

    def formula(self, operands: Sequence[str]) -> str:
        """The term, for a printed graph."""
        return operands[0]
