"""Makes the plan that all ranks run: estimate, search, measure what was chosen, search again."""

import functools
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from shardweave.cache import digest
from shardweave.comm.control import union
from shardweave.dump import Dump
from shardweave.errors import PlanError
from shardweave.ir import Returned
from shardweave.mesh.calibration import calibrate
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.plan import checker, lowering, saved, search
from shardweave.plan.operations import HOP
from shardweave.plan.plan import Plan
from shardweave.plan.workload import (
    LEVELS,
    Structure,
    Workload,
)
from shardweave.runtime import agreement, paths
from shardweave.runtime.agreement import PLANNING, Proposal
from shardweave.runtime.costing import Costing
from shardweave.runtime.executable import buffer_writers
from shardweave.runtime.graphs import Call, PreparedGraph
from shardweave.runtime.kernels import Kernels
from shardweave.runtime.loaded import LoadedPlan
from shardweave.runtime.options import Options, free_memory
from shardweave.runtime.paths import Path
from shardweave.runtime.requests import request_for
from shardweave.runtime.structure import structure_of
from shardweave.runtime.verdicts import Tallied
from shardweave.state.sharding import Sharding

_ROUNDS = 3


class _Need(NamedTuple):
    """Steps with equal needs run the same plan."""

    microbatches: int
    keys: frozenset[str]  # Of the graphs of all ranks.
    accumulates: bool


