"""A finished plan: what was chosen, the program that follows, and what to expect of it."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from shardweave.errors import PlanError
from shardweave.plan import program as codes
from shardweave.plan.machine import Machine
from shardweave.plan.program import Choices, Op, Program
from shardweave.plan.schedules import Action, Schedule
from shardweave.plan.simulator import Prediction, Span, simulate
from shardweave.plan.workload import Workload
from shardweave.report import timeline
from shardweave.report.units import duration, size, table

FORMAT = 1


@dataclass(frozen=True)
class Plan:
    workload: Workload
    machine: Machine
    schedule: Schedule
    choices: Choices
    program: Program
    prediction: Prediction
    measured: list[Sequence[Span]] = field(default_factory=list)  # By rank, once recorded.

    def describe(self, op: Op) -> str:
        """An operation in the model's own names."""
        structure, program = self.workload.structure, self.program
        if op.code in codes.COMPUTE:
            where = f"stage {program.stage_of[op.subject]}, micro-batch {op.microbatch}"
            return f"{op.code} of {structure.segments[op.subject]} ({where})"
        if op.code.endswith((codes.SEND, codes.RECEIVE)):
            producer = Op(*program.messages[op.subject].producer, op.microbatch)
            return f"{op.code} {self.describe(producer)}"
        packs = (op.subject,) if op.code in (codes.FREE, codes.TIE) else program.buckets[op.subject]
        names = list(dict.fromkeys(structure.packs[pack].name for pack in packs))
        return f"{op.code} {', '.join(names if len(names) < 4 else [names[0], '…', names[-1]])}"

    def summary(self) -> dict[str, str]:
        prediction, choices = self.prediction, self.choices
        counts = Counter(op.code for ops in self.program.ranks for op in ops)
        gathered = [i for i, p in enumerate(self.workload.structure.packs) if p.gathered_bytes]
        levels = Counter(choices.levels)
        return {
            "layout": str(self.machine.layout),
            "schedule": f"{self.schedule.name}, {self.program.microbatches} micro-batches",
            "collectives": (
                f"{counts[codes.GATHER]} gathers, {counts[codes.REDUCE]} reductions, "
                f"{counts[codes.SEND]} sends; buckets to {size(choices.bucket_bytes)}, "
                f"{size(choices.window_bytes)} in flight"
            ),
            "kept gathered": f"{len(choices.kept.intersection(gathered))} of {len(gathered)} packs",
            "recomputed": ", ".join(f"{level} in {n} segments" for level, n in levels.items()),
            "predicted step": (
                f"{duration(prediction.step_seconds)} (compute "
                f"{duration(prediction.compute_seconds)}, bubble "
                f"{duration(prediction.bubble_seconds)}, exposed communication "
                f"{duration(prediction.exposed_seconds)})"
            ),
            "predicted peak": f"{size(prediction.peak_bytes)} ({filling(prediction)})",
        }

    def __str__(self) -> str:
        names, cuts = self.workload.structure.segments, self.choices.cuts
        stages = [
            (stage, rank, end - first, f"{names[first]} … {names[end - 1]}" if end > first else "")
            for stage, (rank, first, end) in enumerate(zip(self.schedule.placement, cuts, cuts[1:]))
        ]
        facts = "\n".join(f"{key:15} {value}" for key, value in self.summary().items())
        return f"{facts}\n\n{table(('stage', 'rank', 'segments', 'modules'), stages)}"

    def decisions(self) -> dict[str, Any]:
        """What `saved_decisions` reads."""
        structure = self.workload.structure
        return {
            "format": FORMAT,
            "layout": self.machine.layout.sizes(),
            "segments": structure.segments,
            "packs": [pack.parameters for pack in structure.packs],
            "schedule": {"name": self.schedule.name, "ranks": self.schedule.ranks},
            "choices": {**asdict(self.choices), "kept": sorted(self.choices.kept)},
        }

    def to_json(self) -> str:
        """The plan as text. Pass it, or a file that holds it, to `parallelize(plan=...)`."""
        return json.dumps(
            {
                **self.decisions(),
                "summary": self.summary(),
                "predicted": {
                    "seconds": self.prediction.step_seconds,
                    "peak_bytes": self.prediction.peak_bytes,
                },
                "buckets": self.program.buckets,
                "messages": self.program.messages,
                "ranks": self.program.ranks,
            }
        )

    def _picture(self) -> timeline.Picture:
        structure = self.workload.structure
        costs = self.workload.mixed(self.choices.levels)
        resident = self.workload.resident_bytes
        traced = simulate(self.program, structure, costs, self.machine, resident, trace=True)

        def bars(ranks: Sequence[Sequence[Span]]) -> list[list[timeline.Bar]]:
            return [
                [timeline.Bar(_kind(op), self.describe(op), start, end) for op, start, end in spans]
                for spans in ranks
            ]

        started = Counter(op[:2] for ops in self.program.ranks for op in ops)
        buckets = [
            (code, size(sum(getattr(pack, measure) for pack in packs)), count, names)
            for index, members in enumerate(self.program.buckets)
            for code, measure in (
                (codes.GATHER, "gathered_bytes"),
                (codes.REDUCE, "gradient_bytes"),
            )
            if (count := started[code, index])
            for packs in [[structure.packs[pack] for pack in members]]
            for names in [", ".join(pack.name for pack in packs)]
        ]
        return timeline.Picture(
            self.summary(), bars(traced.spans), bars(self.measured), traced.memory, buckets
        )

    def to_html(self, path: str | PathLike[str]) -> None:
        """Write one self-contained page: the timeline, memory over time and the buckets."""
        Path(path).write_text(timeline.page(self._picture()), encoding="utf-8")

    def to_perfetto(self, path: str | PathLike[str]) -> None:
        """Write the predicted step, and the measured one if any, in Chrome's trace format."""
        Path(path).write_text(timeline.trace(self._picture()), encoding="utf-8")


