"""The operators of an eager region's nodes: note the random state, run forward, run backward."""

import contextlib
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.capture import batches
from shardweave.capture.eager_regions.arguments import Arguments, Surprise
from shardweave.capture.eager_regions.effects import Attribute, Attributes
from shardweave.capture.eager_regions.running import ModuleCall, Run
from shardweave.capture.example import CaptureTarget
from shardweave.ir import Opaque, TensorMeta
from shardweave.plan.machine import Device

_RUN = "_shardweave_run"  # The attribute of a token that holds its `Run`.


class Effort(NamedTuple):
    """What a forward pass has done."""

    operators: int
    flops: float
    moved_bytes: float
    saved_bytes: int

    def seconds(self, device: Device) -> float:
        count = max(self.operators, 1)
        return count * device.seconds(self.flops / count, self.moved_bytes / count)


@dataclass(frozen=True)
class Behaviour:
    """What the graph around a call assumes of it, whichever way it branches."""

    form: Any  # Of what it returns.
    stashes: Set[Attribute]  # Where it leaves tensors, which the captured code does not read.
    # If it may set any attribute that the captured code does not read: those that it does.
    watched: Set[Attribute] | None
    settings_of: Callable[[Arguments], object]  # Reads the objects among its arguments.
    settings: object  # As it leaves those.

    def run(self, call: ModuleCall, operands: Sequence[Any]) -> Run:
        """Raises a `Surprise`, with the module's attributes as they were, if it does otherwise."""
        attributes = Attributes(call.module)
        try:
            run, arguments = call.forward(operands)
            changed = attributes.changed()
            changed = changed - self.stashes if self.watched is None else changed & self.watched
            if changed:
                raise Surprise(f"it sets its attribute `{min(each.name for each in changed)}`")
            if self.settings_of(arguments) != self.settings:
                raise Surprise("it stores what it has computed in an object that it is given")
            if repr(batches.form_of(run.returned)) != repr(self.form):
                raise Surprise("it does not always return the same things")
        except Surprise:
            attributes.restore()
            raise
        return run


class RandomState(Opaque):
    """The states of torch's generators, from which a recomputed call draws the same numbers again."""

    name = "random state"

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        self.generators = generators

    def __call__(self, *_: Any) -> list[Tensor]:
        return [generator.get_state() for generator in self.generators]

    @contextlib.contextmanager
    def restored(self, states: Sequence[Tensor]) -> Iterator[None]:
        """A first run finds the generators in these states, and moves them on. A rerun does not."""
        moved = [
            (generator, now, then)
            for generator, now, then in zip(self.generators, self(), states)
            if not torch.equal(now, then)
        ]
        for generator, _, then in moved:
            generator.set_state(then)
        try:
            yield
        finally:
            for generator, now, _ in moved:
                generator.set_state(now)


class Forward(Opaque):
    """Its results are a token, a flag of surprise, the tensors returned, and the new buffers.

    The token carries autograd's graph to `Backward`. It takes no memory, but has as many entries
    as that graph saves bytes, so the planner counts them. After a surprise the other results are
    zeros, since the other ranks wait for this one, and the step is then run again in another way.
    """

    def __init__(
        self,
        target: CaptureTarget,
        call: ModuleCall,
        behaviour: Behaviour,
        effort: Effort,
        random: RandomState,
        results: Sequence[TensorMeta],
        description: str,
    ) -> None:
        self.name, self.target = f"eager {call.name}", target
        # Whether the step edits an argument or a result afterwards, which an alias would show.
        self.is_edited = False
        self.call, self.behaviour, self.effort, self._random = call, behaviour, effort, random
        self.results, self._description = results, description

    def __repr__(self) -> str:
        return f"{self.name} {self._description}"

    def seconds(self, device: Device) -> float:
        return self.effort.seconds(device)

    def token(self) -> TensorMeta:
        size = max(self.effort.saved_bytes, 2)
        return TensorMeta((size,), (0,), torch.uint8, self.call.sharding.mesh.device)

    def __call__(self, *arguments: Any) -> list[Tensor]:
        states, operands, *shapes = arguments
        token = self.token().empty()
        wanted = [(tuple(shape), meta.dtype) for shape, meta in zip(shapes, self.results)]
        surprise = torch.zeros(1, dtype=torch.float64, device=token.device)
        try:
            with self._random.restored(states):
                run = self.behaviour.run(self.call, operands)
            results = [*batches.tensors_in(run.returned), *run.buffers]
            if [(tuple(each.shape), each.dtype) for each in results] != wanted:
                raise Surprise("its results have other shapes")
            if self.is_edited and any(_shared(results, operands)):
                raise Surprise("it returns an argument, and one of the two is then edited")
        except Surprise:
            blanks = [token.new_zeros(shape, dtype=dtype) for shape, dtype in wanted]
            return [token, surprise + 1, *blanks]
        setattr(token, _RUN, run)
        return [token, surprise, *map(_owning, results, _shared(results, operands))]


def _shared(results: Sequence[Tensor], operands: Sequence[Any]) -> Iterator[bool]:
    """A module may return an argument, or one tensor twice."""
    taken = {_torch.storage_key(each) for each in operands if isinstance(each, Tensor)}
    for key in map(_torch.storage_key, results):
        yield key in taken
        taken.add(key)


def _owning(result: Tensor, is_shared: bool) -> Tensor:
    return result.detach().clone() if is_shared or result.storage_offset() else result.detach()


class Backward(Opaque):
    """Its results say which trained operands were reached, and then give a gradient for each.

    It differentiates the mean and weights the gradients afterwards, as a step that runs eagerly
    does, so that a side loss which the module injects is weighted too.
    """

    def __init__(self, forward: Forward, results: Sequence[TensorMeta]) -> None:
        self.name, self._forward, self._results = f"{forward.name} backward", forward, results

    def seconds(self, device: Device) -> float:
        return 2 * self._forward.seconds(device)

    def __call__(self, *arguments: Any) -> list[Tensor]:
        token, weight, weights, gradients, reached, *shapes = arguments
        arrived: list[Tensor | None] = [None] * len(shapes)
        weight = weight.to(token.device, torch.promote_types(weight.dtype, torch.float32))
        if run := vars(token).pop(_RUN, None):
            scale = torch.where(weight != 0, weight.reciprocal(), 0)
            seeds = [
                None if gradient is None or (flag is not None and not flag) else gradient * scale
                for gradient, flag in zip(gradients, reached)
            ]
            arrived = self._forward.call.backward(run, weights, seeds)
        flags = token.new_tensor([each is not None for each in arrived], dtype=torch.float64)
        results = [flags]
        while arrived:  # One by one, so that each is freed once it is weighted.
            gradient, (shape, *shapes) = arrived.pop(0), shapes
            if gradient is None:
                results.append(token.new_zeros(shape, dtype=self._results[len(results) - 1].dtype))
            else:
                results.append(gradient.to_dense() * weight)
        return results
