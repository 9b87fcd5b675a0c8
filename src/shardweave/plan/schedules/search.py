"""Zero-bubble schedules, searched from the costs of each stage.

The search has two halves. `_greedy_order` plays the pipeline forward in time to propose an order
for F and B. `_place_weights` then knows exactly when each input arrives, and drops every W where
it delays the least.

Both see a micro-batch as a `Chain` of passes, and call the index of a pass in it a `link`. Their
loops run millions of times per search, so they keep their state in local lists.
"""

import heapq
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from shardweave.plan.schedules.classic import Order
from shardweave.plan.schedules.model import Action, Costs, Schedule

_ROUNDING = 1e-9
_TRIALS_FOR_BOTH_PLACEMENTS = 32  # With fewer, they are better spent on other orders.


class Chain(NamedTuple):
    """The 2S passes of one micro-batch: F through the S stages, then B back again."""

    stages: list[int]
    ranks: list[int]
    times: list[float]
    hops: list[float]  # The time to send the result to the next pass: 0 on the same rank.


@dataclass(frozen=True)
class Problem:
    """What a schedule is searched for."""

    placement: Sequence[int]  # The rank of each stage.
    microbatches: int
    costs: Sequence[Costs]  # By stage.
    limit: float  # The activations that a rank may hold, in units of one stage's F.

    @property
    def ranks(self) -> int:
        return max(self.placement) + 1

    def chain(self) -> Chain:
        stages = [*range(len(self.placement)), *reversed(range(len(self.placement)))]
        ranks = [self.placement[stage] for stage in stages]
        times = [
            self.costs[stage].time("F" if link < len(self.placement) else "B")
            for link, stage in enumerate(stages)
        ]
        hops = [
            self.costs[stage].send if here != there else 0.0
            for stage, here, there in zip(stages, ranks, ranks[1:] + ranks[-1:])
        ]
        return Chain(stages, ranks, times, hops)

    def work(self) -> list[float]:
        """The time that each rank computes in a step."""
        busy = [0.0] * self.ranks
        for rank, costs in zip(self.placement, self.costs):
            busy[rank] += self.microbatches * sum(map(costs.time, "FBW"))
        return busy

    def lower_bound(self) -> float:
        """No schedule has a shorter span: until its first B, a rank has only so many F to run."""
        chain = self.chain()
        durations = [time + hop for time, hop in zip(chain.times, chain.hops)]
        bound = 0.0
        for rank, work in enumerate(self.work()):
            links = [link for link, owner in enumerate(chain.ranks) if owner == rank]
            forwards, backwards = links[: len(links) // 2], links[len(links) // 2 :]
            until_first_b = sum(durations[forwards[0] : backwards[0]])
            forward_times = [chain.times[link] for link in forwards] * self.microbatches
            forward_times.sort(reverse=True)
            warmup = sum(forward_times[: int(min(self.limit, len(forward_times)))])
            # Nor can the span be shorter than one micro-batch's way from this rank and back.
            first, last = links[0], links[-1]
            round_trip = sum(durations[first:last])
            round_trip += chain.times[last] + self.costs[chain.stages[last]].backward_weight
            bound = max(bound, work + max(0.0, until_first_b - warmup), round_trip)
        return bound


class _Result(NamedTuple):
    """A complete schedule, with W."""

    span: float  # As `Schedule.span`.
    finish: float  # When the last rank ends.
    rows: Order


class _Candidate(NamedTuple):
    order: Order  # Of F and B only.
    at_once: bool  # As in `_place_weights`.
    best: _Result  # The best placement of W in it so far.


class _Heuristic(NamedTuple):
    """The settings of one run of `_greedy_order`."""

    crowding: float  # Scales how many micro-batches a rank's earlier stages may have in flight.
    stride: float  # The higher, the more a rank prefers passes that are early in the chain.
    opening: Order  # What each rank runs first, whatever is more urgent.


def search(problem: Problem, seeds: Sequence[Order], *, effort: int, by_finish: bool) -> Order:
    """The best schedule found in about `effort` placed actions.

    Schedules are judged by their longest span, as in the papers, or `by_finish`, which is what
    counts when the ranks meet after every step. `seeds` are orders of F and B to start from.
    """

    def score(result: _Result) -> tuple[float, float]:
        return (result.finish, result.span) if by_finish else (result.span, result.finish)

    trials = effort // (3 * len(problem.placement) * problem.microbatches)
    work = max(problem.work())

    def tuned(candidate: _Candidate, rounds: int) -> _Candidate:
        """Bisect for the best patience: too little delays the next rank, too much wastes gaps."""
        order, at_once, found = candidate
        patience = width = (found.span - work) / 2
        for _ in range(rounds):
            result = _place_weights(problem, order, patience, at_once=at_once)
            assert result is not None
            width /= 2
            # If ranks idle for longer than their patience anyway, it is too low.
            patience += width if result.span - work > 1.05 * patience else -width
            found = min(found, result, key=score)
        return _Candidate(order, at_once, found)

    def feasible(orders: Iterable[Order], rounds: int, at_once: bool = False) -> list[_Candidate]:
        found = []
        for order in orders:
            if result := _place_weights(problem, order, at_once=at_once):
                found.append(tuned(_Candidate(order, at_once, result), rounds))
        return found

    candidates = feasible(seeds, min(7, trials // 4))
    best_seed = min((each.best for each in candidates), key=score) if candidates else None
    # If no seed fits the memory limit, one greedy order is needed however low the effort.
    attempts = max(trials // 8, 0 if candidates else 1)
    heuristics = islice(_heuristics(problem, best_seed), attempts)
    orders = (_greedy_order(problem, each) for each in heuristics)
    candidates += feasible(orders, min(3, trials // 8))
    if trials >= _TRIALS_FOR_BOTH_PLACEMENTS:
        # Patience shortens a rank's span, but hardly brings the finish nearer.
        candidates += feasible(seeds, 0 if by_finish else 7, at_once=True)
    winner = min(candidates, key=lambda each: score(each.best))
    return tuned(winner, min(7, trials // 8)).best.rows


def _link(action: Action, links: int) -> int:
    return action.stage if action.kind == "F" else links - 1 - action.stage


def _heuristics(problem: Problem, seed: _Result | None) -> Iterator[_Heuristic]:
    """Settings for `_greedy_order`, the likeliest first."""
    if seed:
        # Closed-form orders warm up well and drain badly, so first try keeping only their opening.
        times = Schedule(seed.rows).timeline(problem.costs)
        lap = problem.ranks * max(problem.work()) / problem.microbatches
        for stride in (1.5, 3.0):
            for laps in (0.5, 1.5, 0.25, 0.75, 1.0, 2.0):
                end = seed.finish - laps * lap
                rows = [
                    [a for a in row if a.kind != "W" and times[a][0] < end] for row in seed.rows
                ]
                yield _Heuristic(1.0, stride, rows)
    for crowding in (1.0, 0.85, 1.15, 0.7):
        for stride in (3.0, 1.0, 0.0, 2.0, 1e6):
            yield _Heuristic(crowding, stride, [[] for _ in range(problem.ranks)])


def _in_flight_limits(links_of: list[list[int]], slots: int, crowding: float) -> list[int]:
    """For each stage, how many micro-batches may be between their F and their B.

    A rank's `slots` are shared out in proportion to how long each stage holds a micro-batch.
    """
    stage_count = sum(map(len, links_of)) // 2
    limits = [0] * stage_count
    for links in links_of:
        stages = links[: len(links) // 2]  # The link of an F is its stage.
        lifetimes = sum(stage_count - stage - 0.5 for stage in stages)
        for stage in stages[:-1]:
            share = round(crowding * slots * (stage_count - stage - 0.5) / lifetimes)
            # One slot stays free for the later stage, so the oldest micro-batch can always move.
            limits[stage] = max(1, min(share, slots - 1))
        limits[stages[-1]] = slots
    return limits


def _greedy_order(problem: Problem, heuristic: _Heuristic) -> Order:
    """Simulate the pipeline. After its opening, each free rank runs its most urgent ready pass.

    A pass is as urgent as it is early in a steady pipeline, where each link of the chain follows
    the last by `stride` sixths of a period. W takes up time here, but is left out of the result.
    """
    stages, ranks, times, hops = problem.chain()
    opening = heuristic.opening
    stage_count, links = len(problem.placement), len(stages)
    links_of = [[link for link in range(links) if ranks[link] == r] for r in range(problem.ranks)]
    slots = int(min(problem.limit, stage_count * problem.microbatches))
    in_flight_limits = _in_flight_limits(links_of, slots, heuristic.crowding)
    step = heuristic.stride / 6
    # By link: how many micro-batches have run, and when the input of each arrives.
    done = [0] * links
    arrivals: list[list[float]] = [[0.0] * problem.microbatches] + [[] for _ in range(links - 1)]
    # By rank.
    in_flight = [0] * problem.ranks
    held = [0.0] * problem.ranks
    free_at = [0.0] * problem.ranks
    weights: list[deque[int]] = [deque() for _ in links_of]  # The stage of each pending W.
    order: Order = [[] for _ in links_of]
    # Times at which a rank may have something to run.
    events = [(0.0, 0)]
    while events:
        now, rank = heapq.heappop(events)
        if now < free_at[rank]:
            continue
        choice, urgency, soonest = -1, math.inf, math.inf  # -1 while no pass is ready.
        scripted = len(order[rank]) < len(opening[rank])
        allowed = links_of[rank]
        if scripted:
            allowed = [_link(opening[rank][len(order[rank])], links)]
        for link in allowed:
            index = done[link]
            if index == len(arrivals[link]):
                continue
            if link < stage_count and not scripted:
                awaiting_b = index - done[links - 1 - link]
                if in_flight[rank] >= slots or awaiting_b >= in_flight_limits[link]:
                    continue
            if arrivals[link][index] > now:
                soonest = min(soonest, arrivals[link][index])
            elif index + step * link < urgency:
                choice, urgency = link, index + step * link
        is_full = 0 <= choice < stage_count and held[rank] + 1 > problem.limit + _ROUNDING
        if weights[rank] and (choice < 0 or is_full):
            # Run a W, to free memory or to fill a gap that is at least half as long.
            costs = problem.costs[weights[rank][0]]
            if not is_full and soonest - now < costs.backward_weight / 2:
                continue
            weights[rank].popleft()
            held[rank] -= costs.kept
            free_at[rank] = now + costs.backward_weight
        elif choice < 0:
            continue
        else:
            kind, stage = "F" if choice < stage_count else "B", stages[choice]
            order[rank].append(Action(kind, stage, done[choice]))
            done[choice] += 1
            free_at[rank] = now + times[choice]
            held[rank] += problem.costs[stage].memory(kind)
            in_flight[rank] += 1 if kind == "F" else -1
            if kind == "B":
                weights[rank].append(stage)
            if choice + 1 < links:
                arrivals[choice + 1].append(free_at[rank] + hops[choice])
                heapq.heappush(events, (free_at[rank] + hops[choice], ranks[choice + 1]))
        heapq.heappush(events, (free_at[rank], rank))
    return order


def _place_weights(
    problem: Problem, order: Order, patience: float = math.inf, *, at_once: bool = False
) -> _Result | None:
    """Fill gaps with W, or None if the order deadlocks or breaks the memory limit.

    A gap shorter than a W is left idle only while the rank has idled less than `patience`. With
    `at_once`, each W follows its B until the rank's last F, which keeps all ranks in one rhythm.
    """
    _, ranks, times, hops = problem.chain()
    links = len(ranks)
    arrivals: list[list[float]] = [[0.0] * problem.microbatches] + [[] for _ in range(links)]
    clock, began, held = [0.0] * len(order), [0.0] * len(order), [0.0] * len(order)
    work = problem.work()
    idle = [busy - max(work) for busy in work]  # A rank with less work may idle for that much more.
    position = [0] * len(order)
    weights: list[deque[Action]] = [deque() for _ in order]
    rows: Order = [[] for _ in order]
    # By rank, the position from which W may wait for a gap.
    deferring_from = [_last_forward(row) if at_once else 0 for row in order]

    def run_weight(rank: int) -> None:
        action = weights[rank].popleft()
        rows[rank].append(action)
        clock[rank] += problem.costs[action.stage].backward_weight
        held[rank] -= problem.costs[action.stage].kept

    runnable = {0}
    while runnable:
        rank = runnable.pop()
        while position[rank] < len(order[rank]):
            kind, stage, index = action = order[rank][position[rank]]
            link = _link(action, links)
            if index >= len(arrivals[link]):
                break
            arrival = arrivals[link][index]
            if not rows[rank]:
                clock[rank] = began[rank] = arrival
            while kind == "F" and held[rank] + 1 > problem.limit + _ROUNDING:
                if not weights[rank]:
                    return None
                run_weight(rank)
            while weights[rank] and (gap := arrival - clock[rank]) > 0:
                fits = gap >= problem.costs[weights[rank][0].stage].backward_weight
                if not fits and idle[rank] + gap <= patience:
                    break
                run_weight(rank)
            idle[rank] += max(0.0, arrival - clock[rank])
            clock[rank] = max(clock[rank], arrival) + times[link]
            held[rank] += problem.costs[stage].memory(kind)
            rows[rank].append(action)
            position[rank] += 1
            arrivals[link + 1].append(clock[rank] + hops[link])
            if kind == "B":
                weights[rank].append(Action("W", stage, index))
                if position[rank] <= deferring_from[rank]:
                    run_weight(rank)
            if link + 1 < links:
                runnable.add(ranks[link + 1])
    if len(arrivals[links]) < problem.microbatches:
        return None
    for rank, pending in enumerate(weights):
        while pending:
            run_weight(rank)
    return _Result(max(end - start for start, end in zip(began, clock)), max(clock), rows)


def _last_forward(row: Sequence[Action]) -> int:
    return max(position for position, action in enumerate(row) if action.kind == "F")
