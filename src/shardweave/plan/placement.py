"""Where to cut a chain of segments into pipeline stages."""

import functools
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

Cuts = tuple[int, ...]  # Stage s has the segments from `cuts[s]` up to `cuts[s + 1]`.


class Vacancies(NamedTuple):
    """How many ranks, and how many stages, have no parameters."""

    ranks: int
    stages: int


@functools.lru_cache(maxsize=64)
def balance(
    seconds: tuple[float, ...], placement: tuple[int, ...], weighted: tuple[int, ...]
) -> Cuts:
    """Cuts that even out the ranks' times first and the stages' second, by local search.

    `seconds` is the time of each segment, `placement` the rank of each stage, and `weighted` the
    sorted indices of the segments that have parameters.
    """
    prefix = [0.0, *accumulate(seconds)]
    stages = len(placement)

    def unevenness(cuts: Cuts) -> tuple[int, int, float]:
        times = [prefix[end] - prefix[first] for first, end in pairwise(cuts)]
        loads = [0.0] * (max(placement) + 1)
        for rank, time in zip(placement, times):
            loads[rank] += time
        # A high power stands for the maximum, and still rewards a step towards lowering it.
        scale = len(loads) / (prefix[-1] or 1)
        spread = sum((scale * x) ** 8 for x in loads) + sum((scale * x) ** 2 for x in times) / 16
        return *vacancies(cuts, placement, weighted), round(spread, 9)

    inner = [bisect_left(prefix, prefix[-1] * stage / stages) for stage in range(1, stages)]
    cuts: Cuts = (0, *inner, len(seconds))
    while (better := min([cuts, *neighbours(cuts)], key=unevenness)) != cuts:
        cuts = better
    return cuts


def vacancies(cuts: Cuts, placement: tuple[int, ...], weighted: tuple[int, ...]) -> Vacancies:
    """The ranks and stages that get none of the `weighted` segments: those with parameters.

    An optimizer refuses a rank without any, so these count for more than balance.
    """
    firsts = [bisect_left(weighted, cut) for cut in cuts]
    filled = [rank for rank, (first, end) in zip(placement, pairwise(firsts)) if end > first]
    return Vacancies(len(set(placement) - set(filled)), len(placement) - len(filled))


def neighbours(cuts: Cuts) -> Iterator[Cuts]:
    """Every way for one stage to give a segment up and for another to gain one."""
    for first in range(1, len(cuts) - 1):
        for end in range(first + 1, len(cuts)):
            for shift in (-1, 1):
                if cuts[first - 1] <= cuts[first] + shift and cuts[end - 1] + shift <= cuts[end]:
                    yield (*cuts[:first], *(cut + shift for cut in cuts[first:end]), *cuts[end:])
