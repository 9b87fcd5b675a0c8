"""From a schedule of stages to a program: order the tasks, then weave communication in."""

import functools
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from shardweave.plan import buckets
from shardweave.plan import program as codes
from shardweave.plan.layout import Layout
from shardweave.plan.program import Choices, Message, Op, Program
from shardweave.plan.schedules import Action, Costs, Schedule
from shardweave.plan.workload import Cost, Structure, Task

# A pack that is read again within this many tasks is not worth freeing.
_NEAR = 5


def stage_costs(costs: Mapping[Task, Cost], cuts: Sequence[int], send: float = 0.0) -> list[Costs]:
    stages = []
    for first, end in pairwise(cuts):
        f, b, w = (sum(costs[Task(k, s)].seconds for s in range(first, end)) for k in "FBW")
        stages.append(Costs(f, b, w, send))
    return stages


def lower(
    structure: Structure,
    schedule: Schedule,
    choices: Choices,
    layout: Layout,
    owners: Sequence[tuple[int, ...]] | None = None,
) -> Program:
    """No measurement enters here but through `choices`, so a saved plan gives the same program."""
    # Messages are ordered by these times, so nothing may take none.
    paced = [Costs(f + 1e-6, b + 1e-6, w + 1e-6) for f, b, w in choices.pace]
    timeline = schedule.timeline(paced)
    placement = schedule.placement
    stage_of = [s for s, (a, b) in enumerate(pairwise(choices.cuts)) for _ in range(a, b)]
    rank_of = [placement[stage] for stage in stage_of]
    owners = owners or _owners(structure, rank_of)
    ranks = [_Rank(row, structure, choices, stage_of, layout) for row in schedule.ranks]
    messages = _weave_messages(ranks, structure, stage_of, rank_of, schedule, timeline)
    bucket_ids: dict[tuple[int, ...], int] = defaultdict(lambda: len(bucket_ids))
    for index, rank in enumerate(ranks):
        rank.weave_gathers(bucket_ids)
        rank.weave_reductions(bucket_ids)
        for pack, placed in enumerate(owners):
            if index in placed and len(placed) > 1 and structure.packs[pack].trained_bytes:
                rank.epilogue.append(Op(codes.TIE, pack))
    ops = [list(rank.ops()) for rank in ranks]
    return Program(
        ops, list(bucket_ids), messages, stage_of, rank_of, owners, schedule.microbatches
    )


def users(structure: Structure, rank_of: Sequence[int]) -> list[tuple[int, ...]]:
    """The ranks that touch each pack."""
    ranks = []
    for pack in structure.packs:
        lookups = (task for task, table in structure.lookups if table in pack.parameters)
        tasks = (*pack.readers, *pack.writers, *lookups)
        ranks.append(tuple(sorted({rank_of[task.segment] for task in tasks})))
    return ranks


def _owners(structure: Structure, rank_of: Sequence[int]) -> list[tuple[int, ...]]:
    """Unused parameters stay with the rest of their unit, where they would be needed."""
    pairs = list(zip(structure.packs, users(structure, rank_of)))
    home = {pack.name: ranks[:1] for pack, ranks in pairs if ranks}
    return [ranks or home.get(pack.name, (0,)) for pack, ranks in pairs]


