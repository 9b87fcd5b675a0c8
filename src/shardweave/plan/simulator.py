"""Predicts when every operation of a program runs, and how much memory is held."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardweave.plan import program as codes
from shardweave.plan.checker import execution_order
from shardweave.plan.machine import Link, Machine
from shardweave.plan.program import Op, Program
from shardweave.plan.workload import Cost, Pack, Structure, Task

_OPTIMIZER_STATES = 2  # As Adam has.
_OPTIMIZER_PASSES = 3.5  # It reads four tensors and writes three.


class Span(NamedTuple):
    op: Op
    start: float
    end: float


@dataclass(frozen=True)
class Prediction:
    seconds: float  # Forward and backward.
    optimizer_seconds: float
    compute_seconds: float  # On the busiest rank, as are the next two.
    bubble_seconds: float
    exposed_seconds: float
    peak_bytes: int  # On the fullest rank.
    peak_parts: Mapping[str, int]
    spans: Sequence[Sequence[Span]]  # By rank, if traced.
    memory: Sequence[Sequence[tuple[float, int]]]

    @property
    def step_seconds(self) -> float:
        return self.seconds + self.optimizer_seconds


class _Flow:
    """The tensors that pass between tasks, grouped by who makes and who reads them."""

    def __init__(self, costs: Mapping[Task, Cost], program: Program) -> None:
        readers = defaultdict(list)
        for task, cost in costs.items():
            for value in cost.inputs:
                readers[value, program.rank_of[task.segment]].append(task)
        bundles: Counter[tuple[Task, int, tuple[Task, ...]]] = Counter()
        for (value, rank), tasks in readers.items():
            bundles[value.producer, rank, tuple(tasks)] += value.nbytes
        self.handed: Counter[tuple[Task, int]] = Counter()
        self.read: dict[Task, list[tuple[int, int, int]]] = defaultdict(list)
        for index, ((producer, rank, group), nbytes) in enumerate(bundles.items()):
            self.handed[producer, rank] += nbytes
            for task in group:
                self.read[task].append((index, len(group), nbytes))


class _Rank:
    def __init__(self, stored: int, trained: int, resident: int) -> None:
        self.clock = self.compute = self.bubble = 0.0
        self.trained = trained
        self.held = {
            "parameters": stored,
            "optimizer state": _OPTIMIZER_STATES * trained,
            "buffers and batch": resident,
            "gradients": 0,
            "gathered weights": 0,
            "unreduced gradients": 0,
            "activations": 0,
            "communication buffers": 0,
        }
        self.total = self.peak = sum(self.held.values())
        self.peak_parts = dict(self.held)
        self.unreduced: dict[int, int] = {}  # Bytes, by pack.
        self.reduced: set[int] = set()
        self.reads_done: dict[tuple[int, int], int] = {}
        self.finishes: dict[Op, float] = {}
        self.spans: list[Span] = []
        self.memory: list[tuple[float, int]] = []

    def write(self, pack: int, nbytes: int) -> None:
        """See that this much of a pack's gradient exists."""
        if (more := nbytes - self.unreduced.get(pack, 0)) > 0:
            self.unreduced[pack] = nbytes
            self.hold("unreduced gradients", more)

    def hold(self, part: str, nbytes: int) -> None:
        self.held[part] += nbytes
        self.total += nbytes
        if self.total > self.peak:
            self.peak, self.peak_parts = self.total, dict(self.held)


