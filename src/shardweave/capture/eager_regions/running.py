"""Runs one call of a module as Python, forward and backward, on the operands of its node."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardweave import _torch
from shardweave.capture import batches
from shardweave.capture.eager_regions.arguments import Arguments, Surprise, Template
from shardweave.state.parameter import Parameter
from shardweave.state.sharding import Buffer, Sharding


class _Enter(torch.autograd.Function):
    """Starts a graph of autograd that, unlike one that starts at leaves, keeps no operand alive."""

    @staticmethod
    def forward(ctx: Any, arrived: list[Tensor | None], _: Tensor, *operands: Tensor) -> Any:
        ctx.arrived = arrived
        ctx.set_materialize_grads(False)
        return tuple(operand.detach() for operand in operands)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        ctx.arrived[:] = gradients
        return (None,) * (2 + len(gradients))


class _InWeight(NamedTuple):
    """A saved view of a parameter, which is freed after forward and gathered again for backward."""

    position: int
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


class _Saving:
    """The hooks for one run's saved tensors."""

    def __init__(self) -> None:
        self.weights: Sequence[Tensor] = ()  # Only during forward and backward.
        self.positions: dict[int, int] = {}
        self.note: Callable[[Tensor], object] | None = None

    def pack(self, tensor: Tensor) -> _InWeight | tuple[Tensor, int]:
        position = self.positions.get(id(_torch.base_of(tensor)))
        if position is not None and tensor.dtype is self.weights[position].dtype:
            offset = tensor.storage_offset() - self.weights[position].storage_offset()
            return _InWeight(position, tensor.shape, tensor.stride(), int(offset))
        if self.note:
            self.note(tensor)
        return tensor.detach(), _torch.version(tensor)

    def unpack(self, packed: _InWeight | tuple[Tensor, int]) -> Tensor:
        if isinstance(packed, _InWeight):
            weight = self.weights[packed.position].detach()
            offset = weight.storage_offset() + packed.offset
            return weight.as_strided(packed.shape, packed.stride, offset)
        tensor, version = packed
        if _torch.version(tensor) != version:  # Hooks switch off torch's own check.
            raise RuntimeError("A tensor that backward needs was modified by an inplace operation.")
        return tensor


class Run(NamedTuple):
    """One forward pass, with what its backward needs."""

    returned: Any
    buffers: list[Tensor]  # As the call has left them.
    anchor: Tensor  # The one leaf of its graph.
    arrived: list[Tensor | None]
    saving: _Saving


@dataclass(eq=False)
class ModuleCall:
    """A module, and how it was called. Its operands are its arguments', its weights, its buffers.

    The model holds those tensors only while the call runs.
    """

    name: str
    module: nn.Module
    function: Callable[..., Any]  # Its `forward`. Its own hooks are traced.
    sharding: Sharding
    parameters: Sequence[Parameter]
    buffers: Sequence[Buffer]
    template: Template
    is_trained: Sequence[bool]  # For each operand, whether it wants a gradient.
    has_gradients: bool  # Whether autograd was on.
    autocast: torch.dtype | None

    def split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        buffers_at = len(operands) - len(self.buffers)
        weights_at = buffers_at - len(self.parameters)
        return operands[:weights_at], operands[weights_at:buffers_at], operands[buffers_at:]

    def forward(
        self,
        operands: Sequence[Any],
        arguments_of: Callable[[Sequence[Any]], Arguments] | None = None,
        note_saved: Callable[[Tensor], object] | None = None,
    ) -> tuple[Run, Arguments]:
        """Also returns the arguments, as the call has left them."""
        device, saving, arrived = self.sharding.mesh.device, _Saving(), list[Tensor | None]()
        anchor = torch.empty(0, requires_grad=True)
        with torch.set_grad_enabled(self.has_gradients):
            trained = [each for each, wanted in zip(operands, self.is_trained) if wanted]
            enter: Callable[..., Sequence[Tensor]] = _Enter.apply
            entered = iter(enter(arrived, anchor, *trained) if trained else ())
            own = [
                next(entered) if wanted else each.detach() if isinstance(each, Tensor) else each
                for each, wanted in zip(operands, self.is_trained)
            ]
            given, weights, buffers = self.split(own)
            arguments = (arguments_of or self.template.filled)(given)
            read_only = [each for each in (*given, *weights) if isinstance(each, Tensor)]
            before = _state(arguments, read_only)
            saving.weights, saving.note = weights, note_saved
            saving.positions = {id(weight): at for at, weight in enumerate(weights)}
            with (
                self._holding(weights, [buffer.clone() for buffer in buffers]),
                torch.autocast(device.type, self.autocast, enabled=self.autocast is not None),
                torch.autograd.graph.saved_tensors_hooks(saving.pack, saving.unpack),
            ):
                returned = self.function(*arguments.args, **arguments.kwargs)
                left = [buffer.tensor for buffer in self.buffers]
        saving.weights, saving.positions = (), {}
        if _state(arguments, read_only) != before:
            raise Surprise("it edits an argument or a parameter in place")
        if any(any(_torch.gradient_hooks(each)) for each in read_only):
            raise Surprise("it hooks the gradient of an argument or a parameter")
        if not all(isinstance(each, Tensor) for each in left):
            raise Surprise("it removes a buffer")
        return Run(returned, left, anchor, arrived, saving), arguments

    def backward(
        self, run: Run, weights: Sequence[Tensor], gradients: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """From a gradient for each tensor returned, to one for each trained operand."""
        results = batches.tensors_in(run.returned)
        pairs = [(t, g) for t, g in zip(results, gradients) if g is not None and t.requires_grad]
        if pairs:
            _, flags, _ = self.split(self.is_trained)
            # For a module that recomputes a part of itself.
            held = [weight.detach().requires_grad_(flag) for weight, flag in zip(weights, flags)]
            run.saving.weights = weights
            with self._holding(held, run.buffers):
                outputs, seeds = zip(*pairs)
                torch.autograd.grad(outputs, [run.anchor], seeds, allow_unused=True)
            run.saving.weights = ()
        arrived = list(run.arrived) or [None] * sum(self.is_trained)
        run.arrived.clear()
        return arrived

    @contextlib.contextmanager
    def _holding(self, weights: Sequence[Tensor], buffers: Sequence[Tensor]) -> Iterator[None]:
        with self.sharding.standing_in(self.parameters, self.buffers):
            for parameter, weight in zip(self.parameters, weights):
                vars(weight).update(parameter.attributes_for(weight))
                parameter.put(_torch.as_parameter(weight))
            for buffer, tensor in zip(self.buffers, buffers):
                buffer.put(tensor)
            yield


def _state(arguments: Arguments, tensors: Sequence[Tensor]) -> tuple[list[int], list[int]]:
    return list(map(id, arguments.leaves())), list(map(_torch.version, tensors))
