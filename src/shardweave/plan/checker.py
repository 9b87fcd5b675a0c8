"""Proves that a program computes from the right data, and that it finishes under NCCL's rules.

It knows no kind of operation, only what each declares. A dropped reduction is a buffer left over,
an early one reads a result that is not there yet, and a use after free is just that.

NCCL's rules are stricter than gloo's: a communicator matches transfers strictly in order, there are
no tags, and a rank may stop at any transfer until its peers post theirs. That is because a posted
transfer spins on the GPU, and loading a kernel or freeing memory waits for the whole GPU. Only
pipeline ranks can cross each other, since the ranks along any other axis run the same list.
"""

from collections import defaultdict
from typing import NamedTuple, NoReturn

from shardweave.errors import PlanError
from shardweave.plan.program import Buffer, Group, Instruction, Program


def check(program: Program) -> None:
    """Raises a `PlanError` that names the first fault."""
    for rank in range(len(program.ranks)):
        _DataFlow(program, rank).check()
    posts = [_posts(program, rank) for rank in range(len(program.ranks))]
    _check_matching(program, posts)
    _check_progress(program, posts)


class _Instance(NamedTuple):
    """A buffer, or one micro-batch's copy of it."""

    buffer: Buffer
    microbatch: int | None

    @classmethod
    def of(cls, buffer: Buffer, microbatch: int) -> "_Instance":
        return cls(buffer, microbatch if buffer.per_microbatch else None)

    def __str__(self) -> str:
        name = self.buffer.name
        return name if self.microbatch is None else f"{name} (micro-batch {self.microbatch})"


class _DataFlow:
    """Follows which buffers exist on one rank, from its first instruction to its last."""

    def __init__(self, program: Program, rank: int) -> None:
        self._program, self._rank = program, rank
        self._reads: dict[_Instance, int] = {}  # Of each buffer that exists, so far.
        self._freed: set[_Instance] = set()

    def check(self) -> None:
        for instruction in self._program.ranks[self._rank]:
            operation, microbatch = instruction
            for buffer in operation.frees:
                self._free(instruction, _Instance.of(buffer, microbatch))
            for buffer in operation.reads:
                self._read(instruction, _Instance.of(buffer, microbatch))
            for write in operation.writes:
                self._write(instruction, _Instance.of(write.buffer, microbatch))
        self._check_results()

    def _free(self, instruction: Instruction, instance: _Instance) -> None:
        if instance not in self._reads:
            when = "twice" if instance in self._freed else "before it is written"
            self._refuse(f"frees {instance} {when}", instruction)
        del self._reads[instance]
        self._freed.add(instance)

    def _read(self, instruction: Instruction, instance: _Instance) -> None:
        if instance not in self._reads:
            when = "after it is freed" if instance in self._freed else "before it is written"
            self._refuse(f"reads {instance} {when}", instruction)
        self._reads[instance] += 1
        if self._reads[instance] == instance.buffer.readers:
            self._free(instruction, instance)

    def _write(self, instruction: Instruction, instance: _Instance) -> None:
        if instance in self._reads and not instance.buffer.accumulates:
            self._refuse(f"overwrites {instance}", instruction)
        self._reads.setdefault(instance, 0)

    def _check_results(self) -> None:
        expected = dict.fromkeys(
            _Instance.of(buffer, microbatch)
            for buffer in self._program.results[self._rank]
            for microbatch in range(self._program.microbatches)
        )
        if left := [instance for instance in self._reads if instance not in expected]:
            self._refuse(f"ends with {left[0]} left over")
        if missing := [instance for instance in expected if instance not in self._reads]:
            self._refuse(f"ends without {missing[0]}")

    def _refuse(self, fault: str, at: Instruction | None = None) -> NoReturn:
        place = f", at {self._program.describe(at)}" if at else ""
        raise PlanError(f"Faulty plan: rank {self._rank} {fault}{place}.")


class _Post(NamedTuple):
    """One rank's half of a transfer between pipeline ranks."""

    group: Group
    instruction: Instruction

    @property
    def content(self) -> object:
        return self.instruction.operation.subject, self.instruction.microbatch


def _posts(program: Program, rank: int) -> list[_Post]:
    return [
        _Post(transfer.group, instruction)
        for instruction in program.ranks[rank]
        for transfer in instruction.operation.transfers
        if transfer.group.ranks
    ]


def _check_matching(program: Program, posts: list[list[_Post]]) -> None:
    """The members of a communicator must post the same things in the same order."""
    queues: dict[Group, dict[int, list[_Post]]] = defaultdict(lambda: defaultdict(list))
    for rank, own in enumerate(posts):
        for post in own:
            queues[post.group][rank].append(post)
    for group, by_rank in queues.items():
        longest = max(by_rank.values(), key=len)
        for rank in group.ranks:
            for expected, post in zip(longest, by_rank[rank]):
                if post.content != expected.content:
                    ours, theirs = (program.describe(p.instruction) for p in (expected, post))
                    raise PlanError(f"Faulty plan: {ours} meets {theirs} on rank {rank}.")
            if unmatched := longest[len(by_rank[rank]) :]:
                lonely = program.describe(unmatched[0].instruction)
                raise PlanError(f"Faulty plan: nothing on rank {rank} matches {lonely}.")


def _check_progress(program: Program, posts: list[list[_Post]]) -> None:
    """Let each rank stop at every post until all members of its communicator are there too."""
    done = [0] * len(posts)

    def waits_on(rank: int) -> Group | None:
        return posts[rank][done[rank]].group if done[rank] < len(posts[rank]) else None

    moved = list(range(len(posts)))
    while moved:
        group = waits_on(moved.pop())
        if group and all(waits_on(member) == group for member in group.ranks):
            for member in group.ranks:
                done[member] += 1
            moved += group.ranks
    if stuck := [
        f"rank {rank} waits at {program.describe(own[done[rank]].instruction)}"
        for rank, own in enumerate(posts)
        if waits_on(rank)
    ]:
        raise PlanError(f"The plan deadlocks: {'; '.join(stuck)}.")
