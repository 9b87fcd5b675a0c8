"""Stages for a step that takes another path through a model whose parameters are already placed."""

from collections.abc import Sequence
from itertools import groupby

from shardweave.errors import PlanError, listing
from shardweave.plan.schedules import Action, Schedule
from shardweave.plan.workload import Structure


def stages(
    structure: Structure, owners: Sequence[tuple[int, ...]], ranks: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The cuts, and the rank of each stage. A segment runs where its parameters are."""
    allowed = [set(range(ranks)) for _ in structure.segments]
    for group, placed in zip(structure.groups, owners):
        for part in group.users:
            allowed[part.segment] &= set(placed)
    remedy = "Pass an example batch that takes this path, or use pipeline=1."
    if torn := [name for name, choice in zip(structure.segments, allowed) if not choice]:
        raise PlanError(
            f"One part of this step ({listing(torn)}) needs parameters of several stages. {remedy}"
        )
    rank_of = [min(allowed[0])]
    for choice in allowed[1:]:
        rank_of.append(rank_of[-1] if rank_of[-1] in choice else min(choice))
    if idle := sorted(set(range(ranks)) - set(rank_of)):
        raise PlanError(f"This step runs no module of pipeline rank {idle[0]}. {remedy}")
    cuts, placement = [0], []
    for rank, run in groupby(rank_of):
        cuts.append(cuts[-1] + len(list(run)))
        placement.append(rank)
    return tuple(cuts), tuple(placement)


def in_waves(placement: Sequence[int], microbatches: int) -> Schedule:
    """An order for any placement. As in 1F1B, each micro-batch turns back as soon as it is through."""
    count = len(placement)
    spacing = 2 * max(map(placement.count, placement))  # The passes of the busiest rank.
    moments: dict[Action, int] = {}
    for microbatch in range(microbatches):
        start = microbatch * spacing
        for stage in range(count):
            back = start + 2 * count - 1 - stage
            moments[Action("F", stage, microbatch)] = start + stage
            moments[Action("B", stage, microbatch)] = back
            moments[Action("W", stage, microbatch)] = back
    # The sort is stable, so at one moment the older micro-batch goes first, and B before its W.
    actions = sorted(moments, key=moments.__getitem__)
    rows = [
        [a for a in actions if placement[a.stage] == rank] for rank in range(max(placement) + 1)
    ]
    return Schedule(rows, "waves")
