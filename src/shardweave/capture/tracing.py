"""Traces the loss and the gradients of the unsharded model together, on fake tensors."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from shardweave import _torch, ir
from shardweave.capture import assembly, audit, batches, failures, loss
from shardweave.capture.attention import Assumptions, PlainAttention
from shardweave.capture.eager_regions.tracing import EagerRegions
from shardweave.capture.example import CaptureTarget, Example, InputDim
from shardweave.capture.journal import Journal
from shardweave.capture.obstacles import Obstructed
from shardweave.capture.origins import Origins
from shardweave.capture.recorder import Recorder
from shardweave.capture.shaping import StackedScalars
from shardweave.capture.stand_ins import WithoutGradients, standing_in
from shardweave.capture.values import Found, Values
from shardweave.errors import ShardweaveWarning, UsageError
from shardweave.ir import Graph, GraphInput, GraphOutput, Ref, Returned, Size, Tally, TensorMeta


class Trace(NamedTuple):
    """A graph as it was recorded, and what was learnt on the way."""

    graph: Graph
    form: Any  # Of the outputs. The graph's `Returned` tensors fill it, in their order.
    values: Found
    assumptions: Assumptions
    leftovers: list[Tensor]  # What it read of the tensors that an earlier trace left behind.
    ref: Callable[[Tensor], Ref]  # Where one of its own fake tensors is in the graph.

    def depends_on_the_step(self, fake: Tensor) -> bool:
        """Whether a tensor that it has made stems from the batch, the model or chance."""
        value = self.ref(fake).value
        nodes = ir.ancestry([value])
        values = [value, *(ref.value for node in nodes for ref in node.refs())]
        return any(map(audit.is_variable, values)) or any(node.once for node in nodes)


def trace(target: CaptureTarget, example: Example, journal: Journal) -> Trace:
    """The graph of one micro-batch. Any failure leaves as an error that names the user's line."""
    with target.sharding.mesh.hardware.keeping_random_state():
        tracer = _Tracer(target, example)
        try:
            return tracer.trace(journal)
        except Exception as error:
            if isinstance(error, CheckpointError) and example.ones is not None:
                raise
            cause = tracer.caught(journal) or error
            explained = failures.explained(cause, target.loss_fn, tracer.recorder.stack_of(cause))
            if explained is error:
                raise
            if isinstance(cause, Obstructed):
                raise Obstructed.by(cause.obstacle, str(explained)) from None
            raise explained from (error if isinstance(explained, failures.Fatal) else None)


def error_of(target: CaptureTarget, example: Example, journal: Journal) -> Exception | None:
    """What the user's code raises while it is traced, as it is. None if an operator fails instead."""
    with target.sharding.mesh.hardware.keeping_random_state():
        tracer = _Tracer(target, example)
        try:
            tracer.trace(journal)
        except Exception as error:
            return None if tracer.recorder.stack_of(error) else error
    return None


