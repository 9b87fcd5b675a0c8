"""A prepared loader, which tells its accelerator of each batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from accelerate.data_loader import DataLoaderShard

from shardweave.integrations import dealing
from shardweave.integrations.dealing import Deal, Dealer


@dataclass(frozen=True, eq=False)
class Pass:
    """One iteration over a loader. Another may run within it, as to measure the training accuracy."""

    dealer: Dealer


class Listener(Protocol):
    def note_batch(self, source: Pass, deal: Deal, is_first: bool) -> None: ...

    def note_end(self, source: Pass) -> None: ...


class Loader(DataLoaderShard):  # type: ignore[misc]
    """It is Accelerate's active loader from each of its batches until another's, or its end.

    Accelerate's own stays active after a `break`, and its last round would weigh on other batches.
    """

    end_of_dataloader: bool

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
        dealer, this = self.dealer, Pass(self.dealer)
        is_inner = any(each is self for each in self.gradient_state.dataloader_references)
        outer = self.end_of_dataloader, dealer.state_at_start
        try:
            for number, batch in enumerate(super().__iter__()):
                self._activate()
                deal = dealer.last if self.end_of_dataloader else dealer.even
                self._listener.note_batch(this, deal, is_first=number == 0)
                yield batch
                self.end_of_dataloader = False  # An inner pass may have set it.
        finally:
            self.end()
            if is_inner:
                self.end_of_dataloader, dealer.state_at_start = outer
                self._activate()
            self._listener.note_end(this)

    def _activate(self) -> None:
        state = self.gradient_state
        if state.active_dataloader is not self:
            self.end()
            state.dataloader_references = [*state.dataloader_references, self]

    def end(self) -> None:
        state = self.gradient_state
        state.dataloader_references = [e for e in state.dataloader_references if e is not self]
