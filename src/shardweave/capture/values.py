"""Answers the operators of a trace that need a tensor's values, which fake tensors lack.

What stems from the batch alone is computed for real, and guarded. An assertion on activations is
taken to pass, and becomes a check in the graph. Anything else ends the trace with an obstacle.
"""

import sys
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from shardweave import _torch, ir
from shardweave.capture import assertions, shaping
from shardweave.capture.evaluation import Evaluator, ValueGuard
from shardweave.capture.example import Example, InputDim
from shardweave.capture.obstacles import (
    Assertion,
    FixesSize,
    Obstacle,
    Obstructed,
    ReadsActivation,
    ReadsChangingState,
    Site,
    Variable,
)
from shardweave.capture.recorder import Recorder
from shardweave.errors import user_line
from shardweave.ir import Entry, Graph, GraphInput, Node, Ref, Size, StateUpdate, Tally, Value, aten
from shardweave.state.parameter import Parameter
from shardweave.state.sharding import Buffer


class Found(NamedTuple):
    """What a trace's answers mean for its graph."""

    symbols: dict[str, torch.SymInt]  # By name.
    varying: dict[InputDim, str]  # An input that a guard makes counts after the batch's own.
    guards: list[ValueGuard]
    derived: list[tuple[int, ...]]  # The shapes of the inputs that guards make.
    raises: dict[str, type[Exception]]  # What each check stands for, by the name of its entry.
    known: dict[Variable, Tensor]  # The values that were read.


