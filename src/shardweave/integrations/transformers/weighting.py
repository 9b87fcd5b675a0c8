"""How much each rank's batch counts, so that a round has the loss of one large batch.

A batch with c of its round's C scored labels has the share c/C. Its loss is multiplied by that, and
the `num_items_in_batch` that it is given is too. So a loss that divides by that number is unchanged,
and one that ignores it and takes its own mean becomes a part of the round's mean. Many models take
the argument and ignore it, and nothing tells them apart.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardweave.capture import batches
from shardweave.integrations.dealing import Deal
from shardweave.mesh.parallel_mesh import ParallelMesh

IGNORED = -100  # The label of what is not scored.
_LABELS = ("shift_labels", "labels")


class Share(NamedTuple):
    """Scalars on the device, so that the host does not wait for them and a graph does not change."""

    of_round: Tensor
    is_counted: Tensor  # False for a filler.

    def items(self, num_items_in_batch: Tensor | int | None) -> Tensor | None:
        return portion(num_items_in_batch, self.of_round)

    def times(self, fraction: Tensor) -> "Share":
        return self._replace(of_round=self.of_round * fraction)

    def of(self, loss: Tensor) -> Tensor:
        """The mean of no labels is NaN, but it counts for nothing."""
        return torch.where(self.of_round > 0, loss, 0) * self.of_round.to(loss.dtype)


def portion(items: Tensor | int | None, fraction: Tensor) -> Tensor | None:
    """Of `num_items_in_batch`. It is never zero, since a loss divides by it."""
    return None if items is None else (items * torch.where(fraction > 0, fraction, 1)).float()


def scored(inputs: object, shifts_labels: bool) -> Tensor | None:
    """How many labels of a batch the loss covers, if it has a tensor of them."""
    for name in _LABELS:
        if isinstance(inputs, Mapping) and isinstance(labels := inputs.get(name), Tensor):
            is_shifted = shifts_labels and name == "labels" and labels.dim() > 1
            return (labels[..., 1:] if is_shifted else labels).ne(IGNORED).sum()
    return None


def without_labels(inputs: Any) -> Any:
    """A copy of a batch that scores nothing."""
    if not isinstance(inputs, Mapping):
        return inputs
    labels = {name: inputs[name] for name in _LABELS if name in inputs}
    return {**inputs, **batches.map_tensors(lambda each: torch.full_like(each, IGNORED), labels)}


def shares(
    counts: Sequence[Tensor | None], deals: Sequence[Deal], mesh: ParallelMesh
) -> list[Share]:
    """For this rank's batch in each of some rounds. Without scored labels, rows count instead."""
    own = torch.zeros(len(counts), dtype=torch.float64, device=mesh.device)
    for position, (count, deal) in enumerate(zip(counts, deals)):
        if count is not None and not deal.is_filler:
            own[position] = count
    (totals,) = mesh.data.all_reduce([own.clone()], "counting labels").wait()
    return [
        Share(
            torch.where(total > 0, count / total, deal.weight / mesh.data.size),
            torch.full((), not deal.is_filler, device=mesh.device),
        )
        for count, total, deal in zip(own, totals, deals)
    ]


def split(inputs: Any, count: int, shifts_labels: bool) -> list[tuple[Any, Tensor]]:
    """Up to `count` micro-batches of a batch, each with its fraction of the batch's share."""
    whole = scored(inputs, shifts_labels) if count > 1 else None
    parts = []
    for part, of_rows in batches.split(inputs, count):
        fraction = torch.tensor(of_rows, dtype=torch.float64)
        if whole is not None and (own := scored(part, shifts_labels)) is not None:
            fraction = torch.where(whole > 0, own.double() / whole, of_rows)
        parts.append((part, fraction))
    return parts
