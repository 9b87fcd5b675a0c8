"""Deals the batches of a one-process data loader to the data ranks, each row exactly once.

In a round, data rank i gets the i-th of the next batches, so a round is what one process would get
as one large batch. Frameworks fill a short last round with repeated rows, which are then trained on
twice. Here a rank that is left without a batch runs a filler, whose weight is zero.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from shardweave.capture import batches
from shardweave.errors import UsageError
from shardweave.integrations import same_data
from shardweave.mesh.parallel_mesh import ParallelMesh

_OCCASION = "starting a pass over a data loader"
_ROWS_COMPARED = 4
# What a `DataLoader` is given, apart from its dataset and its order.
_LOADER_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


class Deal(NamedTuple):
    """One round, as one data rank sees it."""

    rows: tuple[int, ...]  # By data rank. A filler has none.
    rank: int

    @classmethod
    def even_on(cls, mesh: ParallelMesh, rows: int = 1) -> "Deal":
        return cls((rows,) * mesh.data.size, mesh.data.index)

    @property
    def is_even(self) -> bool:
        return len(set(self.rows)) == 1

    @property
    def is_filler(self) -> bool:
        return not self.rows[self.rank]

    @property
    def fractions(self) -> list[float]:
        return [each / sum(self.rows) for each in self.rows]

    @property
    def weight(self) -> float:
        """The factor on this rank's mean that makes the mean over ranks that of the round's rows."""
        return self.rows[self.rank] * len(self.rows) / sum(self.rows)


class Dealer:
    """Yields this rank's part of each round of `source`. Only a last round can be uneven."""

    def __init__(
        self, source: Iterable[Any], mesh: ParallelMesh, batch_size: int | None, drop_last: bool
    ) -> None:
        self.source, self.mesh = source, mesh
        self.batch_size, self.drop_last = batch_size, drop_last
        self.even = Deal.even_on(mesh, batch_size or 1)
        # Of the latest whole pass. No pass resets them, since one may start within another.
        self.last, self._length = self.even, 0
        self.state_at_start: Tensor | None = None  # Of torch's generator, in the latest pass.
        self._resumed: tuple[Tensor, Tensor] | None = None
        self._uneven: dict[int, Deal] = {}  # By the number of the round.

    def __len__(self) -> int:
        if not isinstance(self.source, Sized):
            raise TypeError("The data has no length.")
        rounds, rest = divmod(len(self.source), self.mesh.data.size)
        return rounds + 1 if rest and not self.drop_last else rounds

    def __iter__(self) -> Iterator[Any]:
        index, count = self.mesh.data.index, self.mesh.data.size
        deal, rounds = self.even, 0
        for parts in self._rounds():
            if len(parts) < count and self.drop_last:
                break
            deal = Deal((*self._rows_of(parts), *[0] * (count - len(parts))), index)
            self._uneven.pop(rounds, None)
            if not deal.is_even:
                self._uneven[rounds] = deal
            rounds += 1
            yield parts[index] if index < len(parts) else parts[0]
        self.last, self._length = deal, rounds

    @property
    def ends_unevenly(self) -> bool:
        """Whether the last round is known to be uneven. For a stream, that takes until its end."""
        return not self.last.is_even

    @property
    def rows_with_filler(self) -> int:
        """How many a rank with a filler gets in a whole pass."""
        return (self._length - 1) * self.even.rows[0] + self.last.rows[0]

    def deal_at(self, number: int) -> Deal:
        """That of a round which has been yielded, counted from 0."""
        return self._uneven.get(number, self.even)

    def peek(self, loader: DataLoader[Any]) -> Any:
        """This rank's first batch of the loader that it belongs to, or None."""
        raise NotImplementedError

    def repeat_order(self, state_at_start: Tensor) -> None:
        """Let the next pass draw the order of one that was interrupted, and draw nothing else."""
        self._resumed = state_at_start, torch.get_rng_state()

    def _rounds(self) -> Iterator[list[Any]]:
        count, resumed, self._resumed = self.mesh.data.size, self._resumed, None
        # Samplers draw their seed at their first batch, so only that needs the first rank's generator.
        own = (resumed[0] if resumed else torch.get_rng_state()).numpy().tobytes().hex()
        first_ranks = self.mesh.control.fold(_OCCASION, own, lambda first, _: first)
        self.state_at_start = torch.frombuffer(bytearray.fromhex(first_ranks), dtype=torch.uint8)
        with torch.random.fork_rng(devices=[], enabled=own != first_ranks):
            torch.set_rng_state(self.state_at_start)
            remaining = iter(self.source)
            parts = list(itertools.islice(remaining, count))
        if resumed:
            torch.set_rng_state(resumed[1])
        if len(self.mesh.control.ranks) > 1:
            self._require_same(parts)
        while parts:
            yield parts
            parts = list(itertools.islice(remaining, count))

    def _rows_of(self, parts: list[Any]) -> list[int]:
        """Batches of no fixed size count equally."""
        raise NotImplementedError

    def _require_same(self, parts: list[Any]) -> None:
        """Raise unless all ranks have this first round."""
        raise NotImplementedError