class _Simulation:
    def __init__(
        self,
        program: Program,
        structure: Structure,
        costs: Mapping[Task, Cost],
        machine: Machine,
        resident_bytes: int,
        trace: bool,
    ) -> None:
        self.program, self.packs, self.costs = program, structure.packs, costs
        self.machine, self.trace = machine, trace
        self.flow = _Flow(costs, program)
        self.writes = defaultdict(list)
        for index, pack in enumerate(self.packs):
            for task in pack.writers:
                self.writes[task].append(index)
        self.tables = {
            task: index
            for task, table in structure.lookups
            for index, pack in enumerate(self.packs)
            if task.kind == "W" and table in pack.parameters
        }
        self.link_free: dict[tuple[int, object], float] = defaultdict(float)
        self.reached: dict[tuple[int, Op], float] = {}
        self.ranks = []
        for rank in range(len(program.ranks)):
            own = [p for p, owners in zip(self.packs, program.owners) if rank in owners]
            stored, trained = sum(p.stored_bytes for p in own), sum(p.trained_bytes for p in own)
            self.ranks.append(_Rank(stored, trained, resident_bytes))

    def run(self) -> None:
        handlers = {
            **dict.fromkeys(codes.COMPUTE, self.compute),
            codes.GATHER: self.gather,
            codes.AWAIT_GATHER: self.await_gather,
            codes.FREE: self.free,
            codes.REDUCE: self.reduce,
            codes.REPLICATE: self.replicate,
            codes.AWAIT_REDUCE: self.await_reduce,
            codes.SEND: self.post,
            codes.RECEIVE: self.post,
            codes.AWAIT_SEND: self.await_message,
            codes.AWAIT_RECEIVE: self.await_message,
            codes.TIE: self.tie,
        }
        for index, op in execution_order(self.program):
            rank = self.ranks[index]
            handlers[op.code](index, rank, op)
            if self.trace:
                rank.memory.append((rank.clock, rank.total))

    def transfer(self, index: int, name: str, op: Op, nbytes: float, ready: float) -> float:
        """Queue bytes on one of a rank's links, and return when they are through."""
        rank = self.ranks[index]
        link: Link = self.machine.links[name]
        seconds = link.seconds(nbytes)
        start = max(ready, self.link_free[index, name])
        end = self.link_free[index, name] = start + seconds
        rank.clock += seconds * link.processor_share
        if self.trace and nbytes:
            rank.spans.append(Span(op, start, end))
        return end

    def remote(self, nbytes: int, name: str = "shard") -> float:
        """The part of a collective's bytes that each rank sends."""
        ranks: int = getattr(self.machine.layout, name)
        return nbytes * (ranks - 1) / ranks

    def staging(self, bucket: int, packed_bytes: Callable[[Pack], int]) -> int:
        """What is copied to or from a wire buffer. Gloo sends all but tiny tensors in place."""
        packs = [self.packs[pack] for pack in self.program.buckets[bucket]]
        alone = len(packs) == 1 and len(packs[0].parameters) == 1
        return 0 if alone or self.machine.staged else sum(map(packed_bytes, packs))

    def compute(self, index: int, rank: _Rank, op: Op) -> None:
        task = Task(op.code, op.subject)
        cost = self.costs[task]
        start = rank.clock
        for pack in self.writes.get(task, ()):
            sizes = self.packs[pack]
            rank.write(pack, sizes.early_gradient_bytes if op.code == "B" else sizes.gradient_bytes)
        if task in self.tables and self.tables[task] not in rank.reduced:
            rank.reduced.add(self.tables[task])
            rank.hold("gradients", self.packs[self.tables[task]].trained_bytes)
        results = self.flow.handed[task, index]
        rank.hold("activations", max(cost.peak_bytes, results))
        if self.trace:
            rank.memory.append((start, rank.total))
        freed = max(cost.peak_bytes, results) - results
        for bundle, readers, nbytes in self.flow.read.get(task, ()):
            key = bundle, op.microbatch
            done = rank.reads_done[key] = rank.reads_done.get(key, 0) + 1
            freed += nbytes if done == readers else 0
        rank.hold("activations", -freed)
        rank.compute += cost.seconds
        rank.clock += cost.seconds
        if cost.wire_bytes:
            rank.clock += self.machine.links["shard"].seconds(self.remote(cost.wire_bytes))
        if self.trace and cost.seconds:
            rank.spans.append(Span(op, start, rank.clock))

    def gathered(self, bucket: int) -> int:
        return sum(self.packs[pack].gathered_bytes for pack in self.program.buckets[bucket])

    def gather(self, index: int, rank: _Rank, op: Op) -> None:
        nbytes = self.gathered(op.subject)
        rank.hold("gathered weights", nbytes)
        rank.clock += self.machine.device.copy_seconds(nbytes / self.machine.layout.shard)
        rank.finishes[op] = self.transfer(index, "shard", op, self.remote(nbytes), rank.clock)

    def await_gather(self, index: int, rank: _Rank, op: Op) -> None:
        staging = self.staging(op.subject, lambda pack: pack.packed_weight_bytes)
        cast = sum(self.packs[pack].cast_bytes for pack in self.program.buckets[op.subject])
        rank.hold("gathered weights", cast)
        rank.clock = max(rank.clock, rank.finishes[op.coded(codes.GATHER)])
        rank.clock += self.machine.device.copy_seconds(staging + 1.5 * cast)
        rank.hold("communication buffers", staging)
        rank.hold("communication buffers", -staging)

    def free(self, index: int, rank: _Rank, op: Op) -> None:
        pack = self.packs[op.subject]
        rank.hold("gathered weights", -pack.gathered_bytes - pack.cast_bytes)

    def reduced(self, bucket: int) -> tuple[int, int, int]:
        """A bucket's sharded and whole gradients, and the buffers its reduction holds."""
        packs = [self.packs[pack] for pack in self.program.buckets[bucket]]
        scattered = sum(pack.scattered_bytes for pack in packs)
        whole = sum(pack.replicated_bytes for pack in packs)
        shards = self.machine.layout.shard
        received = scattered // shards * (max(1, shards - 1) if self.machine.staged else 1)
        return scattered, whole, scattered + received + whole

    def reduce(self, index: int, rank: _Rank, op: Op) -> None:
        scattered, whole, buffers = self.reduced(op.subject)
        packed = self.staging(op.subject, lambda pack: pack.packed_gradient_bytes)
        if self.machine.layout.data_ranks > 1:
            packed += whole
        written = sum(rank.unreduced.pop(pack, 0) for pack in self.program.buckets[op.subject])
        rank.hold("unreduced gradients", packed - written)
        rank.hold("communication buffers", buffers)
        rank.hold("unreduced gradients", -packed)
        rank.clock += self.machine.device.copy_seconds(packed)
        end = self.transfer(index, "shard", op, self.remote(scattered + 2 * whole), rank.clock)
        across = 2 * self.remote(whole, "replicate")
        rank.finishes[op] = max(end, self.transfer(index, "replicate", op, across, rank.clock))

    def replicate(self, index: int, rank: _Rank, op: Op) -> None:
        start = op.coded(codes.REDUCE)
        rank.clock = max(rank.clock, rank.finishes[start])
        share = self.reduced(op.subject)[0] // self.machine.layout.shard
        nbytes = 2 * self.remote(share, "replicate")
        rank.finishes[start] = self.transfer(index, "replicate", op, nbytes, rank.clock)

    def await_reduce(self, index: int, rank: _Rank, op: Op) -> None:
        scattered, _, buffers = self.reduced(op.subject)
        rank.clock = max(rank.clock, rank.finishes[op.coded(codes.REDUCE)])
        if self.machine.staged:
            rank.clock += self.machine.device.copy_seconds(scattered * 0.75)
        rank.hold("communication buffers", -buffers)
        for pack in set(self.program.buckets[op.subject]) - rank.reduced:
            rank.reduced.add(pack)
            rank.hold("gradients", self.packs[pack].trained_bytes)

    def message_bytes(self, op: Op) -> int:
        message = self.program.messages[op.subject]
        return self.flow.handed[message.producer, message.destination]

    def post(self, index: int, rank: _Rank, op: Op) -> None:
        nbytes = self.message_bytes(op)
        rank.hold("communication buffers" if op.code == codes.SEND else "activations", nbytes)
        self.reached[index, op] = rank.clock
        _, source, destination = self.program.messages[op.subject]
        send, receive = op.coded(codes.SEND), op.coded(codes.RECEIVE)
        if (source, send) in self.reached and (destination, receive) in self.reached:
            ready = max(self.reached[source, send], self.reached[destination, receive])
            start = max(ready, self.link_free[source, destination])
            seconds = self.machine.links["pipeline"].seconds(nbytes)
            self.link_free[source, destination] = self.ranks[source].finishes[send] = (
                start + seconds
            )
            if self.trace:
                self.ranks[source].spans.append(Span(send, start, start + seconds))
        link = self.machine.links["pipeline"]
        rank.clock += link.seconds(nbytes) * link.processor_share / 2

    def await_message(self, index: int, rank: _Rank, op: Op) -> None:
        sender = self.ranks[self.program.messages[op.subject].source]
        waited = max(0.0, sender.finishes[op.coded(codes.SEND)] - rank.clock)
        rank.clock += waited
        rank.bubble += waited
        if op.code == codes.AWAIT_SEND:
            rank.hold("communication buffers", -self.message_bytes(op))

    def tie(self, index: int, rank: _Rank, op: Op) -> None:
        owners = self.program.owners[op.subject]
        if (owners[0], op) not in self.reached:  # The first to pass finds all the others waiting.
            self.reached[owners[0], op] = max(self.ranks[owner].clock for owner in owners)
        start = self.reached[owners[0], op]
        nbytes = 2 * self.packs[op.subject].trained_bytes * (len(owners) - 1) / len(owners)
        rank.bubble += max(0.0, start - rank.clock)
        rank.clock = start + self.machine.links["pipeline"].seconds(nbytes)
        if self.trace:
            rank.spans.append(Span(op, start, rank.clock))


def simulate(
    program: Program,
    structure: Structure,
    costs: Mapping[Task, Cost],
    machine: Machine,
    resident_bytes: int = 0,
    *,
    trace: bool = False,
) -> Prediction:
    simulation = _Simulation(program, structure, costs, machine, resident_bytes, trace)
    simulation.run()
    ranks = simulation.ranks
    end = max(rank.clock for rank in ranks)
    busiest = max(ranks, key=lambda rank: rank.compute)
    fullest = max(ranks, key=lambda rank: rank.peak)
    bubble = busiest.bubble + end - busiest.clock
    one_pass = machine.device.copy_seconds(max(rank.trained for rank in ranks))
    return Prediction(
        seconds=end + one_pass,  # Gradients are scaled once the step's weight is known.
        optimizer_seconds=_OPTIMIZER_PASSES * one_pass,
        compute_seconds=busiest.compute,
        bubble_seconds=bubble,
        exposed_seconds=end - busiest.compute - bubble,
        peak_bytes=fullest.peak,
        peak_parts=fullest.peak_parts,
        spans=[rank.spans for rank in ranks],
        memory=[rank.memory for rank in ranks],
    )
