"""How much each rank's batch counts, so that a round has the loss of one large batch.

A batch with c of its round's C scored labels has the share c/C. Its loss is multiplied by that, and
the `num_items_in_batch` that it is given is too. So a loss that divides by that number is unchanged,
and one that ignores it and takes its own mean becomes a part of the round's mean. Many models take
the argument and ignore it, and nothing tells them apart.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardweave.capture import batches
from shardweave.integrations import model_losses
from shardweave.integrations.dealing import Deal
from shardweave.integrations.model_losses import IGNORED, LABELS, Count
from shardweave.mesh.parallel_mesh import ParallelMesh


class Share(NamedTuple):
    """Scalars on the device, so that the host does not wait for them and a graph does not change."""

    of_round: Tensor
    is_counted: Tensor  # False for a filler.
    is_sum: bool = False  # Whether the loss is a sum, and so needs no factor.

    def items(self, num_items_in_batch: Tensor | int | None) -> Tensor | None:
        return portion(num_items_in_batch, self.of_round)

    def times(self, fraction: Tensor) -> "Share":
        return self._replace(of_round=self.of_round * fraction)

    def of(self, loss: Tensor) -> Tensor:
        """The mean of no labels is NaN, but it counts for nothing."""
        counted = torch.where(self.of_round > 0, loss, 0)
        return counted if self.is_sum else counted * self.of_round.to(loss.dtype)


def portion(items: Tensor | int | None, fraction: Tensor) -> Tensor | None:
    """Of `num_items_in_batch`. It is never zero, since a loss divides by it."""
    return None if items is None else (items * torch.where(fraction > 0, fraction, 1)).float()


def without_labels(inputs: Any) -> Any:
    """A copy of a batch that scores nothing."""
    if not isinstance(inputs, Mapping):
        return inputs
    labels = {name: inputs[name] for name in LABELS if name in inputs}
    return {**inputs, **batches.map_tensors(lambda each: torch.full_like(each, IGNORED), labels)}


def shares(
    counts: Sequence[Count], deals: Sequence[Deal], mesh: ParallelMesh, is_sum: bool
) -> list[Share]:
    """For this rank's batch in each of some rounds. Without scored labels, rows count instead."""
    own = model_losses.fractions(counts, deals, mesh)[:, mesh.data.index]
    return [
        Share(fraction, torch.full((), not deal.is_filler, device=mesh.device), is_sum)
        for fraction, deal in zip(own, deals)
    ]


def split(inputs: Any, parts: int, count_of: Callable[[Any], Count]) -> list[tuple[Any, Tensor]]:
    """Up to that many micro-batches of a batch, each with its fraction of the batch's share."""
    microbatches = batches.split(inputs, parts)
    fractions = torch.tensor([each.share for each in microbatches], dtype=torch.float64)
    counts = [count_of(each.data) for each in microbatches] if parts > 1 else [None]
    if all(count is not None for count in counts):
        own = torch.stack([torch.as_tensor(count).double() for count in counts])
        fractions = torch.where(own.sum() > 0, own / own.sum(), fractions.to(own.device))
    return [(each.data, fraction) for each, fraction in zip(microbatches, fractions)]
