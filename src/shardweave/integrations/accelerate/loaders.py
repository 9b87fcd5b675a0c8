"""A prepared loader, which tells its accelerator of each batch."""

from collections.abc import Iterator
from typing import Any, Protocol

from accelerate.data_loader import DataLoaderShard

from shardweave.integrations import dealing
from shardweave.integrations.dealing import Deal, Dealer


class Listener(Protocol):
    def note_batch(self, dealer: Dealer, deal: Deal, is_first: bool) -> None: ...

    def note_end(self, dealer: Dealer) -> None: ...


class Loader(DataLoaderShard):  # type: ignore[misc]
    """It is Accelerate's active loader from each of its batches until another's, or its end.

    Accelerate's own stays active after a `break`, and its last round would weigh on other batches.
    """

    def __init__(self, listener: Listener, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._listener = listener

    @property
    def dealer(self) -> Dealer:
        dealer = dealing.dealer_of(self)
        assert dealer is not None
        return dealer

    @property
    def total_batch_size(self) -> int:
        return sum(self.dealer.even.rows)

    def __iter__(self) -> Iterator[Any]:
        state, dealer = self.gradient_state, self.dealer
        try:
            for number, batch in enumerate(super().__iter__()):
                if state.active_dataloader is not self:
                    self.end()
                    state.dataloader_references = [*state.dataloader_references, self]
                deal = dealer.latest if self.end_of_dataloader else dealer.even
                self._listener.note_batch(dealer, deal, is_first=number == 0)
                yield batch
        finally:
            self.end()
            self._listener.note_end(dealer)

    def end(self) -> None:
        state = self.gradient_state
        state.dataloader_references = [e for e in state.dataloader_references if e is not self]
