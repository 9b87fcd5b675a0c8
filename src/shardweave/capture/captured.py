"""A captured graph, with the conditions under which it stands for a micro-batch."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.capture import audit, masks
from shardweave.capture.attention import Assumptions
from shardweave.capture.evaluation import Evaluator
from shardweave.capture.example import Example, InputDim
from shardweave.capture.stashes import Stash
from shardweave.capture.values import Found
from shardweave.ir import SYMBOLIC, Graph, GraphInput, StateUpdate, Value
from shardweave.state.sharding import Buffer

if TYPE_CHECKING:
    import sympy

Shapes = tuple[tuple[int, ...], ...]  # Of a micro-batch's own inputs, then of those from guards.


class Sizes:
    """The values of a graph's symbols for one micro-batch. Calling it evaluates a symbolic number."""

    def __init__(self, values: "dict[sympy.Symbol, sympy.Integer]") -> None:
        self._values = values
        self._known: dict[sympy.Expr, int | float | bool] = {}

    def of(self, expression: "sympy.Expr") -> int | float | bool:
        if expression not in self._known:
            value = expression.xreplace(self._values)
            if value.is_Integer:
                self._known[expression] = int(value)
            else:
                self._known[expression] = float(value) if value.is_number else bool(value)
        return self._known[expression]

    def as_recorded(self, size: Any) -> Any:
        """By the symbols that existed when the number was made, which is all that a guard knows."""
        return self.of(_torch.original_symbol(size)) if isinstance(size, SYMBOLIC) else size

    def __call__(self, size: Any) -> Any:
        return self.of(_torch.expression(size)) if isinstance(size, SYMBOLIC) else size


class ReadOptimizer(NamedTuple):
    """An optimizer whose settings a step has read, and so baked in."""

    optimizer: torch.optim.Optimizer
    settings: list[tuple[str, int | str]]

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer) -> "ReadOptimizer":
        """Tensors are read afresh in each step, so they count only by identity."""
        settings: list[tuple[str, int | str]] = [
            (key, id(value) if isinstance(value, Tensor) else repr(value))
            for group in optimizer.param_groups
            for key, value in group.items()
            if key != "params"
        ]
        return cls(optimizer, settings)

    def has_changed(self) -> bool:
        return self.of(self.optimizer).settings != self.settings


class Attempt(NamedTuple):
    """What a capture was asked for. A second graph for the same shows that the first was narrow."""

    varying: dict[InputDim, str]
    ones: set[int] | None


@dataclass
class AuditTrail:
    """What is needed to trace a graph again and compare, and when that was last done."""

    example: Example  # With no values in it but those that were read.
    attempt: Attempt
    outline: audit.Outline
    traced_at: int  # The step at which a trace last gave this graph.
    steps: int = 0  # That it has served.
    unaudited_since: int | None = None  # The first step that it has served since that trace.

    def is_due(self, step: int) -> bool:
        """Before a graph's 1st, 2nd, 4th, 8th... step, unless this step has traced it."""
        return self.traced_at != step and (self.steps + 1).bit_count() == 1


