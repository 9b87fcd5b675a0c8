"""Writes a data set's tokens to a file, on all cores and a few batches of text at a time."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardweave.cli.data import seams, workers
from shardweave.cli.data.conversations import Conversation
from shardweave.cli.data.datasets import Dataset
from shardweave.cli.data.stored import SCORED, TOKEN, conversations_ending
from shardweave.cli.data.templates import Span, Template
from shardweave.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Item = TypeVar("Item")

_BATCH_CHARACTERS = 2**17
_ITEM_CHARACTERS = 32  # What an item costs, however short it is.


class _Piece(NamedTuple):
    piece: seams.Piece
    is_last: bool  # Of its record.
    ends: bool  # Whether an end-of-text token follows.


class _Encoded(NamedTuple):
    """One batch."""

    tokens: bytes
    lengths: bytes  # Of its conversations.
    counts: Counter[str]


def tokenise(
    dataset: Dataset,
    tokenizer: PreTrainedTokenizerBase,
    seq_len: int,
    target: Path,
    advance: Callable[[int], object],
) -> Counter[str]:
    """Returns counts of what was read, kept, cut and dropped. `advance` is told of records done."""
    if dataset.is_chat:
        if not tokenizer.is_fast:
            raise UsageError(
                f"{type(tokenizer).__name__} cannot tell where its tokens lie in the text, which "
                "chat data needs. Save a tokenizer.json beside the model's config.json."
            )
        encode = functools.partial(_encode_chat, tokenizer, Template(tokenizer), seq_len)
        batches = workers.mapped(encode, _batched(dataset.conversations(), _chat_characters))
    else:
        pieces = _batched(_pieces(dataset, tokenizer), lambda each: len(each.piece.text))
        batches = workers.mapped(functools.partial(_encode_text, tokenizer), pieces)
    counts: Counter[str] = Counter()
    lengths = bytearray()
    with target.open("wb") as file:
        for batch in batches:
            file.write(batch.tokens)
            lengths += batch.lengths
            counts += batch.counts
            advance(batch.counts["records"])
        if dataset.is_chat:
            file.write(conversations_ending(lengths))
    return counts


def _batched(items: Iterable[Item], characters: Callable[[Item], int]) -> Iterator[list[Item]]:
    batch: list[Item] = []
    filled = 0
    for item in items:
        batch.append(item)
        filled += characters(item) + _ITEM_CHARACTERS
        if filled >= _BATCH_CHARACTERS:
            yield batch
            batch, filled = [], 0
    if batch:
        yield batch


def _ids(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _pieces(dataset: Dataset, tokenizer: PreTrainedTokenizerBase) -> Iterator[_Piece]:
    encode = functools.partial(_ids, tokenizer)
    for text, ends in dataset.texts():
        left = len(text)
        for piece in seams.pieces(text, encode):
            left -= len(piece.text)
            yield _Piece(piece, is_last=not left, ends=ends and not left)


def _encode_text(tokenizer: PreTrainedTokenizerBase, batch: Sequence[_Piece]) -> _Encoded:
    texts = [each.piece.context + each.piece.text for each in batch]
    encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
    closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    tokens: list[int] = []
    for ids, each in zip(encoded["input_ids"], batch):
        tokens += ids[len(_ids(tokenizer, each.piece.context)) :] if each.piece.context else ids
        if each.ends:
            tokens += closing
    counts = Counter(
        records=sum(each.is_last for each in batch),
        documents=sum(each.ends for each in batch),
        tokens=len(tokens),
    )
    return _Encoded(np.array(tokens, TOKEN).tobytes(), b"", counts)


def _chat_characters(conversation: Conversation) -> int:
    return sum(len(message["content"]) + _ITEM_CHARACTERS for message in conversation.messages)


def _marked(
    tokenizer: PreTrainedTokenizerBase, text: str, answers: Sequence[Span]
) -> Iterator[NDArray[np.uint32]]:
    """The tokens, piece by piece. One is `SCORED` if any of its characters lies in an answer."""
    done = 0
    for context, piece in seams.pieces(text, functools.partial(_ids, tokenizer)):
        encoded = tokenizer(
            context + piece, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        tokens = np.array(encoded["input_ids"], TOKEN)
        starts, ends = np.reshape(encoded["offset_mapping"], (-1, 2)).T + done - len(context)
        # Some tokenizers trim the spaces from a token's offsets, and leave it empty at their end.
        starts = np.minimum(starts, ends - 1)
        for answer in answers:
            tokens[(ends > answer.start) & (starts < answer.end)] |= SCORED
        if context:
            tokens = tokens[len(_ids(tokenizer, context)) :]
        else:
            tokens[:1] &= ~SCORED  # Nothing comes before the first token to predict it.
        yield tokens
        done += len(piece)


def _encode_chat(
    tokenizer: PreTrainedTokenizerBase,
    template: Template,
    seq_len: int,
    batch: Sequence[Conversation],
) -> _Encoded:
    counts = Counter(records=len(batch))
    kept = []
    for conversation in batch:
        if not conversation.answers:
            counts["unanswered"] += 1
            continue
        rendered = template.render(conversation)
        tokens = np.concatenate(list(_marked(tokenizer, rendered.text, rendered.answers)))
        scored = np.flatnonzero(tokens & SCORED)
        within = int(np.searchsorted(scored, seq_len))
        counts["scored lost"] += len(scored) - within
        if not within:
            counts["too long" if len(scored) else "unanswered"] += 1
            continue
        counts["cut"] += within < len(scored)
        counts["scored"] += within
        counts["without tools"] += rendered.lacks_tools
        counts["shortened"] += rendered.shortened
        answers = (conversation.messages[index] for index in conversation.answers)
        counts["empty"] += sum(
            not each["content"].strip() and "tool_calls" not in each for each in answers
        )
        kept.append(tokens[:seq_len].copy())
    lengths = np.array([len(tokens) for tokens in kept], TOKEN)
    counts.update(conversations=len(kept), tokens=int(lengths.sum()))
    return _Encoded(b"".join(map(bytes, kept)), lengths.tobytes(), counts)


def learnable_texts(dataset: Dataset) -> Iterator[str]:
    """What a new tokenizer is learned from. It splits at the ends of words, so pieces will do."""
    if dataset.is_chat:
        messages = itertools.chain.from_iterable(each.messages for each in dataset.conversations())
        texts = (f"{each['role'].title()}:\n{each['content']}" for each in messages)
    else:
        texts = (each.text for each in dataset.texts())
    return (piece.text for text in texts for piece in seams.pieces(text))
