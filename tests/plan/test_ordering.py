"""What runs while a collective along the tensor axis is in flight."""

import json
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings

from plan.workloads import best, blocks, chain, machine, plans
from shardweave.errors import PlanError
from shardweave.plan import saved, search
from shardweave.plan.checker import check
from shardweave.plan.layout import Layout
from shardweave.plan.schedules import catalog

SIX = blocks([4] * 6)
WIRE = 1e-4 + 2**20 / 1e9  # The seconds of one collective.


def exposed(plan):
    """In collectives."""
    return plan.prediction.exposed_seconds / WIRE


def with_choices(plan, **changes):
    choices = replace(plan.choices, **changes)
    return search.assemble(plan.workload, plan.machine, plan.schedule, choices)


@settings(max_examples=60)
@given(plans(most_ranks=3, tensor=2))
def test_every_order_passes_the_checker_and_is_saved(plan):
    plan.schedule.check()
    check(plan.program)
    data = json.loads(json.dumps(plan.decisions()))
    decisions = saved.from_data(data, plan.workload, plan.machine.layout)
    assert decisions.choices == plan.choices
    assert decisions.schedule.ranks == [list(row) for row in plan.schedule.ranks]


def test_weight_gradients_hide_the_collectives_of_backward():
    plan = best(SIX, tensor=2)
    assert (plan.choices.filled, plan.choices.paired) == (True, False)
    # Those of forward remain, and the first of backward, before which there is no gradient.
    assert exposed(plan) == pytest.approx(24 + 1)
    assert plan.summary()["overlap"] == "23 of 48 tensor collectives run behind weight gradients"
    plain = with_choices(plan, filled=False)
    assert exposed(plain) == pytest.approx(48)
    assert plain.summary()["overlap"].startswith("none of 48")


@pytest.mark.parametrize("filled", [False, True])
def test_a_pair_hides_all_but_the_ends_of_each_pass(filled):
    plan = best(SIX, microbatches=2, tensor=2)
    assert plan.choices.paired
    assert exposed(with_choices(plan, filled=filled)) < 4.01  # Of 96.
    assert "the other micro-batch of a pair" in plan.summary()["overlap"]


def test_a_pair_shares_its_gathers_and_reductions():
    def counts(microbatches):
        plan = best(SIX, microbatches, shard=2, tensor=2)
        freed = with_choices(plan, kept=frozenset(), bucket_bytes=1)
        return Counter(instruction.code for instruction in freed.program.instructions())

    one, pair = counts(1), counts(2)
    assert pair["reduce"] == one["reduce"] == 6
    assert pair["gather"] <= 2 * 6  # Once for forward, and once for backward.


@pytest.mark.exhaustive_unless(schedule=["1f1b", "zbv"])
@pytest.mark.parametrize("schedule", catalog.NAMES)
def test_a_pipeline_hides_them_too(schedule):
    request = search.Request(16, schedule, levels=["none"], effort=20_000)
    slow = machine(Layout(pipeline=2, tensor=2))
    slow = replace(
        slow, links={**slow.links, "tensor": replace(slow.links["tensor"], latency=2e-3)}
    )
    alone = search.closest(blocks([4] * 4), slow, replace(request, is_sequential=True))
    assert (alone.choices.filled, alone.choices.paired) == (True, False)
    assert alone.prediction.seconds < 0.95 * with_choices(alone, filled=False).prediction.seconds
    paired = search.closest(blocks([4] * 4), slow, request)
    assert paired.choices.paired
    assert paired.prediction.seconds < 0.95 * alone.prediction.seconds
    check(paired.program)


def test_micro_batches_are_not_paired_beyond_the_budget():
    paired = best(SIX, microbatches=4, tensor=2)
    plan = best(SIX, microbatches=4, budget=int(0.75 * paired.prediction.peak_bytes), tensor=2)
    assert paired.choices.paired and not plan.choices.paired
    assert search.fits(plan, int(0.75 * paired.prediction.peak_bytes))


def test_a_part_cannot_run_before_its_slot_is_awaited():
    program = best(SIX, microbatches=2, tensor=2).program
    own = list(program.ranks[0])
    at = next(at for at, each in enumerate(own) if each.code == "await collective")
    own[at : at + 2] = own[at + 1], own[at]
    with pytest.raises(PlanError, match=r"reads the result of exchange .* before it is written"):
        check(replace(program, ranks=[own]))


def test_the_timeline_has_a_lane_for_them(tmp_path):
    best(blocks([4]), shard=2, tensor=2).to_perfetto(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    (lane,) = (e["tid"] for e in events if e.get("args") == {"name": "predicted tensor"})
    assert [e["cat"] for e in events if e["ph"] == "X" and e["tid"] == lane] == ["tensor"] * 8


def test_a_plan_without_slots_says_nothing_of_them():
    plan = best(chain([(0.01, 0.01, 0.01)] * 3, communicating=[("B", 1)]), microbatches=2, shard=2)
    assert not {"filled", "paired"} & plan.decisions()["choices"].keys()
    assert "overlap" not in plan.summary()
