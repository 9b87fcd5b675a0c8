"""Cuts a long document into pieces that give the tokens of the whole.

A tokenizer needs some hundred bytes for each character that it is given at once.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

_PIECE_CHARACTERS = 2**14
_CONTEXT_CHARACTERS = 256
_END_OF_WORD = re.compile(r"(?<=[^\W_])(?=\W)")


class Piece(NamedTuple):
    """Its tokens are those of `context + text`, less as many as `context` has alone.

    The context keeps a tokenizer from treating the piece as a beginning, and adding a space.
    """

    context: str
    text: str


def pieces(text: str, encode: Callable[[str], list[int]] | None = None) -> Iterator[Piece]:
    """Cuts come at the ends of words, and only where no token that `encode` gives lies across."""
    start, searched = 0, _PIECE_CHARACTERS
    while searched < len(text) and (found := _END_OF_WORD.search(text, searched)):
        cut = found.start()
        if encode is None or _is_seam(text, cut, encode):
            yield Piece(_context(text, start), text[start:cut])
            start, searched = cut, cut + _PIECE_CHARACTERS
        else:
            searched = cut + _CONTEXT_CHARACTERS
    yield Piece(_context(text, start), text[start:])


def _context(text: str, cut: int) -> str:
    return text[max(0, cut - _CONTEXT_CHARACTERS) : cut]


def _is_seam(text: str, cut: int, encode: Callable[[str], list[int]]) -> bool:
    context = _context(text, cut)
    before = encode(context)
    return encode(context + text[cut : cut + _CONTEXT_CHARACTERS])[: len(before)] == before
