"""Traces the loss and the gradients of the unsharded model together, on fake tensors."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointError

from shardweave import _torch, ir
from shardweave.capture import audit, batches, failures
from shardweave.capture.attention import Assumptions, PlainAttention
from shardweave.capture.authorship import Authorship
from shardweave.capture.draws import Draws
from shardweave.capture.failures import FirstCall
from shardweave.capture.guards import Snapshot
from shardweave.capture.journal import Journal
from shardweave.capture.recorder import Recorder
from shardweave.errors import CaptureError, ShardweaveWarning, UsageError
from shardweave.ir import Graph, GraphInput, Ref, TensorMeta
from shardweave.passes import finishing
from shardweave.state.parameter import Parameter
from shardweave.state.sharding import Buffer, Sharding
from shardweave.state.tensors import kinds, operands

LossFunction = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class CaptureTarget:
    """What is captured, whatever the batch."""

    sharding: Sharding
    loss_fn: LossFunction
    boundaries: Sequence[str]  # A segment begins and ends with each call of these modules.
    tables: Set[Parameter]  # Embeddings whose rows are fetched, not gathered whole.

    @functools.cached_property
    def authors(self) -> Authorship:
        function = getattr(self.loss_fn, "func", self.loss_fn)  # Inside a `partial`.
        classes = (base for m in self.sharding.model.modules() for base in type(m).__mro__)
        return Authorship([function, *classes])

    def snapshot(self, journal: Journal | None = None) -> Snapshot:
        roots = {"model": self.sharding.model, "loss_fn": self.loss_fn}
        roots |= _torch.global_module_hooks()
        return Snapshot(roots, self.authors, self.sharding, journal)

    def refusal(self, kind: type[CaptureError], reason: str) -> CaptureError:
        return failures.located(kind, reason, self.loss_fn)


class Example(NamedTuple):
    """The micro-batch that is traced. Only the shapes and dtypes of its own tensors count."""

    data: Any
    given: Sequence[Tensor]  # Its share, the tensors of `data`, then those in Python state.
    training: bool
    varying: Mapping[tuple[int, int], str]  # The symbol of each (position, dimension) not baked in.
    ones: (
        Set[int] | None
    )  # The positions that hold only ones. With None, attention stays as written.


class Trace(NamedTuple):
    graph: Graph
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


def total_and_weight(result: Any, share: Tensor) -> tuple[Tensor, Tensor]:
    """What `loss_fn` returned, as a sum to differentiate and the weight of that sum."""
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    pair: Any = result if is_pair else (result, share)
    total, weight = pair
    is_number = isinstance(weight, int | float | torch.SymInt)
    weight = share.new_zeros(()) + weight if is_number else weight
    if not all(isinstance(each, Tensor) and each.numel() == 1 for each in (total, weight)):
        got = (
            f"a tensor of shape {tuple(total.shape)}"
            if isinstance(total, Tensor)
            else type(total).__name__
        )
        raise UsageError(
            f"loss_fn returned {got}. Return a scalar tensor, or scalars (total, weight)."
        )
    total = total.reshape(())
    return total if is_pair else total * share, weight.detach().reshape(())


def tally(total: Tensor, weight: Tensor) -> Tensor:
    """The pair that is summed over the step. A mean over nothing is NaN, and counts for nothing."""
    return torch.stack([torch.where(weight != 0, total.detach(), 0).double(), weight.double()])


def trace(subject: CaptureTarget, example: Example, journal: Journal) -> Trace:
    """The graph of one micro-batch. Any failure leaves as an error that names the user's line."""
    with subject.sharding.mesh.hardware.keeping_random_state():
        recorder, inputs, sizes = _start(subject, example)
        attention = PlainAttention(recorder, subject.sharding.mesh.hardware, example.ones or set())
        try:
            with journal.guarding():
                graph = _record(subject, example, recorder, inputs, attention)
            for swallowed in journal.tripped:
                raise swallowed
        except Exception as error:
            if isinstance(error, CheckpointError) and example.ones is not None:
                raise
            cause = next(iter(journal.tripped), error)
            explained = failures.explained(cause, subject.loss_fn, recorder.stack_of(cause))
            if explained is error:
                raise
            raise explained from (error if isinstance(explained, failures.Fatal) else None)
    return Trace(graph, sizes, attention.assumptions, recorder.leftovers, recorder.ref)


def _start(
    subject: CaptureTarget, example: Example
) -> tuple[Recorder, list[Tensor], dict[str, Any]]:
    data, given, training, varying, _ = example
    mode = _torch.new_fake_mode(symbolic=bool(varying))
    own = 1 + len(batches.tensors_in(data))
    state = {id(tensor): at for at, tensor in enumerate(given) if at >= own}
    draws = Draws(subject.sharding.mesh.hardware)
    recorder = Recorder(mode, state, subject.sharding, subject.tables, training, draws)
    examples = {name: given[at].shape[dim] for (at, dim), name in varying.items()}
    sizes = {name: _torch.new_size(mode, name, example) for name, example in examples.items()}
    inputs = []
    for at, tensor in enumerate(given[:own]):
        if tensor.requires_grad and training:
            raise UsageError(
                "A tensor in the batch requires a gradient. Detach it, or use shard()."
            )
        shape = [
            sizes[varying[at, d]] if (at, d) in varying else n for d, n in enumerate(tensor.shape)
        ]
        inputs.append(
            recorder.add_input(_contiguous(shape, tensor.dtype, tensor.device), GraphInput(at))
        )
    return recorder, inputs, sizes


