"""Learns what a module returns, by running it for real on made-up activations and weights.

It runs twice, on other numbers and, where sizes vary, at other sizes. A branch that neither run
takes can still surprise a step, which then runs again.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from shardweave import _torch
from shardweave.capture import batches
from shardweave.capture.eager_regions.arguments import Arguments, Surprise
from shardweave.capture.eager_regions.effects import Attribute, Attributes
from shardweave.capture.eager_regions.nodes import Behaviour, Effort
from shardweave.capture.eager_regions.running import ModuleCall, Run
from shardweave.ir import SYMBOLIC, Size, TensorMeta, aten
from shardweave.state.tensors.operands import tensors_in

_LONG = 64  # A size from here up is halved for the second run, and a shorter one is doubled.

_Storages = weakref.WeakValueDictionary[int, torch.UntypedStorage]  # By key, while they live.


class Operand(NamedTuple):
    """What is known of a tensor that the module is given."""

    meta: TensorMeta
    real: Tensor | None  # If it can be computed from the batch.


class Probed(NamedTuple):
    behaviour: Behaviour
    results: list[TensorMeta]  # The tensors returned, and then the buffers.
    effort: Effort


class _Watch(_torch.TorchDispatchMode):
    """Keeps a probe from touching any tensor but its own, and counts its work."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.made = _Storages()
        self.operators, self.flops, self.moved_bytes = 0, 0.0, 0.0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = list(tensors_in([*args, *kwargs.values()]))
        if any(isinstance(each, _torch.FakeTensor) for each in given):
            raise Surprise("it reads a tensor of the step that it is not given")
        if "c10d" in op.namespace:
            raise Surprise("it calls a collective")
        found = [] if op is aten.lift_fresh.default else [t for t in given if not self._owns(t)]
        if any(each.requires_grad for each in found):
            raise Surprise("it trains a tensor that is not its own")
        if any(not self._owns(each) for each in _torch.edited_by(op, args, kwargs)):
            raise Surprise("it edits a tensor that is not one of its buffers")
        result = op(*args, **kwargs)
        results = [each for each in tensors_in([result]) if each.layout is torch.strided]
        for each in results if not (found and op.is_view) else ():
            self.made[_torch.storage_key(each)] = each.untyped_storage()
        self.operators += 1
        if count_flops := flop_registry.get(op.overloadpacket):
            self.flops += count_flops(*args, **kwargs, out_val=result)
        if not op.is_view:
            self.moved_bytes += sum(t.numel() * t.element_size() for t in (*given, *results))
        return result

    def _owns(self, tensor: Tensor) -> bool:
        return tensor.layout is not torch.strided or _torch.storage_key(tensor) in self.made


class Prober:
    """For one trace. It remembers what its probes have made, since none of that may be used."""

    def __init__(self, symbols: Mapping[str, torch.SymInt]) -> None:
        self._symbols = symbols
        self._made: dict[str, list[_Storages]] = {}

    def maker_of(self, tensor: Tensor) -> str | None:
        """The module in whose probe a tensor was made, if it was."""
        if type(tensor) is not Tensor or tensor.layout is not torch.strided:
            return None
        key = _torch.storage_key(tensor)
        return next((name for name, all in self._made.items() if any(key in m for m in all)), None)

    def probe(
        self,
        call: ModuleCall,
        operands: Sequence[Operand | torch.SymInt],
        as_given: Callable[[Sequence[Any]], Arguments],
        settings_of: Callable[[Arguments], object],
        watched: Set[Attribute] | None,
    ) -> Probed:
        """`as_given` puts operands into the traced arguments, whose objects the first run may edit."""
        watch = _Watch()
        self._made.setdefault(call.name, []).append(watch.made)
        other = self._other_sizes()
        with call.sharding.mesh.hardware.keeping_random_state(), watch:
            behaviour, first, effort = _first_run(
                call, operands, as_given, settings_of, watched, watch
            )
            try:
                second = _results(behaviour.run(call, _made_up(call, operands, other, seed=1)))
                sizes = list(_sizes_among(operands))
                results = [_general(*pair, sizes, other) for pair in zip(first, second)]
            except Exception:
                if not any(isinstance(size, SYMBOLIC) for size in _sizes_among(operands)):
                    raise
                for size in _sizes_among(operands):
                    int(size)  # So the graph holds only for the sizes that are known to work.
                again = _made_up(call, operands, _torch.example_value, seed=1)
                second = _results(behaviour.run(call, again))
                results = [_general(*pair, [], other) for pair in zip(first, second)]
        return Probed(behaviour, results, effort)

    def _other_sizes(self) -> Callable[[Any], Any]:
        """Gives each symbol another value. Those that were equal by chance then differ."""
        values = {}
        for number, size in enumerate(self._symbols.values()):
            traced = _torch.example_value(size)
            moved = traced // 2 - number if traced >= _LONG else 2 * traced + number + 1
            values[_torch.original_symbol(size)] = max(moved, 2)

        def other(size: Any) -> Any:
            return int(_torch.expression(size).subs(values)) if isinstance(size, SYMBOLIC) else size

        return other


