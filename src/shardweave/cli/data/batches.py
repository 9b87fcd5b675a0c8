"""What the training loop asks of its data, whether that is text or conversations."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, NotRequired, Protocol, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

IGNORED = -100  # The target of a position whose next token is not scored.

DataRank = tuple[int, int]  # The index and the count, as `shardweave.data_rank` gives them.


class Labelled(TypedDict):
    """Rows in which only some tokens are scored."""

    input_ids: Tensor
    targets: Tensor  # For each position the token after it, or `IGNORED`.
    position_ids: NotRequired[Tensor]  # From 0 in each conversation.


class Batch(NamedTuple):
    own: Tensor | Labelled  # This rank's rows. Of plain ids, every token but the first is scored.
    lengths: Sequence[int]  # Of each text or conversation, over all ranks and without padding.
    scored: int  # Tokens, over all ranks.


class Batches(Protocol):
    """A step's global batch depends on the seed and the step alone, so any layout can resume a run."""

    @property
    def steps_per_epoch(self) -> float: ...

    def for_step(self, step: int, data_rank: DataRank) -> Batch:
        """Steps count from 1."""

    def held_out(self, data_rank: DataRank) -> Iterator[Batch]: ...


class Shuffle:
    """A new order of some rows for each epoch."""

    def __init__(self, rows: int, seed: int) -> None:
        self._rows, self._seed = rows, seed
        self._orders: dict[int, NDArray[np.int64]] = {}  # Of the latest epoch only.

    def order(self, epoch: int) -> NDArray[np.int64]:
        if epoch not in self._orders:
            generator = np.random.default_rng([self._seed, epoch])
            self._orders = {epoch: generator.permutation(self._rows)}
        return self._orders[epoch]


def own_rows(rows: NDArray[np.int64], data_rank: DataRank) -> Tensor:
    index, count = data_rank
    return torch.from_numpy(np.array_split(rows, count)[index].copy())