def _kind(op: Op) -> str:
    return "waiting" if op.code.startswith("await") else op.code


def filling(prediction: Prediction) -> str:
    parts = sorted(prediction.peak_parts.items(), key=lambda part: -part[1])
    return ", ".join(f"{name} {size(nbytes)}" for name, nbytes in parts if nbytes > 0)


def saved_decisions(
    data: Mapping[str, Any], workload: Workload, machine: Machine
) -> tuple[Schedule, Choices]:
    """What a saved plan chose, if it was made for this workload and layout."""
    structure = workload.structure
    remedy = "Leave `plan` out to make a new one."
    try:
        if data["format"] != FORMAT:
            raise PlanError(f"The plan has format {data['format']}, not {FORMAT}. {remedy}")
        for key, value in (
            ("layout", machine.layout.sizes()),
            ("segments", list(structure.segments)),
            ("packs", [list(pack.parameters) for pack in structure.packs]),
        ):
            if data[key] != value:
                raise PlanError(f"The saved plan was made for another {key.rstrip('s')}. {remedy}")
        rows = [[Action(*action) for action in row] for row in data["schedule"]["ranks"]]
        schedule, fields = Schedule(rows, data["schedule"]["name"]), data["choices"]
        schedule.check()
        choices = Choices(
            tuple(fields["cuts"]),
            tuple(fields["levels"]),
            frozenset(fields["kept"]),
            int(fields["bucket_bytes"]),
            int(fields["window_bytes"]),
            int(fields["deferred"]),
            tuple((float(f), float(b), float(w)) for f, b, w in fields["pace"]),
        )
        cuts, count = list(choices.cuts), len(structure.segments)
        if (
            cuts != sorted(cuts)
            or (len(cuts), cuts[0], cuts[-1]) != (len(schedule.placement) + 1, 0, count)
            or len(choices.levels) != count
            or len(choices.pace) != len(schedule.placement)
            or not all(0 <= seconds < math.inf for stage in choices.pace for seconds in stage)
            or not workload.costs.keys() >= set(choices.levels)
        ):
            raise ValueError("its choices do not fit its segments")
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise PlanError(f"The saved plan is damaged ({error!r}). {remedy}") from error
    return schedule, choices
