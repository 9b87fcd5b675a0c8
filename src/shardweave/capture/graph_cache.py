"""The graphs captured so far, and which of them holds for a given micro-batch."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardweave.capture import audit, batches, capturing, failures, guards
from shardweave.capture.batches import Microbatch
from shardweave.capture.captured import (
    AuditTrail,
    CapturedGraph,
    GraphCall,
    ReadOptimizer,
    Shapes,
    is_all_ones,
)
from shardweave.capture.guards import Snapshot
from shardweave.capture.tracing import CaptureTarget, Example, InputDim
from shardweave.errors import CaptureError, ShardweaveWarning
from shardweave.ir import Graph
from shardweave.state.tensors.operands import plain

# After this many captures the step is clearly not settling: say so, and stop compiling.
MOST_COMPILED = 12
_MOST_KEPT = 32


class _Query(NamedTuple):
    """A micro-batch, with all that decides which graph it needs."""

    target: CaptureTarget
    data: Any
    passed: list[Tensor]  # Its own tensors, where the user left them.
    inputs: list[Tensor]  # The same on the device, and then the tensors in Python state.
    shapes: Shapes
    facts: list[Any]
    training: bool
    step: int


class GraphCache:
    """Owns the graphs of one model. None is handed out unless its guards hold."""

    def __init__(self, run_passes: Callable[[Graph], None], is_imagined: bool = False) -> None:
        """An imagined step is too large for this host, so no part of it is computed."""
        self._run_passes, self._is_imagined = run_passes, is_imagined
        self.captures = 0
        self.graphs: list[CapturedGraph] = []  # The most recently used first.
        self._surprises = 0  # Audits that have found a change before it did harm.

    def resolve(
        self,
        target: CaptureTarget,
        microbatches: Sequence[Microbatch],
        training: bool,
        step: int = 0,
    ) -> list[GraphCall]:
        """`step` counts the steps from 1, and is 0 for an example that will not run."""
        sharding = target.sharding
        hardware = sharding.mesh.hardware
        state = target.snapshot()
        settings = guards.torch_state(sharding)
        common = [
            "training",
            training,
            "predicting",
            target.predicts,
            "torch's settings",
            settings,
            *state.facts,
        ]
        calls = []
        for data, share in microbatches:
            passed = [torch.full((), share, device=hardware.place), *batches.tensors_in(data)]
            own = [batches.on_device(tensor, hardware) for tensor in passed]
            outline = batches.map_tensors(lambda t: f"{t.dim()} {t.dtype} {t.requires_grad}", data)
            rest = Snapshot({"batch": outline}, target.authors)
            inputs = [*own, *state.tensors, *rest.tensors]
            shapes = tuple(tuple(tensor.shape) for tensor in own)
            query = _Query(
                target, data, passed, inputs, shapes, common + rest.facts, training, step
            )
            captured = self._graph_for(query)
            sizes = captured.sizes(shapes)
            assert sizes is not None
            calls.append(GraphCall(captured, shapes, sizes, list(map(plain, inputs))))
        return calls

    def _graph_for(self, query: _Query) -> CapturedGraph:
        family = [each for each in self.graphs if each.facts == query.facts]
        found = next((each for each in family if each.suits(query.shapes, query.passed)), None)
        if found:
            self.graphs.remove(found)
            if found.trail.is_due(query.step) and not self._passes_audit(found.trail, query):
                family.remove(found)
                found = None
        found = found or self._capture(query, family)
        self.graphs = [found, *self.graphs[: _MOST_KEPT - 1]]
        return found

    def _passes_audit(self, trail: AuditTrail, query: _Query) -> bool:
        """Trace again and compare. False asks for a new capture; if steps were wrong, it raises."""
        hollow = trail.example.inputs
        example = trail.example._replace(
            data=query.data, inputs=[*hollow, *query.inputs[len(hollow) :]]
        )
        try:
            again = audit.Outline.of(capturing.retrace(query.target, example).graph)
            difference = trail.outline.difference(again)
        except failures.Fatal:
            raise
        except CaptureError:
            difference = "whether it can be captured"
        if difference is None:
            trail.traced_at, trail.unaudited_since = query.step, None
            return True
        refusal = query.target.refusal(
            CaptureError,
            f"something that cannot be watched changes {difference}, such as a library's global, an "
            "environment variable, a file or a clock",
        )
        if trail.unaudited_since is not None:
            raise failures.Stale(
                f"Since step {trail.unaudited_since} at the earliest, steps have run a graph that "
                f"no longer holds, as step {query.step} has found. {refusal} "
                "Keep that value in the model or in the closure of loss_fn, and go back to a "
                f"checkpoint from before step {trail.unaudited_since}."
            )
        self._surprises += 1
        if self._surprises > 1:
            raise refusal
        return False

    def _capture(self, query: _Query, family: Sequence[CapturedGraph]) -> CapturedGraph:
        """`family` are the graphs that differ from the one wanted only in their tensors."""
        self.captures += 1
        if self.captures == MOST_COMPILED:
            cause = "a shape or an optimizer's setting"
            if self.graphs and not family:
                cause = guards.first_change(self.graphs[0].facts, query.facts)
            warnings.warn(
                f"The step has been captured {MOST_COMPILED} times, last because {cause} changed. "
                "New regions now run uncompiled. Keep a value that changes often in a tensor.",
                ShardweaveWarning,
                stacklevel=1,
            )
        if varying := _varying_sizes(query.shapes, [each.shapes for each in family]):
            try:
                return self._capture_with(query, varying)
            except (CaptureError, RuntimeError, TypeError, NotImplementedError):
                pass  # Not all code takes symbolic sizes. A fault of its own shows again below.
        return self._capture_with(query, {})

    def _capture_with(self, query: _Query, varying: dict[InputDim, str]) -> CapturedGraph:
        ones = None
        if not self._is_imagined:
            ones = {at for at, tensor in enumerate(query.passed) if is_all_ones(tensor)}
        example = Example(query.data, query.inputs, query.training, varying, ones)
        trace, example, optimizers, stashes = capturing.capture(query.target, example)
        own = query.inputs[: len(query.shapes)]
        hollow = [tensor.new_empty(()).expand(tensor.shape) for tensor in own]
        trail = AuditTrail(
            example._replace(data=None, inputs=hollow), audit.Outline.of(trace.graph), query.step
        )
        self._run_passes(trace.graph)
        return CapturedGraph(
            graph=trace.graph,
            form=trace.form,
            symbols=trace.symbols,
            facts=query.facts,
            shapes=query.shapes,
            assumptions=trace.assumptions,
            optimizers=list(map(ReadOptimizer.of, optimizers)),
            stashes=stashes,
            trail=trail,
        )


def _varying_sizes(shapes: Shapes, earlier: Sequence[Shapes]) -> dict[InputDim, str]:
    """Sizes that have changed become symbols, and those that changed alike share one."""
    names: dict[tuple[int, ...], str] = {}
    varying = {}
    for position, shape in enumerate(shapes):
        for dim, size in enumerate(shape):
            history = (size, *(other[position][dim] for other in earlier))
            if len(set(history)) > 1 and size > 1:
                varying[InputDim(position, dim)] = names.setdefault(history, f"size{len(names)}")
    return varying
