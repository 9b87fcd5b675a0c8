"""Traces the loss and the gradients of the unsharded model together, on fake tensors."""

import contextlib
import random
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointError

from shardweave import _torch
from shardweave.errors import CaptureError, UsageError, user_line
from shardweave.graph import batches, passes
from shardweave.graph.attention import Assumptions, PlainAttention
from shardweave.graph.guards import Snapshot, first_change
from shardweave.graph.ir import Given, Graph, Meta, Ref
from shardweave.graph.recorder import Recorder
from shardweave.sharding.parameter import Parameter
from shardweave.sharding.state import Sharding

LossFunction = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Subject:
    """What is captured, whatever the batch."""

    sharding: Sharding
    loss_fn: LossFunction
    boundaries: Sequence[str]  # A segment begins and ends with each call of these modules.
    tables: Set[Parameter]  # Embeddings whose rows are fetched, not gathered whole.

    def snapshot(self, undoable: bool = False) -> Snapshot:
        roots = {"model": self.sharding.model, "loss_fn": self.loss_fn}
        return Snapshot(roots, self.sharding, undoable)


class Trace(NamedTuple):
    graph: Graph
    symbols: dict[str, torch.SymInt]  # Its symbolic sizes, by name.
    assumptions: Assumptions
    read_leftovers: bool  # Whether it read a tensor that an earlier trace left behind.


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


def capture(
    subject: Subject,
    data: Any,
    given: Sequence[Tensor],
    training: bool,
    varying: Mapping[tuple[int, int], str],
    ones: Set[int] | None,
) -> Trace:
    """The graph of one micro-batch.

    `given` lists the micro-batch's share, the tensors of `data`, then those in Python state.
    `varying` names the symbol of each (position, dimension) that is not to be baked in.
    `ones` are the positions known to hold only ones; with None, attention stays as it is written.
    """
    before = subject.snapshot(undoable=True)
    generators = random.getstate(), repr(np.random.get_state())
    try:
        try:
            first = _trace(subject, data, given, training, varying, ones)
        except CheckpointError:
            # A nested backward recomputes out of our sight, and so with the masks that were dropped.
            before.undo()
            ones = None
            first = _trace(subject, data, given, training, varying, ones)
        if generators != (random.getstate(), repr(np.random.get_state())):
            raise _refusal(subject, "it draws from Python's or NumPy's random numbers")
        after = subject.snapshot()
        if after.facts != before.facts or not after.same_tensors(before):
            # Tell a cache or a stash, which are harmless, from state that one step leaves the next.
            again = _trace(subject, data, given, training, varying, ones)
            last = subject.snapshot()
            carried = again.read_leftovers and not last.same_tensors(after)
            operators, repeated = ([n.op for n in each.graph.nodes] for each in (first, again))
            moved_on = not again.read_leftovers and repeated != operators
            if last.facts != after.facts or carried or moved_on:
                changed = (
                    first_change(before.facts, after.facts)
                    if before.facts != after.facts
                    else "a tensor"
                )
                raise _refusal(subject, f"each call changes Python state ({changed})")
    finally:
        before.undo()
    return first


def _refusal(
    subject: Subject, reason: str, stack: Sequence[traceback.FrameSummary] = ()
) -> CaptureError:
    if not stack and (code := getattr(subject.loss_fn, "__code__", None)):
        stack = [traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)]
    return CaptureError(f"The step cannot be captured at {user_line(stack)}: {reason}.")


