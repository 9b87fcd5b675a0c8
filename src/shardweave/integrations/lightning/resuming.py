"""What Lightning's checkpoints lack for an exact resumption: random state, and the place in the data."""

import itertools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, TypedDict, TypeGuard

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils import data

from shardweave.checkpoint import values
from shardweave.checkpoint.randomness import RandomState, random_state, restore_random_state
from shardweave.errors import ShardweaveWarning
from shardweave.integrations.dealing import dealer_of
from shardweave.mesh.parallel_mesh import ParallelMesh

KEY = "shardweave"  # In the checkpoint. It holds JSON, and stock Lightning ignores it.
# Their order follows from a generator alone. Another sampler may resume by itself.
_SAMPLERS = (
    *(data.SequentialSampler, data.RandomSampler),
    *(data.SubsetRandomSampler, data.WeightedRandomSampler),
)


class _OrderState(TypedDict):
    at_start: Tensor | None  # Of the generator that the pass drew its order from.
    now: Tensor | None  # Of the sampler's own generator, if it has one.


class Order:
    """A batch sampler that can start a pass again where an earlier process left it."""

    def __init__(self, batches: data.BatchSampler) -> None:
        self._batches, self.sampler = batches, batches.sampler
        self._own: torch.Generator | None = getattr(self.sampler, "generator", None)
        self._at_start: Tensor | None = None
        self._skipped = 0  # The batches that the next pass, a repetition of the last, leaves out.

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[int]]:
        generator = self._own or torch.default_generator
        skipped, self._skipped = self._skipped, 0
        if not skipped or self._at_start is None:
            self._at_start = generator.get_state()
            yield from self._batches
            return
        with torch.random.fork_rng(devices=[]):
            generator.set_state(self._at_start)
            remaining = itertools.islice(self._batches, skipped, None)
            first = list(itertools.islice(remaining, 1))
        yield from itertools.chain(first, remaining)

    def skip(self, rounds: int, ranks: int) -> None:
        """Leave out what `rounds` have used of the latest pass. A short loader may have had several."""
        whole, rest = divmod(len(self), ranks)
        per_pass = whole + 1 if rest and not self._batches.drop_last else whole
        self._skipped = rounds % per_pass * ranks

    def state(self) -> _OrderState:
        return {"at_start": self._at_start, "now": self._own.get_state() if self._own else None}

    def restore(self, state: _OrderState) -> None:
        self._at_start = state["at_start"]
        if self._own and state["now"] is not None:
            self._own.set_state(state["now"])


class Resumption:
    """Saves that state, and hands it out again as Lightning gets to each part of it."""

    def __init__(self, mesh: ParallelMesh) -> None:
        self._mesh = mesh
        self._random: RandomState | None = None
        self._orders: list[_OrderState] = []  # Of the loaders that are still to come.
        self._restored: list[tuple[Order, _OrderState]] = []

    def state(self, trainer: Trainer) -> object:
        own = values.encode(random_state(), "the random state")
        return {
            "random": self._mesh.control.share("saving a checkpoint", own),
            "orders": values.encode([each.state() for each in _orders(trainer)], "the data"),
        }

    def load(self, checkpoint: Mapping[str, Any]) -> None:
        if KEY not in checkpoint:
            return
        by_rank, control = checkpoint[KEY]["random"], self._mesh.control
        random = values.decode(by_rank[control.index if len(by_rank) == len(control.ranks) else 0])
        self._random, self._orders = random, values.decode(checkpoint[KEY]["orders"])
        restore_random_state(random)

    def follow(self, loader: object) -> None:
        """Take charge of the order of a training loader, if it can be repeated."""
        dealer = dealer_of(loader)
        if dealer is None:
            return
        if _is_repeatable(dealer.source):
            dealer.source = Order(dealer.source)
        if isinstance(dealer.source, Order) and self._orders:
            state = self._orders.pop(0)
            dealer.source.restore(state)
            self._restored.append((dealer.source, state))

    def continue_epoch(self, trainer: Trainer) -> bool:
        """Within an epoch, Lightning would go on counting batches, but start the data anew.

        Returns whether the data now goes on from where it was.
        """
        random, self._random = self._random, None
        restored, self._restored = self._restored, []
        loop = trainer.fit_loop
        rounds = loop.epoch_loop.batch_progress.current.ready
        is_within = 0 < rounds < trainer.num_training_batches
        # At an epoch's very end, Lightning has started a pass that it will not use.
        is_at_end = rounds > 0 and loop.epoch_loop.restarted_on_last
        if random is None or not loop.restarting or not (is_within or is_at_end):
            return False
        if is_within and rounds % trainer.accumulate_grad_batches:
            warnings.warn(
                "The checkpoint was saved while gradients were being accumulated, and Lightning does "
                "not save those. Make val_check_interval a multiple of accumulate_grad_batches.",
                ShardweaveWarning,
                stacklevel=1,
            )
        assert loop._combined_loader is not None and loop._data_fetcher is not None
        is_repeatable = len(restored) == len(loop._combined_loader.flattened)
        if is_within and is_repeatable:
            for order, state in restored:
                order.restore(state)
                order.skip(rounds, self._mesh.data.size)
            iter(loop._data_fetcher)
        elif not is_within:
            for order, state in restored:
                order.restore(state)
        restore_random_state(random)
        return is_repeatable


def can_follow(loader: object) -> bool:
    """Whether a loader could resume within an epoch, if it were dealt."""
    is_plain = type(loader) is data.DataLoader and loader.in_order
    return is_plain and _is_repeatable(getattr(loader, "batch_sampler", None))


def _is_repeatable(batches: object) -> TypeGuard[data.BatchSampler]:
    return type(batches) is data.BatchSampler and type(batches.sampler) in _SAMPLERS


def _orders(trainer: Trainer) -> list[Order]:
    combined = trainer.fit_loop._combined_loader
    dealers = map(dealer_of, [] if combined is None else combined.flattened)
    sources = (each.source for each in dealers if each is not None)
    return [each for each in sources if isinstance(each, Order)]
