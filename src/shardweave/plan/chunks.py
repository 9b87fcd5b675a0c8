"""How many tokens a chunked loss takes at a time.

The choice sets the order of sums, so it follows from sizes alone, and never from a timing.
"""

from typing import NamedTuple

_CHUNKS = 8  # Where the limits allow. Then the logits take an eighth of the memory that they did.
_BUDGET_SHARE = 1 / 8  # For a chunk, and for logits that are kept from forward to backward.
_FEWEST = 8


class ChunkLimits(NamedTuple):
    """A chunk reads the head's weight again, which takes a device some tokens to pay for."""

    worthwhile: int  # With fewer tokens, that reading shows.
    ample: int  # More tokens make nothing faster.


HOST_LIMITS, GPU_LIMITS = ChunkLimits(64, 512), ChunkLimits(1024, 4096)


def tokens_per_chunk(
    tokens: int, bytes_per_token: int, limits: ChunkLimits, budget: int | None
) -> int:
    chosen = min(max(tokens // _CHUNKS, limits.worthwhile), limits.ample)
    if budget is not None:
        chosen = min(chosen, int(budget * _BUDGET_SHARE) // bytes_per_token)
    return max(chosen, _FEWEST)


def can_keep(logits_bytes: int, budget: int | None) -> bool:
    """Whether logits that backward needs are kept, or else are multiplied again."""
    return budget is None or logits_bytes <= budget * _BUDGET_SHARE
