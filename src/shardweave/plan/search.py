"""Chooses schedule, cuts, recomputation, residency, buckets and prefetch against the simulator."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from shardweave.errors import PlanError
from shardweave.plan import placement
from shardweave.plan.buckets import natural_bucket_bytes
from shardweave.plan.lowering import lower, stage_costs
from shardweave.plan.machine import Machine
from shardweave.plan.plan import Plan, filling
from shardweave.plan.program import Choices
from shardweave.plan.schedules import Costs, Schedule, catalog
from shardweave.plan.simulator import simulate
from shardweave.plan.workload import LEVELS, Task, Workload
from shardweave.report.units import size

_AUTOMATIC = ("zbv", "zb1p", "zb2p", "v-half", "v-min", "1f1b")
# Time that is worth spending, as a share of the step, to halve the memory.
_THRIFT = 0.005
# The part of a budget that is left for what the simulator does not see.
_RESERVE = 0.02
# Costs are measured, so a smaller gain than this is noise.
_GAIN = 1e-3
_MOST_TRIALS = 150


@dataclass(frozen=True)
class Request:
    """What the user has settled; the rest is the planner's to choose."""

    microbatches: int = 1
    schedule: str | Schedule = "auto"
    cuts: tuple[int, ...] | None = None
    owners: Sequence[tuple[int, ...]] | None = None
    levels: Sequence[str] = LEVELS  # Those allowed, from least recomputation to most.
    budget: int | None = None
    effort: int = 400_000  # Roughly, how many operations each schedule's search may simulate.


def assemble(
    workload: Workload,
    machine: Machine,
    schedule: Schedule,
    choices: Choices,
    owners: Sequence[tuple[int, ...]] | None = None,
) -> Plan:
    """The plan that follows from given decisions."""
    costs = workload.mixed(choices.levels)
    structure = workload.structure
    program = lower(structure, schedule, choices, machine.layout, owners)
    prediction = simulate(program, structure, costs, machine, workload.resident_bytes)
    return Plan(workload, machine, schedule, choices, program, prediction)


def require_fit(plan: Plan, budget: int) -> None:
    if not fits(plan, budget):
        needed = math.ceil(plan.prediction.peak_bytes / (1 - _RESERVE))
        raise PlanError(
            f"No plan fits a memory budget of {size(budget)} per rank. The smallest that would "
            f"do is {size(needed)} ({needed} bytes): {filling(plan.prediction)}. "
            "Raise the budget, shard over more ranks, or use more micro-batches."
        )


def closest(workload: Workload, machine: Machine, request: Request) -> Plan:
    """The fastest plan found within the budget, or the smallest if none fits."""
    schedules: Sequence[str | Schedule] = [request.schedule]
    if request.schedule == "auto":
        schedules = _AUTOMATIC if machine.layout.pipeline > 1 else ["1f1b"]
        if request.cuts:
            stages, ranks = len(request.cuts) - 1, machine.layout.pipeline
            schedules = [n for n in schedules if len(catalog.placement(str(n), ranks)) == stages]
    searches = [_Search(workload, machine, request, schedule) for schedule in schedules]
    starts = sorted(
        ((each, each.start()) for each in searches), key=lambda pair: pair[0].score(pair[1])
    )
    plans = [each.improve(knobs) for each, knobs in starts[:2]]
    return min(plans, key=lambda plan: _score(plan, request.budget))


def fits(plan: Plan, budget: int | None) -> bool:
    return not _score(plan, budget)[0]


def _room(plan: Plan, budget: int | None) -> float:
    return budget * (1 - _RESERVE) - plan.prediction.peak_bytes if budget else math.inf


def _score(plan: Plan, budget: int | None) -> tuple[float, float]:
    peak, excess = plan.prediction.peak_bytes, max(0.0, -_room(plan, budget))
    return excess, math.log(plan.prediction.step_seconds + 1e-12) + _THRIFT * math.log2(peak + 1)


class _Knobs(NamedTuple):
    cuts: placement.Cuts
    rung: int  # How far up the ladder of recomputation.
    freed: int  # How many packs, from the first on, are freed between uses.
    bucket_bytes: int
    window_bytes: int
    deferred: int

    def turned(self, name: str, value: Any) -> "_Knobs":
        return self._replace(**{name: value})