def _trace(
    subject: Subject,
    data: Any,
    given: Sequence[Tensor],
    training: bool,
    varying: Mapping[tuple[int, int], str],
    ones: Set[int] | None,
) -> Trace:
    mode = _torch.new_fake_mode(symbolic=bool(varying))
    own = 1 + len(batches.tensors_in(data))
    recorder = Recorder(
        mode, {id(t): at for at, t in enumerate(given) if at >= own}, subject.tables, training
    )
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
            recorder.add_input(_contiguous(shape, tensor.dtype, tensor.device), Given(at))
        )
    gradients: list[tuple[Parameter, Ref]] = []
    attention = PlainAttention(recorder, subject.sharding.fabric.hardware, ones or set())
    try:
        with (
            subject.sharding.fabric.hardware.keeping_random_state(),
            torch.inference_mode(False),
            torch.set_grad_enabled(training),
            _stand_ins(subject, recorder, gradients) as rebound,
            _torch.fake_tracing(mode),
            recorder,
            contextlib.nullcontext() if ones is None else attention,
        ):
            result = subject.loss_fn(subject.sharding.model, batches.with_tensors(data, inputs[1:]))
            total, weight = total_and_weight(result, inputs[0])
            loss, writes = recorder.ref(tally(total, weight)), rebound()
            if training:
                refuse_constant(total)
                recorder.backward = True
                with torch.autocast(given[0].device.type, enabled=False):
                    _torch.backward_under_modes(total)
    except CaptureError as error:
        stack = recorder.stack or traceback.extract_tb(error.__traceback__)
        raise _refusal(subject, str(error), stack) from None
    except _torch.DATA_DEPENDENT as error:
        reason = f"what runs next depends on a tensor's values ({error.func})"
        raise _refusal(subject, reason, recorder.stack) from None
    except (RuntimeError, TypeError) as error:
        if isinstance(error, CheckpointError) and ones is not None:
            raise
        if not isinstance(error, _torch.UNTRACEABLE) and not _needs_real_tensors(error):
            raise
        stack = traceback.extract_tb(error.__traceback__)
        raise _refusal(
            subject, f"it needs real tensors ({str(error).splitlines()[0]})", stack
        ) from None
    try:
        graph = passes.finish(recorder, loss, writes, gradients, training)
    except CaptureError as error:
        raise _refusal(subject, str(error)) from None
    return Trace(graph, sizes, attention.assumptions, recorder.read_leftovers)


def refuse_constant(total: Tensor) -> None:
    if not total.requires_grad:
        raise UsageError(
            "The loss depends on no trainable parameter. Unfreeze some, or call step.evaluate()."
        )


def _needs_real_tensors(error: Exception) -> bool:
    return any(
        word in str(error).lower() for word in ("fake", "tensor subclass", "data pointer", "meta")
    )


def _contiguous(shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Meta:
    stride: list[Any] = [1]
    for size in reversed(shape):
        stride.insert(0, stride[0] * (size if _torch.example_value(size) else 1))
    return Meta(tuple(shape), tuple(stride[1:]), dtype, device)


@contextlib.contextmanager
def _stand_ins(
    subject: Subject, recorder: Recorder, gradients: list[tuple[Parameter, Ref]]
) -> Iterator[Callable[[], list[tuple[Any, Ref]]]]:
    """Put whole fake tensors in the model. Yields a way to list the buffers assigned since."""
    sharding = subject.sharding
    device = sharding.fabric.device
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, sharding, "stored", sharding.stored)
        sharding.stored = False
        for parameter in sharding.parameters:
            module, attribute = parameter.slots[0]
            stack.callback(parameter.put, _torch.parameter_slots(module)[attribute])
            fake = recorder.add_input(
                _contiguous(parameter.shape, parameter.compute_dtype, device), parameter
            )
            if parameter.tensor.requires_grad:
                fake.requires_grad_().register_hook(
                    lambda gradient, p=parameter: (
                        gradients.append((p, recorder.ref(gradient)))
                        if gradient is not None
                        else None
                    )
                )
            parameter.put(_torch.as_parameter(fake))
        buffers = {}
        for buffer in sharding.buffers:
            stack.callback(buffer.put, buffer.tensor)
            buffers[buffer] = recorder.add_input(
                Meta.of(buffer.tensor)._replace(device=device), buffer
            )
            buffer.put(buffers[buffer])
        for name in subject.boundaries:
            stack.enter_context(_cutting_at(sharding.model.get_submodule(name), name, recorder))

        def rebound() -> list[tuple[Any, Ref]]:
            changed = [buffer for buffer, fake in buffers.items() if buffer.tensor is not fake]
            for buffer in changed:
                if buffer.tensor is None or buffer.tensor.shape != buffers[buffer].shape:
                    raise CaptureError(f"it gives the buffer {buffer.name} a new shape")
            return [(buffer, recorder.ref(buffer.tensor)) for buffer in changed]

        yield rebound


@contextlib.contextmanager
def _cutting_at(module: nn.Module, name: str, recorder: Recorder) -> Iterator[None]:
    with (
        module.register_forward_pre_hook(lambda *_: recorder.cut(name), prepend=True),
        module.register_forward_hook(lambda *_: recorder.cut(f"after {name}")),
    ):
        yield
