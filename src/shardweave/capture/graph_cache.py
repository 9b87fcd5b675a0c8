"""The graphs captured so far, and which of them holds for a given micro-batch."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.capture import audit, batches, capturing, failures, guards, masks
from shardweave.capture.attention import Assumptions
from shardweave.capture.batches import Microbatch
from shardweave.capture.guards import Snapshot
from shardweave.capture.stashes import Stash
from shardweave.capture.tracing import CaptureTarget, Example
from shardweave.errors import CaptureError, ShardweaveWarning
from shardweave.ir import SYMBOLIC, Graph
from shardweave.passes import products
from shardweave.state.tensors.operands import plain

# After this many captures the step is clearly not settling: say so, and stop compiling.
RESTLESS = 12
_MOST_KEPT = 32

Shapes = tuple[tuple[int, ...], ...]


class Sizes:
    """The values of a graph's symbols for one micro-batch."""

    def __init__(self, values: dict[Any, Any]) -> None:
        self._values = values
        self._known: dict[Any, Any] = {}

    def of(self, expression: Any) -> Any:
        if expression not in self._known:
            value = expression.xreplace(self._values)
            kind = int if value.is_Integer else float if value.is_number else bool
            self._known[expression] = kind(value)
        return self._known[expression]

    def __call__(self, size: Any) -> Any:
        return self.of(_torch.expression(size)) if isinstance(size, SYMBOLIC) else size


@dataclass
class _Record:
    """What keeps a graph true to the Python that it stands for."""

    example: Example  # With no values in it.
    outline: audit.Outline
    optimizers: list[tuple[torch.optim.Optimizer, list[Any]]]  # Those it read, with their settings.
    stashes: list[Stash]
    steps: int = 0  # That it has served.
    traced_at: int = 0  # The step at which a trace last gave this graph.
    unaudited_since: int | None = None  # The first step that it has served since then.


@dataclass(eq=False)
class CapturedGraph:
    facts: list[Any]
    shapes: Shapes
    varying: dict[tuple[int, int], str]
    graph: Graph
    symbols: dict[str, torch.SymInt]
    assumptions: Assumptions
    record: "_Record"
    derived: dict[Any, Any] = field(default_factory=dict)  # What others have made of the graph.
    _checked: dict[tuple[Shapes, int], Sizes | None] = field(default_factory=dict)

    def sizes(self, shapes: Shapes) -> Sizes | None:
        """None if the graph does not hold for tensors of these shapes."""
        # Compiling may add conditions, after which earlier answers no longer count.
        conditions = _torch.size_conditions(self.graph.mode) if self.symbols else []
        key = shapes, len(conditions)
        if key not in self._checked:
            self._checked[key] = self._solve(shapes, conditions)
        return self._checked[key]

    def suits(self, shapes: Shapes, own: Sequence[Tensor]) -> bool:
        """`own` are the micro-batch's tensors where the user left them, by position."""
        if any(_settings(optimizer) != were for optimizer, were in self.record.optimizers):
            return False
        expected = self.assumptions.ones.items()
        return all(_is_all_ones(own[at]) == was for at, was in expected) and bool(
            self.sizes(shapes)
        )

    def _solve(self, shapes: Shapes, conditions: Sequence[Any]) -> Sizes | None:
        values: dict[str, int] = {}
        for at, (shape, traced) in enumerate(zip(shapes, self.shapes)):
            for dim, size in enumerate(shape):
                name = self.varying.get((at, dim))
                expected = values.setdefault(name, max(size, 2)) if name else traced[dim]
                if size != expected:
                    return None
        if not values:
            return Sizes({})
        import sympy

        symbols = {
            _torch.original_symbol(self.symbols[n]): sympy.Integer(v) for n, v in values.items()
        }
        sizes = Sizes(symbols)
        if not all(map(sizes.of, conditions)):
            return None
        dropped = self.assumptions.dropped.values()
        return sizes if all(masks.pattern_of(ref, sizes) is was for ref, was in dropped) else None


def _settings(optimizer: torch.optim.Optimizer) -> list[Any]:
    """Tensors are read afresh in each step, so they count only by identity."""
    return [
        (key, id(value) if isinstance(value, Tensor) else repr(value))
        for group in optimizer.param_groups
        for key, value in group.items()
        if key != "params"
    ]


def _is_all_ones(tensor: Tensor) -> bool:
    """As far as the host can tell without waiting for a GPU."""
    return tensor.is_cpu and not tensor.is_floating_point() and bool((tensor == 1).all())


class Call(NamedTuple):
    """A micro-batch, ready to run."""

    variant: CapturedGraph
    shapes: Shapes
    sizes: Sizes
    given: list[Tensor]


