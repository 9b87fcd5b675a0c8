"""Finds what `--data` names: a file, a folder, a glob or a data set on the hub."""

import functools
import glob
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from shardweave.cli.data import files, tables
from shardweave.cli.data.formats import Choice
from shardweave.cli.data.rows import Row
from shardweave.errors import UsageError, listing, require
from shardweave.state.hub import HUB_NAME

_KINDS = {
    ".jsonl": "JSON",
    ".ndjson": "JSON",
    ".json": "JSON",
    ".csv": "CSV",
    ".tsv": "CSV",
    ".parquet": "Parquet",
    ".arrow": "Arrow",
}
_PLAIN = "plain text"
# What stands beside the data in a folder: notes, and what `datasets` writes.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\..*)?|(state|dataset_infos?|dataset_dict)\.json", re.I
)
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.I)
_EVALUATION = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.I)


class Source(NamedTuple):
    """What the flags say of one set of data. Without a `location` it is Python's documentation."""

    location: str | None
    choice: Choice = Choice()
    subset: str | None = None
    split: str | None = None

    @property
    def is_on_hub(self) -> bool:
        """Whether it is a name such as "owner/name" or "name-1.0", and not meant as a path."""
        if self.location is None or Path(self.location).expanduser().exists():
            return False
        is_name = HUB_NAME.fullmatch(self.location)
        return bool(is_name) and not Path(self.location).suffix[1:2].isalpha()


class Part(NamedTuple):
    """One file, or all of a data set on the hub."""

    name: str
    kind: str
    rows: Callable[[], Iterator[Row]]

    @property
    def is_plain(self) -> bool:
        """Whether its rows are the lines of one document."""
        return self.kind == _PLAIN


def parts(source: Source) -> list[Part]:
    if source.is_on_hub:
        name = f"{source.location} ({source.split or 'train'})"
        return [Part(name, "the hub", functools.partial(_hub_rows, source))]
    if source.location is None:
        return [Part("Python's documentation", "built in", _documentation)]
    return [
        Part(str(path), _kind(path), functools.partial(_file_rows, path, source.choice.column))
        for path in _paths(source.location)
    ]


def _kind(path: Path) -> str:
    return _KINDS.get(Path(path.name.lower().removesuffix(".gz")).suffix, _PLAIN)


def _paths(location: str) -> list[Path]:
    path = Path(location).expanduser()
    if path.is_file():
        return [path]
    if path.exists() and not path.is_dir():
        raise UsageError(
            f"{location} is not a regular file. The data is read twice, so save it as one."
        )
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    matches = sorted(map(Path, glob.glob(pattern, recursive=True)))
    runs = {
        each.parent for each in matches if each.name == "tokens.bin"
    }  # --output may lie within.
    found = [
        each
        for each in matches
        if not (each.is_dir() or _NOT_DATA.fullmatch(each.name)) and runs.isdisjoint(each.parents)
    ]
    if not found:
        raise UsageError(
            f"There is no data file at {location}. Pass a file, a folder, a glob in quotes, or the "
            "name of a data set on the hub."
        )
    if path.is_dir():
        _refuse_mixed(path, found)
    return found


def _refuse_mixed(folder: Path, paths: list[Path]) -> None:
    """A glob says which files are meant. A folder does only if they are all alike."""
    names = {path: str(path.relative_to(folder)) for path in paths}
    remedy = "Choose the files with a glob in quotes"
    kinds = {_kind(path): name for path, name in names.items()}
    if len(kinds) > 1:
        examples = listing(f"{kind} ({name})" for kind, name in kinds.items())
        raise UsageError(f"{folder} holds files of several kinds: {examples}. {remedy}.")
    training = [name for name in names.values() if _TRAINING.search(name)]
    evaluation = [name for name in names.values() if _EVALUATION.search(name)]
    if training and set(evaluation) - set(training):
        raise UsageError(
            f"{folder} holds data to train on ({listing(training, 3)}) and data to evaluate on "
            f"({listing(evaluation, 3)}). {remedy}, one for --data and one for --eval-data."
        )


def _file_rows(path: Path, column: str | None) -> Iterator[Row]:
    kind = _kind(path)
    if kind == "JSON":
        return files.json_rows(path)
    if kind == "CSV":
        return tables.table_rows(path, column)
    if kind == _PLAIN:
        return (Row(line, str(path)) for line in files.lines(path))
    return files.columnar_rows(path)


def _documentation() -> Iterator[Row]:
    from pydoc_data.topics import topics

    return (Row(text, name) for name, text in topics.items())


def _hub_rows(source: Source) -> Iterator[Row]:
    datasets = require("datasets", "train")
    try:
        rows = datasets.load_dataset(
            source.location, source.subset, split=source.split or "train", streaming=True
        )
        for number, row in enumerate(rows, start=1):
            yield Row(row, f"{source.location}, row {number}")
    except Exception as error:  # The hub, Arrow and the network each have their own kinds.
        raise UsageError(
            f"Cannot open {source.location} as a file or as a hub data set: "
            f"{error.__cause__ or error}\nIf the name is right, choose a part of the set with "
            "--subset, --split or --eval-split."
        ) from error