class Planner:
    """Owns a model's plans, each of them checked, and the same on every rank.

    The first plan places the parameters; later ones, for other graphs or counts, keep them there.
    """

    def __init__(self, sharding: Sharding, options: Options, kernels: Kernels) -> None:
        self._sharding, self._options, self._kernels = sharding, options, kernels
        self._mesh = mesh = sharding.mesh
        self._machine = calibrate(mesh)
        if mesh.hardware.is_asynchronous:
            _connect_neighbours(mesh)
        self.budget = options.budget or min(mesh.control.share(PLANNING, free_memory(sharding)))
        self.first: Plan | None = None
        self._loaded: dict[_Need, LoadedPlan] = {}

    def load(self, calls: Sequence[Call], proposals: Sequence[Proposal]) -> LoadedPlan:
        """The plan for what all ranks have proposed. Making a new one is a collective."""
        need = _Need(
            max(proposal.microbatches for proposal in proposals),
            frozenset(key for proposal in proposals for key in proposal.keys),
            any(proposal.accumulates for proposal in proposals),
        )
        if need not in self._loaded:
            loaded = self._loaded.get(need._replace(accumulates=False))
            if loaded is None or not self._has_room_to_accumulate(loaded.plan):
                with torch.autocast(self._mesh.device.type, enabled=False):
                    plan = self._plan(calls, need)
                tallied = Tallied.of_all(self._mesh, PLANNING, calls)
                loaded = LoadedPlan(plan, self._sharding, tallied)
            self._loaded[need] = loaded
        return self._loaded[need]

    def _has_room_to_accumulate(self, plan: Plan) -> bool:
        """A step holds its own gradients apart, beside any that are still in `.grad`."""
        return search.fits(plan, self.budget - _gradient_bytes(plan.workload.structure, plan))

    def _plan(self, calls: Sequence[Call], need: _Need) -> Plan:
        path = self._covering_path(calls)
        agreement.require_same_parameters(self._sharding, path)
        structure = structure_of(path, self._sharding)
        costing = Costing(self._mesh, calls, path.segments, self._kernels)
        workload = self._estimate(structure, costing, self._resident(structure, calls, need))
        eager = {name: why for call in calls for name, why in call.prepared.graph.eager.items()}
        workload = replace(workload, eager=self._mesh.control.fold(PLANNING, eager, operator.or_))
        workload = replace(workload, notes=self._notes(calls))
        request = request_for(
            structure, need.microbatches, self.budget, self._options, self._sharding, self.first
        )
        if structure.slot_before:
            own = any(call.prepared.is_sequential for call in calls)
            request = replace(request, is_sequential=self._mesh.control.fold(PLANNING, own, max))
        plan = self._choose(workload, request)
        for _ in range(_ROUNDS if structure.training else 0):
            if not costing.measure(plan):
                break
            plan = self._choose(replace(workload, costs=costing.corrected(workload.costs)), request)
        self._require_fit(plan, need)
        self._verify(plan, [call.prepared for call in costing.calls])
        return plan

    def _notes(self, calls: Sequence[Call]) -> dict[str, dict[str, str]]:
        """Those of all graphs of all ranks."""
        own = functools.reduce(_merged_notes, (call.prepared.graph.notes for call in calls))
        return dict(self._mesh.control.fold(PLANNING, own, _merged_notes))

    def _covering_path(self, calls: Sequence[Call]) -> Path:
        """One that every micro-batch of every rank can follow."""
        ranks = agreement.paths_of_all(self._mesh, (call.prepared.path for call in calls))
        segments = paths.covering_segments(ranks)
        if self.first and all(self._fits_stages(path, self.first) for path in ranks):
            segments = self.first.workload.structure.segments
        ranks = {path.within(segments): rank for path, rank in ranks.items()}
        agreement.require_same_collectives(ranks)
        return paths.union(list(ranks))

    def _fits_stages(self, path: Path, placed: Plan) -> bool:
        """Whether a path just skips some of a pipeline's segments, and so can keep its schedule."""
        segments = placed.workload.structure.segments
        if self._mesh.layout.pipeline == 1 or paths.places_in(segments, path.segments) is None:
            return False
        owners = {parameter.name: parameter.owners for parameter in self._sharding.parameters}
        return all(
            placed.program.rank_of[use.part.segment] in owners[use.parameter]
            for use in path.within(segments).uses
        )

    def _resident(self, structure: Structure, calls: Sequence[Call], need: _Need) -> int:
        nbytes = sum(buffer.tensor.nbytes for buffer in self._sharding.buffers)
        nbytes += sum(tensor.nbytes for call in calls for tensor in call.inputs)
        outputs = (o for call in calls for o in call.prepared.graph.outputs)
        returned = sum(o.operands[0].value.meta.nbytes for o in outputs if isinstance(o, Returned))
        nbytes += 2 * returned  # They are copied once, to be sent or joined.
        return nbytes + (_gradient_bytes(structure, self.first) if need.accumulates else 0)

    def _estimate(self, structure: Structure, costing: Costing, resident: int) -> Workload:
        options = self._options
        fixed = {
            segment: options.fixed_levels[name]
            for segment, name in enumerate(structure.segments)
            if name in options.fixed_levels
        }
        levels = [*options.levels, *fixed.values()]
        if self._saved_plan is not None:
            levels += LEVELS
        costs, resident = costing.estimate(
            levels, self._machine.device, options.compiling, resident
        )
        return Workload(structure, costs, resident, fixed)

    @property
    def _saved_plan(self) -> Mapping[str, Any] | None:
        """The user's, which stands in for the first search only."""
        return None if self.first else self._options.saved

    def _choose(self, workload: Workload, request: search.Request) -> Plan:
        machine, control = self._machine, self._mesh.control
        if self._saved_plan is not None:
            schedule, choices = saved.from_data(self._saved_plan, workload, machine.layout)
            if schedule.microbatches != request.microbatches:
                raise PlanError(
                    f"The saved plan is for {schedule.microbatches} micro-batches, not "
                    f"{request.microbatches}. Leave `plan` out to make a new one."
                )
            if choices.paired and request.is_sequential:
                raise PlanError(
                    "The saved plan runs micro-batches in pairs, but this step updates state or "
                    "runs a module eagerly, so they must go in order. Leave `plan` out to make a "
                    "new one."
                )
            return search.assemble(workload, machine, schedule, choices)
        # One rank searches. On cores that ranks share, all doing so would take as many times longer.
        with control.together(PLANNING):
            found = None if control.index else search.closest(workload, machine, request)
        (data,) = control.fold(PLANNING, [found.decisions()] if found else [], union)
        if found:
            return found
        schedule, choices = saved.from_data(data, workload, machine.layout)
        return search.assemble(workload, machine, schedule, choices, request.owners)

    def _require_fit(self, plan: Plan, need: _Need) -> None:
        try:
            search.require_fit(plan, self.budget)
        except PlanError as error:
            if not need.accumulates:
                raise
            raise PlanError(
                f"{error} That counts an earlier step's gradients, which .grad still holds. Call "
                "zero_grad() first, or accumulate within one step(microbatches=[...])."
            ) from None

    def _verify(self, plan: Plan, graphs: Sequence[PreparedGraph]) -> None:
        program, structure = plan.program, plan.workload.structure
        if dump := Dump.open("plan"):
            dump.write("summary", plan)
            dump.write("program", program)
        users = lowering.users(structure, program.rank_of)
        for group, needed_on, owners in zip(structure.groups, users, program.owners):
            if not set(needed_on) <= set(owners):
                raise PlanError(
                    f"This step uses {group.parameters[0]} on pipeline ranks {needed_on}, but the "
                    f"example batch placed it on {owners}. Pass an example that takes the same path."
                )
        checker.check(program)
        listed = [
            [(op.code, op.subject, microbatch) for op, microbatch in own] for own in program.ranks
        ]
        self._mesh.control.agree(PLANNING, {"the plan": digest(listed)})
        own: dict[str, int] = {}
        with self._mesh.control.together(PLANNING):
            for prepared in graphs:
                own |= buffer_writers(prepared.regions(plan.choices.levels), program)
        writers = self._mesh.control.fold(PLANNING, own, operator.or_)
        for buffer in self._sharding.buffers:
            buffer.owner = writers.get(buffer.name, buffer.owner)


def _merged_notes(
    first: dict[str, dict[str, str]], second: dict[str, dict[str, str]]
) -> dict[str, dict[str, str]]:
    return {key: second.get(key, {}) | first.get(key, {}) for key in first | second}


def _connect_neighbours(mesh: ParallelMesh) -> None:
    """Communicators take device memory, so the usual ones must exist before what is free is read."""
    last = mesh.layout.pipeline - 1
    if not last:
        return
    hops = {*pairwise(range(last + 1)), (last, 0)}
    for ends in sorted(hops | {hop[::-1] for hop in hops}):
        if mesh.pipeline_rank in ends:
            mesh.between(ends, HOP)
    if mesh.pipeline_rank in (0, last):  # For a head that is tied to the embedding.
        mesh.between((0, last))


def _gradient_bytes(structure: Structure, placed: Plan | None) -> int:
    """Of the rank that has the most. `placed` says which stage holds each parameter."""
    owners: dict[str, Sequence[int]] = {}
    if placed:
        for group, ranks in zip(placed.workload.structure.groups, placed.program.owners):
            owners.update(dict.fromkeys(group.parameters, ranks))
    by_rank: Counter[int] = Counter()
    for group in structure.groups:
        for rank in owners.get(group.parameters[0], [0]):
            by_rank[rank] += group.trained_bytes
    return max(by_rank.values(), default=0)