@dataclass(eq=False)
class CapturedGraph:
    """It may run a micro-batch only if the guards give its `facts`, and it can `bind` the tensors."""

    graph: Graph  # After the passes.
    form: Any  # Of its outputs.
    values: Found
    facts: list[Any]
    shapes: Shapes  # Of its own inputs, as traced.
    assumptions: Assumptions
    optimizers: list[ReadOptimizer]
    stashes: list[Stash]
    trail: AuditTrail
    _solved: dict[tuple[Shapes, int], Sizes | None] = field(default_factory=dict)

    @functools.cached_property
    def guarded(self) -> set[Value]:
        return {
            value
            for guard in self.values.guards
            for value in guard.reads()
            if value.source is not None
        }

    def bind(
        self, shapes: Shapes, passed: Sequence[Tensor], inputs: list[Tensor]
    ) -> "GraphCall | None":
        """None unless the graph holds. `passed` are the batch's tensors where the user left them."""
        if any(optimizer.has_changed() for optimizer in self.optimizers):
            return None
        if any(is_all_ones(passed[at]) != was for at, was in self.assumptions.ones.items()):
            return None
        if (sizes := self.sizes(shapes)) is None:
            return None
        call = GraphCall(self, shapes, sizes, inputs)
        return self._through_guards(call) if self.values.guards else call

    def _through_guards(self, call: "GraphCall") -> "GraphCall | None":
        """In order, since a later guard's operators may be valid only if the earlier ones hold."""
        evaluator = Evaluator(
            lambda value: call.outside(value).to(value.meta.device),
            lambda size: call.sizes.as_recorded(size),
        )
        for guard in self.values.guards:
            result = guard.result(evaluator)
            if guard.answer is not None:
                if result != guard.answer:
                    return None
                continue
            shapes = (*call.shapes, *(tuple(tensor.shape) for tensor in result))
            if (sizes := self.sizes(shapes)) is None:
                return None
            call = GraphCall(self, shapes, sizes, [*call.inputs, *result])
        return call

    def sizes(self, shapes: Shapes) -> Sizes | None:
        """None if the graph does not hold for tensors of these shapes, which may be the first few."""
        # Compiling may add conditions, after which earlier answers no longer count.
        conditions = _torch.size_conditions(self.graph.mode) if self.values.symbols else []
        key = shapes, len(conditions)
        if key not in self._solved:
            self._solved[key] = self._solve(shapes, conditions)
        return self._solved[key]

    def note_step(self, step: int) -> None:
        self.trail.steps += 1
        for stash in self.stashes:
            stash.invalidate()
        if self.trail.traced_at != step and self.trail.unaudited_since is None:
            self.trail.unaudited_since = step

    def _solve(self, shapes: Shapes, conditions: "Sequence[sympy.Expr]") -> Sizes | None:
        values: dict[str, int] = {}
        traced_shapes = (*self.shapes, *self.values.derived)
        for position, (shape, traced) in enumerate(zip(shapes, traced_shapes)):
            for dim, size in enumerate(shape):
                name = self.values.varying.get(InputDim(position, dim))
                expected = values.setdefault(name, max(size, 2)) if name else traced[dim]
                if size != expected:
                    return None
        if not values:
            return Sizes({})
        import sympy

        symbols = self.values.symbols
        bound = {_torch.original_symbol(symbols[n]): sympy.Integer(v) for n, v in values.items()}
        sizes = Sizes(bound)
        if not all(sizes.of(each) for each in conditions if each.free_symbols <= bound.keys()):
            return None
        if len(shapes) < len(traced_shapes):
            return sizes
        dropped = self.assumptions.dropped.values()
        return sizes if all(masks.pattern_of(ref, sizes) is was for ref, was in dropped) else None


def is_all_ones(tensor: Tensor) -> bool:
    """As far as the host can tell without waiting for a GPU."""
    return tensor.is_cpu and not tensor.is_floating_point() and bool((tensor == 1).all())


class GraphCall(NamedTuple):
    """A micro-batch, and the graph that stands for it."""

    captured: CapturedGraph
    shapes: Shapes
    sizes: Sizes
    inputs: list[Tensor]  # By the position of a `GraphInput`.

    def outside(self, value: Value) -> Tensor:
        """A tensor that no node makes, and that is no parameter."""
        source = value.source
        if isinstance(source, GraphInput):
            return self.inputs[source.position]
        assert isinstance(source, Buffer | Tensor)
        return source.tensor if isinstance(source, Buffer) else source

    def guarded_state(self) -> list[Tensor]:
        """The tensors from outside the graph that its guards have read."""
        return list(map(self.outside, self.captured.guarded))

    def updated_state(self) -> list[Tensor]:
        outputs = self.captured.graph.outputs
        return [self.outside(each.target) for each in outputs if isinstance(each, StateUpdate)]

    def still_holds(self) -> bool:
        """Compiling a symbolic graph can narrow the sizes for which it is valid."""
        return self.captured.sizes(self.shapes) is not None