class _Search:
    """Walks the edge of the budget coarsely, then improves one knob at a time."""

    def __init__(
        self, workload: Workload, machine: Machine, request: Request, schedule: str | Schedule
    ) -> None:
        self.workload, self.machine, self.request, self.wanted = (
            workload,
            machine,
            request,
            schedule,
        )
        structure = workload.structure
        self.segments = len(structure.segments)
        self.open_segments = [s for s in range(self.segments) if s not in workload.levels]
        self.open_packs = [
            index
            for index, pack in enumerate(structure.packs)
            if pack.keep is None and pack.gathered_bytes
        ]
        self.top = (len(request.levels) - 1) * len(self.open_segments) if structure.training else 0
        readers = [task for pack in structure.packs for task in pack.readers]
        self.weighted = tuple(sorted({t.segment for t in (*readers, *dict(structure.lookups))}))
        if isinstance(schedule, Schedule):
            self.stages = schedule.placement
        else:
            self.stages = catalog.placement(schedule, machine.layout.pipeline)
        # Trying other cuts is affordable only in a short pipeline.
        self.recuts = not request.cuts and 1 < len(self.stages) <= 4 and request.microbatches <= 32
        self.cuts = request.cuts or self._cut()
        if machine.layout.pipeline > 1:  # Every rank must shed memory alike.
            self.open_segments.sort(key=self._depth_in_stage)
            self.open_packs.sort(
                key=lambda i: min(
                    self._depth_in_stage(t.segment) for t in structure.packs[i].readers
                )
            )
        self.plans: dict[_Knobs, Plan] = {}
        self.schedules: dict[tuple[placement.Cuts, int] | None, Schedule] = {}
        self.trials = min(
            max(4, request.effort // (5 * self.segments * request.microbatches)), _MOST_TRIALS
        )

    def _depth_in_stage(self, segment: int) -> int:
        return segment - max(cut for cut in self.cuts if cut <= segment)

    def _levels(self, rung: int) -> tuple[str, ...]:
        laps, more = divmod(rung, len(self.open_segments) or 1)
        chosen = {
            s: self.request.levels[laps + (i < more)] for i, s in enumerate(self.open_segments)
        }
        return tuple({**chosen, **self.workload.levels}[s] for s in range(self.segments))

    def _stage_costs(self, cuts: Sequence[int], rung: int) -> list[Costs]:
        costs = self.workload.mixed(self._levels(rung))
        middle = costs[Task("F", self.segments // 2)]
        hop = self.machine.links["pipeline"].seconds(
            max((i.nbytes for i in middle.inputs), default=0)
        )
        return stage_costs(costs, cuts, hop)

    def _build(self, costs: list[Costs], effort: int) -> Schedule:
        if isinstance(self.wanted, Schedule):
            return self.wanted
        sizes = self.machine.layout.pipeline, self.request.microbatches
        return catalog.make(self.wanted, *sizes, costs, effort=effort, by_finish=True)

    def _cut(self) -> placement.Cuts:
        costs = self.workload.mixed(self._levels(0))
        seconds = [sum(costs[Task(k, s)].seconds for k in "FBW") for s in range(self.segments)]
        cuts = placement.balance(tuple(seconds), self.stages, self.weighted)

        def finish(candidate: placement.Cuts) -> float:
            times = self._stage_costs(candidate, 0)
            schedule = self._build(times, 30 * len(self.stages) * self.request.microbatches)
            return max(end for _, end in schedule.timeline(times).values())

        # Even loads are not all: a short first stage, say, starts the other ranks sooner.
        return self._recut(cuts, finish, moves=4)

    def _recut(
        self, cuts: placement.Cuts, cost: Callable[[placement.Cuts], float], moves: int
    ) -> placement.Cuts:
        @functools.cache
        def badness(candidate: placement.Cuts) -> tuple[int, int, float]:
            return *placement.vacancies(candidate, self.stages, self.weighted), cost(candidate)

        for _ in range(moves if self.recuts else 0):
            cuts = min([cuts, *placement.neighbours(cuts)], key=badness)
        return cuts

    def _schedule(self, knobs: _Knobs) -> tuple[Schedule, list[Costs]]:
        """A schedule, and the costs that pace its messages."""
        # The plan of last resort heeds no timing, so the budget it names also does next time.
        is_timed = knobs.window_bytes > 0
        even = [Costs(1, 1, 1)] * len(self.stages)
        # Recomputation lengthens B; a schedule is searched again only for a large change.
        quarter = round(4 * knobs.rung / (self.top or 1))
        key = (knobs.cuts, quarter) if is_timed else None
        if key not in self.schedules:
            costs = self._stage_costs(knobs.cuts, quarter * self.top // 4) if is_timed else even
            effort = min(self.request.effort // 8, 200 * len(costs) * self.request.microbatches)
            self.schedules[key] = self._build(costs, effort)
        return self.schedules[key], self._stage_costs(knobs.cuts, knobs.rung) if is_timed else even

    def plan(self, knobs: _Knobs) -> Plan:
        if knobs not in self.plans:
            schedule, costs = self._schedule(knobs)
            freed = set(self.open_packs[: knobs.freed])
            kept = frozenset(
                index
                for index, pack in enumerate(self.workload.structure.packs)
                if not pack.gathered_bytes
                or (index not in freed if pack.keep is None else pack.keep)
            )
            pace = tuple(tuple(map(stage.time, "FBW")) for stage in costs)
            choices = Choices(knobs.cuts, self._levels(knobs.rung), kept, *knobs[3:], pace)
            self.plans[knobs] = assemble(
                self.workload, self.machine, schedule, choices, self.request.owners
            )
        return self.plans[knobs]

    def score(self, knobs: _Knobs) -> tuple[float, float]:
        return _score(self.plan(knobs), self.request.budget)

    def _least(self, knobs: _Knobs, name: str, top: int) -> _Knobs:
        """About the lowest setting up to `top` that fits; the highest if none does."""

        def room(value: int) -> float:
            return _room(self.plan(knobs.turned(name, value)), self.request.budget)

        low, high = 0, top
        if room(top) >= 0 and room(0) >= 0:
            high = 0
        # Memory falls about evenly with either setting, so interpolating beats halving.
        while room(high) >= 0 and high - low > 1 + top // self.trials // 2:
            guess = math.ceil(low + (high - low) * room(low) / (room(low) - room(high)))
            margin = max(1, (high - low) // 8)
            guess = min(max(guess, low + margin), high - margin)
            low, high = (guess, high) if room(guess) < 0 else (low, guess)
        return knobs.turned(name, high)

    def _frontier(self, start: _Knobs) -> Iterator[_Knobs]:
        packs = len(self.open_packs)
        smallest = _Knobs(self.cuts, self.top, packs, bucket_bytes=1, window_bytes=0, deferred=0)
        # Where cuts that even out time leave a rank too full, they move just far enough.
        cuts = self._recut(
            self.cuts,
            lambda cuts: self.score(smallest._replace(cuts=cuts))[0],
            moves=self.trials // 4 if self.score(smallest)[0] else 0,
        )
        smallest, start = smallest._replace(cuts=cuts), start._replace(cuts=cuts)
        yield smallest
        if self.score(smallest)[0]:
            return
        lean = start._replace(deferred=0)
        bases = dict.fromkeys([start, lean, lean._replace(window_bytes=start.window_bytes // 3)])
        for freed in (packs, 0, packs // 2):
            for base in bases:
                knobs = self._least(base._replace(freed=freed), "rung", self.top)
                yield knobs if knobs.rung else self._least(knobs, "freed", freed)

    def _moves(self, knobs: _Knobs) -> Iterator[_Knobs]:
        for factor in (2, 0.5, 4, 0.25):
            yield knobs._replace(window_bytes=int(max(knobs.window_bytes, 2**16) * factor))
            yield knobs._replace(bucket_bytes=int(max(knobs.bucket_bytes * factor, 1)))
        for name, top in (("freed", len(self.open_packs)), ("rung", self.top)):
            for step in (top, top // 2, top // 4, top // 8, 1):
                for value in (getattr(knobs, name) - step, getattr(knobs, name) + step):
                    if name == "freed" or value < knobs.rung or self.score(knobs)[0]:
                        yield knobs.turned(name, min(max(value, 0), top))
        if self.machine.layout.pipeline == 1 and self.workload.structure.training:
            yield from (knobs._replace(deferred=n) for n in (0, 1, 2, 4, 8) if n < self.segments)

    def start(self) -> _Knobs:
        layout = self.machine.layout
        bucket = natural_bucket_bytes(
            self.machine.links["shard" if layout.shard > 1 else "replicate"]
        )
        sizes = sorted(
            max(p.gathered_bytes, p.gradient_bytes) for p in self.workload.structure.packs
        )
        typical = sizes[len(sizes) // 2] if sizes else 0
        best = _Knobs(self.cuts, 0, 0, bucket, 3 * max(bucket, typical), int(layout.pipeline > 1))
        if self.score(best)[0]:
            best = min(islice(self._frontier(best), max(4, self.trials // 4)), key=self.score)
        return best

    def improve(self, best: _Knobs) -> Plan:
        improved = True
        while improved:
            improved = False
            for move in self._moves(best):
                if len(self.plans) >= self.trials:
                    break
                excess, time = self.score(best)
                if self.score(move) < (excess, time - _GAIN):
                    best, improved = move, True
                    break
        return self.plan(best)
