"""Gradients that backward makes up for itself, as for a side loss, and the weight that they need.

A step differentiates each micro-batch's total, and divides by the sum of all weights at the end. What
does not stem from that total stands for a mean, so it must first be multiplied by its own weight.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardweave import _torch
from shardweave.ir import Node, Ref, Value, aten

_SUMS = {"add", "sub", "rsub", "addcmul", "addcdiv", "addmm", "addmv", "addr", "baddbmm"}
_JOINS = {"cat", "stack"}
_ZEROS = {"zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor"}
_LIMITS = {"clamp", "clamp_min", "clamp_max", "hardtanh", "sign", "sgn", "tanh"}


def _name(op: _torch.OpOverload) -> str:
    return str(op.overloadpacket.__name__).rstrip("_")


class Injections:
    """Follows which values of backward stem from the seed, and weights the others as they join them."""

    def __init__(
        self, seed: Value, weight: Tensor, ref: Callable[[Tensor], Ref], run: Callable[..., Tensor]
    ) -> None:
        """`run(op, *args)` records an operator."""
        self.weight, self._ref, self._run = weight, ref, run
        self._weighted, self._zeros = {seed}, set[Value]()
        self.limits_gradients = False  # Whether backward does what depends on the seed's scale.

    def follow(self, node: Node) -> None:
        name = "" if node.opaque else _name(node.operator)
        values = [ref.value for ref in node.refs()]
        if name in _ZEROS:
            self._zeros.update(node.results())
        elif name.startswith("new_") or name.endswith("_like"):  # It reads only a shape.
            return
        elif not self._weighted.isdisjoint(values):
            self._weighted.update(node.results())
            self.limits_gradients |= name in _LIMITS

    def is_gradient(self, value: Value) -> bool:
        return value in self._weighted

    def _is_weighted(self, item: object) -> bool:
        return isinstance(item, Tensor) and self._ref(item).value in self._weighted

    def _is_injected(self, item: object) -> bool:
        if not isinstance(item, Tensor) or not item.is_floating_point():
            return False
        value = self._ref(item).value
        return value not in self._weighted and value not in self._zeros

    def weighted(self, gradient: Tensor, in_place: bool = False) -> Tensor:
        if not self._is_injected(gradient):
            return gradient
        result = self._run(aten.mul_.Tensor if in_place else aten.mul.Tensor, gradient, self.weight)
        self._weighted.add(self._ref(result).value)
        return result

    def arguments(self, op: _torch.OpOverload, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Those of an operator of backward, with a weight on any that it is about to add in."""
        name = _name(op)
        if name in _JOINS and any(map(self._is_weighted, args[0])):
            return list(map(self.weighted, args[0])), *args[1:]
        if name not in _SUMS or not any(map(self._is_weighted, args)):
            return args
        first, second, *rest = args
        if not any(map(self._is_weighted, args[1:])):
            return first, self.weighted(second) if isinstance(second, Tensor) else second, *rest
        return self.weighted(first, in_place=op.overloadpacket.__name__ != name), second, *rest
