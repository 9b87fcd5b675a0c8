"""What a module sees of its parameter while it computes: an unsharded copy, whose edits are kept."""

from collections.abc import Callable
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.comm import collectives
from shardweave.errors import UsageError
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.state import transfer
from shardweave.state.parameter import Parameter
from shardweave.state.tensors import layout


class Gathered(Tensor):
    """A plain tensor to torch's operators. Its `grad`, hooks and `requires_grad_` are the parameter's."""

    __torch_function__ = _torch.NO_TORCH_FUNCTION
    _stands_for: Parameter
    _aliases: list[Tensor]  # What `.data` has returned. Each has a version counter of its own.

    @staticmethod
    def of(unsharded: Tensor, parameter: Parameter, aliases: list[Tensor]) -> Tensor:
        vars(unsharded).update(
            parameter.attributes_for(unsharded), _stands_for=parameter, _aliases=aliases
        )
        unsharded.__class__ = Gathered
        return unsharded

    @property
    def data(self) -> Tensor:
        self._aliases.append(_torch.data_of(self))
        return self._aliases[-1]

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            raise UsageError(
                f"{self._stands_for.name} is given data of another shape or dtype while the model "
                "computes. Do that between steps."
            )
        self.data.copy_(value.detach())

    @property
    def grad(self) -> Tensor | None:
        return self._stands_for.tensor.grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self._stands_for.tensor.grad = value

    def requires_grad_(self, mode: bool = True) -> Tensor | None:  # type: ignore[override]
        self._stands_for.tensor.requires_grad_(mode)
        return self._stands_for.substitute() if self._stands_for.engine.is_computing else self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> object:
        return self._stands_for.tensor.register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], None]) -> object:
        return self._stands_for.tensor.register_post_accumulate_grad_hook(hook)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.detach().__reduce_ex__(protocol)


def keep_edit(parameter: Parameter, unsharded: Tensor, mesh: ParallelMesh) -> None:
    """Store what ranks have changed in their copies. Each may have changed other values."""
    if parameter.compute_dtype != parameter.dtype:
        raise UsageError(
            f"{parameter.name} is edited while the model computes, where it is a copy in "
            f"{parameter.compute_dtype}. Edit it between steps, or give its module Precision()."
        )
    with layout.outside_autograd():
        if not parameter.is_spread:  # No copy was made, so the old values are gone.
            layout.require_same([unsharded], getattr(parameter.tensor, layout.HOME))
            return
        values = _torch.data_of(unsharded)
        values.copy_(_merged(parameter, values, mesh))
        parameter.local.detach().copy_(parameter.own_part(values, mesh))


def _merged(parameter: Parameter, edited: Tensor, mesh: ParallelMesh) -> Tensor:
    """The old values with every rank's changes. Ranks that change one value must agree on it."""
    label = f"editing {parameter.name}"
    (old,) = transfer.gather_whole(mesh, [parameter], label).wait()
    changed = edited != old
    own = [changed, torch.where(changed, edited, 0)]
    editors, total = collectives.all_reduce(
        mesh.stage, own, [parameter.shape] * 2, torch.float64, label
    ).wait()
    merged = torch.where(editors > 0, (total / editors).to(old.dtype), old)
    clashes = bool((changed & ~torch.isclose(merged, edited, equal_nan=True)).any())
    if mesh.stage.fold(clashes, max, label):
        raise UsageError(
            f"Ranks edit {parameter.name} to different values while the model computes, so no one "
            "model would result. Average what the edit depends on across ranks, or use a buffer."
        )
    return merged
