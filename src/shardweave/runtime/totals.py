"""A step's reduced gradients, held back until its total weight is known."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.state.parameter import Parameter
from shardweave.state.transfer import Reduction


class Totals:
    """This rank's part of each summed gradient, and its losses. `.grad` is untouched until `finish`."""

    def __init__(self, mesh: ParallelMesh) -> None:
        self._mesh = mesh
        self._gradients: dict[Parameter, Tensor] = {}
        self._edits: dict[Parameter, list[Callable[[Tensor], object]]] = defaultdict(list)
        self.losses: list[Tensor] = []  # Pairs of a total and its weight.

    def add(self, reduction: Reduction) -> None:
        for parameter, part in zip(reduction.parameters, reduction.wait()):
            if part is None:
                continue
            if parameter in self._gradients:
                self._gradients[parameter].add_(part)
            else:
                self._gradients[parameter] = part

    def edit_later(self, parameter: Parameter, edit: Callable[[Tensor], object]) -> None:
        """Edits come after all reductions, so that no plan changes the order of a sum."""
        self._edits[parameter].append(edit)

    def apply_edits(self) -> None:
        for parameter in list(self._edits):
            self.completed(parameter)

    def completed(self, parameter: Parameter) -> Tensor:
        """A gradient whose reductions have all ended, edited and contiguous. None gives zeros."""
        if parameter not in self._gradients:
            self._gradients[parameter] = torch.zeros_like(
                parameter.local, dtype=parameter.reduce_dtype
            )
        gradient = self._gradients[parameter] = self._gradients[parameter].contiguous()
        for edit in self._edits.pop(parameter, ()):
            edit(gradient)
        return gradient

    def finish(self) -> Tensor:
        """Add the gradients to `.grad`, and return the loss. Nothing here waits for the device."""
        total, weight = self._summed_losses()
        scale = torch.where(weight != 0, weight.reciprocal(), 0) * self._mesh.hardware.health()
        _scale(self._gradients.values(), scale)
        while self._gradients:
            parameter, gradient = self._gradients.popitem()
            parameter.accumulate(gradient)
        loss: Tensor = total * scale
        return loss.to(torch.get_default_dtype())

    def _summed_losses(self) -> Tensor:
        mesh, occasion = self._mesh, "finishing a step"
        nothing = torch.zeros(2, dtype=torch.float64, device=mesh.device)
        own = torch.stack([nothing, *self.losses]).sum(0)
        if mesh.is_native:
            return mesh.everyone.all_reduce([own], "the step's loss").wait()[0]
        # Gloo's own sum goes round a ring, in as many hops as there are ranks.
        summed = mesh.control.fold(occasion, own.tolist(), lambda *two: [*map(operator.add, *two)])
        return own.new_tensor(summed)


def _scale(gradients: Iterable[Tensor], scale: Tensor) -> None:
    by_dtype = defaultdict(list)
    for gradient in gradients:
        by_dtype[gradient.dtype].append(gradient)
    for dtype, group in by_dtype.items():
        if dtype.itemsize >= torch.float32.itemsize:
            _torch.scale_each(group, scale.to(dtype))
        else:  # A scale with no dimension would itself be rounded to the gradient's dtype.
            single = scale.float().view(1)
            for gradient in group:
                torch.atleast_1d(gradient).mul_(single)