class _Tracer:
    """The parts of one trace. Making one reseeds torch's generators."""

    def __init__(self, target: CaptureTarget, example: Example) -> None:
        self._target, self._example = target, example
        sharding, own_count = target.sharding, example.own_count
        self.recorder = recorder = Recorder(
            _torch.new_fake_mode(symbolic=example.is_symbolic),
            {id(tensor): at for at, tensor in enumerate(example.inputs) if at >= own_count},
            sharding,
            example.training,
            Origins(sharding.model, root=_Tracer._record.__code__),
        )
        buffers = {buffer: buffer.tensor for buffer in sharding.buffers}
        self._values = recorder.values = Values(recorder, example, buffers)
        self._regions = EagerRegions(target, recorder, self._values)
        self._inputs = list(map(self._fake_input, range(own_count)))
        hardware = sharding.mesh.hardware
        self._attention = PlainAttention(recorder, hardware, example.ones or set(), own_count)

    def _fake_input(self, position: int) -> Tensor:
        example = self._example
        tensor = example.inputs[position]
        if tensor.requires_grad and example.training:
            raise UsageError(
                "A tensor in the batch requires a gradient. Detach it, or use shard()."
            )
        shape: list[Size] = list(tensor.shape)
        for dim in range(len(shape)):
            if name := example.varying.get(InputDim(position, dim)):
                shape[dim] = self._values.symbols[name]
        meta = TensorMeta.contiguous(shape, tensor.dtype, tensor.device)
        return self.recorder.add_input(meta, GraphInput(position))

    def caught(self, journal: Journal) -> Exception | None:
        """What should have ended the trace, even if the user's code has caught it."""
        return next(iter(journal.tripped), self._values.obstructed)

    def trace(self, journal: Journal) -> Trace:
        recorder, values = self.recorder, self._values
        with journal.guarding():
            graph, form = self._record()
        if caught := self.caught(journal):
            raise caught
        values.refuse_changing_state(graph)
        _warn_of_limits(recorder)
        eager = self._example.findings.eager
        graph.eager = {name: why for name, why in eager.items() if name in self._regions.called}
        assumptions = self._attention.assumptions
        return Trace(graph, form, values.found, assumptions, recorder.leftovers, recorder.ref)

    def _record(self) -> tuple[Graph, Any]:
        target, example, recorder = self._target, self._example, self.recorder
        mesh, training = target.sharding.mesh, example.training
        with (
            # Dynamo would give up, for good, on any compiled function that it met in here.
            torch.compiler.set_stance("force_eager"),
            torch.inference_mode(False),
            torch.set_grad_enabled(training),
            _cutting_at_boundaries(target, recorder),
            standing_in(target.sharding, recorder) as stand_ins,
            _torch.fake_tracing(recorder.mode),
            recorder,
            WithoutGradients(stand_ins),
            StackedScalars(),
            contextlib.nullcontext() if example.ones is None else self._attention,
        ):
            stand_ins.decode()
            with self._regions.replacing(example.findings):
                share, *tensors = self._inputs
                reading = target.run(batches.with_tensors(example.data, tensors), share)
                recorder.draws.refuse_if_moved()
                outputs = self._outputs(reading)
                (total, weight), assigned = reading.loss, stand_ins.assigned_buffers()
                gradients = []
                if training:
                    loss.refuse_constant(total)
                    seed = recorder.begin_backward(total, weight)
                    with torch.autocast(mesh.device.type, enabled=False):
                        _torch.run_backward(total, seed)
                    gradients = stand_ins.weighted_gradients()
                    outputs += self._regions.reach.tallies(gradients)
            stand_ins.refuse_changes()
        outputs += [*self._values.checks, *self._regions.surprises]
        graph = assembly.graph_of(recorder, outputs, assigned, gradients, training)
        return graph, batches.form_of(reading.outputs)

    def _outputs(self, reading: loss.Reading) -> list[GraphOutput]:
        entries, numbers = reading.tally()
        returned = map(self.recorder.output, batches.tensors_in(reading.outputs))
        return [Tally(*self.recorder.output(numbers), entries), *(Returned(*r) for r in returned)]


def _warn_of_limits(recorder: Recorder) -> None:
    if recorder.injections and recorder.injections.limits_gradients:
        warnings.warn(
            "A hook or a custom backward limits a gradient by its size. It sees the gradient of a "
            "micro-batch's part of a rank's loss, or of its total if loss_fn returns (total, "
            "weight), which is larger than in one process. Scale the limit to match.",
            ShardweaveWarning,
            stacklevel=1,
        )


@contextlib.contextmanager
def _cutting_at_boundaries(target: CaptureTarget, recorder: Recorder) -> Iterator[None]:
    def cut_at(name: str) -> Callable[..., None]:
        return lambda *_: recorder.cut(name)

    with contextlib.ExitStack() as stack:
        for name in target.boundaries:
            module = target.sharding.model.get_submodule(name)
            stack.enter_context(module.register_forward_pre_hook(cut_at(name), prepend=True))
            stack.enter_context(module.register_forward_hook(cut_at(f"after {name}")))
        yield
