"""From a data source to one stream of tokens, and from that to every step's sequences."""

import glob
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardweave.cli import textfiles
from shardweave.errors import UsageError, require

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MOST_HELD_OUT_BATCHES = 4
_TOKEN = np.dtype("<u4")  # As tokens.bin stores them.


class Record(TypedDict):
    """A piece of text. It is a dict, which is what `datasets` batches."""

    text: str
    ends: bool  # Whether a document ends with it.


def records(source: str | None, column: str | None) -> Iterator[Record]:
    """The text of a file, a hub data set, or with None Python's docs. Plain text comes by line."""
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
            for line in textfiles.lines(path):
                if line.strip():
                    yield Record(text=f"{line.rstrip()}\n", ends=False)
            return
    elif _is_meant_as_path(source):
        raise UsageError(
            f"There is no file {source}. Pass a data file, or the name of a hub data set."
        )
    else:
        texts = _from_datasets(source, column, None)
    for text in texts:
        if text:
            yield Record(text=text, ends=True)


def _is_meant_as_path(source: str) -> bool:
    """As against a hub name, such as "owner/name" or "name-1.0"."""
    path = Path(source)
    has_extension = path.suffix[1:2].isalpha()
    return path.is_dir() or has_extension or source.count("/") > 1 or source[:1] in "./~"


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
    """What identifies the data in run.json: a checksum of local text, or a hub data set's name.

    A local source is read to its end, so its faults show before anything is written.
    """
    if source and not Path(source).is_file():
        next(records(source, column), None)
        return f"{source} {column}"
    checksum = hashlib.sha256()
    for record in records(source, column):
        checksum.update(record["text"].encode() + b"\0")
    return checksum.hexdigest()


def tokenise(
    source: str | None, column: str | None, tokenizer: "PreTrainedTokenizerBase", target: Path
) -> None:
    """Write the source's tokens to `target`, with an end-of-text token after each document."""
    # Imported here, since ranks that only read tokens need not load it.
    datasets = require("datasets", "train")
    stream = datasets.IterableDataset.from_generator(lambda: records(source, column))
    closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    with target.open("wb") as file:
        for batch in stream.iter(batch_size=1000):
            pieces = tokenizer(batch["text"], add_special_tokens=False, verbose=False)["input_ids"]
            for ids, ends in zip(pieces, batch["ends"]):
                tokens = ids + closing if ends else ids
                file.write(np.array(tokens, dtype=_TOKEN).tobytes())


class Sequences:
    """A file of tokens, cut into sequences of one length. The last few batches are held out.

    A step's global batch depends on the seed and the step alone, so any layout can resume a run.
    `data_rank` is `(index, count)`, as `shardweave.data_rank` gives it.
    """

    def __init__(self, tokens: Path, length: int, batch: int, seed: int) -> None:
        count = tokens.stat().st_size // _TOKEN.itemsize
        if count < 2 * batch * length:
            raise UsageError(
                f"The data has {count} tokens, but one batch to train on and one to hold out need "
                f"{2 * batch * length}. Add text, or lower --seq-len or --global-batch."
            )
        self._rows = np.memmap(tokens, dtype=_TOKEN, mode="r", shape=(count // length, length))
        self._batch, self._seed = batch, seed
        # About a twentieth of the data.
        held_out_batches = max(1, min(_MOST_HELD_OUT_BATCHES, len(self._rows) // (20 * batch)))
        self._training_rows = len(self._rows) - held_out_batches * batch
        self._orders: dict[int, NDArray[np.int64]] = {}  # Of the latest epoch only.

    def _row_at(self, position: int) -> int:
        epoch, index = divmod(position, self._training_rows)
        if epoch not in self._orders:
            generator = np.random.default_rng([self._seed, epoch])
            self._orders = {epoch: generator.permutation(self._training_rows)}
        return int(self._orders[epoch][index])

    def _own(self, rows: list[int], data_rank: tuple[int, int]) -> Tensor:
        index, count = data_rank
        own = np.array_split(rows, count)[index]
        return torch.from_numpy(self._rows[own].astype(np.int64))

    def for_step(self, step: int, data_rank: tuple[int, int]) -> Tensor:
        """This rank's rows of a step's batch. Steps count from 1."""
        positions = range((step - 1) * self._batch, step * self._batch)
        return self._own(list(map(self._row_at, positions)), data_rank)

    def held_out(self, data_rank: tuple[int, int]) -> list[Tensor]:
        firsts = range(self._training_rows, len(self._rows), self._batch)
        return [self._own(list(range(first, first + self._batch)), data_rank) for first in firsts]
