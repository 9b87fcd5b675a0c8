"""A source whose format has been decided, as a stream of documents or of conversations."""

import hashlib
import json
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardweave.cli.data import formats, sources
from shardweave.cli.data.conversations import Conversation, conversation
from shardweave.cli.data.formats import Format
from shardweave.cli.data.sources import Part, Source
from shardweave.errors import UsageError


class Text(NamedTuple):
    """A document, or a line of a file of plain text."""

    text: str
    ends: bool  # Whether an end-of-text token follows.


class Dataset:
    """All the parts of a source, in the order of their names. Either all are chat, or none is."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.parts: dict[Part, Format] = {}
        for part in sources.parts(source):
            if format := formats.choose(part.rows(), source.choice):
                self.parts[part] = format
        if not self.parts:
            raise UsageError(f"{source.location} is empty.")
        kinds = {format.is_chat: part.name for part, format in self.parts.items()}
        if len(kinds) > 1:
            raise UsageError(
                f"{kinds[True]} holds conversations, but {kinds[False]} holds text. Choose files of "
                "one kind, with a glob in quotes."
            )
        self.is_chat = True in kinds
        self.records: int | None = None  # Known once `fingerprint` has read them all.

    def conversations(self) -> Iterator[Conversation]:
        for part, format in self.parts.items():
            for row in part.rows():
                if row.content is not None:
                    yield conversation(row, format)

    def texts(self) -> Iterator[Text]:
        for part, format in self.parts.items():
            if part.is_plain:
                yield from self._lines(part)
                continue
            for row in part.rows():
                value = row.content
                if isinstance(value, dict):
                    value = row.cell(format.columns[0] if format.columns else formats.TEXT)
                text = row.as_text(value, "Choose another --column.")
                if self.source.location is not None:
                    text = text.replace("\r\n", "\n").strip()
                if text:
                    yield Text(text, ends=True)

    def _lines(self, part: Part) -> Iterator[Text]:
        for row in part.rows():
            if line := str(row.content).rstrip():
                yield Text(f"{line}\n", ends=False)
        if len(self.parts) > 1:
            yield Text("", ends=True)

    def fingerprint(self, advance: Callable[[int], object]) -> str:
        """What identifies the data in run.json: a checksum of its content, or its name on the hub.

        Files are read to their end, so their faults show before anything is written. What goes into
        the checksum must never change, or existing runs would not resume.
        """
        source = self.source
        if source.is_on_hub:
            chats = [format.name for format in self.parts.values() if format.is_chat]
            chosen = filter(None, (source.subset, source.split, *chats))
            return " ".join([f"{source.location} {source.choice.column}", *chosen])
        if self.is_chat:
            contents = (
                json.dumps([each.messages, each.answers, each.tools], sort_keys=True, default=str)
                for each in self.conversations()
            )
        else:
            contents = (each.text for each in self.texts())
        checksum, self.records = hashlib.sha256(), 0
        for content in contents:
            checksum.update(content.encode() + b"\0")
            self.records += 1
            advance(1)
        return checksum.hexdigest()
