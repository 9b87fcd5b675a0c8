"""What the interpreter runs: for each pipeline rank, a flat list of operations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardweave.plan.workload import Task

# Compute is coded by its kind, "F", "B" or "W", and its subject is a segment.
COMPUTE = ("F", "B", "W")
# The subject of these is a bucket. Each starts a collective and returns, or waits for it.
GATHER, AWAIT_GATHER = "gather", "await gather"
REDUCE, REPLICATE, AWAIT_REDUCE = "reduce", "replicate", "await reduce"
# The subject of these is a message.
SEND, AWAIT_SEND = "send", "await send"
RECEIVE, AWAIT_RECEIVE = "receive", "await receive"
# The subject of these is a pack. A tie sums the gradients of ranks that hold the same weight.
FREE, TIE = "free", "tie"


class Op(NamedTuple):
    code: str
    subject: int
    microbatch: int = 0

    def coded(self, code: str) -> "Op":
        """The other operation on the same subject: its start, say, or its wait."""
        return Op(code, self.subject, self.microbatch)


class Message(NamedTuple):
    """All that one task hands to tasks on one other rank."""

    producer: Task
    source: int
    destination: int


@dataclass(frozen=True)
class Program:
    ranks: Sequence[Sequence[Op]]
    buckets: Sequence[tuple[int, ...]]  # Indices of packs.
    messages: Sequence[Message]
    stage_of: Sequence[int]  # By segment.
    rank_of: Sequence[int]  # By segment.
    owners: Sequence[tuple[int, ...]]  # The ranks that store each pack.
    microbatches: int


@dataclass(frozen=True)
class Choices:
    """Everything the search decides. With a structure and a schedule, it fixes the program."""

    cuts: tuple[int, ...]  # Stage s runs segments cuts[s] up to cuts[s + 1].
    levels: tuple[str, ...]  # Recomputation, by segment.
    kept: frozenset[int]  # Packs that stay gathered between their uses.
    bucket_bytes: int
    window_bytes: int  # How far gathers run ahead, and reductions behind.
    # With 0, each segment's W follows its B at once, which holds the least memory. Otherwise a
    # pipeline runs W where its schedule says, and a single stage saves this many for last.
    deferred: int
    # The seconds of F, B and W in each stage, by which receives are posted and sends retired.
    pace: tuple[tuple[float, ...], ...]
