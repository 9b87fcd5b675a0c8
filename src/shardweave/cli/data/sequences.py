"""Batches of text: one stream of tokens, cut into sequences of one length."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardweave.cli.data.batches import IGNORED, Batch, DataRank, Labelled, Shuffle, own_rows
from shardweave.cli.data.stored import read_tokens
from shardweave.errors import UsageError

_MOST_HELD_OUT_BATCHES = 4


class Sequences:
    """Without a file of held-out tokens, the last few batches of `tokens` are held out."""

    def __init__(
        self, tokens: Path, held_out: Path | None, length: int, batch: int, seed: int
    ) -> None:
        stream = read_tokens(tokens)
        needed = batch * length if held_out else 2 * batch * length
        if len(stream) < needed:
            batches = "needs" if held_out else "and one to hold out need"
            raise UsageError(
                f"The data has {len(stream)} tokens, but one batch to train on {batches} {needed}. "
                "Add text, or lower --seq-len or --global-batch."
            )
        self._rows = stream[: len(stream) // length * length].reshape(-1, length)
        if held_out:
            self._held_out = read_tokens(held_out)
            if len(self._held_out) < 2:
                raise UsageError("The data to evaluate on has no token to score. Add text to it.")
        else:  # About a twentieth of the data.
            rows = batch * max(1, min(_MOST_HELD_OUT_BATCHES, len(self._rows) // (20 * batch)))
            self._rows, self._held_out = self._rows[:-rows], self._rows[-rows:].reshape(-1)
        self._length, self._batch = length, batch
        self._shuffle = Shuffle(len(self._rows), seed)
        self.held_out_tokens = len(self._held_out)

    @property
    def steps_per_epoch(self) -> float:
        return len(self._rows) / self._batch

    def for_step(self, step: int, data_rank: DataRank) -> Batch:
        positions = range((step - 1) * self._batch, step * self._batch)
        places = (divmod(position, len(self._rows)) for position in positions)
        rows = [self._shuffle.order(epoch)[index] for epoch, index in places]
        return self._full(self._rows[rows], data_rank)

    def held_out(self, data_rank: DataRank) -> Iterator[Batch]:
        size = self._batch * self._length
        for start in range(0, len(self._held_out), size):
            tokens = self._held_out[start : start + size]
            if len(tokens) == size:
                yield self._full(tokens.reshape(self._batch, self._length), data_rank)
            elif len(tokens) > 1:
                yield self._padded(tokens, data_rank)

    def _full(self, rows: NDArray[np.uint32], data_rank: DataRank) -> Batch:
        own = own_rows(rows.astype(np.int64), data_rank)
        return Batch(own, [self._length] * self._batch, self._batch * (self._length - 1))

    def _padded(self, tokens: NDArray[np.uint32], data_rank: DataRank) -> Batch:
        rows = np.full((self._batch, self._length), IGNORED)
        rows.flat[: len(tokens)] = tokens
        targets = np.full_like(rows, IGNORED)
        targets[:, :-1] = rows[:, 1:]
        own = Labelled(
            input_ids=own_rows(rows.clip(min=0), data_rank), targets=own_rows(targets, data_rank)
        )
        return Batch(own, (rows != IGNORED).sum(1).tolist(), int((targets != IGNORED).sum()))
