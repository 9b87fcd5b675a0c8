"""From a data source to one stream of tokens, and from that to every step's sequences."""

import glob
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardweave.cli import textfiles
from shardweave.errors import UsageError, require

_MOST_HELD_OUT_BATCHES = 4


def records(source: str | None, column: str | None) -> Iterator[dict[str, Any]]:
    """Pieces of text, each with whether a document ends there. A text file is one document."""
    if source is None:
        from pydoc_data.topics import topics

        texts: Iterator[str] = iter(topics.values())
    elif (path := Path(source)).is_file():
        kind = Path(path.name.lower().removesuffix(".gz")).suffix
        if kind in (".jsonl", ".ndjson", ".json"):
            texts = textfiles.from_json(path, column)
        elif kind in (".csv", ".tsv"):
            texts = textfiles.from_csv(path, column)
        elif kind == ".parquet":
            texts = _from_datasets(source, column, path)
        else:
            yield from (
                {"text": f"{line.rstrip()}\n", "ends": False}
                for line in textfiles.lines(path)
                if line.strip()
            )
            return
    elif (
        path.is_dir() or path.suffix[1:2].isalpha() or source.count("/") > 1 or source[:1] in "./~"
    ):
        raise UsageError(
            f"There is no file {source}. Pass a data file, or the name of a hub data set."
        )
    else:
        texts = _from_datasets(source, column, None)
    yield from ({"text": text, "ends": True} for text in texts if text)


def _from_datasets(source: str, column: str | None, file: Path | None) -> Iterator[str]:
    datasets = require("datasets", "train")
    try:
        if file:
            rows = datasets.Dataset.from_parquet(glob.escape(str(file)))
        else:
            rows = datasets.load_dataset(source, split="train", streaming=True)
        for number, row in enumerate(rows, start=1):
            column = textfiles.text_column(row, column, source)
            yield textfiles.cell_text(row[column], f"{source}, row {number}")
    except UsageError:
        raise
    except Exception as error:  # The hub, Arrow and the network each have their own kinds.
        what = "as Parquet" if file else "as a file or as a hub data set"
        raise UsageError(f"Cannot open {source} {what}: {error.__cause__ or error}") from error


def fingerprint(source: str | None, column: str | None) -> str:
    """Reads a local source through, so that its faults show before anything is written."""
    if source and not Path(source).is_file():
        next(records(source, column), None)
        return f"{source} {column}"
    checksum = hashlib.sha256()
    for record in records(source, column):
        checksum.update(record["text"].encode() + b"\0")
    return checksum.hexdigest()


def tokenise(source: str | None, column: str | None, tokenizer: Any, target: Path) -> None:
    datasets = require(
        "datasets", "train"
    )  # Here, since ranks that only read tokens need not load it.
    stream = datasets.IterableDataset.from_generator(lambda: records(source, column))
    closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    with target.open("wb") as file:
        for batch in stream.iter(batch_size=1000):
            pieces = tokenizer(batch["text"], add_special_tokens=False, verbose=False)["input_ids"]
            for ids, ends in zip(pieces, batch["ends"]):
                file.write(np.array(ids + closing * ends, dtype="<u4").tobytes())


class Sequences:
    """Packed sequences in an order that depends on the seed alone. The last few are held out."""

    def __init__(self, tokens: Path, length: int, batch: int, seed: int) -> None:
        count = tokens.stat().st_size // 4
        if count < 2 * batch * length:
            raise UsageError(
                f"The data has {count} tokens, but one batch to train on and one to hold out need "
                f"{2 * batch * length}. Add text, or lower --seq-len or --global-batch."
            )
        self._rows = np.memmap(tokens, dtype="<u4", mode="r", shape=(count // length, length))
        self._batch, self._seed = batch, seed
        self._held_out = max(1, min(_MOST_HELD_OUT_BATCHES, len(self._rows) // (20 * batch)))
        self._trained = len(self._rows) - self._held_out * batch
        self._orders: dict[int, Any] = {}

    def _row_at(self, position: int) -> int:
        epoch, index = divmod(position, self._trained)
        if epoch not in self._orders:
            self._orders = {
                epoch: np.random.default_rng([self._seed, epoch]).permutation(self._trained)
            }
        return int(self._orders[epoch][index])

    def _own(self, rows: list[int], data_rank: tuple[int, int]) -> Tensor:
        own = np.array_split(rows, data_rank[1])[data_rank[0]]
        return torch.from_numpy(self._rows[own].astype(np.int64))

    def for_step(self, step: int, data_rank: tuple[int, int]) -> Tensor:
        positions = range((step - 1) * self._batch, step * self._batch)
        return self._own(list(map(self._row_at, positions)), data_rank)

    def held_out(self, data_rank: tuple[int, int]) -> list[Tensor]:
        firsts = range(self._trained, len(self._rows), self._batch)
        return [self._own(list(range(first, first + self._batch)), data_rank) for first in firsts]
