"""Streams text, JSON, Parquet and Arrow files, or names the file, the place and the cause."""

import functools
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import chardet
import json_stream
import pyarrow
from pyarrow import parquet

from shardweave.cli.data.rows import Row
from shardweave.errors import UsageError

# One-byte encodings are left out, since nothing in a file says which of them it is in.
_UNICODE = ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, or a byte that did not decode.
_PIECE_CHARACTERS = 2**16
_BATCH_ROWS = 16
_BUFFER_BYTES = 2**20


def _pieces(path: Path) -> Iterator[str]:
    """The text by line, and a long line in several pieces. Every line ending becomes "\\n"."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    line = 1
    try:
        with opener(path, "rb") as raw:
            found = chardet.detect(
                raw.read(4096), include_encodings=_UNICODE, no_match_encoding="utf-8"
            )
        encoding = found["encoding"] or "utf-8"
        with opener(path, "rt", encoding=encoding, errors="surrogateescape") as file:
            for piece in iter(functools.partial(file.readline, _PIECE_CHARACTERS), ""):
                if _NOT_TEXT.search(piece):
                    raise UnicodeError
                # Files that were joined keep their byte-order marks, and DOS's end mark.
                yield piece.lstrip("\ufeff").removesuffix("\x1a")
                line += piece.endswith("\n")
    except UnicodeError:
        raise UsageError(
            f"{path}, line {line}: this is not {encoding.upper()} text. Save the file as UTF-8, "
            "and either uncompressed or gzipped."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Cannot read {path}: {error}.") from error


def lines(path: Path) -> Iterator[str]:
    begun: list[str] = []
    for piece in _pieces(path):
        begun.append(piece)
        if piece.endswith("\n"):
            line, begun = "".join(begun), []
            yield line
    if begun:
        yield "".join(begun)


def json_rows(path: Path) -> Iterator[Row]:
    """Of JSON Lines, or of one array however it is spread over lines."""
    opening = next(filter(None, map(str.strip, _pieces(path))), "")
    if opening == "{":
        raise UsageError(
            f"{path} has an object that is spread over lines. Write one JSON object on each line, or "
            "one array of them with nothing around it."
        )
    return _array_items(path) if opening.startswith("[") else _json_lines(path)


def _json_lines(path: Path) -> Iterator[Row]:
    for number, line in enumerate(lines(path), start=1):
        if line.isspace() or not line:
            continue
        where = f"{path}, line {number}"
        try:
            yield Row(json.loads(line.rstrip()), where)
        except json.JSONDecodeError as error:
            raise UsageError(
                f"{where}: {error.msg.removesuffix(' at')} at column {error.colno}. Write one JSON "
                "object on each line, or one array of them."
            ) from None


def _array_items(path: Path) -> Iterator[Row]:
    numbers = itertools.count(1)
    where = f"{path}, item {next(numbers)}"
    try:
        values = json_stream.load_many(piece.encode() for piece in _pieces(path) if piece)
        for item in next(values):
            yield Row(json_stream.to_standard_types(item), where)
            where = f"{path}, item {next(numbers)}"
        for _ in values:
            raise ValueError("more follows the end of the array")
    except UsageError:
        raise
    except ValueError as error:
        raise UsageError(
            f"{where}: {error}. Write one array of JSON objects, or one object on each line."
        ) from None


def _batches(path: Path) -> Iterator[pyarrow.RecordBatch]:
    with path.open("rb") as file:
        if path.suffix.lower() == ".arrow":
            yield from pyarrow.ipc.open_stream(file)
        else:
            reader = parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            yield from reader.iter_batches(_BATCH_ROWS, use_threads=False)


def columnar_rows(path: Path) -> Iterator[Row]:
    """Of Parquet, or of the Arrow files that `datasets` saves."""
    try:
        records = (record for batch in _batches(path) for record in batch.to_pylist())
        for number, record in enumerate(records, start=1):
            yield Row(record, f"{path}, row {number}")
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise UsageError(f"Cannot open {path} as {path.suffix[1:].title()}: {error}") from error
