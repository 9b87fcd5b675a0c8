"""Computes some values of a graph for real, an operator at a time, before the step runs."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from shardweave.capture.recorder import results_of
from shardweave.ir import Node, Ref, Value, restrided


class Evaluator:
    """Holds what it has computed for one micro-batch. It edits none of its inputs."""

    def __init__(self, outside: Callable[[Value], Tensor], size: Callable[[Any], Any]) -> None:
        """`size` gives a symbolic number its value, and leaves any other argument as it is."""
        self._outside, self._size = outside, size
        self.tensors: dict[Value, Tensor] = {}

    def run(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            for value, tensor in zip(node.outputs, results_of(self.call(node))):
                if value:
                    self.tensors[value] = restrided(tensor, value.meta.concrete(self._size).stride)

    def call(self, node: Node) -> Any:
        """Its operator's result. The nodes that it reads must have run."""
        edited = {old: self._tensor(old).clone() for old, _ in node.edits}

        def concrete(item: Any) -> Any:
            if isinstance(item, Ref):
                return self.read(item, edited.get(item.value))
            return self._size(item)

        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), concrete)
        # Whatever autocast was to do is in the graph already.
        device = next((ref.meta.device.type for ref in node.refs()), "cpu")
        with torch.no_grad(), torch.autocast(device, enabled=False):
            result = node.operator(*args, **kwargs)
        self.tensors.update((new, edited[old]) for old, new in node.edits)
        return result

    def read(self, ref: Ref, base: Tensor | None = None) -> Tensor:
        tensor = self._tensor(ref.value) if base is None else base
        for view in ref.views:
            args, kwargs = fx.node.map_aggregate((view.args, view.kwargs or {}), self._size)
            viewed = view.op(tensor, *args, **kwargs)
            tensor = viewed if view.piece is None else viewed[view.piece]
        return tensor

    def _tensor(self, value: Value) -> Tensor:
        return self.tensors[value] if value in self.tensors else self._outside(value)


class ValueGuard(NamedTuple):
    """An operator that a trace has run for real, and that must run again before each step.

    If it gives Python numbers, they must be those that were traced. If it gives tensors whose
    shapes depend on values, those are inputs of the graph.
    """

    feeding: list[Node]  # What it needs, and no earlier guard has.
    node: Node
    answer: object  # None for tensors.

    def reads(self) -> set[Value]:
        return {ref.value for node in (*self.feeding, self.node) for ref in node.refs()}

    def result(self, evaluator: Evaluator) -> Any:
        """Python numbers, or a list of tensors."""
        evaluator.run(self.feeding)
        result = evaluator.call(self.node)
        if self.node.op is torch.ops.aten.alias.default:
            return result.tolist()
        if not isinstance(results_of(result)[0], Tensor):
            return result
        return [
            tensor.clone(memory_format=torch.contiguous_format) for tensor in results_of(result)
        ]
