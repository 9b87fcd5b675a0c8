"""The accelerator of a Trainer, which knows the share of the batch that is running."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers.trainer_utils import seed_worker

from shardweave.integrations import patches
from shardweave.integrations.accelerate.base import BaseAccelerator
from shardweave.integrations.transformers.weighting import Share

T = TypeVar("T")


class TrainerAccelerator(BaseAccelerator):
    """A Trainer draws a step's batches ahead, so the loader cannot say which one is running."""

    share: Share | None = None
    # Within a `Step`, where a loss puts the vectors of sums that it wants logged. See `reported`.
    reports: list[Tensor] | None = None

    def running(self, share: Share) -> AbstractContextManager[None]:
        return patches.setting(self, share=share)

    def reported(self, share: Share, function: Callable[[], T]) -> tuple[T, Tensor | None]:
        """Run a micro-batch in a `Step`. Also returns the sum of its reports, as one row."""
        reports: list[Tensor] = []
        with patches.setting(self, share=share, reports=reports):
            result = function()
        if not reports:
            return result, None
        return result, torch.stack(reports).sum(0, keepdim=True) * share.is_counted

    def prepare_data_loader(self, data_loader: DataLoader[Any], *args: Any, **kwargs: Any) -> Any:
        """transformers seeds workers by rank, but stages and tensor ranks need the same batches."""
        start = data_loader.worker_init_fn
        if isinstance(start, functools.partial) and start.func is seed_worker:
            data_loader.worker_init_fn = functools.partial(start, rank=self.mesh.data.index)
        return super().prepare_data_loader(data_loader, *args, **kwargs)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """For a step that runs eagerly, whose gradients are averaged over the data ranks."""
        weighted = self.share.of(loss) * self.mesh.data.size if self.share else loss
        super().backward(weighted, **kwargs)

    def gather(self, tensor: Any) -> Any:
        """What is gathered of a batch leaves a filler out."""
        return super().gather(self._counted_rows(tensor) if self.share else tensor)

    def _counted(self, rows: Any) -> Any:
        if self.share is None:
            return super()._counted(rows)
        return rows if self.mesh.data.size == 1 or self.share.is_counted else rows[:0]