class _Rank:
    """One rank's tasks in order, with the operations that go before and after each."""

    def __init__(
        self,
        actions: Sequence[Action],
        structure: Structure,
        choices: Choices,
        stage_of: Sequence[int],
        layout: Layout,
    ) -> None:
        self.packs, self.choices, self.stage_of = structure.packs, choices, stage_of
        self.two_phase = layout.replicate > 1 and layout.shard > 1
        self.follows_schedule = layout.pipeline > 1 and choices.deferred > 0
        self.tasks: list[Op] = []
        for kind, stage, microbatch in actions:
            segments = range(choices.cuts[stage], choices.cuts[stage + 1])
            if kind == "F":
                self.tasks += [Op(kind, segment, microbatch) for segment in segments]
            elif not structure.training:
                continue
            elif self.follows_schedule:
                self.tasks += [Op(kind, segment, microbatch) for segment in reversed(segments)]
            elif kind == "B":
                self.tasks += _backward_with_weights(segments, microbatch, choices.deferred)
        self.position = {op: index for index, op in enumerate(self.tasks)}
        self.before: dict[int, list[Op]] = defaultdict(list)
        self.after: dict[int, list[Op]] = defaultdict(list)
        self.epilogue: list[Op] = []

    def ops(self) -> Iterator[Op]:
        for index, task in enumerate(self.tasks):
            # Start everything that can start before blocking on anything.
            yield from sorted(self.before.get(index, ()), key=lambda op: "await" in op.code)
            yield task
            yield from self.after.get(index, ())
        yield from self.before.get(len(self.tasks), ())
        yield from self.epilogue

    def _positions(self, role: str) -> dict[int, list[int]]:
        """For each pack, where its readers or its writers run."""
        packs_of = defaultdict(list)
        for index, pack in enumerate(self.packs):
            for task in getattr(pack, role):
                packs_of[task].append(index)
        positions = defaultdict(list)
        for position, op in enumerate(self.tasks):
            for index in packs_of.get(op[:2], ()):
                positions[index].append(position)
        return positions

    def _demand(self, position: int, nbytes: int) -> buckets.Demand:
        op = self.tasks[position]
        return buckets.Demand(nbytes, (op.code == "F", self.stage_of[op.subject], op.microbatch))

    def weave_gathers(self, bucket_ids: dict[tuple[int, ...], int]) -> None:
        stays = []  # First use, pack, and the position from which the pack is absent.
        for pack, uses in self._positions("readers").items():
            first, absent = uses[0], 0
            for use, following in zip(uses, [*uses[1:], None]):
                if following and (pack in self.choices.kept or following - use <= _NEAR):
                    continue
                stays.append((first, pack, absent))
                self.after[use].append(Op(codes.FREE, pack))
                first, absent = following or 0, use + 1
        stays.sort()
        demands = [self._demand(first, self.packs[pack].gathered_bytes) for first, pack, _ in stays]
        runs = list(_split(buckets.merge(demands, self.choices.bucket_bytes), stays))
        needed_at = [stays[run.start][0] for run in runs]
        sizes = [sum(demands[index].nbytes for index in run) for run in runs]
        starts = buckets.prefetch(needed_at, sizes, self.choices.window_bytes)
        earliest = 0
        for run, start, needed in zip(runs, starts, needed_at):
            earliest = max(earliest, start, *(stays[index][2] for index in run))
            bucket = bucket_ids[tuple(stays[index][1] for index in run)]
            microbatch = self.tasks[needed].microbatch
            self.before[earliest].append(Op(codes.GATHER, bucket, microbatch))
            self.before[needed].append(Op(codes.AWAIT_GATHER, bucket, microbatch))

    def weave_reductions(self, bucket_ids: dict[tuple[int, ...], int]) -> None:
        complete = []
        for pack, writes in self._positions("writers").items():
            # A kept pack sums its gradient locally over the step; a freed one cannot hold it.
            once = pack in self.choices.kept or not self.packs[pack].scattered_bytes
            last = {0 if once else self.tasks[at].microbatch: at for at in writes}
            complete += [(at, pack) for at in last.values()]
        complete.sort()
        demands = [self._demand(at, self.packs[pack].gradient_bytes) for at, pack in complete]
        flying: deque[tuple[Op, int]] = deque()
        previous = None
        for run in buckets.merge_towards_end(demands, self.choices.bucket_bytes):
            at = complete[run[-1]][0]
            bucket = bucket_ids[tuple(complete[index][1] for index in run)]
            op = Op(codes.REDUCE, bucket, self.tasks[at].microbatch)
            self.after[at].append(op)
            if previous and self.two_phase:
                self.after[at].append(previous.coded(codes.REPLICATE))
            previous = op
            flying.append((op, sum(demands[index].nbytes for index in run)))
            while len(flying) > 1 and sum(n for _, n in flying) > self.choices.window_bytes:
                self.after[at].append(flying.popleft()[0].coded(codes.AWAIT_REDUCE))
        if previous and self.two_phase:
            self.epilogue.append(previous.coded(codes.REPLICATE))
        self.epilogue += [op.coded(codes.AWAIT_REDUCE) for op, _ in flying]


def _split(runs: Iterator[range], stays: Sequence[tuple[int, int, int]]) -> Iterator[range]:
    """Cut a bucket where it would gather a pack that is still there from an earlier use."""
    for run in runs:
        start = run.start
        for index in run:
            if stays[index][2] > stays[start][0]:
                yield range(start, index)
                start = index
        yield range(start, run.stop)


def _backward_with_weights(segments: range, microbatch: int, deferred: int) -> list[Op]:
    """Each W follows its B, but the last few wait, to hide the first segment's reduction."""
    tasks = []
    for segment in reversed(segments):
        tasks.append(Op("B", segment, microbatch))
        if segment > deferred or segment == 0:
            tasks.append(Op("W", segment, microbatch))
    return tasks + [Op("W", s, microbatch) for s in reversed(segments[1 : deferred + 1])]


def _weave_messages(
    ranks: Sequence[_Rank],
    structure: Structure,
    stage_of: Sequence[int],
    rank_of: Sequence[int],
    schedule: Schedule,
    timeline: Mapping[Action, tuple[float, float]],
) -> list[Message]:
    """Send at once; post each receive as its producer starts; retire sends once consumed.

    Actions take turns by their start in `timeline`, then by rank, and both halves of a transfer
    are posted in its producer's turn. So there is no cycle, even if posting blocks.
    """
    consumers = defaultdict(list)
    for producer, consumer in structure.links:
        source, destination = rank_of[producer.segment], rank_of[consumer.segment]
        if source != destination:
            consumers[Message(producer, source, destination)].append(consumer)

    @functools.cache
    def when(op: Op) -> tuple[float, float]:
        kind = "B" if op.code == "W" and not ranks[0].follows_schedule else op.code
        return timeline[Action(kind, stage_of[op.subject], op.microbatch)]

    messages = sorted(consumers)
    starts = [[when(op)[0] for op in rank.tasks] for rank in ranks] if messages else []
    transfers = []
    for index, (producer, source, _) in enumerate(messages):
        for microbatch in range(schedule.microbatches):
            sent_at = ranks[source].position[Op(*producer, microbatch)]
            transfers.append((starts[source][sent_at], source, sent_at, index, microbatch))
    for produced, source, sent_at, index, microbatch in sorted(transfers):
        message = messages[index]
        sender, receiver = ranks[source], ranks[message.destination]
        used_at = min(receiver.position[Op(*task, microbatch)] for task in consumers[message])
        count_earlier = bisect_left if source < message.destination else bisect_right
        posted_at = count_earlier(starts[message.destination], produced)
        retired_at = bisect_right(starts[source], when(receiver.tasks[used_at])[1])
        sender.after[sent_at].append(Op(codes.SEND, index, microbatch))
        receiver.before[posted_at].append(Op(codes.RECEIVE, index, microbatch))
        receiver.before[used_at].append(Op(codes.AWAIT_RECEIVE, index, microbatch))
        sender.before[retired_at].append(Op(codes.AWAIT_SEND, index, microbatch))
    return messages
