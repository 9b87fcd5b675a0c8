"""A step's reduced gradients, held back until its total weight is known."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Set

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.ir import Entry
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.runtime.tallies import Sums, Tallies
from shardweave.state.parameter import Parameter
from shardweave.state.transfer import Reduction


class Totals:
    """This rank's part of each summed gradient, and its tallies. `.grad` is untouched until `finish`."""

    def __init__(self, mesh: ParallelMesh) -> None:
        self._mesh = mesh
        self._gradients: dict[Parameter, Tensor] = {}
        self._edits: dict[Parameter, list[Callable[[Tensor], object]]] = defaultdict(list)
        self.tallies = Tallies(mesh)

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

    def drop(self, names: Set[str]) -> None:
        """These parameters get no gradient from this step."""
        self._gradients = {p: each for p, each in self._gradients.items() if p.name not in names}

    def finish(self, sums: Sums) -> Tensor:
        """Add the gradients to `.grad`, and return the loss. Nothing here waits for the device."""
        total, weight = sums[Entry("loss")], sums[Entry("loss weight")]
        scale = torch.where(weight != 0, weight.reciprocal(), 0) * self._mesh.hardware.health()
        _scale(self._gradients.values(), scale)
        while self._gradients:
            parameter, gradient = self._gradients.popitem()
            parameter.accumulate(gradient)
        loss: Tensor = total * scale
        return loss.to(torch.get_default_dtype())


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
