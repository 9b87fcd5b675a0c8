"""Which collectives merge, and how early they start. Shared with the torch.compile backend."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from shardweave.plan.machine import Link

_MIB = 2**20
# On NCCL, a tensor whose shards are at least this large has a collective of its own within its
# bucket's kernel. Smaller ones are copied into one buffer and out again.
UNPACKED_BYTES = _MIB // 2


class Demand(NamedTuple):
    """One collective, before it is merged into a bucket."""

    nbytes: int
    group: Hashable  # Only neighbours of one group merge.


def natural_bucket_bytes(link: Link) -> int:
    """The size from which latency is under a twentieth of a transfer."""
    return int(min(max(20 * link.latency * link.bandwidth, 4 * _MIB), 512 * _MIB))


def merge(demands: Sequence[Demand], bucket_bytes: int) -> Iterator[range]:
    """The buckets, as ranges of consecutive demands.

    No computation overlaps the first collective of a step, so buckets start small and at most double.
    """
    start = filled = sent = 0
    for index, demand in enumerate(demands):
        room = min(bucket_bytes, max(sent, bucket_bytes // 8))
        if index and (demand.group != demands[start].group or filled + demand.nbytes > room):
            yield range(start, index)
            sent += filled
            start, filled = index, 0
        filled += demand.nbytes
    if demands:
        yield range(start, len(demands))


def merge_towards_end(demands: Sequence[Demand], bucket_bytes: int) -> list[range]:
    """As `merge`, for reductions, where it is the last collective that nothing overlaps."""
    count = len(demands)
    runs = merge(demands[::-1], bucket_bytes)
    return [range(count - run.stop, count - run.start) for run in runs][::-1]


def prefetch(needed_at: Sequence[int], sizes: Sequence[int], window_bytes: int) -> list[int]:
    """The position at which each bucket starts, given those at which they are needed.

    Buckets that are started and not yet needed add up to at most `window_bytes`, though a single
    one may be larger. With a window of 0, nothing is prefetched.
    """
    starts: list[int] = []
    oldest = ahead = 0
    for index, nbytes in enumerate(sizes):
        while oldest < index and ahead + nbytes > window_bytes:
            ahead -= sizes[oldest]
            oldest += 1
        ahead += nbytes
        start = needed_at[oldest - 1] if oldest else 0
        starts.append(start if window_bytes else needed_at[index])
    return starts
