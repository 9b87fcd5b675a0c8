"""What is traced: the model with its loss, and one micro-batch with all that is assumed of it."""

import functools
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from shardweave import _torch
from shardweave.capture import batches, failures, loss
from shardweave.capture.assertions import Trial
from shardweave.capture.authorship import Authorship
from shardweave.capture.guards import Snapshot
from shardweave.capture.journal import Journal
from shardweave.capture.obstacles import Findings, Variable
from shardweave.errors import CaptureError
from shardweave.state.sharding import Sharding


@dataclass(frozen=True)
class CaptureTarget:
    """The model and the loss that are captured, whatever the batch."""

    sharding: Sharding
    loss_fn: loss.LossFunction
    boundaries: Sequence[str]  # A segment begins and ends with each call of these modules.
    needs_graph: bool = False  # Whether the step as a whole may not run eagerly.
    predicts: bool = False  # Whether `loss_fn` returns outputs alone, and no loss.

    @functools.cached_property
    def authors(self) -> Authorship:
        function = getattr(self.loss_fn, "func", self.loss_fn)  # Inside a `partial`.
        classes = (base for m in self.sharding.model.modules() for base in type(m).__mro__)
        return Authorship([function, *classes])

    def snapshot(self, journal: Journal | None = None) -> Snapshot:
        roots = {"model": self.sharding.model, "loss_fn": self.loss_fn}
        roots |= _torch.global_module_hooks()
        return Snapshot(roots, self.authors, self.sharding, journal)

    def run(self, batch: object, share: Tensor) -> loss.Reading:
        read = loss.read_prediction if self.predicts else loss.read
        return read(self.loss_fn(self.sharding.model, batch), share)

    def refusal(self, kind: type[CaptureError], reason: str) -> CaptureError:
        return failures.located(kind, reason, self.loss_fn)


class InputDim(NamedTuple):
    """One dimension of one of a graph's inputs."""

    position: int
    dim: int


@dataclass(frozen=True)
class Example:
    """The micro-batch that is traced. The values of its tensors count only where a guard says so."""

    data: Any
    inputs: Sequence[Tensor]  # Its share, the tensors of `data`, then those in Python state.
    training: bool
    # The positions of the inputs that hold only ones. With None, attention stays as written.
    ones: Set[int] | None
    has_values: bool  # Or else nothing is computed from it.
    varying: Mapping[InputDim, str] = field(default_factory=dict)  # Symbols for its own sizes.
    is_symbolic: bool = False  # Whether sizes that follow from its values get symbols too.
    keeps_sizes_free: bool = False  # Whether fixing a symbol is an obstacle.
    findings: Findings = field(default_factory=Findings)
    known: Mapping[Variable, Tensor] = field(
        default_factory=dict
    )  # Read in place of the real ones.
    trial: Trial | None = None

    @property
    def own_count(self) -> int:
        """How many of the inputs are not from Python state."""
        return 1 + len(batches.tensors_in(self.data))

    def symbol_values(self) -> dict[str, int]:
        return {name: self.inputs[at].shape[dim] for (at, dim), name in self.varying.items()}
