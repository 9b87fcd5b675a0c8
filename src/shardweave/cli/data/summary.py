"""Says what was read: the files, the format, the counts, and an example with its scored tokens."""

from __future__ import annotations

import itertools
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from shardweave.cli.data.datasets import Dataset
from shardweave.cli.data.formats import Format
from shardweave.cli.data.stored import SCORED, Conversations, read_tokens
from shardweave.errors import listing
from shardweave.report.units import counted

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_EXAMPLE_TOKENS = 60  # Of text.
_MOST_STRETCHES = 6  # Scored or not, of a conversation.
_LONGEST_STRETCH = 300  # In characters.
_REMARKS = {
    "unanswered": ("conversation", "{} dropped for having no answer."),
    "empty": ("empty answer", "In {}, only the end of the turn is scored."),
    "shortened": ("answer", "The chat template leaves out a part of {}, such as reasoning."),
    "without tools": ("conversation", "The chat template leaves out the tools of {}."),
}


def _format(format: Format, kind: str) -> str:
    if not format.columns:
        return kind if kind == "plain text" else "text"
    noun = "columns" if len(format.columns) > 1 else "column"
    return f"{format.name}, from the {noun} {listing(map(repr, format.columns))}"


def origin(dataset: Dataset) -> list[str]:
    names = [part.name for part in dataset.parts]
    files = f"{len(names):,} files ({listing(names, 3)})" if len(names) > 1 else names[0]
    found = dict.fromkeys(_format(format, part.kind) for part, format in dataset.parts.items())
    lines = [f"{files}, read as {'; '.join(found)}."]
    if unused := dict.fromkeys(name for format in dataset.parts.values() for name in format.unused):
        lines.append(f"Not used: {listing(map(repr, unused), 12)}.")
    for other in dict.fromkeys(each for format in dataset.parts.values() for each in format.also):
        lines.append(
            f"It holds the same as conversations. To score only their answers, pass {other.flag}."
        )
    return lines


def amounts(dataset: Dataset, counts: Counter[str], seq_len: int) -> list[str]:
    tokens = counted(counts["tokens"], "token")
    if not dataset.is_chat:
        return [f"{counted(max(counts['documents'], 1), 'document')} of {tokens} in all."]
    kept = counted(counts["conversations"], "conversation")
    lines = [f"{kept} of {tokens} in all, of which {counts['scored']:,} are scored."]
    if counts["scored lost"]:
        share = counts["scored lost"] / (counts["scored lost"] + counts["scored"])
        lines.append(
            f"At --seq-len {seq_len}, {counted(counts['cut'], 'conversation')} cut short, and "
            f"{counts['too long']:,} dropped as no answer begins in time. That loses "
            f"{counted(counts['scored lost'], 'scored token')} ({share:.1%})."
        )
    else:
        lines.append(f"No answer is cut or dropped at --seq-len {seq_len}.")
    for key, (noun, remark) in _REMARKS.items():
        if counts[key]:
            lines.append(remark.format(counted(counts[key], noun)))
    return lines


def example(dataset: Dataset, tokens: Path, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """It is decoded from the stored tokens, so it shows what will really be trained on."""
    if dataset.is_chat:
        first, title = Conversations(tokens)[0], "The first conversation"
    else:
        first, title = read_tokens(tokens)[:_EXAMPLE_TOKENS] | SCORED, "Its beginning"
        first[0] &= ~SCORED
    stretches = []
    for is_scored, group in itertools.groupby(first, lambda token: bool(token & SCORED)):
        ids = [int(token & ~SCORED) for token in group]
        text = _shortened(str(tokenizer.decode(ids, clean_up_tokenization_spaces=False)))
        stretches.append(f"[[{text}]]" if is_scored else text)
    shown = "".join(stretches[:_MOST_STRETCHES])
    if len(stretches) > _MOST_STRETCHES + 1:
        shown += " (...)"
    lines = [f"  | {_printable(line)}" for line in shown.rstrip("\n").split("\n")]
    return [f"{title}, with the scored tokens in [[ ]]:", *lines]


def _shortened(text: str) -> str:
    half = _LONGEST_STRETCH // 2
    return text if len(text) <= _LONGEST_STRETCH else f"{text[:half]} (...) {text[-half:]}"


def _printable(line: str) -> str:
    """So that the data cannot send commands to a terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in line)
