"""The fake tensors that take the place of a model's parameters and buffers while it is traced."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardweave import _torch
from shardweave.capture.assembly import Gradient
from shardweave.capture.failures import FirstCall
from shardweave.capture.recorder import Recorder
from shardweave.errors import CaptureError
from shardweave.ir import Ref, TensorMeta
from shardweave.state.parameter import Parameter
from shardweave.state.sharding import Buffer, Sharding
from shardweave.state.tensors import kinds, operands


class StandIns:
    """An unsharded fake tensor for each parameter and buffer, and the gradients that reach them."""

    def __init__(self, sharding: Sharding, recorder: Recorder) -> None:
        self._recorder, device = recorder, sharding.mesh.device
        self._parameters: dict[Parameter, Tensor] = {}
        self._buffers: dict[Buffer, Tensor] = {}
        self._gradients: list[tuple[Parameter, Tensor]] = []
        self._accumulators = []  # Autograd holds them only while a graph does.
        for parameter in sharding.parameters:
            meta = TensorMeta.contiguous(parameter.shape, parameter.compute_dtype, device)
            fake = self._parameters[parameter] = recorder.add_input(meta, parameter)
            vars(fake).update(parameter.attributes_for(fake))
            if parameter.is_trained:
                # Unlike a tensor's hook, this one does not fire for `torch.autograd.grad`.
                node = torch.autograd.graph.get_gradient_edge(fake.requires_grad_()).node
                node.register_prehook(functools.partial(self._accumulate, parameter))
                self._accumulators.append(node)
            parameter.put(_torch.as_parameter(fake))
        for buffer in sharding.buffers:
            if operands.Call.is_stored(buffer.tensor):  # No graph can read it.
                continue
            meta = TensorMeta.of(buffer.tensor)._replace(device=device)
            self._buffers[buffer] = recorder.add_input(meta, buffer)
            vars(self._buffers[buffer]).update(kinds.own_attributes(buffer.tensor))
            buffer.put(self._buffers[buffer])

    def _accumulate(self, parameter: Parameter, gradients: Sequence[Tensor | None]) -> tuple[None]:
        if gradients[0] is not None:
            self._gradients.append((parameter, gradients[0]))
        return (None,)

    def name_of(self, tensor: Tensor) -> str | None:
        """Of the parameter that `tensor` stands for."""
        return next((p.name for p, fake in self._parameters.items() if fake is tensor), None)

    def decode(self) -> None:
        """Record how each quantised parameter is made from its bytes."""
        for parameter, fake in self._parameters.items():
            if parameter.encoding:
                parameter.put(_torch.as_parameter(parameter.decoded(fake)))

    def weighted_gradients(self) -> list[Gradient]:
        injections = self._recorder.injections
        assert injections is not None
        return [
            Gradient(parameter, self._recorder.ref(injections.weighted(gradient)))
            for parameter, gradient in self._gradients
        ]

    def assigned_buffers(self) -> dict[Buffer, Ref]:
        """Those that were given another tensor, or other `.data`."""
        assigned = {}
        for buffer, fake in self._buffers.items():
            if buffer.tensor is not fake or self._recorder.has_new_data(fake):
                meta = self._recorder.first_meta(fake)
                if buffer.tensor is None or buffer.tensor.shape != meta.shape:
                    raise CaptureError(f"it gives the buffer {buffer.name} a new shape")
                assigned[buffer] = self._recorder.ref(buffer.tensor)
        return assigned

    def refuse_changes(self) -> None:
        """Raise if the step has done to a parameter what a graph cannot repeat."""
        trained = {parameter for parameter, _ in self._gradients}
        for parameter, fake in self._parameters.items():
            is_replaced = parameter.registered is not fake
            if self._recorder.has_new_data(fake) or (is_replaced and not parameter.encoding):
                raise CaptureError(f"it gives the parameter {parameter.name} new data")
            if any(_torch.gradient_hooks(fake)):
                raise FirstCall(f"it registers a hook on the parameter {parameter.name}")
            is_toggled = fake.requires_grad != parameter.is_trained
            if is_toggled and (fake.requires_grad or parameter in trained):
                raise FirstCall(f"it changes whether {parameter.name} requires a gradient")


class WithoutGradients(TorchFunctionMode):
    """A stand-in never has a `.grad`, so a step that uses one would be traced wrongly."""

    def __init__(self, stand_ins: StandIns) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_attribute = getattr(getattr(function, "__self__", None), "__name__", None) == "grad"
        if is_attribute and (name := self._stand_ins.name_of(args[0])):
            raise CaptureError(f"it uses the .grad of {name}")
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def standing_in(sharding: Sharding, recorder: Recorder) -> Iterator[StandIns]:
    """The model holds stand-ins in here, and its own tensors again afterwards."""
    with sharding.standing_in(sharding.parameters, sharding.buffers):
        yield StandIns(sharding, recorder)
