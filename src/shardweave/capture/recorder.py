"""Records every operator that runs on fake tensors, and which segment it belongs to.

`make_fx` with functionalisation would do the first half, several times slower.
"""

import contextlib
import itertools
import traceback
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from shardweave import _torch
from shardweave.capture.draws import Draws
from shardweave.capture.injection import Injections
from shardweave.capture.origins import Origins
from shardweave.errors import CaptureError, UsageError, user_line
from shardweave.ir import (
    GraphInput,
    Node,
    Opaque,
    Origin,
    Ref,
    Source,
    TensorMeta,
    Value,
    View,
    aten,
    chained,
)
from shardweave.ir.fakes import run_fake
from shardweave.ir.nodes import Edit
from shardweave.plan.workload import Task
from shardweave.state import optimizers
from shardweave.state.parameter import Parameter
from shardweave.state.sharding import Sharding
from shardweave.state.tensors.operands import plain, tensors_in
from shardweave.state.tensors.quantized import is_composite

_NEEDS_VALUES = object()
_FUSED_RNNS = {aten.mkldnn_rnn_layer.default: "mkldnn", _torch.CUDNN_RNN: "cudnn"}


@dataclass(eq=False)
class Cell:
    """One storage, and the value that it holds now."""

    first: Value
    value: Value
    storage: torch.UntypedStorage  # Held, so that no other storage gets its key.


def results_of(result: Any) -> list[Any]:
    """What an operator has returned, whether one thing or several."""
    return list(result) if isinstance(result, list | tuple) else [result]


