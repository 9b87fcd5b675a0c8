"""A saved plan gives the same decisions again, also for a graph that is cut otherwise."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plan.workloads import best, chain, plans
from shardweave.errors import PlanError
from shardweave.plan import checker, saved, search
from shardweave.plan.layout import Layout
from shardweave.plan.workload import LEVELS


@settings(max_examples=60)
@given(plans(), st.randoms())
def test_the_program_is_the_same_whatever_is_measured(plan, random):
    costs = {
        level: {part: replace(cost, seconds=random.random()) for part, cost in table.items()}
        for level, table in plan.workload.costs.items()
    }
    remeasured = replace(plan.workload, costs=costs)
    decisions = saved.from_data(json.loads(plan.to_json()), remeasured, plan.machine.layout)
    again = search.assemble(remeasured, plan.machine, *decisions)
    assert (again.program, again.choices) == (plan.program, plan.choices)


def workload_of(names):
    workload = chain([(0.01, 0.01, 0.01)] * len(names), names=names)
    return replace(workload, costs=dict.fromkeys(LEVELS, workload.costs["none"]))


def saved_for_two_stages(current):
    """Of the segments (start), embed, block.1 | block.10, head, with `current`'s parameters."""
    plan = best(workload_of(list("abcde")), 2, "1f1b", pipeline=2, shard=2)
    data = json.loads(plan.to_json())
    data["segments"] = ["(start)", "embed", "block.1", "block.10", "head"]
    # One group had what are now the first two, and the rest came in the opposite order.
    data["packs"] = [current[:2], *([name] for name in reversed(current[2:]))]
    levels = ["none", "none", "full", "cheap", "none"]
    data["choices"] |= {"cuts": [0, 3, 5], "levels": levels, "kept": [0, 1]}
    return data, plan.machine


@pytest.mark.parametrize(
    ("names", "cut", "levels"),
    [
        ("embed block.1 block.10 head", 2, "none full cheap none"),
        (
            "embed block.1.a block.1.b block.10.a block.10.b head",
            3,
            "none full full cheap cheap none",
        ),
        ("embed block.1 block.10.norm block.10 head loss", 2, "none full cheap cheap none none"),
        ("embed block.1 stranger block.10", 3, "none full full cheap"),
    ],
)
def test_decisions_carry_over_by_name(names, cut, levels):
    names = names.split()
    workload, (data, machine) = workload_of(names), saved_for_two_stages(names)
    schedule, choices = saved.from_data(data, workload, machine.layout)
    assert choices.cuts == (0, cut, len(names))
    assert choices.levels == tuple(levels.split())
    assert choices.kept == {0, 1, len(names) - 1}
    checker.check(search.assemble(workload, machine, schedule, choices).program)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data.update(format=2), "format 2, not 1"),
        (lambda data: data["layout"].update(shard=4), r"another layout \(.*shard 4\)"),
        (lambda data: data["packs"].append(["extra"]), "another model: only one of .* has extra"),
        (lambda data: data["choices"]["levels"].pop(), "damaged"),
        (lambda data: data["choices"].update(kept=[99]), "damaged"),
        (lambda data: data["choices"].update(cuts=[0, 4, 3]), "damaged"),
        (lambda data: data["choices"].update(kept=[-1]), "damaged"),
        (lambda data: data["choices"].update(bucket_bytes=-1), "damaged"),
        (lambda data: data.pop("segments"), r"damaged \(it lacks 'segments'\)"),
    ],
)
def test_what_does_not_fit_is_refused(damage, message):
    names = ["embed", "block.1", "block.10", "head"]
    data, _ = saved_for_two_stages(names)
    damage(data)
    with pytest.raises(PlanError, match=message):
        saved.from_data(data, workload_of(names), Layout(pipeline=2, shard=2))
