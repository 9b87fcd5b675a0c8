"""The gradients of a model that runs eagerly, from backward to their reduced parts."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from shardweave import _torch
from shardweave.comm.endpoint import Matching
from shardweave.state import transfer
from shardweave.state.parameter import Parameter
from shardweave.state.sharding import Sharding

_MOST_IN_FLIGHT = 2


@dataclass
class Collector:
    """Takes the reductions of a `Step` that runs eagerly, from every sharded model that it uses."""

    weight: Tensor | None = None  # Of the micro-batch, during the step's own backward only.
    synchronize: bool = True
    reductions: list[transfer.Reduction] = field(default_factory=list)


_collectors: list[Collector] = []


@contextlib.contextmanager
def collecting() -> Iterator[Collector]:
    _collectors.append(Collector())
    try:
        yield _collectors[-1]
    finally:
        _collectors.pop()


def is_in_step() -> bool:
    return bool(_collectors)


def _active() -> Collector | None:
    return _collectors[-1] if _collectors and _collectors[-1].weight is not None else None


class Reductions:
    """Owns one model's reductions in flight, and the gradients that `no_sync` leaves unreduced.

    Reductions overlap backward, but only a few at a time, which bounds their memory. An unreduced
    gradient joins its parameter's next reduction, or is reduced when backward ends or `.grad` is read.
    """

    def __init__(self, sharding: Sharding, match: Callable[[], None]) -> None:
        """`match` checks, after a backward pass, that all ranks have started the same collectives."""
        self.sharding, self._mesh, self._match = sharding, sharding.mesh, match
        self.synchronize = True
        self._in_flight: deque[transfer.Reduction] = deque()
        self._unreduced: dict[Parameter, Tensor] = {}

    def drain(self) -> None:
        while self._in_flight:  # Left by a backward that raised.
            self._in_flight.popleft().wait()

    def forget(self) -> None:
        """Drop the unreduced gradients."""
        self._unreduced.clear()

    def start(
        self,
        name: str,
        parameters: Sequence[Parameter],
        gradients: Sequence[Tensor | None],
        synchronize: bool,
    ) -> transfer.Reduction | None:
        """Start to reduce a unit's gradients or, without `synchronize`, accumulate them.

        Returns the reduction if autograd is to deliver it, and None if a `Collector` takes it.
        """
        collector = _active()
        if collector:
            synchronize = collector.synchronize
        totals: list[Tensor | None] = []
        for parameter, gradient in zip(parameters, gradients):
            total = self._unreduced.pop(parameter, None)
            if gradient is not None:
                if collector:
                    assert collector.weight is not None
                    gradient = gradient.to(parameter.reduce_dtype) * collector.weight
                if total is not None:
                    gradient = total.add_(gradient)
                elif not synchronize or self._mesh.data.size == 1:  # To be edited in place.
                    gradient = gradient.to(parameter.reduce_dtype, copy=not collector)
            totals.append(total if gradient is None else gradient)
        if not synchronize:
            self._unreduced.update((p, t) for p, t in zip(parameters, totals) if t is not None)
            return None
        if not self._in_flight:
            _torch.after_backward(self._end_backward)
        with self._mesh.matching(Matching.LATER):
            reduction = self._reduction(name, parameters, totals)
            if self._in_flight and self._mesh.layout.size("replicate", "tensor") > 1:
                self._in_flight[-1].replicate()
            self._in_flight.append(reduction)
            if len(self._in_flight) > _MOST_IN_FLIGHT:
                self._in_flight.popleft().wait()
        if collector:
            collector.reductions.append(reduction)
            return None
        return reduction

    def _reduction(
        self, name: str, parameters: Sequence[Parameter], totals: Sequence[Tensor | None]
    ) -> transfer.Reduction:
        label = f"reduce {name}"
        return transfer.Reduction(
            self._mesh, parameters, totals, label, may_differ=True, is_repeated=True
        )

    def averaged(self, reduction: transfer.Reduction) -> list[Tensor | None]:
        parts = reduction.wait()
        self._mesh.match()
        if present := [part for part in parts if part is not None]:
            _torch.scale_each(present, 1 / self._mesh.data.size)
        return parts

    def settle(self, parameter: Parameter, keep: bool) -> None:
        """Someone reads or sets `.grad`, which must count all that `no_sync` has left unreduced."""
        if self._unreduced and not _torch.in_backward() and not is_in_step():
            if keep:
                self._reduce_the_rest()
            else:
                self._unreduced.pop(parameter, None)

    def _reduce_the_rest(self) -> None:
        if not self._unreduced:
            return
        collector = _active()
        for unit in self.sharding.units:
            if self._unreduced.keys() & set(unit.parameters):
                trained = [p for p in unit.parameters if p.is_trained or p in self._unreduced]
                totals = [self._unreduced.pop(parameter, None) for parameter in trained]
                reduction = self._reduction(unit.name, trained, totals)
                if collector:
                    collector.reductions.append(reduction)
                    continue
                for parameter, part in zip(trained, self.averaged(reduction)):
                    if part is not None:
                        parameter.accumulate(part)
        self._unreduced.clear()  # What is left belongs to parameters that the model has lost.

    def _end_backward(self) -> None:
        """`no_sync` may have left gradients in units that this backward did not reach."""
        self._reduce_the_rest()
        self._in_flight.clear()
        self._match()
