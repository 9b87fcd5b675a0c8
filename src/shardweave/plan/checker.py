"""Proves that a program finishes, and computes from the right data, under NCCL's rules.

Those are stricter than gloo's: a communicator matches sends to receives strictly in order, there
are no tags, and a rank may stop at any send or receive until its peer posts the other half. That is
because a posted transfer spins on the GPU, and loading a kernel or freeing memory waits for the whole
GPU. Collectives across data ranks cannot cross, since all data ranks of a stage run the same list.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence

from shardweave.errors import PlanError
from shardweave.plan import program as codes
from shardweave.plan.program import Op, Program
from shardweave.plan.workload import Structure, Task

_STARTED_BY = {
    codes.AWAIT_GATHER: codes.GATHER,
    codes.AWAIT_REDUCE: codes.REDUCE,
    codes.AWAIT_SEND: codes.SEND,
    codes.AWAIT_RECEIVE: codes.RECEIVE,
}
_POSTS = {codes.SEND, codes.RECEIVE, codes.TIE}  # What other ranks may wait for.
_WAITS = {codes.AWAIT_SEND, codes.AWAIT_RECEIVE, codes.TIE}


def check(program: Program, structure: Structure) -> None:
    for rank in range(len(program.ranks)):
        for fault in _data_faults(program, structure, rank):
            raise PlanError(f"Faulty plan: rank {rank} {fault}.")
    _check_order(program)
    deque(execution_order(program, posts_block=True), maxlen=0)


def describe(op: Op, program: Program) -> str:
    if op.code in codes.COMPUTE:
        return f"{op.code} of segment {op.subject}, micro-batch {op.microbatch}"
    if op.code.endswith((codes.SEND, codes.RECEIVE)):
        (kind, segment), source, destination = program.messages[op.subject]
        return (
            f"{op.code} of {kind} of segment {segment}, micro-batch {op.microbatch}, "
            f"from rank {source} to rank {destination}"
        )
    return f"{op.code} {op.subject}"


def _data_faults(program: Program, structure: Structure, rank: int) -> Iterator[str]:
    reads, writes, producers = defaultdict(set), defaultdict(set), defaultdict(list)
    for index, pack in enumerate(structure.packs):
        for task in pack.readers:
            reads[task].add(index)
        for task in pack.writers:
            writes[task].add(index)
    for producer, consumer in structure.links:
        producers[consumer].append(producer)
    pending: Counter[Op] = Counter()
    present: set[int] = set()
    unreduced: set[int] = set()
    available: set[tuple[Task, int]] = set()
    tied = {
        index
        for index, (pack, owners) in enumerate(zip(structure.packs, program.owners))
        if rank in owners and len(owners) > 1 and pack.trained_bytes
    }
    untied = set(tied)
    for op in program.ranks[rank]:
        code, subject, microbatch = op
        if code in _STARTED_BY:
            start = op.coded(_STARTED_BY[code])
            if not pending[start]:
                yield f"reaches {describe(op, program)}, which it never started"
            pending[start] -= 1
        elif code in _STARTED_BY.values():
            pending[op] += 1
        if code in codes.COMPUTE:
            task = Task(code, subject)
            for absent in reads[task] - present:
                yield f"runs {describe(op, program)} without {structure.packs[absent].name}"
            for producer in producers[task]:
                if (producer, microbatch) not in available:
                    needed = describe(Op(*producer, microbatch), program)
                    yield f"runs {describe(op, program)} before it has the result of {needed}"
            if (task, microbatch) in available:
                yield f"runs {describe(op, program)} twice"
            available.add((task, microbatch))
            unreduced |= writes[task]
            for early in (writes[task] & tied) - untied:
                yield f"sums {structure.packs[early].name} across stages before {describe(op, program)}"
        elif code == codes.AWAIT_GATHER:
            present.update(program.buckets[subject])
        elif code == codes.FREE:
            if subject not in present:
                yield f"frees {structure.packs[subject].name}, which it does not hold"
            present.discard(subject)
        elif code == codes.REDUCE:
            unreduced.difference_update(program.buckets[subject])
        elif code == codes.TIE:
            flying = (program.buckets[o.subject] for o in +pending if o.code == codes.REDUCE)
            if subject not in untied:
                yield f"sums {structure.packs[subject].name} across stages once too often"
            if subject in unreduced or any(subject in bucket for bucket in flying):
                yield f"sums {structure.packs[subject].name} across stages before reducing it"
            untied.discard(subject)
        elif code == codes.AWAIT_RECEIVE:
            available.add((program.messages[subject].producer, microbatch))
        elif (
            code == codes.SEND and (program.messages[subject].producer, microbatch) not in available
        ):
            yield f"reaches {describe(op, program)} before computing it"
    for segment in (s for s, owner in enumerate(program.rank_of) if owner == rank):
        for kind in codes.COMPUTE if structure.training else "F":
            for microbatch in range(program.microbatches):
                if (Task(kind, segment), microbatch) not in available:
                    yield f"never runs {describe(Op(kind, segment, microbatch), program)}"
    for op in +pending:
        yield f"never awaits {describe(op, program)}"
    for index in unreduced:
        yield f"never reduces the gradient of {structure.packs[index].name}"
    for index in untied:
        yield f"never sums the gradient of {structure.packs[index].name} across the stages that share it"


def _check_order(program: Program) -> None:
    queues: dict[tuple[int, int], dict[str, list[Op]]] = defaultdict(lambda: defaultdict(list))
    for ops in program.ranks:
        for op in ops:
            if op.code in (codes.SEND, codes.RECEIVE):
                queues[program.messages[op.subject][1:]][op.code].append(op)
    for queue in queues.values():
        sends, receives = queue[codes.SEND], queue[codes.RECEIVE]
        for send, receive in zip(sends, receives):
            if send[1:] != receive[1:]:
                pair = f"{describe(send, program)} meets {describe(receive, program)}"
                raise PlanError(f"Faulty plan: {pair}.")
        for op in sends[len(receives) :] + receives[len(sends) :]:
            raise PlanError(f"Faulty plan: nothing matches {describe(op, program)}.")


def _blockers(op: Op, program: Program) -> Sequence[tuple[int, Op]]:
    """What other ranks must have reached before a blocking `op` returns."""
    if op.code in (codes.SEND, codes.AWAIT_SEND):
        return [(program.messages[op.subject].destination, op.coded(codes.RECEIVE))]
    if op.code in (codes.RECEIVE, codes.AWAIT_RECEIVE):
        return [(program.messages[op.subject].source, op.coded(codes.SEND))]
    return [(rank, op) for rank in program.owners[op.subject]]


def execution_order(program: Program, *, posts_block: bool = False) -> Iterator[tuple[int, Op]]:
    """Every operation, in an order in which they can really finish. Raises on a deadlock."""
    blocking = _WAITS | _POSTS if posts_block else _WAITS
    reached: set[Hashable] = set()
    position = [0] * len(program.ranks)
    waiting: dict[tuple[int, Op], list[int]] = defaultdict(list)
    runnable = list(range(len(program.ranks)))
    while runnable:
        rank = runnable.pop()
        ops = program.ranks[rank]
        while position[rank] < len(ops):
            op = ops[position[rank]]
            if op.code in _POSTS:
                reached.add((rank, op))
                runnable += waiting.pop((rank, op), ())
            if op.code in blocking and (
                missing := [event for event in _blockers(op, program) if event not in reached]
            ):
                waiting[missing[0]].append(rank)
                break
            yield rank, op
            position[rank] += 1
    if stuck := [
        f"rank {rank} waits at {describe(ops[at], program)}"
        for rank, (ops, at) in enumerate(zip(program.ranks, position))
        if at < len(ops)
    ]:
        raise PlanError(f"The plan deadlocks: {'; '.join(stuck)}.")