class DealtIndices(Dealer):
    """A batch sampler, with which each rank loads only its own rows."""

    unchecked: DataLoader[Any] | None = None  # Until the ranks have compared some of its rows.

    @property
    def sampler(self) -> object:
        """Frameworks look here for the sampler on which they call `set_epoch`."""
        return getattr(self.source, "sampler", None)

    @property
    def ends_unevenly(self) -> bool:
        if self.batch_size and isinstance(self.sampler, Sized) and len(self.even.rows) > 1:
            return not self.drop_last and len(self.sampler) % sum(self.even.rows) > 0
        return super().ends_unevenly

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.source, "set_epoch"):
            self.source.set_epoch(epoch)

    def peek(self, loader: DataLoader[Any]) -> Any:
        indices = next(iter(self), None)
        return indices and loader.collate_fn([loader.dataset[index] for index in indices])

    def _rows_of(self, parts: list[Any]) -> list[int]:
        return [len(part) if self.batch_size else 1 for part in parts]

    def _require_same(self, parts: list[Any]) -> None:
        length = len(self.source) if isinstance(self.source, Sized) else None
        same_data.require_equal(self.mesh.control, [length, same_data.checksum(parts)])
        if parts and self.unchecked is not None:
            loader, self.unchecked = self.unchecked, None
            same_data.require_equal_rows(self.mesh.control, loader, parts[0][:_ROWS_COMPARED])


class DealtStream(Dealer, IterableDataset[Any]):
    """Data without indices. Every rank reads all of it, and keeps its own batches."""

    source: DataLoader[Any]
    _epoch = 0
    _sizes: frozenset[int] = frozenset()  # The first dimensions of this pass's batches.
    _peeked: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        peeked, self._peeked = self._peeked, None
        if peeked is None:
            self._sizes = frozenset()
        return peeked or super().__iter__()

    def peek(self, loader: DataLoader[Any]) -> Any:
        """The next pass goes on from here, since a stream may not start again."""
        remaining = iter(self)
        first = list(itertools.islice(remaining, 1))
        self._peeked = itertools.chain(first, remaining)
        return first[0] if first else None

    def repeat_order(self, state_at_start: Tensor) -> None:
        super().repeat_order(state_at_start)
        self._peeked = None

    def set_epoch(self, epoch: int) -> None:
        for part in (self.source.dataset, self.source.sampler):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
                if epoch != self._epoch:
                    self._peeked = None
        self._epoch = epoch

    def _rows_of(self, parts: list[Any]) -> list[int]:
        rows = [next((len(t) for t in batches.tensors_in(part) if t.dim()), 1) for part in parts]
        # If the first dimension keeps changing, it is a length or a graph's nodes, and not the rows.
        sizes = self._sizes.union(rows[:-1])
        is_known = bool(self._sizes) or sizes <= {self.batch_size}
        self._sizes = sizes.union(rows)
        return rows if is_known and len(sizes) <= 1 else [1] * len(parts)

    def _require_same(self, parts: list[Any]) -> None:
        same_data.require_equal(self.mesh.control, same_data.checksum(parts))


def dealt(
    loader: DataLoader[Any], mesh: ParallelMesh, build: Callable[..., DataLoader[Any]] = DataLoader
) -> DataLoader[Any]:
    """A loader of this rank's batches, made by `build`. Every rank must start each pass over it."""
    if not loader.in_order:
        raise UsageError("A loader with in_order=False cannot be dealt to ranks. Leave that out.")
    if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        stream = DealtStream(loader, mesh, loader.batch_size, loader.drop_last)
        # With a generator of its own, it leaves torch's as the inner loader alone would.
        return build(stream, batch_size=None, collate_fn=_as_it_is, generator=torch.Generator())
    order = loader.batch_sampler
    size, drop_last = getattr(order, "batch_size", None), getattr(order, "drop_last", False)
    options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
    dealer = DealtIndices(order, mesh, size, drop_last)
    dealer.unchecked = loader
    return build(loader.dataset, batch_sampler=dealer, **options)


def dealer_of(loader: object) -> Dealer | None:
    """That of a loader from `dealt`, even if its batch sampler has been wrapped since."""
    found = getattr(loader, "dataset", None)
    if not isinstance(found, Dealer):
        found = getattr(loader, "batch_sampler", None)
    while found is not None and not isinstance(found, Dealer):
        found = getattr(found, "batch_sampler", None)
    return found


def _as_it_is(batch: object) -> object:
    return batch
