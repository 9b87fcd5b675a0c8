"""Schedules, lowering, the checker and the simulator, on made-up workloads."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plan import workloads
from shardweave import ShardweaveError, schedules
from shardweave.plan import checker, placement, search
from shardweave.plan.layout import Layout
from shardweave.plan.machine import parse_bytes
from shardweave.plan.plan import saved_decisions
from shardweave.plan.program import Choices
from shardweave.plan.schedules import catalog
from shardweave.schedules import Costs, Schedule

times = st.sampled_from([0.0, 0.001, 0.002, 0.005, 0.02])


@st.composite
def plans(draw, least_ranks=1):
    layout = Layout(
        pipeline=draw(st.integers(least_ranks, 5)),
        replicate=draw(st.integers(1, 2)),
        shard=draw(st.integers(1, 2)),
    )
    name = draw(st.sampled_from(catalog.NAMES)) if layout.pipeline > 1 else "1f1b"
    stages = len(catalog.placement(name, layout.pipeline))
    seconds = draw(st.lists(st.tuples(times, times, times), min_size=2, max_size=12))
    segment = st.integers(0, len(seconds) - 1)
    skips = [(a, b) for a, b in draw(st.lists(st.tuples(segment, segment), max_size=3)) if a < b]
    workload = workloads.chain(seconds, skips, tied=draw(st.booleans()))
    cuts = (
        0,
        *sorted(draw(st.lists(segment, min_size=stages - 1, max_size=stages - 1))),
        len(seconds),
    )
    costs = Costs(*draw(st.tuples(times, times, times, times)))
    schedule = catalog.make(name, layout.pipeline, draw(st.integers(1, 9)), costs, effort=3000)
    sizes = st.sampled_from([0, 2**20, 2**22, 2**30])
    kept = frozenset(draw(st.sets(st.integers(0, len(seconds)))))
    knobs = draw(sizes), draw(sizes), draw(st.integers(0, 2))
    pace = tuple(draw(st.tuples(times, times, times)) for _ in range(stages))
    choices = Choices(cuts, ("none",) * len(seconds), kept, *knobs, pace)
    return search.assemble(workload, workloads.machine(layout), schedule, choices)


@settings(max_examples=200)
@given(plans())
def test_every_plan_passes_the_checker(plan):
    plan.schedule.check()
    checker.check(plan.program, plan.workload.structure)
    assert plan.prediction.seconds >= plan.prediction.compute_seconds


@settings(max_examples=60)
@given(plans(least_ranks=2), st.randoms())
def test_a_saved_plan_gives_the_same_program_whatever_is_measured(plan, random):
    costs = {
        level: {task: replace(cost, seconds=random.random()) for task, cost in table.items()}
        for level, table in plan.workload.costs.items()
    }
    remeasured = replace(plan.workload, costs=costs)
    decisions = saved_decisions(json.loads(plan.to_json()), remeasured, plan.machine)
    again = search.assemble(remeasured, plan.machine, *decisions)
    assert (again.program, again.choices) == (plan.program, plan.choices)


def with_ops(plan, rank, ops):
    ranks = [ops if index == rank else own for index, own in enumerate(plan.program.ranks)]
    return replace(plan.program, ranks=ranks)


@settings(max_examples=150)
@given(plans(least_ranks=2), st.data())
def test_the_checker_misses_no_dropped_operation(plan, data):
    needed = [
        (rank, at)
        for rank, ops in enumerate(plan.program.ranks)
        for at, op in enumerate(ops)
        if op.code not in ("free", "replicate")  # Without these a plan only costs more.
    ]
    rank, at = data.draw(st.sampled_from(needed))
    ops = plan.program.ranks[rank]
    with pytest.raises(ShardweaveError):
        checker.check(with_ops(plan, rank, [*ops[:at], *ops[at + 1 :]]), plan.workload.structure)


@pytest.mark.parametrize(
    ("code", "mutate", "fault"),
    [
        ("tie", lambda ops, at: ops[:at] + ops[at + 1 :], "never sums the gradient of tie"),
        ("tie", lambda ops, at: ops[: at + 1] + ops[at:], "once too often"),
        ("tie", lambda ops, at: [ops[at], *ops[:at], *ops[at + 1 :]], "across stages before W"),
        ("free", lambda ops, at: ops[: at + 1] + ops[at:], "which it does not hold"),
    ],
)
def test_the_checker_refuses_a_fault_that_all_ranks_share(code, mutate, fault):
    workload = workloads.chain([(0.01, 0.01, 0.01)] * 2, tied=True)
    request = search.Request(2, "1f1b", levels=["none"])
    program = search.closest(workload, workloads.machine(Layout(pipeline=2)), request).program
    ranks = [mutate(list(ops), [op.code for op in ops].index(code)) for ops in program.ranks]
    with pytest.raises(ShardweaveError, match=fault):
        checker.check(replace(program, ranks=ranks), workload.structure)


def two_stages(name):
    workload = workloads.chain([(0.01, 0.01, 0.01)] * 2)
    return search.closest(
        workload, workloads.machine(Layout(pipeline=2)), search.Request(2, name, levels=["none"])
    )


def test_the_checker_keeps_nccls_rules():
    plan = two_stages("1f1b")
    ops = list(plan.program.ranks[1])
    first, second = (at for at, op in enumerate(ops) if op.code == "receive")
    ops.insert(first, ops.pop(second))  # Gloo's tags would sort this out.
    with pytest.raises(ShardweaveError, match=r"micro-batch 0.* meets receive.*micro-batch 1"):
        checker.check(with_ops(plan, 1, ops), plan.workload.structure)

    def blocking(ops):
        late = [op for op in ops if op.code not in ("receive", "await send")]
        pairs = {"send": ("send", "await send"), "await receive": ("receive", "await receive")}
        return [op._replace(code=code) for op in late for code in pairs.get(op.code, [op.code])]

    program = replace(plan.program, ranks=list(map(blocking, plan.program.ranks)))
    with pytest.raises(ShardweaveError, match=r"deadlocks: rank 0 waits at send.*rank 1 waits"):
        checker.check(program, plan.workload.structure)


def test_the_checker_refuses_a_receive_posted_before_the_work_that_it_answers():
    plan = two_stages("1f1b")
    ops = sorted(plan.program.ranks[0], key=lambda op: op.code != "receive")
    with pytest.raises(ShardweaveError, match=r"deadlocks: rank 0 waits at receive of B"):
        checker.check(with_ops(plan, 0, ops), plan.workload.structure)


def test_the_simulator_matches_a_step_worked_by_hand():
    hop = 1e-4 + 2**20 / 1e9
    # F on both stages, the last stage's second F, B and W between, then B on both and the last W.
    assert two_stages("1f1b").prediction.seconds == pytest.approx(0.08 + 2 * hop, abs=1e-6)


def test_prefetching_hides_the_wire():
    workload, machine = (
        workloads.chain([(0.002, 0.002, 0.002)] * 16),
        workloads.machine(Layout(pipeline=1, shard=2)),
    )
    best = search.closest(workload, machine, search.Request(levels=["none"]))
    naive = search.assemble(workload, machine, best.schedule, replace(best.choices, window_bytes=0))
    assert best.prediction.exposed_seconds < naive.prediction.exposed_seconds / 4


def test_cuts_balance_a_heavy_head():
    assert placement.balance((0.0, *[1.0] * 8, 4.0), (0, 1), tuple(range(10))) == (0, 7, 10)
    assert placement.balance((0.0, 0.0, 9.0), (0, 1, 2), (0, 1, 2)) == (0, 1, 2, 3)


@settings(max_examples=30)
@given(st.sampled_from(["1f1b", "zb1p"]), st.lists(times.filter(bool), min_size=16, max_size=16))
def test_the_smallest_budget_holds_whatever_is_measured_next(name, seconds):
    def planned(seconds, budget):
        workload = workloads.chain([(each, each, each) for each in seconds])
        request = search.Request(4, name, levels=["none"], budget=budget)
        return search.closest(workload, workloads.machine(Layout(pipeline=2, shard=2)), request)

    with pytest.raises(ShardweaveError, match="smallest that would do") as refusal:
        search.require_fit(planned(seconds[:8], 1), 1)
    smallest = int(re.search(r"\((\d+) bytes\)", str(refusal.value))[1])
    assert search.fits(planned(seconds[8:], smallest), smallest)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8])
def test_zbv_has_no_bubble_with_equal_costs(ranks):
    for count in (2 * ranks - 1, 2 * ranks, 3 * ranks + 1):
        schedule = schedules.build("zbv", ranks=ranks, microbatches=count)
        assert schedule.bubble_rate() == 0
        assert {action.stage for action in schedule.ranks[0]} == {0, 2 * ranks - 1}


@settings(max_examples=60)
@given(
    st.sampled_from(["zb1p", "zb2p", "zbv", "v-half", "v-min"]),
    st.integers(1, 5),
    st.integers(1, 12),
    st.builds(Costs, times, times, times, times, st.floats(0, 1)),
    st.floats(2, 12),
)
def test_searched_schedules_keep_their_limit_and_respect_the_bound(
    name, ranks, count, costs, limit
):
    sizes = {"ranks": ranks, "microbatches": count, "costs": costs, "activation_limit": limit}
    schedule = schedules.build(name, **sizes)
    schedule.check()
    assert schedule.peak_activations(costs) <= limit + 1e-6
    assert schedule.span(costs) >= schedules.lower_bound(name, **sizes) - 1e-9


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0F0,0I0\n1F0,1B0", r"missing W\(stage 0, micro-batch 0\)"),
        (
            "0F0,0B0,0F1,0B1\n1F0,1F1,1B0,1B1",
            r"rank 0's B\(stage 0, micro-batch 0\) needs B\(stage 1.*rank 1's F",
        ),
        ("0F0,0F0,0B0", "repeats F"),
        ("0F0,0B0\n1F0,1X0", "Line 2.*'1X0'"),
    ],
)
def test_faulty_schedules_are_named(text, message):
    with pytest.raises(ShardweaveError, match=message):
        Schedule.from_csv(text)


def test_sizes():
    assert [parse_bytes(size) for size in ("20GiB", "1.5 mb", 4096, 2e9)] == [
        20 * 2**30,
        1_500_000,
        4096,
        2 * 10**9,
    ]
    with pytest.raises(ShardweaveError, match="not a size"):
        parse_bytes("lots")