def _first_run(
    call: ModuleCall,
    operands: Sequence[Operand | torch.SymInt],
    as_given: Callable[[Sequence[Any]], Arguments],
    settings_of: Callable[[Arguments], object],
    watched: Set[Attribute] | None,
    watch: _Watch,
) -> tuple[Behaviour, list[TensorMeta], Effort]:
    saved: dict[int, int] = {}

    def note_saved(tensor: Tensor) -> None:
        if tensor.layout is torch.strided:
            saved[_torch.storage_key(tensor)] = tensor.untyped_storage().nbytes()

    made_up, attributes = _made_up(call, operands, _torch.example_value, 0), Attributes(call.module)
    watch.operators, watch.moved_bytes = 0, 0.0
    run, arguments = call.forward(made_up, as_given, note_saved)
    returned = batches.tensors_in(run.returned)
    for tensor in returned if call.has_gradients else ():
        note_saved(tensor)
    effort = Effort(watch.operators, watch.flops, watch.moved_bytes, sum(saved.values()))
    batches.map_tensors(lambda _: None, run.returned, others=_refuse_python_value)
    form = batches.form_of(run.returned)
    behaviour = Behaviour(form, attributes.stashes(), watched, settings_of, settings_of(arguments))
    if _has_custom_backward(returned):  # Not all of those work within `autograd.grad`.
        _, weights, _ = call.split(made_up)
        call.backward(run, weights, list(map(torch.ones_like, returned)))
    return behaviour, _results(run), effort


def _has_custom_backward(returned: Sequence[Tensor]) -> bool:
    """Beside the one with which every run begins."""
    nodes = _torch.autograd_nodes(returned)
    return sum(isinstance(node, torch.autograd.function.BackwardCFunction) for node in nodes) > 1


def _refuse_python_value(item: object) -> None:
    if item is not None:
        raise Surprise(f"it returns a Python {type(item).__name__}, and not only tensors")


def _results(run: Run) -> list[TensorMeta]:
    return list(map(TensorMeta.of, [*batches.tensors_in(run.returned), *run.buffers]))


def _made_up(
    call: ModuleCall,
    operands: Sequence[Operand | torch.SymInt],
    size_of: Callable[[Any], Any],
    seed: int,
) -> list[Any]:
    """The same on every rank, so that the stages of a pipeline reach the same findings."""
    for generator in call.sharding.mesh.hardware.generators:
        generator.manual_seed(seed)
    given, weights, buffers = call.split(operands)
    return [
        *(_tensor(each, size_of) if isinstance(each, Operand) else size_of(each) for each in given),
        # Scaled so that activations stay near 1.
        *(_tensor(each, size_of, math.prod(each.meta.shape[-1:]) ** -0.5) for each in weights),
        *(_tensor(each, size_of) for each in buffers),
    ]


def _tensor(operand: Operand, size_of: Callable[[Any], Any], spread: float = 1.0) -> Tensor:
    meta, real = operand.meta.concrete(size_of), operand.real
    tensor = torch.zeros(meta.shape, dtype=meta.dtype, device=meta.device)
    if real is None:  # Zero is an index into anything.
        return tensor.normal_(0, spread) if tensor.is_floating_point() else tensor
    with _torch.without_dispatch_modes():
        for dim, size in enumerate(meta.shape):
            if size != real.shape[dim]:
                repeated = torch.arange(size, device=real.device) % real.shape[dim]
                real = real.index_select(dim, repeated)
    return tensor.copy_(real)


def _sizes_among(operands: Sequence[Operand | torch.SymInt]) -> Iterator[Size]:
    """Those that a result may have: the operands' own, and neighbours that are flattened."""
    for operand in operands:
        if isinstance(operand, Operand):
            yield from operand.meta.shape
            yield from (first * second for first, second in pairwise(operand.meta.shape))
        else:
            yield operand


def _general(
    first: TensorMeta, second: TensorMeta, sizes: Sequence[Size], other: Callable[[Any], Any]
) -> TensorMeta:
    """A result's shape, in terms that hold for both runs."""
    shape = []
    for seen in zip(first.shape, second.shape):
        fitting = (s for s in (seen[0], *sizes) if (_torch.example_value(s), other(s)) == seen)
        shape.append(next(fitting, None))
    found = [size for size in shape if size is not None]
    if first.dtype != second.dtype or not len(found) == len(first.shape) == len(second.shape):
        raise Surprise("the shape of its result depends on values")
    return TensorMeta.contiguous(found, first.dtype, first.device)
