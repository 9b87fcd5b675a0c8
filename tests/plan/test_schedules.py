"""Pipeline schedules: those that are searched, and those that users write."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plan.workloads import times
from shardweave import ShardweaveError, schedules
from shardweave.schedules import Costs, Schedule


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8])
def test_zbv_has_no_bubble_with_equal_costs(ranks):
    for count in (2 * ranks - 1, 2 * ranks, 3 * ranks + 1):
        schedule = schedules.build("zbv", ranks=ranks, microbatches=count)
        assert schedule.bubble_rate() == 0
        assert {action.stage for action in schedule.ranks[0]} == {0, 2 * ranks - 1}


def test_a_long_pipeline_has_less_bubble_than_in_pytorchs_order():
    costs = Costs(9458, 9748, 7288, 879, 0.4324)  # From table 8 of arXiv 2401.10241.
    pytorchs_rate = 0.0582  # As benchmarks/schedules.py computes it.
    searched = schedules.build("zbv", ranks=32, microbatches=96, costs=costs)
    assert searched.bubble_rate(costs) < pytorchs_rate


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
