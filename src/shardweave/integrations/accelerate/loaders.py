"""Prepared loaders, and which of their batches a backward pass belongs to."""

from collections.abc import Iterator
from typing import Any

from accelerate.data_loader import DataLoaderShard

from shardweave.errors import UsageError
from shardweave.integrations import dealing


class Reading:
    """Catches a loop that draws several batches, and only then runs their backward passes.

    The weight of an uneven last round goes with the batch that was drawn last, so it would be lost.
    """

    def __init__(self) -> None:
        self._loader: object = None
        self._drawn = 0  # From that loader, since the last backward pass.
        self._was_ahead = False

    def note_batch(self, loader: object, is_first: bool) -> None:
        self._drawn = 1 if is_first or loader is not self._loader else self._drawn + 1
        self._loader = loader

    def note_backward(self) -> None:
        if self._drawn:
            self._was_ahead, self._drawn = self._drawn > 1, 0
            return
        dealer = dealing.dealer_of(self._loader)
        if self._was_ahead and dealer is not None and dealer.ends_unevenly:
            raise UsageError(
                "The loop draws several batches before their backward passes, and the data does not "
                "divide evenly among the ranks, so the last batches cannot be weighted. Pass "
                "drop_last=True to the DataLoader, or draw one batch at a time."
            )


class Loader(DataLoaderShard):  # type: ignore[misc]
    """It is Accelerate's active loader from each of its batches until another's, or its end.

    Accelerate's own stays active after a `break`, and its last round would weigh on other batches.
    """

    def __init__(self, reading: Reading, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._reading = reading

    def __iter__(self) -> Iterator[Any]:
        state = self.gradient_state
        try:
            for number, batch in enumerate(super().__iter__()):
                if state.active_dataloader is not self:
                    self._deactivate()
                    state.dataloader_references = [*state.dataloader_references, self]
                self._reading.note_batch(self, is_first=number == 0)
                yield batch
        finally:
            self._deactivate()

    def end(self) -> None:
        self._deactivate()

    def _deactivate(self) -> None:
        state = self.gradient_state
        state.dataloader_references = [
            each for each in state.dataloader_references if each is not self
        ]
