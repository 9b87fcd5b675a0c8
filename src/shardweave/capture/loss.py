"""What `loss_fn` may return, read the same way in a captured step and in an eager one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardweave.errors import UsageError

LossFunction = Callable[[Any, Any], Any]  # Of the user's model and the user's batch.


def total_and_weight(result: object, share: Tensor) -> tuple[Tensor, Tensor]:
    """What `loss_fn` returned, as a sum to differentiate and the weight of that sum.

    A plain mean has the weight `share`, which is its micro-batch's part of the rank's batch.
    """
    if not isinstance(result, tuple | list) or len(result) != 2:
        return _scalar(result).reshape(()) * share, share.detach().reshape(())
    total, weight = result
    if isinstance(weight, int | float | torch.SymInt):
        weight = share.new_zeros(()) + weight
    return _scalar(total).reshape(()), _scalar(weight, " as the weight").detach().reshape(())


def _scalar(value: object, role: str = "") -> Tensor:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value
    got = type(value).__name__
    if isinstance(value, Tensor):
        got = f"a tensor of shape {tuple(value.shape)}"
    raise UsageError(
        f"loss_fn returned {got}{role}. Return a scalar tensor, or scalars (total, weight)."
    )


def tally(total: Tensor, weight: Tensor) -> Tensor:
    """The pair that is summed over the step. A mean over nothing is NaN, and counts for nothing."""
    return torch.stack([torch.where(weight != 0, total.detach(), 0).double(), weight.double()])


def refuse_constant(total: Tensor) -> None:
    if not total.requires_grad:
        raise UsageError(
            "The loss depends on no trainable parameter. Unfreeze some, or call step.evaluate()."
        )
