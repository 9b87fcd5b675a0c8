"""A step's reduced gradients, held back until its total weight is known."""

import operator
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.state.parameter import Parameter
from shardweave.state.transfer import Reduction


class Totals:
    def __init__(self, mesh: ParallelMesh) -> None:
        self.mesh = mesh
        self.gradients: dict[Parameter, Tensor] = {}
        self.losses: list[Tensor] = []  # Pairs of a total and its weight.

    def add(self, reduction: Reduction) -> None:
        for parameter, part in zip(reduction.parameters, reduction.wait()):
            if part is not None and self.gradients.setdefault(parameter, part) is not part:
                self.gradients[parameter].add_(part)

    def of(self, parameter: Parameter) -> Tensor:
        if parameter not in self.gradients:
            self.gradients[parameter] = torch.zeros_like(
                parameter.local, dtype=parameter.reduce_dtype
            )
        return self.gradients[parameter]

    def finish(self) -> Tensor:
        """Add the gradients to `.grad`, and return the loss. Nothing here waits for the device."""
        total, weight = self._summed_losses()
        scale = torch.where(weight != 0, weight.reciprocal(), 0) * self.mesh.hardware.health()
        _scale(self.gradients.values(), scale)
        while self.gradients:
            parameter, gradient = self.gradients.popitem()
            parameter.accumulate(gradient)
        loss: Tensor = total * scale
        return loss.to(torch.get_default_dtype())

    def _summed_losses(self) -> Tensor:
        mesh, occasion = self.mesh, "finishing a step"
        nothing = torch.zeros(2, dtype=torch.float64, device=mesh.device)
        own = torch.stack([nothing, *self.losses]).sum(0)
        if mesh.everyone.native:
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
