"""Schedules whose order of F and B is known in closed form."""

import itertools

from shardweave.plan.schedules.model import Action

Order = list[list[Action]]  # For each rank, its actions in the order in which it runs them.


def _alternate(forwards: list[Action], backwards: list[Action], warmup: int) -> list[Action]:
    """`warmup` forwards, then a forward and a backward in turn, then the remaining backwards."""
    steady = [action for pair in zip(forwards[warmup:], backwards) for action in pair]
    return forwards[:warmup] + steady + backwards[len(steady) // 2 :]


def one_forward_one_backward(warmups: list[int], microbatches: int) -> Order:
    """Rank r runs `warmups[r]` forwards ahead, then alternates. With all of them ahead, it is GPipe."""
    return [
        _alternate(
            [Action("F", rank, index) for index in range(microbatches)],
            [Action("B", rank, index) for index in range(microbatches)],
            warmup,
        )
        for rank, warmup in enumerate(warmups)
    ]


def interleaved(ranks: int, microbatches: int) -> Order:
    """Two stages per rank, visited in rounds of `ranks` micro-batches."""

    def visits(kind: str, stages: tuple[int, int]) -> list[Action]:
        return [
            Action(kind, stage, first + index)
            for first in range(0, microbatches, ranks)
            for stage in stages
            for index in range(ranks)
        ]

    order = []
    for rank in range(ranks):
        near, far = rank, rank + ranks
        warmup = 2 * (ranks - rank - 1) + ranks
        order.append(_alternate(visits("F", (near, far)), visits("B", (far, near)), warmup))
    return _without_padding(order, microbatches)


def v_shape(ranks: int, microbatches: int) -> Order:
    """The order of arXiv 2401.10241, figure 8, which has no bubble when F = B = W."""
    padded = max(microbatches, 2 * ranks - 1)
    order = []
    for rank in range(ranks):
        down, up = rank, 2 * ranks - 1 - rank
        passes = [("F", down)] * (2 * (ranks - rank) - 1)
        passes += [("F", up), ("F", down)] * rank
        passes += [("F", up), ("B", up)] * (ranks - rank)
        passes += [("F", down), ("B", down), ("F", up), ("B", up)] * padded
        # Each kind of pass of each stage takes the micro-batches in order.
        counters = {key: itertools.count() for key in set(passes)}
        order.append([Action(kind, stage, next(counters[kind, stage])) for kind, stage in passes])
    return _without_padding(order, microbatches)


def _without_padding(order: Order, microbatches: int) -> Order:
    # Leaving whole micro-batches out of a valid order keeps it valid.
    return [[action for action in row if action.microbatch < microbatches] for row in order]


def with_immediate_weights(order: Order) -> Order:
    """Put each W straight after its B, as an ordinary backward pass does."""
    return [
        [
            Action(kind, action.stage, action.microbatch)
            for action in row
            for kind in ("BW" if action.kind == "B" else "F")
        ]
        for row in order
    ]
