"""Decides which columns hold the data. Where that is in doubt, it lists the candidates."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardweave.cli.data.rows import Row, find_name
from shardweave.errors import UsageError, listing

TEXT = "text"
_TEXT_COLUMNS = ("text", "content", "body", "document", "sentence")
_TURN_COLUMNS = ("messages", "conversations")
# The columns that a format needs, and those that it also reads.
_PAIRS = {
    "prompt-completion": (("prompt", "completion"), ()),
    "alpaca": (("instruction", "output"), ("input", "history")),
}
_EXTRAS = ("system", "tools")  # Every chat format reads them.
KNOWN_COLUMNS = (*_TEXT_COLUMNS, *_TURN_COLUMNS, "prompt", "instruction")

_SAMPLED_ROWS = 100
_LETTERS = re.compile(r"[^\W\d]+")
_IDENTIFIER = re.compile(r"[\w./:-]*", re.ASCII)
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")


class Choice(NamedTuple):
    """What the user has said of the format."""

    column: str | None = None
    format: str | None = None
    prefers_text: bool = False  # The run has begun on text, which settles a doubt.


class Format(NamedTuple):
    name: str  # As --format takes it.
    columns: tuple[str, ...] = ()  # None are named if the rows are bare text.
    also: tuple["Format", ...] = ()  # Chat formats that hold the same as a column of text.
    unused: tuple[str, ...] = ()  # The other columns.

    @property
    def is_chat(self) -> bool:
        return self.name != TEXT

    @property
    def flag(self) -> str:
        """What chooses it."""
        return f"--format {self.name}" if self.name in _PAIRS else f"--column {self.columns[0]!r}"


def has_words(text: str) -> bool:
    return bool(_LETTERS.search(text))


def is_encoded_list(value: object) -> bool:
    """Whether it is a list of objects that was saved as text, as a cell of a table must be."""
    return isinstance(value, str) and bool(_LIST_OF_OBJECTS.match(value))


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _turns_format(name: str, value: object) -> Format | None:
    """The format of a column that holds a conversation's turns, whatever it is called."""
    if is_encoded_list(value):
        keys = set(re.findall(r"""["'](\w+)["']\s*:""", str(value)))
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        keys = set(value[0])
    else:
        keys = set()
    if keys >= {"role", "content"}:
        return Format("messages", (name,))
    if keys >= {"from", "value"}:
        return Format("sharegpt", (name,))
    # Turns that are missing or malformed get their own error when they are read.
    if find_name([name], _TURN_COLUMNS) and (keys or isinstance(value, list | None)):
        return Format("messages", (name,))
    return None


def _chat_formats(row: Row) -> list[Format]:
    found = []
    for name, (needed, optional) in _PAIRS.items():
        if all(find_name(row.columns, [column]) for column in needed):
            present = (find_name(row.columns, [column]) for column in (*needed, *optional))
            found.append(Format(name, tuple(filter(None, present))))
    taken = {column for each in found for column in each.columns}
    others = (_turns_format(k, v) for k, v in row.columns.items() if k not in taken)
    return [*filter(None, others), *found]


def _in_doubt(row: Row, candidates: Sequence[Format]) -> UsageError:
    options = listing((f"{each.flag} ({each.name})" for each in candidates), 12)
    return row.fault(f"the data can be read in more than one way. Pass one of: {options}.")


def choose(rows: Iterator[Row], choice: Choice) -> Format | None:
    """The format of `rows`, or None if there are none."""
    column, wanted = choice.column, choice.format
    first = next((row for row in rows if row.content is not None), None)
    if first is None:
        return None
    if not isinstance(first.content, dict):
        found = [Format(TEXT)]
    elif column:
        found = [_named_format(first, column, wanted)]
    else:
        found = _candidates(first, rows, choice)
    matching = [each for each in found if wanted in (None, each.name)]
    if not matching:
        names = listing(map(repr, first.columns), 12) or "none"
        raise first.fault(
            f"this is not in the format {wanted}. Its columns are: {names}. Rename them, or leave "
            "--format out."
        )
    if len(matching) > 1:
        raise _in_doubt(first, matching)
    chosen = matching[0]
    extras = (find_name(first.columns, [name]) for name in _EXTRAS if chosen.is_chat)
    used = {*chosen.columns, *extras}
    return chosen._replace(unused=tuple(name for name in first.columns if name not in used))


def _named_format(row: Row, column: str, wanted: str | None) -> Format:
    """--column names one column, or with commas those of a prompt and then that of its completion."""
    given = [column] if find_name(row.columns, [column]) else column.split(",")
    values = [row.cell(name) for name in given]
    names = tuple(str(find_name(row.columns, [name])) for name in given)
    if len(names) > 1:
        return Format("prompt-completion", names)
    turns = None if wanted == TEXT else _turns_format(names[0], values[0])
    return turns or Format(TEXT, names)


def _candidates(first: Row, rest: Iterator[Row], choice: Choice) -> list[Format]:
    wanted = choice.format
    chats = [] if wanted == TEXT else _chat_formats(first)
    taken = {column for each in chats for column in each.columns}
    usual = find_name(first.columns.keys() - taken, _TEXT_COLUMNS)
    if usual is None:
        is_text = not chats and wanted in (None, TEXT)
        return [Format(TEXT, (_only_column_of_words(first, rest),))] if is_text else chats
    if wanted is None and all(_is_written_out(first, chat, usual) for chat in chats):
        return [Format(TEXT, (usual,), tuple(chats))]
    if wanted is None and choice.prefers_text:
        return [Format(TEXT, (usual,))]
    return [*chats, Format(TEXT, (usual,))]


def _is_written_out(row: Row, chat: Format, column: str) -> bool:
    """Whether the text in `column` is the same conversation, which its author has formatted."""
    text = row.columns[column]
    longest = max(_strings([row.columns[name] for name in chat.columns]), key=len, default="")
    return isinstance(text, str) and bool(longest) and longest.strip() in text


def _only_column_of_words(first: Row, rest: Iterator[Row]) -> str:
    """It must not be a mere label, such as an id beside a column that is nested or at first empty."""
    wordy = [k for k, v in first.columns.items() if isinstance(v, str) and has_words(v)]
    letters: Counter[str] = Counter()
    prose, nested = set(), set()
    for row in itertools.chain([first], itertools.islice(rest, _SAMPLED_ROWS)):
        for name, value in row.columns.items():
            for text in _strings(value):
                letters[name] += sum(map(len, _LETTERS.findall(text[:1000])))
            if isinstance(value, dict | list):
                nested.add(name)
            elif isinstance(value, str) and not _IDENTIFIER.fullmatch(value):
                prose.add(name)
    if len(wordy) == 1:
        (name,) = wordy
        if letters[name] == max(letters.values()) and (name in prose or not nested):
            return name
    raise first.fault(
        f"cannot tell which column holds the text. They are {listing(map(repr, first.columns), 12)}. "
        "Pass --column with one of them, or to train on answers with two, as in --column "
        "question,answer."
    )
