"""Writes nodes out as a flat listing. Equal listings are one function, compiled once."""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from shardweave import _torch
from shardweave.cache import digest
from shardweave.ir.nodes import SYMBOLIC, Node, Ref, TensorMeta, Value, View, aten

_RESHAPES = (aten.view.default, aten._unsafe_view.default)


@dataclass(frozen=True)
class Register:
    """A variable of a listing: "n0" for a size, "x0" for an input, "t0" for what a step makes."""

    name: str

    def __repr__(self) -> str:
        return self.name


class Statement(NamedTuple):
    op: Callable[..., object]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _plain(size: Any) -> Any:
    """A symbolic number as an ordinary one, if it has turned out to be constant."""
    if isinstance(size, SYMBOLIC) and not _torch.expression(size).free_symbols:
        return _torch.example_value(size)
    return size


def _returns_several(op: _torch.OpOverload) -> bool:
    returns = _torch.schema(op).returns
    return len(returns) > 1 or any(str(each.type).startswith("List") for each in returns)


class Listing:
    """A function from `sizes`, then `inputs`, to `results`. One with an opaque node cannot be run.

    Its variables are numbered by first use, so listings that do the same work have the same `key`.
    """

    def __init__(
        self, nodes: Sequence[Node], results: Sequence[Ref], symbols: Sequence[torch.SymInt]
    ) -> None:
        self.nodes, self.results = nodes, results
        self.inputs: list[Value] = []
        self.steps: list[Statement] = []
        self._sizes: dict[str, torch.SymInt | torch.SymFloat | torch.SymBool] = {}
        self._registers: dict[Value, Register] = {}
        self._views: dict[str, Register] = {}
        self._reads_left = Counter(ref.value for node in nodes for ref in node.refs())
        self._reads_left.update(ref.value for ref in results)
        for node in nodes:
            self._write(node)
        self._returned = [self._argument(ref) for ref in results]
        self.metas: list[TensorMeta] = [value.meta.concrete(_plain) for value in self.inputs]
        if self._sizes or any(
            isinstance(n, SYMBOLIC) for m in self.metas for n in m.shape + m.stride
        ):
            for symbol in symbols:  # A compiler derives every other size from these.
                self._argument(symbol)
        self.sizes = list(self._sizes.values())
        self.key = digest(repr((self.steps, self._returned, self.metas, list(self._sizes))))

    def _emit(self, op: Callable[..., object], *args: Any, **kwargs: Any) -> Register:
        self.steps.append(Statement(op, args, kwargs))
        return Register(f"t{len(self.steps) - 1}")

    def _register(self, value: Value) -> Register:
        if value not in self._registers:
            self._registers[value] = Register(f"x{len(self.inputs)}")
            self.inputs.append(value)
        return self._registers[value]

    def _through(self, register: Register, views: Sequence[View], writable: bool) -> Register:
        for view in views:
            # Real strides may differ from traced ones, which only a view that is edited must mind.
            op = aten.reshape.default if view.op in _RESHAPES and not writable else view.op
            args = self._argument(view.args)
            kwargs = {key: self._argument(item) for key, item in (view.kwargs or {}).items()}
            known = repr((op, register, args, kwargs))
            if known not in self._views:
                self._views[known] = self._emit(op, register, *args, **kwargs)
            register = self._views[known]
            if view.piece is not None:
                register = self._emit(operator.getitem, register, view.piece)
        return register

    def _argument(self, item: Any, edited: dict[Value, Register] | None = None) -> Any:
        if isinstance(item, Ref):
            if edited and item.value in edited:
                return self._through(edited[item.value], item.views, writable=True)
            return self._through(self._register(item.value), item.views, writable=False)
        if isinstance(item, list | tuple):
            return [self._argument(each, edited) for each in item]
        if isinstance(item := _plain(item), SYMBOLIC):
            name = str(_torch.expression(item))
            self._sizes.setdefault(name, item)
            return Register(f"n{list(self._sizes).index(name)}")
        return item

    def _write(self, node: Node) -> None:
        self._reads_left.subtract(ref.value for ref in node.refs())
        edited = {}
        for old, _ in node.edits:
            register = self._register(old)
            is_spare = register.name.startswith("t") and not self._reads_left[old]
            edited[old] = register if is_spare else self._emit(aten.clone.default, register)
        kwargs = {key: self._argument(item, edited) for key, item in node.kwargs.items()}
        result = self._emit(
            node.opaque or node.operator, *self._argument(node.args, edited), **kwargs
        )
        several = node.opaque or _returns_several(node.operator)
        for index, value in enumerate(node.outputs):
            if value and self._reads_left[value]:
                self._registers[value] = (
                    self._emit(operator.getitem, result, index) if several else result
                )
        self._registers.update((new, edited[old]) for old, new in node.edits)

    def module(self) -> fx.GraphModule:
        graph = fx.Graph()
        names = [f"n{i}" for i in range(len(self.sizes))] + [
            f"x{i}" for i in range(len(self.inputs))
        ]
        made = {name: graph.placeholder(name) for name in names}

        def resolve(item: Any) -> Any:
            return fx.node.map_aggregate(
                item, lambda x: made[x.name] if isinstance(x, Register) else x
            )

        for index, (op, args, kwargs) in enumerate(self.steps):
            made[f"t{index}"] = graph.call_function(op, resolve(args), resolve(kwargs))
        graph.output(tuple(resolve(self._returned)))
        return fx.GraphModule({}, graph)