def _record(
    subject: CaptureTarget,
    example: Example,
    recorder: Recorder,
    inputs: Sequence[Tensor],
    attention: PlainAttention,
) -> Graph:
    mesh, training = subject.sharding.mesh, example.training
    with (
        # Dynamo would give up, for good, on any compiled function that it met in here.
        torch.compiler.set_stance("force_eager"),
        torch.inference_mode(False),
        torch.set_grad_enabled(training),
        _standing_in(subject, recorder) as stand_ins,
        _torch.fake_tracing(recorder.mode),
        recorder,
        _WithoutGradients(stand_ins),
        contextlib.nullcontext() if example.ones is None else attention,
    ):
        stand_ins.decode()
        batch = batches.with_tensors(example.data, inputs[1:])
        total, weight = total_and_weight(subject.loss_fn(subject.sharding.model, batch), inputs[0])
        recorder.draws.refuse_if_moved()
        loss, writes = recorder.ref(tally(total, weight)), stand_ins.assigned_buffers()
        gradients = []
        if training:
            refuse_constant(total)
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
    return finishing.finish(recorder, loss, writes, gradients, training)


def refuse_constant(total: Tensor) -> None:
    if not total.requires_grad:
        raise UsageError(
            "The loss depends on no trainable parameter. Unfreeze some, or call step.evaluate()."
        )


def _contiguous(shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> TensorMeta:
    stride: list[Any] = [1]
    for size in reversed(shape):
        stride.insert(0, stride[0] * (size if _torch.example_value(size) else 1))
    return TensorMeta(tuple(shape), tuple(stride[1:]), dtype, device)


class _StandIns:
    """The whole fake tensors that a model holds while it is traced."""

    def __init__(self, sharding: Sharding, recorder: Recorder) -> None:
        self._recorder, device = recorder, sharding.mesh.device
        self._parameters: dict[Parameter, Tensor] = {}
        self._buffers: dict[Buffer, Tensor] = {}
        self._gradients: list[tuple[Parameter, Tensor]] = []
        self._accumulators = []  # Autograd holds them only while a graph does.
        for parameter in sharding.parameters:
            meta = _contiguous(parameter.shape, parameter.compute_dtype, device)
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
        for parameter, fake in self._parameters.items():
            if parameter.encoding:
                parameter.put(_torch.as_parameter(parameter.decoded(fake)))

    def weighted_gradients(self) -> list[tuple[Parameter, Ref]]:
        injections = self._recorder.injections
        assert injections is not None
        return [(p, self._recorder.ref(injections.weighted(g))) for p, g in self._gradients]

    def assigned_buffers(self) -> list[tuple[Any, Ref]]:
        """Those that were given another tensor, or other `.data`."""
        assigned = []
        for buffer, fake in self._buffers.items():
            if buffer.tensor is not fake or self._recorder.has_new_data(fake):
                meta = self._recorder.first_meta(fake)
                if buffer.tensor is None or buffer.tensor.shape != meta.shape:
                    raise CaptureError(f"it gives the buffer {buffer.name} a new shape")
                assigned.append((buffer, self._recorder.ref(buffer.tensor)))
        return assigned

    def refuse_changes(self) -> None:
        trained = {parameter for parameter, _ in self._gradients}
        for parameter, fake in self._parameters.items():
            module, attribute = parameter.slots[0]
            is_replaced = _torch.parameter_slots(module).get(attribute) is not fake
            if self._recorder.has_new_data(fake) or (is_replaced and not parameter.encoding):
                raise CaptureError(f"it gives the parameter {parameter.name} new data")
            if any(_torch.gradient_hooks(fake)):
                raise FirstCall(f"it registers a hook on the parameter {parameter.name}")
            is_toggled = fake.requires_grad != parameter.is_trained
            if is_toggled and (fake.requires_grad or parameter in trained):
                raise FirstCall(f"it changes whether {parameter.name} requires a gradient")


class _WithoutGradients(TorchFunctionMode):
    """A stand-in never has a `.grad`, so a step that uses one would be traced wrongly."""

    def __init__(self, stand_ins: _StandIns) -> None:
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
def _standing_in(subject: CaptureTarget, recorder: Recorder) -> Iterator[_StandIns]:
    sharding = subject.sharding
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, sharding, "stored", sharding.stored)
        sharding.stored = False
        for parameter in sharding.parameters:
            module, attribute = parameter.slots[0]
            stack.callback(parameter.put, _torch.parameter_slots(module)[attribute])
        for buffer in sharding.buffers:
            stack.callback(buffer.put, buffer.tensor)
        for name in subject.boundaries:
            stack.enter_context(_cutting_at(sharding.model.get_submodule(name), name, recorder))
        yield _StandIns(sharding, recorder)


@contextlib.contextmanager
def _cutting_at(module: nn.Module, name: str, recorder: Recorder) -> Iterator[None]:
    with (
        module.register_forward_pre_hook(lambda *_: recorder.cut(name), prepend=True),
        module.register_forward_hook(lambda *_: recorder.cut(f"after {name}")),
    ):
        yield
