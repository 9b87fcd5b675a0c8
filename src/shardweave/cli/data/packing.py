"""Batches of conversations, which are packed whole into rows of one length."""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardweave.cli.data.batches import IGNORED, Batch, DataRank, Labelled, Shuffle, own_rows
from shardweave.cli.data.stored import SCORED, Conversations
from shardweave.errors import UsageError

_MOST_HELD_OUT = 256
_PROBE_TOKENS = 5

Tokens = NDArray[np.uint32]


def held_out_count(conversations: int) -> int:
    """How many of the last conversations are held out, if no other data is given for that."""
    if conversations < 2:
        raise UsageError(
            "The data has one conversation, but one to train on and one to hold out are needed. "
            "Add more, or pass --eval-data."
        )
    return max(1, min(_MOST_HELD_OUT, conversations // 20))


def best_fit(lengths: Sequence[int], capacity: int) -> list[int]:
    """The row of each item: the fullest that still has room for it, or else a new one."""
    rows_by_room: dict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []  # Those that some row has, in rising order.
    chosen, rows = [], 0
    for length in lengths:
        place = bisect.bisect_left(rooms, length)
        if place == len(rooms):
            row, room, rows = rows, capacity, rows + 1
        else:
            room = rooms[place]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rooms[place]
        if not rows_by_room[room - length]:
            bisect.insort(rooms, room - length)
        rows_by_room[room - length].append(row)
        chosen.append(row)
    return chosen


class _Rows:
    """Some conversations of a file, laid out in rows."""

    def __init__(
        self, stored: Conversations, order: NDArray[np.int64], capacity: int | None
    ) -> None:
        """Without a `capacity`, each has a row to itself."""
        lengths = stored.lengths[order]
        rows = best_fit(lengths.tolist(), capacity) if capacity else range(len(order))
        self._stored, self._members = stored, order[np.argsort(rows, kind="stable")]
        self._starts = np.cumsum([0, *np.bincount(rows)])
        self.tokens = int(lengths.sum())

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, row: int) -> list[Tokens]:
        members = self._members[self._starts[row] : self._starts[row + 1]]
        return [self._stored[member] for member in members]


class Collator:
    """Makes a global batch of rows of conversations. What they leave empty is padding."""

    def __init__(self, length: int, batch: int, has_positions: bool) -> None:
        self.length, self.batch, self.has_positions = length, batch, has_positions

    def __call__(self, rows: Sequence[Sequence[Tokens]], data_rank: DataRank) -> Batch:
        ids = np.zeros((self.batch, self.length), np.int64)
        targets = np.full_like(ids, IGNORED)
        positions = ids + np.arange(self.length)
        for index, row in enumerate(rows):
            start = 0
            for tokens in row:
                end = start + len(tokens)
                ids[index, start:end] = tokens & ~SCORED
                following = ids[index, start + 1 : end]
                targets[index, start : end - 1] = np.where(tokens[1:] & SCORED, following, IGNORED)
                # A position of 0 is what tells transformers that another sequence begins.
                positions[index, start:] = np.arange(self.length - start)
                start = end
        own = Labelled(input_ids=own_rows(ids, data_rank), targets=own_rows(targets, data_rank))
        if self.has_positions:
            own["position_ids"] = own_rows(positions, data_rank)
        lengths = [len(tokens) for row in rows for tokens in row]
        return Batch(own, lengths, int((targets != IGNORED).sum()))


def keeps_apart(
    evaluate: Callable[[list[list[Tokens]]], float],
    collator: Collator,
    vocabulary: int,
    is_fp32: bool,
) -> bool:
    """Whether a conversation's loss is the same whatever stands before it in its row.

    A model may take `position_ids`, and still not make its mask or its embeddings by them.
    """
    if not collator.has_positions or collator.length < 2 * _PROBE_TOKENS:
        return False
    tokens = np.linspace(0, vocabulary - 1, _PROBE_TOKENS + 4).astype(np.uint32)[1:-1]
    # One token over and over, so that a leak does not average out. It ends at no round position.
    one, other = (np.full(collator.length - _PROBE_TOKENS, token) for token in tokens[:2])
    scored = tokens[2:] | SCORED
    alone, after_one, after_other = (
        evaluate([row]) for row in ([scored], [one, scored], [other, scored])
    )
    # In the same place it meets the same arithmetic. In another, sums are rounded in another order.
    is_independent = math.isclose(after_one, after_other, rel_tol=1e-6)
    return is_independent and math.isclose(alone, after_one, rel_tol=1e-5 if is_fp32 else 1e-2)


class PackedRows:
    """Every epoch has each conversation once. Rows are packed once, and shuffled for each epoch."""

    def __init__(
        self, tokens: Path, held_out: Path | None, collator: Collator, seed: int, is_packed: bool
    ) -> None:
        stored = Conversations(tokens)
        other = Conversations(held_out) if held_out else stored
        trained = len(stored) if held_out else len(stored) - held_out_count(len(stored))
        capacity = collator.length if is_packed else None
        # Shuffled first, so that a row does not hold the neighbours of a sorted file.
        self._rows = _Rows(stored, np.random.default_rng(seed).permutation(trained), capacity)
        self._held_out = _Rows(other, np.arange(0 if held_out else trained, len(other)), capacity)
        self._collator, self._shuffle = collator, Shuffle(len(self._rows), seed)
        self.rows = len(self._rows)
        self.filled_share = self._rows.tokens / (self.rows * collator.length)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.rows / self._collator.batch)

    def for_step(self, step: int, data_rank: DataRank) -> Batch:
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        batch = self._collator.batch
        chosen = self._shuffle.order(epoch)[index * batch : (index + 1) * batch]
        return self._collator([self._rows[row] for row in chosen], data_rank)

    def held_out(self, data_rank: DataRank) -> Iterator[Batch]:
        rows, batch = len(self._held_out), self._collator.batch
        for first in range(0, rows, batch):
            chosen = range(first, min(first + batch, rows))
            yield self._collator([self._held_out[row] for row in chosen], data_rank)
