"""CSV and TSV files. Only the header decides the delimiter, and every row must then fit it."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from shardweave.cli.data import formats
from shardweave.cli.data.files import lines
from shardweave.cli.data.rows import Row, find_name
from shardweave.errors import UsageError

_HEADER_WITHIN = 20
_MOST_WORDS_IN_A_NAME = 3

csv.field_size_limit(2**31 - 1)


class _Line(NamedTuple):
    """One that might be the header, cut at the delimiter that gives it the most cells."""

    number: int
    delimiter: str
    cells: list[str]  # Without the empty ones.

    @property
    def holds_names(self) -> bool:
        """As against numbers, dates or sentences."""
        return all(
            formats.has_words(cell) and len(cell.split()) <= _MOST_WORDS_IN_A_NAME
            for cell in self.cells
        )


def _opening(path: Path) -> Iterator[_Line]:
    delimiters = "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"
    for number, line in enumerate(itertools.islice(lines(path), _HEADER_WITHIN), start=1):
        if number == 1 and (hint := re.fullmatch(r"sep=(.)\s*", line)):  # As Excel writes it.
            delimiters = hint[1]
        elif line.strip(",;\t| \n"):
            cuts = {
                each: next(csv.reader([line], delimiter=each, skipinitialspace=True))
                for each in delimiters
            }
            delimiter = max(cuts, key=lambda each: len(cuts[each]))
            yield _Line(number, delimiter, [cell for cell in cuts[delimiter] if cell.strip()])


def _header(path: Path, column: str | None) -> _Line:
    """The first line, unless a later one names a known column and only titles stand above it."""
    opening = list(_opening(path))
    if not opening:
        raise UsageError(f"{path} is empty.")
    for index, line in enumerate(opening):
        if (
            find_name(line.cells, [column, *column.split(",")] if column else formats.KNOWN_COLUMNS)
            is None
        ):
            continue
        as_wide = [above for above in opening[:index] if len(above.cells) >= len(line.cells)]
        if as_wide and not line.holds_names:
            continue  # It is a row, in which a cell reads "text".
        is_set_apart = opening[index - 1].number < line.number - 1
        rivals = [above for above in as_wide if above.holds_names]
        if rivals and not column and not is_set_apart:
            raise UsageError(
                f"{path}: line {rivals[0].number} or line {line.number} could be the header. Pass "
                "--column with a name from the right one, or delete what stands above it."
            )
        return line
    first = opening[0]
    if any(len(cell.split()) > _MOST_WORDS_IN_A_NAME for cell in first.cells):
        raise UsageError(
            f"{path}, line {first.number}: expected the column names. Add a header with a column "
            "'text', or name yours with --column."
        )
    return first


def _has_swallowed_rows(cells: Sequence[str]) -> bool:
    """Whether the lines of a quoted cell of a TSV file would each be a whole row without quoting.

    Many programs write TSV with no quoting at all, so its quotes may be part of the text.
    """
    filled = [line.lstrip() for line in "\t".join(cells).split("\n") if line.strip()]
    tabs = {line.count("\t") for line in filled}
    return len(filled) > 1 and len(cells) > 1 and tabs == {len(cells) - 1}


def table_rows(path: Path, column: str | None) -> Iterator[Row]:
    header = _header(path, column)
    above = header.number - 1
    source = itertools.islice(lines(path), above, None)
    reader = csv.reader(source, delimiter=header.delimiter, strict=True, skipinitialspace=True)
    where = f"{path}, line {header.number}"
    try:
        names = next(reader)
        while len(names) > 1 and not names[-1].strip():
            names.pop()
        repeated = {name for name in names if names.count(name) > 1}
        while True:
            where = f"{path}, line {above + reader.line_num + 1}"
            if (cells := next(reader, None)) is None:
                return
            # Files that were joined repeat their header.
            if not "".join(cells).strip() or cells[: len(names)] == names:
                continue
            if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
                raise UsageError(
                    f"{where}: {len(cells)} fields, but the header has {len(names)}. Quote text "
                    f"that has {header.delimiter!r} in it."
                )
            if header.delimiter == "\t" and _has_swallowed_rows(cells):
                raise csv.Error(
                    f"a quote opens here and closes in line {above + reader.line_num}, though each "
                    "line between has the fields of a row"
                )
            yield Row(dict(zip(names, cells)), where, repeated)
    except csv.Error as error:
        raise UsageError(
            f"{where}: {error}. Put quotes around text that holds a quote, and double the quote "
            "inside it. Or save the data as JSON Lines."
        ) from None
