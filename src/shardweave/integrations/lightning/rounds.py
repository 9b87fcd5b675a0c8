"""Follows Lightning's loops, to know which round the ranks are in and what this rank's part weighs."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from torch import Tensor

from shardweave.errors import UsageError
from shardweave.integrations import patches
from shardweave.integrations.dealing import Deal, Dealer, dealer_of
from shardweave.integrations.lightning import fillers
from shardweave.integrations.model_losses import ModelLosses
from shardweave.mesh.parallel_mesh import ParallelMesh

UNEVEN_TOGETHER = (
    "Several data loaders feed each step, and their last batches do not divide alike among the "
    "ranks, so no one weight would be right for the loss. Give them drop_last=True."
)


class Rounds:
    """Owns the current round. `deal` is set from before a batch's hooks until after them.

    It is no callback, because Lightning's tuner swaps those and relies on their positions.
    """

    def __init__(self, trainer: Any, mesh: ParallelMesh) -> None:
        self._trainer, self.mesh = trainer, mesh
        self.losses = ModelLosses(mesh)
        self.deal: Deal | None = None
        self.batch: Any = None
        self.dealer: Dealer | None = None  # None for data that the user has split.
        # Of this pass, by whether it is one of training, since validation runs inside those.
        self._rows = Counter[bool]()
        self._rounds = {True: Counter[int](), False: Counter[int]()}  # Then by loader.
        self._after_batch = ExitStack()
        self._after_prediction = ExitStack()

    def attach(self, undo: ExitStack) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        undo.callback(self._end_batch)
        for handle in self.losses.watch(module):
            undo.enter_context(handle)
        # The module's hooks run after those of the user's callbacks.
        for stage in ("train", "validation", "test", "predict"):
            patches.follow(undo, module, f"on_{stage}_batch_end", self._end_batch)
        for name in ("on_train_batch_end", "on_train_epoch_end", "on_validation_end"):
            patches.follow(undo, module, name, self._agree_on_stopping)
        patches.follow(undo, module, "on_train_epoch_start", self.begin_pass)
        patches.follow(undo, trainer.predict_loop, "_predict_step", self._after_prediction.close)

    def weight_of(self, loss: Tensor) -> Tensor | float:
        return self.losses.weight(loss, self.deal) if self.deal else 1.0

    def value_of(self, loss: object, values: Tensor) -> Tensor | None:
        """That of one process, if `loss` is a transformers model's own. `values` are the ranks'."""
        factors = self.losses.factors(loss, self.deal) if self.deal else None
        return None if factors is None else (torch.where(factors > 0, values, 0) * factors).sum()

    @property
    def rows_seen(self) -> int:
        return self._rows[self._trainer.training]

    def begin_pass(self) -> None:
        self._rows[self._trainer.training] = 0
        self._rounds[self._trainer.training].clear()

    def begin_batch(self, batch: object, loader_index: int) -> None:
        self._end_batch()  # A training batch that was skipped has had no end.
        trainer = self._trainer
        counts = self._rounds[trainer.training]
        number = counts[loader_index]
        counts[loader_index] += 1
        combined = trainer._active_loop._combined_loader
        in_turn = combined._mode == "sequential"
        loaders = [combined.flattened[loader_index]] if in_turn else combined.flattened
        dealers = list(map(dealer_of, loaders))
        even = Deal.even_on(self.mesh)
        deals = [even if dealer is None else dealer.deal_at(number) for dealer in dealers]
        if len(set(deals)) > 1 and not all(deal.is_even for deal in deals):
            raise UsageError(UNEVEN_TOGETHER)
        self.deal, self.dealer, self.batch = deals[0], dealers[0], batch
        self._rows[trainer.training] += self.deal.rows[self.deal.rank]
        if self.deal.is_filler:
            fillers.remember(trainer.lightning_module, trainer.callbacks, self._after_batch)
            if trainer.predicting:
                self._hide_prediction(loader_index)

    def _end_batch(self) -> None:
        self._after_batch.close()
        self.losses.forget()
        self.deal, self.batch = None, None

    def _agree_on_stopping(self) -> None:
        trainer = self._trainer
        trainer.should_stop = trainer.strategy.reduce_boolean_decision(trainer.should_stop, False)

    def _hide_prediction(self, loader_index: int) -> None:
        """Keep a filler's prediction from the writers, and from the lists that Lightning keeps."""
        for callback in self._trainer.callbacks:
            if isinstance(callback, BasePredictionWriter):
                patches.replace(self._after_batch, callback, "write_on_batch_end", _skip)
        loop = self._trainer.predict_loop
        for results in (loop._predictions[loader_index], loop.epoch_batch_indices[loader_index]):
            self._after_prediction.callback(results.__delitem__, slice(len(results), None))


def _skip(_: Callable[..., object], *args: object, **kwargs: object) -> None:
    pass