class Values:
    """For one trace. It owns the guards and checks that its answers call for, and the symbols."""

    def __init__(
        self, recorder: Recorder, example: Example, buffers: Mapping[Buffer, Tensor]
    ) -> None:
        """`buffers` are the real ones, which the model does not hold during the trace."""
        self._recorder, self._example, self._buffers = recorder, example, buffers
        self._evaluator = Evaluator(self._outside, _torch.example_value)
        self._guarded: set[Node] = set()
        self._answers: dict[tuple[Value, str], Any] = {}
        self.checks: list[Tally] = []
        self.obstructed: Obstructed | None = None  # Kept, because the user's code may catch it.
        self.symbols = {
            name: _torch.new_size(recorder.mode, name, size)
            for name, size in example.symbol_values().items()
        }
        self.found = Found(self.symbols, dict(example.varying), [], [], {}, dict(example.known))
        self._kept_free = list(self.symbols.values()) if example.keeps_sizes_free else []

    def stop(self, obstacle: Obstacle, reason: str) -> NoReturn:
        self.obstructed = self.obstructed or Obstructed.by(obstacle, reason)
        raise self.obstructed

    def before(self, node: Node) -> None:
        """Called for every operator, which is the first sign of what Python has done with a size."""
        if self._example.trial:
            self._example.trial.count_operator()
        if any(_torch.expression(size).is_number for size in self._kept_free):
            self.stop(FixesSize(node.origin.module), "its graph depends on a size that varies")

    def answer(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The result of an operator that fake tensors cannot run. `node` is not in the graph."""
        trial = self._example.trial
        if trial and trial.has_begun:
            return trial.answer(node)
        if (result := shaping.rewritten(self._recorder, node, args, kwargs)) is not None:
            return result
        is_pure = not (_torch.schema(node.operator).is_mutable or _is_random(node))
        if is_pure and all(map(self.can_compute, node.refs())):
            return self._computed(node)
        site = assertions.site_of(sys._getframe()) if assertions.wants_truth(node) else None
        if trial and site == trial.site:
            return trial.begin()
        assertion = self._example.findings.assertions.get(site)
        if assertion is None:
            self._stop_at_activation(node, site)
        self._defer(node, args, assertion)
        return assertion.passes_on

    def _stop_at_activation(self, node: Node, site: Site | None) -> NoReturn:
        reason = f"what runs next depends on a tensor's values ({node.op})"
        nodes = ir.ancestry(ref.value for ref in node.refs())
        is_chance = any(map(_is_random, nodes)) and not any(any(n.parameters()) for n in nodes)
        self.stop(ReadsActivation(node.origin.module, site, is_chance), reason)

    # What can be computed before the step

    def can_compute(self, ref: Ref) -> bool:
        """Whether no parameter and no random number has a part in it."""

        def is_open(value: Value) -> bool:
            return value not in self._evaluator.tensors

        nodes = ir.ancestry([ref.value], through=is_open)
        if not self._example.has_values or any(node.once or node.opaque for node in nodes):
            return False
        read = [ref.value, *(each.value for node in nodes for each in node.refs())]
        return all(self._is_at_hand(v.source) for v in read if is_open(v) and v.node is None)

    def _is_at_hand(self, source: ir.Source | None) -> bool:
        if isinstance(source, Parameter) or source is None:
            return False
        if isinstance(source, Tensor):
            return not isinstance(source, _torch.FakeTensor) and not source.is_meta
        is_fixed = source not in self._example.findings.changing
        return is_fixed and not self._variable(source).is_meta

    def _variable(self, source: Variable) -> Tensor:
        if source in self.found.known:
            return self.found.known[source]
        if isinstance(source, Buffer):
            return self._buffers[source]
        return self._example.inputs[source.position]

    def _outside(self, value: Value) -> Tensor:
        source = value.source
        if isinstance(source, Tensor):
            return source
        assert isinstance(source, GraphInput | Buffer)
        if source not in self.found.known:  # An audit must trace with these same values.
            self.found.known[source] = (
                self._variable(source).detach().to(value.meta.device, copy=True)
            )
        return self.found.known[source]

    def compute(self, ref: Ref) -> Tensor:
        """With no guard, so the graph must not depend on the result."""
        evaluator = self._evaluator
        with self._recorder.paused():
            evaluator.run(ir.ancestry([ref.value], lambda value: value not in evaluator.tensors))
            return evaluator.read(ref)

    def _computed(self, node: Node) -> Any:
        if node.op is not aten._local_scalar_dense.default:
            return self._guarded_result(node)
        # `tolist` and loops read a tensor entry by entry. One guard covers all the entries.
        (ref,) = node.refs()
        views, path = list(ref.views), list[int]()
        while views and views[-1].op is aten.unbind.int and views[-1].args in ((), (0,)):
            path.insert(0, views.pop().piece or 0)
        key = ref.value, repr(views)
        if key not in self._answers:
            whole = replace(node, op=aten.alias.default, args=(replace(ref, views=tuple(views)),))
            self._answers[key] = self._guarded_result(whole)
        answer = self._answers[key]
        for index in path:
            answer = answer[index]
        while isinstance(answer, list):  # Of a tensor with one entry, in any number of dimensions.
            (answer,) = answer
        return answer

    def _guarded_result(self, node: Node) -> Any:
        feeding = ir.ancestry((r.value for r in node.refs()), lambda v: v.node not in self._guarded)
        self._guarded.update(feeding)
        guard = ValueGuard(feeding, node, None)
        with self._recorder.paused():
            result = guard.result(self._evaluator)
        if not _are_tensors(result):
            self.found.guards.append(guard._replace(answer=result))
            return result
        self.found.guards.append(guard)
        fakes = list(map(self._derived_input, result))
        node.outputs = [self._recorder.ref(fake).value for fake in fakes]
        self._evaluator.tensors.update(zip(node.results(), result))
        return fakes[0] if len(_torch.schema(node.operator).returns) == len(fakes) == 1 else fakes

    def _derived_input(self, real: Tensor) -> Tensor:
        example, number = self._example, len(self.found.derived)
        shape: list[Size] = list(real.shape)
        for dim, size in enumerate(real.shape):
            if example.is_symbolic and size > 1:
                name = self.found.varying[InputDim(example.own_count + number, dim)] = (
                    f"n{number}_{dim}"
                )
                shape[dim] = self.symbols[name] = _torch.new_size(self._recorder.mode, name, size)
        self.found.derived.append(tuple(real.shape))
        meta = ir.TensorMeta.contiguous(shape, real.dtype, real.device)
        return self._recorder.add_input(meta, GraphInput(len(example.inputs) + number))

    def refuse_changing_state(self, graph: Graph) -> None:
        """Guards run before the step, and would miss what one micro-batch leaves the next."""
        updated = [o.target for o in graph.outputs if isinstance(o, StateUpdate)]
        read = {value for guard in self.found.guards for value in guard.reads()}
        # The graph reads a copy of such a tensor, and the value that was traced is now that copy.
        read |= {ref.value for value in read if value.node for ref in value.node.refs()}
        if sources := [value.source for value in updated if value in read]:
            variables = frozenset(s for s in sources if isinstance(s, GraphInput | Buffer))
            self.stop(ReadsChangingState(variables), "it branches on a tensor that it updates")

    # Assertions

    def _defer(self, node: Node, args: Sequence[Any], assertion: Assertion) -> None:
        run = self._recorder.run
        truth = args[0]
        if node.op is aten.equal.default:
            truth = run(aten.all.default, run(aten.eq.Tensor, *args))
        failed = run(aten.ne.Scalar, run(aten.any.default, truth), assertion.passes_on)
        count = run(
            aten._to_copy.default, failed, dtype=torch.float64, device=self._recorder.device
        )
        where = f" in {node.origin.module}" if node.origin.module else ""
        line = user_line(traceback.extract_stack())
        text = f"The step raised {assertion.kind.__name__}{where} at {line}{assertion.message}"
        self.found.raises[text] = assertion.kind
        operands, task = self._recorder.output(run(aten.view.default, count, [1]))
        self.checks.append(Tally(operands, task, (Entry("check", text),)))


def _are_tensors(result: object) -> bool:
    return isinstance(result, list) and bool(result) and isinstance(result[0], Tensor)


def _is_random(node: Node) -> bool:
    return node.has_tag(torch.Tag.nondeterministic_seeded)