class Oracle(Protocol):
    """Knows what fake tensors do not. `values.Values` documents it."""

    def before(self, node: Node) -> None: ...

    def answer(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...


class Recorder(_torch.TorchDispatchMode):
    """Owns the nodes of one trace, and knows which value and views each fake tensor stands for.

    It follows storages, not tensors, so an edit through one view is seen through all the others.
    """

    supports_higher_order_operators = True
    values: Oracle  # It needs the recorder, so it is set afterwards.

    def __init__(
        self,
        mode: _torch.FakeTensorMode,
        state: Mapping[int, int],
        sharding: Sharding,
        training: bool,
        origins: Origins,
    ) -> None:
        """`state` maps the ids of tensors in Python state to their positions among the inputs."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.mode, self._state, self._origins = mode, state, origins
        self._training, self.draws = training, Draws(sharding.mesh.hardware)
        self._unstored = {id(p.tensor): p for p in sharding.parameters if not p.is_stored}
        self.injections: Injections | None = None  # Once backward has begun.
        self.state_positions = set(state.values())
        self.nodes: list[Node] = []
        self.segments = ["(start)"]
        self.backward = self.is_paused = False
        self.device = sharding.mesh.device
        self.inputs: list[Cell] = []
        self.unread: list[Ref] = []  # Masks that attention did without.
        self.masks: dict[Value, Ref] = {}  # As a `Graph` has them.
        self.leftovers: list[Tensor] = []  # Those it has read of an earlier trace's tensors.
        self._failures: list[tuple[Exception, traceback.StackSummary]] = []
        self.numbers = itertools.count()
        self._segment = 0
        # The first autograd node of each segment, and the one after the latest operator's.
        self._boundaries = [_torch.next_autograd_number()]
        self._next_boundary = self._boundaries[0]
        self._cells: dict[int, Cell] = {}
        self._known: dict[int, tuple[Tensor, Cell, tuple[View, ...]]] = {}
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        self._draws: dict[tuple[object, int], Node] = {}

    def cut(self, name: str) -> None:
        """Begin a segment, or rename the current one if it is still empty."""
        if self.backward or self.is_paused:
            return
        if self.nodes and self.nodes[-1].task.segment == self._segment:
            self._segment += 1
            self.segments.append(name)
            self._boundaries.append(self._next_boundary)
        self.segments[-1] = name

    def begin_backward(self, total: Tensor, weight: Tensor) -> Tensor:
        """Returns the gradient to start from."""
        self.backward = True
        seed = torch.ones_like(total)
        self.injections = Injections(self.ref(seed).value, weight, self.ref, self.run)
        return seed

    def run(self, op: _torch.OpOverload, *args: Any, **kwargs: Any) -> Any:
        """Record an operator, whether or not this mode is in the middle of another."""
        with _torch.without_dispatch_modes(), self.mode:
            return self._record(op, args, kwargs)

    def run_opaque(
        self, op: Opaque, args: Sequence[Any], metas: Sequence[TensorMeta], is_random: bool = False
    ) -> list[Tensor]:
        """Record a node whose results are as `metas` say."""
        with _torch.without_dispatch_modes(), self.mode:
            node = Node(op, tuple(map(self._refs, args)), {}, Task("F", 0), self._origin())
            results = [meta.empty() for meta in metas]
            node.once = is_random
            self._add(node, results, [True] * len(results), [], is_random)
        return results

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A block in which operators run for real, and nothing is recorded."""
        was_paused, self.is_paused = self.is_paused, True
        try:
            with _torch.without_dispatch_modes():
                yield
        finally:
            self.is_paused = was_paused

    def _origin(self) -> Origin:
        return self._origins.of_backward() if self.backward else self._origins.of_forward()

    def stack_of(self, error: Exception) -> Sequence[traceback.FrameSummary]:
        """Of the operator that raised `error`, if one did."""
        return next((stack for raised, stack in self._failures if raised is error), [])

    def has_new_data(self, tensor: Tensor) -> bool:
        """Whether its `.data` was assigned, which no operator shows."""
        return self._known[id(tensor)][1] is not self._cells.get(_torch.storage_key(tensor))

    def first_meta(self, tensor: Tensor) -> TensorMeta:
        return self._known[id(tensor)][1].first.meta

    def add_input(self, meta: TensorMeta, source: Source) -> Tensor:
        with _torch.without_dispatch_modes(), self.mode:
            fake = meta.empty()
        self.inputs.append(self._own(fake, Value(next(self.numbers), meta, source=source)))
        return fake

    def _own(self, tensor: Tensor, value: Value) -> Cell:
        cell = self._cells[_torch.storage_key(tensor)] = Cell(
            value, value, tensor.untyped_storage()
        )
        self._known[id(tensor)] = tensor, cell, ()
        return cell

    def _fake(self, item: Any) -> Any:
        """`item` with a stand-in for each tensor from outside the trace."""
        if isinstance(item, list | tuple) and any(isinstance(each, Tensor) for each in item):
            return [self._fake(each) for each in item]
        if not isinstance(item, Tensor) or getattr(item, "fake_mode", None) is self.mode:
            return item
        if id(item) not in self._stand_ins:
            if isinstance(item, _torch.FakeTensor):
                self.leftovers.append(item)
            elif item.requires_grad and self._training:
                self._refuse_trainable(item)
            if item.layout is not torch.strided or _torch.local_tensor(item) is not item:
                raise CaptureError("it reads a sparse or distributed tensor")
            position = self._state.get(id(item))
            source = plain(item) if position is None else GraphInput(position)
            self._stand_ins[id(item)] = item, self.add_input(TensorMeta.of(item), source)
        return self._stand_ins[id(item)][1]

    def _refuse_trainable(self, tensor: Tensor) -> None:
        is_ours = id(tensor) in self._unstored or optimizers.is_retired(tensor)
        if isinstance(tensor, nn.Parameter) and not is_ours:  # Its model may yet be sharded.
            raise CaptureError(
                "it uses a parameter that is not in the model, and requires a gradient (freeze it "
                "with requires_grad_(False) if it is not trained)"
            )
        raise UsageError(
            f"{user_line(traceback.extract_stack())} uses a tensor that requires a gradient "
            "but is not read from the model. Make it a parameter of the model, or detach it."
        )

    def _place(self, tensor: Tensor) -> tuple[Cell, tuple[View, ...]]:
        if id(tensor) in self._known and not self.has_new_data(tensor):
            return self._known[id(tensor)][1:]
        if (cell := self._cells.get(_torch.storage_key(tensor))) is None:
            raise CaptureError("it makes a tensor without going through an operator")
        geometry = list(tensor.shape), list(tensor.stride()), tensor.storage_offset()
        return cell, (View(aten.as_strided.default, geometry),)

    def ref(self, tensor: Tensor) -> Ref:
        tensor = self._fake(tensor)
        cell, views = self._place(tensor)
        return Ref(cell.value, views, TensorMeta.of(tensor))

    def output(self, tensor: Tensor) -> tuple[tuple[Ref], Task]:
        """The operands and the task of an output that hands over a tensor where it is made."""
        if self.ref(tensor).value.node is None:  # What leaves a step must own its memory.
            tensor = self.run(aten.clone.default, self._fake(tensor))
        ref = self.ref(tensor)
        assert ref.value.node is not None
        return (ref,), ref.value.node.task

    def _refs(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [self._refs(each) for each in item]
        return self.ref(item) if isinstance(item, Tensor) else item

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(kwargs.get("device"), "type", None) == "cpu":
            # Accelerate calls it "cpu:0". A real tensor forgets the index, but a fake one does not.
            kwargs = {**kwargs, "device": torch.device("cpu")}
        if not isinstance(op, _torch.OpOverload):
            raise CaptureError(f"it calls {op.__name__}, an operator that takes functions")
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        if any(map(is_composite, tensors_in([*args, *kwargs.values()]))):
            return NotImplemented  # It comes back as operators on the tensors inside.
        try:
            if op is aten.lift_fresh.default and not isinstance(args[0], _torch.FakeTensor):
                literal = op(*args)
                value = Value(next(self.numbers), TensorMeta.of(literal), source=args[0])
                value.is_literal = True
                self._own(literal, value)
                return literal
            args = tuple(map(self._fake, args))
            if self.injections:
                args = self.injections.arguments(op, args)
            return self._record(op, args, {k: self._fake(v) for k, v in kwargs.items()})
        except Exception as error:
            self._failures.append((error, traceback.extract_stack()))
            raise

    def _record(self, op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "c10d" in op.namespace:
            raise CaptureError("it calls a collective itself")
        if library := _FUSED_RNNS.get(op):
            raise CaptureError(
                "its fused recurrent kernel keeps a workspace of unknown size "
                f"(torch.backends.{library}.enabled = False unrolls it)"
            )
        if torch.Tag.inplace_view in op.tags:
            return self._view_in_place(op, args, kwargs)
        schema = _torch.schema(op)
        named = _torch.named_arguments(op, args, kwargs)
        if named.get("generator") is not None:
            raise CaptureError("it draws from its own torch.Generator")
        edited = _torch.edited_by(op, args, kwargs)
        node = Node(
            op,
            tuple(map(self._refs, args)),
            {k: self._refs(v) for k, v in kwargs.items()},
            Task("F", 0),
            self._origin(),
        )
        self.values.before(node)
        try:
            result = _run_fake(op, args, kwargs)
        except _torch.DATA_DEPENDENT:
            result = _NEEDS_VALUES  # Answered outside this block, so that errors are not chained.
        if result is _NEEDS_VALUES:
            return self.values.answer(node, args, kwargs)
        tensors = results_of(result)
        made = [isinstance(t, Tensor) and self._is_new(t) for t in tensors]
        if not edited and not any(made) and schema.returns:
            self._note_views(op, args, kwargs, result)
            return result
        random = torch.Tag.nondeterministic_seeded in op.tags and _draws_numbers(op, named)
        node.once = random or not (schema.returns or edited)
        self._add(node, tensors, made, edited, random)
        return result

    def _add(
        self,
        node: Node,
        tensors: Sequence[Any],
        made: Sequence[bool],
        edited: Sequence[Tensor],
        random: bool,
    ) -> None:
        """A draw that activation checkpointing repeats is not added again, but gives what it gave."""
        if random and not self.backward:
            self.draws.refuse_if_moved()
        original = node
        if random:
            original = self._draws.setdefault((node.op, self.draws.next_number()), node)
        cells = list(dict.fromkeys(self._place(tensor)[0] for tensor in edited))
        for source in (cell.first.source for cell in cells):
            if isinstance(source, Parameter):
                raise CaptureError(f"it edits the parameter {source.name} in place")
        if original is node or not self.backward:
            original = node
            node.outputs = [
                self._value(TensorMeta.of(t), node) if new else None
                for t, new in zip(tensors, made)
            ]
            node.edits = [Edit(cell.value, self._value(cell.value.meta, node)) for cell in cells]
            self._append(node)
            if self.injections:
                self.injections.follow(node)
        for tensor, value in zip(tensors, original.outputs):
            if value:
                self._own(tensor, value)
        for cell, (_, new) in zip(cells, original.edits):
            cell.value = new

    def _value(self, meta: TensorMeta, node: Node) -> Value:
        return Value(next(self.numbers), meta, node)

    def _is_new(self, tensor: Tensor) -> bool:
        if tensor.layout is not torch.strided:
            raise CaptureError("it makes a sparse tensor")
        return _torch.storage_key(tensor) not in self._cells

    def _append(self, node: Node) -> None:
        if self.backward and (number := _torch.running_autograd_number()) is not None:
            # Backward visits the nodes that forward made in reverse, so segments only go down.
            self._segment = max(0, min(self._segment, bisect_right(self._boundaries, number) - 1))
        elif self.backward:
            self._segment = min(self._segment, self.nodes[-1].task.segment)
        node.task, node.order = Task("B" if self.backward else "F", self._segment), len(self.nodes)
        self.nodes.append(node)
        self._next_boundary = _torch.next_autograd_number()

    def _note_views(
        self, op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        for index, tensor in enumerate(results_of(result)):
            if isinstance(tensor, Tensor) and id(tensor) not in self._known:
                cell, views = self._place(args[0])
                if cell is self._cells[_torch.storage_key(tensor)]:
                    view = View(
                        op,
                        tuple(map(self._refs, args[1:])),
                        kwargs,
                        None if tensor is result else index,
                    )
                    self._known[id(tensor)] = tensor, cell, chained(views, view)

    def _view_in_place(
        self, op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if op is aten.set_.source_Tensor and args[0] is args[1]:  # As a new parametrisation does.
            return args[0]
        name, _, overload = op.__name__.partition(".")
        plain = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
        if plain is None or not plain.is_view:
            raise CaptureError(f"it calls {name}, which changes a tensor's storage")
        cell, views = self._place(args[0])
        self._known[id(args[0])] = args[0], cell, chained(views, View(plain, args[1:], kwargs))
        return op(*args, **kwargs)


def _draws_numbers(op: _torch.OpOverload, named: Mapping[str, Any]) -> bool:
    if "backward" in op.__name__:
        return False
    return "attention" not in op.__name__ or bool(named.get("dropout_p"))


def _run_fake(op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if op in _torch.CTC_LOSS:  # Neither has a fake kernel, and both read their lengths.
        return _NEEDS_VALUES
    return run_fake(op, args, kwargs)
