"""What the search chooses, and how a plan describes itself."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plan.workloads import best, chain, times
from shardweave import ShardweaveError
from shardweave.plan import placement, search
from shardweave.plan.machine import parse_bytes


def test_prefetching_hides_the_wire():
    plan = best(chain([(0.002, 0.002, 0.002)] * 16), shard=2)
    choices = replace(plan.choices, window_bytes=0)
    naive = search.assemble(plan.workload, plan.machine, plan.schedule, choices)
    assert plan.prediction.exposed_seconds < naive.prediction.exposed_seconds / 4


def test_cuts_balance_a_heavy_head():
    assert placement.balance((0.0, *[1.0] * 8, 4.0), (0, 1), tuple(range(10))) == (0, 7, 10)
    assert placement.balance((0.0, 0.0, 9.0), (0, 1, 2), (0, 1, 2)) == (0, 1, 2, 3)


@settings(max_examples=30)
@given(st.sampled_from(["1f1b", "zb1p"]), st.lists(times.filter(bool), min_size=16, max_size=16))
def test_the_smallest_budget_holds_whatever_is_measured_next(name, seconds):
    def planned(seconds, budget):
        workload = chain([(each, each, each) for each in seconds])
        return best(workload, 4, name, budget, pipeline=2, shard=2)

    with pytest.raises(ShardweaveError, match="smallest that would do") as refusal:
        search.require_fit(planned(seconds[:8], 1), 1)
    smallest = int(re.search(r"\((\d+) bytes\)", str(refusal.value))[1])
    assert search.fits(planned(seconds[8:], smallest), smallest)


@pytest.mark.parametrize("pipeline", [1, 2])
def test_only_a_pipelines_plan_speaks_of_schedules(pipeline):
    plan = best(chain([(0.01, 0.01, 0.01)] * 4), 2, "1f1b", pipeline=pipeline, shard=2)
    words = ["schedule", "1f1b", "stage", "bubble", "send"]
    said = [word for word in words if word in f"{plan}\n{plan.program}"]
    assert said == (words if pipeline > 1 else [])


def test_sizes():
    sizes = [parse_bytes(size) for size in ("20GiB", "1.5 mb", 4096, 2e9)]
    assert sizes == [20 * 2**30, 1_500_000, 4096, 2 * 10**9]
    with pytest.raises(ShardweaveError, match="not a size"):
        parse_bytes("lots")
