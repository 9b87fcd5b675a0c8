"""What a pipeline schedule is, and the rules a valid one keeps."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import NamedTuple

from shardweave.errors import PlanError


class Action(NamedTuple):
    """One pass of one stage: forward (F), input gradient (B) or weight gradient (W)."""

    kind: str
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.kind}(stage {self.stage}, micro-batch {self.microbatch})"

    def needs(self, stages: int) -> "Action | None":
        """The action whose result this one consumes."""
        kind, stage, microbatch = self
        if kind == "F":
            return Action("F", stage - 1, microbatch) if stage else None
        if kind == "W":
            return Action("B", stage, microbatch)
        if stage == stages - 1:
            return Action("F", stage, microbatch)
        return Action("B", stage + 1, microbatch)


@dataclass(frozen=True)
class Costs:
    """The time of one stage's passes and of one hop between ranks.

    F holds one unit of activation memory, B frees all but `kept`, and W frees the rest.
    """

    forward: float
    backward_input: float
    backward_weight: float
    send: float = 0
    kept: float = 0.5

    def __post_init__(self) -> None:
        if not all(0 <= value < math.inf for value in astuple(self)) or self.kept > 1:
            raise PlanError(f"{self}: times must be finite and not negative, and kept in 0..1.")

    def time(self, kind: str) -> float:
        if kind == "F":
            return self.forward
        return self.backward_input if kind == "B" else self.backward_weight

    def memory(self, kind: str) -> float:
        """By how much a pass changes the activation memory held."""
        if kind == "F":
            return 1
        return self.kept - 1 if kind == "B" else -self.kept


StageCosts = Costs | Sequence[Costs] | None


def per_stage(costs: StageCosts, stages: int) -> list[Costs]:
    """One `Costs` for each stage. By default F, B and W each take one unit of time."""
    if costs is None or isinstance(costs, Costs):
        return [costs or Costs(1, 1, 1)] * stages
    if len(costs) != stages:
        raise PlanError(f"Got costs for {len(costs)} stages, but the schedule has {stages}.")
    return list(costs)


@dataclass(frozen=True)
class Schedule:
    """The order of a pipeline's actions: `ranks[r]` lists those of rank r.

    In a valid one, each stage stays on one rank, each F, B and W of each stage and micro-batch
    appears once, and no ranks wait for each other in a cycle. Only `check` enforces that.
    """

    ranks: Sequence[Sequence[Action]]
    name: str = "custom"

    @property
    def placement(self) -> tuple[int, ...]:
        """The rank of each stage."""
        owner = {action.stage: rank for rank, row in enumerate(self.ranks) for action in row}
        return tuple(owner[stage] for stage in range(len(owner)))

    @property
    def microbatches(self) -> int:
        return 1 + max(action.microbatch for row in self.ranks for action in row)

    def first(self, microbatches: int) -> "Schedule":
        """The same order for fewer micro-batches."""
        rows = [
            [action for action in row if action.microbatch < microbatches] for row in self.ranks
        ]
        return Schedule(rows, self.name)

    def check(self) -> None:
        """Refuse a schedule that could not run to its end, naming the fault."""
        stages = self._check_rows()
        self._check_each_appears_once(stages)
        self.timeline()  # It raises on a deadlock.

    def _check_rows(self) -> int:
        """Refuse empty rows, malformed actions and a stage on two ranks. Returns the stage count."""
        owner: dict[int, int] = {}
        for rank, row in enumerate(self.ranks):
            if not row:
                raise PlanError(f"Rank {rank} has no actions. Give every rank a stage.")
            for action in row:
                if action.kind not in ("F", "B", "W") or min(action.stage, action.microbatch) < 0:
                    raise PlanError(f"{action} is no action: use F, B or W, and count from 0.")
                if owner.setdefault(action.stage, rank) != rank:
                    raise PlanError(
                        f"Stage {action.stage} runs on ranks {owner[action.stage]} and {rank}. "
                        "Keep each stage on one rank."
                    )
        if not owner:
            raise PlanError("The schedule is empty. Give one row of actions per rank.")
        return max(owner) + 1

    def _check_each_appears_once(self, stages: int) -> None:
        counts = Counter(action for row in self.ranks for action in row)
        for microbatch in range(self.microbatches):
            for stage in range(stages):
                for action in (Action(kind, stage, microbatch) for kind in "FBW"):
                    if counts[action] != 1:
                        fault = "repeats" if counts[action] else "is missing"
                        raise PlanError(f"The schedule {fault} {action}. List it exactly once.")

    def timeline(self, costs: StageCosts = None) -> dict[Action, tuple[float, float]]:
        """When each action starts and ends, if it runs as early as it can."""
        placement = self.placement
        stage_costs = per_stage(costs, len(placement))
        times: dict[Action, tuple[float, float]] = {}
        position, clock = [0] * len(self.ranks), [0.0] * len(self.ranks)
        blocked: dict[Action, int] = {}  # The rank that waits for each action.
        runnable = list(range(len(self.ranks)))
        while runnable:
            rank = runnable.pop()
            row = self.ranks[rank]
            while position[rank] < len(row):
                action, start = row[position[rank]], clock[rank]
                if needed := action.needs(len(placement)):
                    if needed not in times:
                        if placement[needed.stage] != rank:
                            blocked[needed] = rank
                        break
                    hop = stage_costs[needed.stage].send if placement[needed.stage] != rank else 0
                    start = max(start, times[needed][1] + hop)
                clock[rank] = start + stage_costs[action.stage].time(action.kind)
                times[action] = (start, clock[rank])
                position[rank] += 1
                if action in blocked:
                    runnable.append(blocked.pop(action))
        if len(times) < sum(map(len, self.ranks)):
            raise PlanError(f"The schedule deadlocks: {'; '.join(self._cycle(position))}.")
        return times

    def _cycle(self, position: Sequence[int]) -> list[str]:
        """The waits that form a cycle, given the position at which each rank is stuck."""
        placement = self.placement
        rank = next(r for r, row in enumerate(self.ranks) if position[r] < len(row))
        waits: dict[int, str] = {}
        while rank not in waits:
            action = self.ranks[rank][position[rank]]
            needed = action.needs(len(placement))
            assert needed is not None
            owner = placement[needed.stage]
            waits[rank] = f"rank {rank}'s {action} needs {needed}, which rank {owner} runs later"
            rank = owner
        # Ranks met before the repeated one wait for the cycle, but are no part of it.
        first = list(waits).index(rank)
        return list(waits.values())[first:]

    def span(self, costs: StageCosts = None) -> float:
        """The longest time any rank takes from its first action's start to its last one's end."""
        times = self.timeline(costs)
        return max(times[row[-1]][1] - times[row[0]][0] for row in self.ranks)

    def bubble_rate(self, costs: StageCosts = None) -> float:
        """The share of the longest span in which even the busiest rank is idle."""
        stage_costs = per_stage(costs, len(self.placement))
        work = max(sum(stage_costs[a.stage].time(a.kind) for a in row) for row in self.ranks)
        span = self.span(costs)
        return 1 - work / span if span else 0.0

    def peak_activations(self, costs: StageCosts = None) -> float:
        """The most activation memory that any rank holds, in units of one stage's F."""
        stage_costs = per_stage(costs, len(self.placement))
        peak = 0.0
        for row in self.ranks:
            held = 0.0
            for action in row:
                held += stage_costs[action.stage].memory(action.kind)
                peak = max(peak, held)
        return round(peak, 6)

    @classmethod
    def from_csv(cls, text: str) -> "Schedule":
        """Read PyTorch's form: a row per rank, of cells such as 0F1, 0I1, 0W1, or 0B1 for both."""
        rows = []
        for line, cells in enumerate(csv.reader(io.StringIO(text.lstrip("\ufeff"))), start=1):
            row: list[Action] = []
            for cell in filter(None, (part.strip() for c in cells for part in c.split(";"))):
                if match := re.fullmatch(r"(\d+)([FIBW])(\d+)", cell.upper()):
                    kinds = {"I": "B", "B": "BW"}.get(match[2], match[2])
                    row += [Action(kind, int(match[1]), int(match[3])) for kind in kinds]
                elif not _COMMUNICATION.fullmatch(cell):
                    raise PlanError(
                        f"Line {line} of the schedule: {cell!r} is no action. "
                        "Write stage, then F, I, W or B, then micro-batch, as in 0F1."
                    )
            if row:
                rows.append(row)
        schedule = cls(rows)
        schedule.check()
        return schedule


# PyTorch's lowered schedules list communication too; the planner places its own.
_COMMUNICATION = re.compile(r"\d+((SEND|RECV)_[FB]\d+|UNSHARD|RESHARD|REDUCE_GRAD)")
