"""Traces the loss and the gradients of the unsharded model together, on fake tensors."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from shardweave import _torch, ir
from shardweave.capture import assembly, audit, batches, failures, loss
from shardweave.capture.attention import Assumptions, PlainAttention
from shardweave.capture.authorship import Authorship
from shardweave.capture.guards import Snapshot
from shardweave.capture.journal import Journal
from shardweave.capture.origins import Origins
from shardweave.capture.recorder import Recorder
from shardweave.capture.stand_ins import WithoutGradients, contiguous, standing_in
from shardweave.errors import CaptureError, ShardweaveWarning, UsageError
from shardweave.ir import Graph, GraphInput, Ref, Returned, Size, Tally
from shardweave.state.sharding import Sharding


@dataclass(frozen=True)
class CaptureTarget:
    """The model and the loss that are captured, whatever the batch."""

    sharding: Sharding
    loss_fn: loss.LossFunction
    boundaries: Sequence[str]  # A segment begins and ends with each call of these modules.
    predicts: bool = False  # Whether `loss_fn` returns outputs alone, and no loss.

    @functools.cached_property
    def authors(self) -> Authorship:
        function = getattr(self.loss_fn, "func", self.loss_fn)  # Inside a `partial`.
        classes = (base for m in self.sharding.model.modules() for base in type(m).__mro__)
        return Authorship([function, *classes])

    def snapshot(self, journal: Journal | None = None) -> Snapshot:
        roots = {"model": self.sharding.model, "loss_fn": self.loss_fn}
        roots |= _torch.global_module_hooks()
        return Snapshot(roots, self.authors, self.sharding, journal)

    def run(self, batch: object, share: Tensor) -> loss.Reading:
        read = loss.read_prediction if self.predicts else loss.read
        return read(self.loss_fn(self.sharding.model, batch), share)

    def refusal(self, kind: type[CaptureError], reason: str) -> CaptureError:
        return failures.located(kind, reason, self.loss_fn)


class InputDim(NamedTuple):
    """One dimension of one of a graph's inputs."""

    position: int
    dim: int


class Example(NamedTuple):
    """The micro-batch that is traced. Only the shapes and dtypes of its own tensors count."""

    data: Any
    inputs: Sequence[Tensor]  # Its share, the tensors of `data`, then those in Python state.
    training: bool
    varying: Mapping[InputDim, str]  # The symbol of each size that is not baked in.
    # The positions of the inputs that hold only ones. With None, attention stays as written.
    ones: Set[int] | None


class Trace(NamedTuple):
    """A graph as it was recorded, and what was learnt on the way."""

    graph: Graph
    form: Any  # Of the outputs. The graph's `Returned` tensors fill it, in their order.
    symbols: dict[str, torch.SymInt]  # Its symbolic sizes, by name.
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
    sharding = target.sharding
    with sharding.mesh.hardware.keeping_random_state():
        own_count = 1 + len(batches.tensors_in(example.data))
        recorder = Recorder(
            _torch.new_fake_mode(symbolic=bool(example.varying)),
            {id(tensor): at for at, tensor in enumerate(example.inputs) if at >= own_count},
            sharding,
            example.training,
            Origins(sharding.model, root=_record.__code__),
        )
        symbols = _symbols(example, recorder.mode)
        inputs = [_fake_input(example, at, symbols, recorder) for at in range(own_count)]
        attention = PlainAttention(recorder, sharding.mesh.hardware, example.ones or set())
        try:
            with journal.guarding():
                graph, form = _record(target, example, recorder, inputs, attention)
            if journal.tripped:  # The user's code has caught it.
                raise journal.tripped[0]
        except Exception as error:
            if isinstance(error, CheckpointError) and example.ones is not None:
                raise
            cause = next(iter(journal.tripped), error)
            explained = failures.explained(cause, target.loss_fn, recorder.stack_of(cause))
            if explained is error:
                raise
            raise explained from (error if isinstance(explained, failures.Fatal) else None)
    return Trace(graph, form, symbols, attention.assumptions, recorder.leftovers, recorder.ref)


def _symbols(example: Example, mode: _torch.FakeTensorMode) -> dict[str, torch.SymInt]:
    sizes = {name: example.inputs[at].shape[dim] for (at, dim), name in example.varying.items()}
    return {name: _torch.new_size(mode, name, size) for name, size in sizes.items()}


def _fake_input(
    example: Example, position: int, symbols: Mapping[str, torch.SymInt], recorder: Recorder
) -> Tensor:
    tensor = example.inputs[position]
    if tensor.requires_grad and example.training:
        raise UsageError("A tensor in the batch requires a gradient. Detach it, or use shard().")
    shape: list[Size] = list(tensor.shape)
    for dim in range(len(shape)):
        if name := example.varying.get(InputDim(position, dim)):
            shape[dim] = symbols[name]
    return recorder.add_input(contiguous(shape, tensor.dtype, tensor.device), GraphInput(position))


def _record(
    target: CaptureTarget,
    example: Example,
    recorder: Recorder,
    inputs: Sequence[Tensor],
    attention: PlainAttention,
) -> tuple[Graph, Any]:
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
        contextlib.nullcontext() if example.ones is None else attention,
    ):
        stand_ins.decode()
        batch = batches.with_tensors(example.data, inputs[1:])
        reading = target.run(batch, inputs[0])
        recorder.draws.refuse_if_moved()
        entries, numbers = reading.tally()
        outputs = [
            Tally(*recorder.output(numbers), entries),
            *(Returned(*recorder.output(each)) for each in batches.tensors_in(reading.outputs)),
        ]
        (total, weight), assigned = reading.loss, stand_ins.assigned_buffers()
        gradients = []
        if training:
            loss.refuse_constant(total)
            seed = recorder.begin_backward(total, weight)
            with torch.autocast(mesh.device.type, enabled=False):
                _torch.run_backward(total, seed)
            gradients = stand_ins.weighted_gradients()
        stand_ins.refuse_changes()
    if recorder.injections and recorder.injections.limits_gradients:
        warnings.warn(
            "A hook or a custom backward limits a gradient by its size. It sees the gradient of a "
            "micro-batch's part of a rank's loss, or of its total if loss_fn returns (total, "
            "weight), which is larger than in one process. Scale the limit to match.",
            ShardweaveWarning,
            stacklevel=1,
        )
    graph = assembly.graph_of(recorder, outputs, assigned, gradients, training)
    return graph, batches.form_of(reading.outputs)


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