class GraphCache:
    def __init__(self, subject: CaptureTarget, imagined: bool = False) -> None:
        """An `imagined` step is too large for this host, so no part of it is computed."""
        self.subject, self._imagined = subject, imagined
        self.captures = 0
        self._kept: list[CapturedGraph] = []  # The most recently used first.
        self._surprises = 0  # Audits that have found a change before it did harm.

    def resolve(
        self, microbatches: Sequence[Microbatch], training: bool, step: int = 0
    ) -> list[Call]:
        """`step` counts the steps from 1, and is 0 for an example that will not run."""
        sharding = self.subject.sharding
        hardware = sharding.mesh.hardware
        state = self.subject.snapshot()
        common = [
            "training",
            training,
            "torch's settings",
            guards.torch_state(sharding),
            *state.facts,
        ]
        calls = []
        for data, share in microbatches:
            passed = [torch.full((), share, device=hardware.place), *batches.tensors_in(data)]
            own = [batches.on_device(tensor, hardware) for tensor in passed]
            outline = batches.map_tensors(lambda t: f"{t.dim()} {t.dtype} {t.requires_grad}", data)
            rest = Snapshot({"batch": outline}, self.subject.authors)
            given = [*own, *state.tensors, *rest.tensors]
            shapes = tuple(tuple(tensor.shape) for tensor in own)
            facts = common + rest.facts
            family = [variant for variant in self._kept if variant.facts == facts]
            variant = next((each for each in family if each.suits(shapes, passed)), None)
            if variant:
                self._kept.remove(variant)
                if not self._passes_audit(variant, data, given, step):
                    family.remove(variant)
                    variant = None
            if not variant:
                ones = {at for at, tensor in enumerate(passed) if _is_all_ones(tensor)}
                variant = self._capture(data, given, facts, shapes, ones, family, training)
                variant.record.traced_at = step
            self._kept = [variant, *self._kept[: _MOST_KEPT - 1]]
            sizes = variant.sizes(shapes)
            assert sizes is not None
            calls.append(Call(variant, shapes, sizes, list(map(plain, given))))
        return calls

    def note_step(self, calls: Sequence[Call], step: int) -> None:
        for variant in {call.variant for call in calls}:
            record = variant.record
            record.steps += 1
            for stash in record.stashes:
                stash.void()
            if record.traced_at != step and record.unaudited_since is None:
                record.unaudited_since = step

    def _passes_audit(
        self, variant: CapturedGraph, data: Any, given: list[Tensor], step: int
    ) -> bool:
        """Trace again before a graph's 1st, 2nd, 4th, 8th... step. False asks for a new capture."""
        record = variant.record
        if record.traced_at == step or (record.steps + 1).bit_count() > 1:
            return True
        own = record.example.given
        example = record.example._replace(data=data, given=[*own, *given[len(own) :]])
        try:
            again = audit.Outline.of(capturing.retrace(self.subject, example).graph)
            difference = record.outline.difference(again)
        except failures.Fatal:
            raise
        except CaptureError:
            difference = "whether it can be captured"
        if difference is None:
            record.traced_at, record.unaudited_since = step, None
            return True
        cause = (
            f"something that cannot be watched changes {difference}, such as a library's global, an "
            "environment variable, a file or a clock"
        )
        if record.unaudited_since is not None:
            raise failures.Stale(
                f"Since step {record.unaudited_since} at the earliest, steps have run a graph that "
                f"no longer holds, as step {step} has found. {self.subject.refusal(CaptureError, cause)} "
                "Keep that value in the model or in the closure of loss_fn, and go back to a "
                f"checkpoint from before step {record.unaudited_since}."
            )
        self._surprises += 1
        if self._surprises > 1:
            raise self.subject.refusal(CaptureError, cause)
        return False

    def _capture(
        self,
        data: Any,
        given: list[Tensor],
        facts: list[Any],
        shapes: Shapes,
        ones: set[int],
        family: Sequence[CapturedGraph],
        training: bool,
    ) -> CapturedGraph:
        self.captures += 1
        if self.captures == RESTLESS:
            cause = "a shape or an optimizer's setting"
            if self._kept and not family:
                cause = guards.first_change(self._kept[0].facts, facts)
            warnings.warn(
                f"The step has been captured {RESTLESS} times, last because {cause} changed. New "
                "regions now run uncompiled. Keep a value that changes often in a tensor.",
                ShardweaveWarning,
                stacklevel=1,
            )
        # Dimensions that have changed become symbols; those that changed alike share one.
        histories = {
            (at, dim): (size, *(other.shapes[at][dim] for other in family))
            for at, shape in enumerate(shapes)
            for dim, size in enumerate(shape)
        }
        names: dict[tuple[int, ...], str] = {}
        varying = {
            place: names.setdefault(history, f"size{len(names)}")
            for place, history in histories.items()
            if len(set(history)) > 1 and history[0] > 1
        }

        def variant(varying: dict[tuple[int, int], str]) -> CapturedGraph:
            known = None if self._imagined else ones
            example = Example(data, given, training, varying, known)
            trace, example, optimizers, stashes = capturing.capture(self.subject, example)
            hollow = [tensor.new_empty(()).expand(tensor.shape) for tensor in given[: len(shapes)]]
            record = _Record(
                example._replace(data=None, given=hollow),
                audit.Outline.of(trace.graph),
                [(optimizer, _settings(optimizer)) for optimizer in optimizers],
                stashes,
            )
            products.multiply_outer_products(trace.graph)
            products.choose_library(trace.graph, self.subject.sharding.mesh.hardware)
            graph, symbols, assumptions = trace.graph, trace.symbols, trace.assumptions
            return CapturedGraph(facts, shapes, varying, graph, symbols, assumptions, record)

        if varying:
            try:
                return variant(varying)
            except (CaptureError, RuntimeError, TypeError, NotImplementedError):
                pass  # Not all code takes symbolic sizes. A fault of its own shows again below.
        return variant({})
