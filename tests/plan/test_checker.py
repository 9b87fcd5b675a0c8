"""The checker passes every valid program, and refuses each way of breaking one."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from plan.workloads import best, chain, plans
from shardweave.errors import PlanError
from shardweave.plan.checker import check
from shardweave.plan.program import Bucket, Message
from shardweave.plan.workload import Part

EVEN = [(0.01, 0.01, 0.01)] * 2


def with_rank(program, rank, instructions):
    ranks = [instructions if index == rank else own for index, own in enumerate(program.ranks)]
    return replace(program, ranks=ranks)


def moved(instructions, source, target):
    changed = list(instructions)
    changed.insert(target, changed.pop(source))
    return changed


def draw_place(data, program, codes=None):
    """A rank, its instructions, and the index of one that has one of `codes`."""
    places = [
        (rank, at)
        for rank, own in enumerate(program.ranks)
        for at, instruction in enumerate(own)
        if codes is None or instruction.code in codes
    ]
    assume(places)
    rank, at = data.draw(st.sampled_from(places))
    return rank, list(program.ranks[rank]), at


def last_before(instructions, at, parts):
    return max(i for i in range(at) if instructions[i].operation.subject in parts)


@settings(max_examples=200)
@given(plans())
def test_every_plan_passes(plan):
    plan.schedule.check()
    check(plan.program)
    assert plan.prediction.seconds >= plan.prediction.compute_seconds


@settings(max_examples=150)
@given(plans(), st.data(), st.sampled_from([0, 2]))
def test_no_instruction_can_be_dropped_or_repeated(plan, data, copies):
    rank, own, at = draw_place(data, plan.program)
    own[at : at + 1] = [own[at]] * copies
    with pytest.raises(PlanError):
        check(with_rank(plan.program, rank, own))


@settings(max_examples=40)
@given(plans(), st.data())
def test_a_dropped_reduction(plan, data):
    """Its start and its wait both go, so nothing is left in flight to give it away."""
    rank, own, at = draw_place(data, plan.program, ["reduce"])
    group = own[at].operation.subject.groups[0]
    last = [i for i in own if i.code == "reduce" and group in i.operation.subject.groups][-1]
    rest = [
        each
        for each in own
        if each.code not in ("reduce", "replicate", "await reduce")
        or (each.operation.subject, each.microbatch) != (last.operation.subject, last.microbatch)
    ]
    with pytest.raises(PlanError, match=r"ends with the unreduced gradient|frees the reduced"):
        check(with_rank(plan.program, rank, rest))


@settings(max_examples=40)
@given(plans(), st.data())
def test_an_early_reduction(plan, data):
    rank, own, at = draw_place(data, plan.program, ["reduce"])
    groups = [plan.workload.structure.groups[index] for index in own[at].operation.subject.groups]
    writer = last_before(own, at, {part for group in groups for part in group.writers})
    with pytest.raises(PlanError, match=r"(before it is written|twice), at reduce"):
        check(with_rank(plan.program, rank, moved(own, at, writer)))


@settings(max_examples=40)
@given(plans(), st.data())
def test_a_use_after_free(plan, data):
    rank, own, at = draw_place(data, plan.program, ["free"])
    group = plan.workload.structure.groups[own[at].operation.subject.groups[0]]
    reader = last_before(own, at, group.readers)
    with pytest.raises(
        PlanError, match=f"reads the gathered copy of {group.name} after it is freed"
    ):
        check(with_rank(plan.program, rank, moved(own, at, reader)))


@settings(max_examples=40)
@given(plans(), st.data())
def test_a_double_free(plan, data):
    rank, own, at = draw_place(data, plan.program, ["free"])
    with pytest.raises(PlanError, match=r"frees the gathered copy of \S+ twice"):
        check(with_rank(plan.program, rank, own[: at + 1] + own[at:]))


class Replay:
    """Runs one rank by its codes, as the interpreter does, and reads nothing that they declare.

    A gradient is the tally of the parts that have added to it. What is missing raises a KeyError.
    """

    def __init__(self, program, rank):
        self.structure = program.structure
        self.results, self.weights, self.flying, self.unreduced = {}, {}, {}, {}
        self.reduced, self.tied = Counter(), Counter()
        for instruction in program.ranks[rank]:
            self.run(instruction.code, instruction.operation.subject, instruction.microbatch)

    def outcome(self):
        return self.results, self.weights, self.flying, self.unreduced, self.reduced, self.tied

    def run(self, code, subject, microbatch):
        start = code.removeprefix("await ")
        key = start, subject, microbatch
        if code in "FBW":
            self.read(subject, microbatch)
            self.finish(subject, microbatch)
        elif code == "free":
            del self.weights[subject.groups[0]]
        elif code == "replicate":
            self.flying["reduce", subject, microbatch]
        elif code == start:
            self.flying[key] = self.start(code, subject, microbatch)
        else:
            self.arrive(start, subject, microbatch, self.flying.pop(key))

    def read(self, part, microbatch):
        for producer, consumer in self.structure.dependencies:
            if consumer == part:
                self.results[producer, microbatch]
        for index, group in enumerate(self.structure.groups):
            if part in group.readers:
                self.weights[index]

    def finish(self, part, microbatch):
        self.results[part, microbatch] = True
        for index, group in enumerate(self.structure.groups):
            if part in group.writers:
                self.unreduced.setdefault(index, []).append((index, part, microbatch))

    def start(self, code, subject, microbatch):
        if code == "collective":
            self.read(subject, microbatch)
        elif code == "send":
            self.results[subject.producer, microbatch]
        elif code == "reduce":
            return [term for index in subject.groups for term in self.unreduced.pop(index, [])]
        elif code == "tie":
            return [term for term in self.reduced.elements() if term[0] in subject.groups]
        return None

    def arrive(self, code, subject, microbatch, terms):
        if isinstance(subject, Part):
            self.finish(subject, microbatch)
        elif isinstance(subject, Message) and code == "receive":
            self.results[subject.producer, microbatch] = True
        elif isinstance(subject, Bucket) and code == "gather":
            self.weights.update(dict.fromkeys(subject.groups))
        elif code in ("reduce", "tie"):
            (self.reduced if code == "reduce" else self.tied).update(terms)


def test_whatever_reordering_passes_computes_the_same():
    verdicts = Counter()

    @settings(max_examples=80)
    @given(plans(most_ranks=3), st.randoms(use_true_random=False))
    def reorder(plan, random):
        rank = random.choice([rank for rank, own in enumerate(plan.program.ranks) if own])
        program, expected = plan.program, Replay(plan.program, rank).outcome()
        for _ in range(8):
            own = program.ranks[rank]
            source = random.randrange(len(own))
            target = max(0, source + random.choice([-9, -3, -2, -1, 1, 2, 3, 9]))
            changed = with_rank(program, rank, moved(own, source, target))
            try:
                check(changed)
            except PlanError:
                verdicts["refused"] += 1
            else:
                verdicts["passed"] += 1
                assert Replay(changed, rank).outcome() == expected
                program = changed

    reorder()
    assert min(verdicts["refused"], verdicts["passed"]) > 50


@pytest.mark.parametrize(
    ("mutate", "fault"),
    [
        (lambda own, at: own[:at], "ends with the reduced gradient of tie left over"),
        (lambda own, at: own + own[at:], "frees the reduced gradient of tie twice"),
        (lambda own, at: own[at:] + own[:at], "frees the reduced gradient of tie before"),
    ],
)
def test_a_faulty_tie_that_all_ranks_share(mutate, fault):
    program = best(chain(EVEN, tied=True), 2, "1f1b", pipeline=2).program
    ranks = [mutate(list(own), [each.code for each in own].index("tie")) for own in program.ranks]
    with pytest.raises(PlanError, match=fault):
        check(replace(program, ranks=ranks))


def test_a_collective_that_is_awaited_after_its_reader():
    program = best(chain(EVEN, communicating=[("F", 0)]), shard=2).program
    at = [each.code for each in program.ranks[0]].index("await collective")
    with pytest.raises(PlanError, match=r"reads the result of swap in F of layers.0 .* before it"):
        check(with_rank(program, 0, moved(program.ranks[0], at, len(program.ranks[0]))))


def two_stages():
    return best(chain(EVEN), 2, "1f1b", pipeline=2).program


def test_transfers_match_in_order():
    program = two_stages()
    first, second = (at for at, each in enumerate(program.ranks[1]) if each.code == "receive")
    swapped = moved(program.ranks[1], second, first)  # Gloo's tags would sort this out.
    with pytest.raises(PlanError, match=r"send .*micro-batch 0.* meets receive.*micro-batch 1"):
        check(with_rank(program, 1, swapped))


def test_receives_posted_only_when_needed_deadlock():
    def posting_late(instructions):
        late = []
        for each in instructions:
            if each.code == "await receive":
                posts = (other for other in instructions if other.code == "receive")
                late.append(next(post for post in posts if post.microbatch == each.microbatch))
            if each.code != "receive":
                late.append(each)
        return late

    program = two_stages()
    with pytest.raises(PlanError, match=r"deadlocks: rank 0 waits at send.*rank 1 waits at send"):
        check(replace(program, ranks=list(map(posting_late, program.ranks))))


def test_a_receive_posted_before_the_work_that_it_answers_deadlocks():
    program = two_stages()
    early = sorted(program.ranks[0], key=lambda each: each.code != "receive")
    with pytest.raises(PlanError, match=r"deadlocks: rank 0 waits at receive B"):
        check(with_rank(program, 0, early))
