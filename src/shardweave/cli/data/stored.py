"""The files of tokens in a run's folder. All their numbers are little-endian and of 32 bits.

A file of text is its tokens and nothing else. One of conversations has their tokens end to end,
each with `SCORED` set if it counts in the loss, then the length of each, and last their number.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

TOKEN = np.dtype("<u4")
SCORED = np.uint32(2**31)
_SCANNED_AT_ONCE = 2**22


def read_tokens(path: Path) -> NDArray[np.uint32]:
    """They stay on disk until they are used."""
    return np.memmap(path, TOKEN, "r") if path.stat().st_size else np.empty(0, TOKEN)


def highest_token(tokens: NDArray[np.uint32]) -> int:
    starts = range(0, len(tokens), _SCANNED_AT_ONCE)
    return max(
        (int((tokens[at : at + _SCANNED_AT_ONCE] & ~SCORED).max()) for at in starts), default=0
    )


def conversations_ending(lengths: bytes | bytearray) -> bytes:
    return bytes(lengths) + np.array(len(lengths) // TOKEN.itemsize, TOKEN).tobytes()


class Conversations:
    """The conversations of one file, by their index."""

    def __init__(self, path: Path) -> None:
        numbers = read_tokens(path)
        end = -1 - int(numbers[-1])
        self.tokens, self.lengths = numbers[:end], np.array(numbers[end:-1], np.int64)
        self._ends = np.cumsum(self.lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> NDArray[np.uint32]:
        end = self._ends[index]
        return self.tokens[end - self.lengths[index] : end]
