"""What `loss_fn` may return, read the same way in a captured step and in an eager one."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardweave.capture import batches
from shardweave.errors import UsageError
from shardweave.ir.outputs import Entry

LossFunction = Callable[[Any, Any], Any]  # Of the user's model and the user's batch.
Scalar = Tensor | float

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
_PLAIN = (type(None), bool, int, float, str, bytes)


@dataclass(frozen=True)
class Result:
    """What `loss_fn` returns to get more than a loss out of a step.

    With `weight`, `loss` is a total, and the step's loss is Σloss / Σweight. A metric is a scalar,
    which is averaged as the loss is, or `(total, weight)`. `outputs` is any nesting of tensors.
    """

    loss: Tensor
    _: KW_ONLY
    weight: Scalar | None = None
    metrics: Mapping[str, Scalar | tuple[Scalar, Scalar]] | None = None
    outputs: Any = None


class Weighted(NamedTuple):
    """One micro-batch's part of a mean."""

    total: Tensor
    weight: Tensor


class Reading(NamedTuple):
    """What one micro-batch has given, checked and in one form."""

    loss: Weighted
    metrics: dict[str, Weighted]
    outputs: Any

    def tally(self) -> tuple[tuple[Entry, ...], Tensor]:
        """The numbers that are summed over the step. A mean over nothing counts for nothing."""
        total, weight = self.loss
        entries = [Entry("loss"), Entry("loss weight")]
        numbers = [torch.where(weight != 0, total.detach(), 0).double(), weight.double()]
        for name, (total, weight) in self.metrics.items():
            entries += Entry("metric", name), Entry("metric weight", name)
            numbers += torch.where((weight == 0) & ~total.isfinite(), 0, total), weight
        return tuple(entries), torch.stack(numbers)


def read(returned: object, share: Tensor) -> Reading:
    """A plain mean has the weight `share`, which is its micro-batch's part of the rank's batch."""
    if isinstance(returned, Result):
        result = returned
    elif isinstance(returned, tuple | list) and len(returned) == 2:
        result = Result(returned[0], weight=_number(returned[1], share, " as the weight"))
    else:
        result = Result(_scalar(returned))
    if result.weight is None:
        loss = Weighted(_scalar(result.loss).reshape(()) * share, share.detach().reshape(()))
    else:
        weight = _number(result.weight, share, " as the weight")
        loss = Weighted(_scalar(result.loss).reshape(()), weight)
    metrics = {} if result.metrics is None else result.metrics
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise UsageError("metrics must be a dict from names to scalars, or to (total, weight).")
    return Reading(
        loss,
        {name: _metric(name, value, loss.weight, share) for name, value in metrics.items()},
        batches.map_tensors(Tensor.detach, result.outputs, others=_plain_output),
    )


def read_prediction(returned: object, share: Tensor) -> Reading:
    """All that a forward-only call returns is output."""
    return read(Result(torch.zeros_like(share), outputs=returned), share)


def _metric(name: str, value: object, loss_weight: Tensor, share: Tensor) -> Weighted:
    def number(item: object) -> Tensor:
        return _number(item, share, f" in the metric {name!r}").to(share.device, torch.float64)

    if isinstance(value, tuple | list) and len(value) == 2:
        return Weighted(*map(number, value))
    weight = number(loss_weight)
    return Weighted(number(value) * weight, weight)


def _number(value: object, share: Tensor, role: str) -> Tensor:
    if isinstance(value, _NUMBERS):
        number: Any = value  # Torch's annotations leave symbolic floats out.
        return share.new_zeros(()).add(number)
    return _scalar(value, role).detach().reshape(())


def _scalar(value: object, role: str = "") -> Tensor:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value
    got = type(value).__name__
    if isinstance(value, Tensor):
        got = f"a tensor of shape {tuple(value.shape)}"
    raise UsageError(
        f"loss_fn returned {got}{role}. Return a scalar tensor, or scalars (total, weight). "
        "Anything else belongs in Result(loss, outputs=...)."
    )


def _plain_output(item: object) -> object:
    if isinstance(item, torch.SymInt):
        return int(item)
    if not isinstance(item, _PLAIN):
        raise UsageError(
            f"The outputs hold a {type(item).__name__}, which cannot leave a step. Return only the "
            "tensors that you need, such as `.logits`, in dicts, lists, tuples or dataclasses."
        )
    return item


def refuse_constant(total: Tensor) -> None:
    if not total.requires_grad:
        raise UsageError(
            "The loss depends on no trainable parameter. Unfreeze some, or call step.evaluate()."
        )
