"""Makes the plan that all ranks run: estimate, search, measure what was chosen, search again."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from shardweave.capture.graph_cache import Call, CapturedGraph
from shardweave.comm.control import union
from shardweave.errors import PlanError
from shardweave.mesh.calibration import calibrate
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.plan import checker, lowering, restaging, search
from shardweave.plan.machine import Device
from shardweave.plan.plan import Plan, saved_decisions
from shardweave.plan.schedules import Schedule, catalog
from shardweave.plan.workload import Cost, Structure, Task, Workload, costs_from_data, costs_to_data
from shardweave.runtime.executable import buffer_writers, regions_of, routine_of
from shardweave.runtime.kernels import Kernels
from shardweave.runtime.measuring import measure
from shardweave.runtime.options import Options, free_memory
from shardweave.runtime.workloads import estimate, structure_of
from shardweave.state.sharding import Sharding

_OCCASION = "planning a step"
_ROUNDS = 3
_WITNESSES = 4  # Timings come from the data ranks this near to the one with the most work.

Costs = dict[str, dict[Task, Cost]]


def structure(variant: CapturedGraph, sharding: Sharding) -> Structure:
    regions = regions_of(variant, ["none"] * len(variant.graph.segments))
    return structure_of(variant.graph, regions, sharding)


def fixed_levels(segments: Sequence[str], options: Options) -> dict[int, str]:
    return {
        at: options.fixed_levels[n] for at, n in enumerate(segments) if n in options.fixed_levels
    }


def estimates(variant: CapturedGraph, levels: Sequence[str], device: Device, fused: bool) -> Costs:
    count = len(variant.graph.segments)
    return {
        level: {
            task: estimate(r, device, fused)
            for task, r in regions_of(variant, [level] * count).items()
        }
        for level in dict.fromkeys(levels)
    }


def _connect_neighbours(mesh: ParallelMesh) -> None:
    """Communicators take device memory, so the usual ones must exist before what is free is read."""
    last, own = mesh.layout.pipeline - 1, mesh.pipeline_rank
    hops = {*pairwise(range(last + 1)), (last, 0)} if last else set()
    for ends in sorted(hops | {hop[::-1] for hop in hops}):
        if own in ends:
            mesh.between(ends, "hop")
    if last and own in (0, last):  # For a head that is tied to the embedding.
        mesh.between((0, last))


class Planner:
    """The first plan places the parameters; later ones, for other graphs or counts, keep them there."""

    def __init__(self, sharding: Sharding, options: Options, kernels: Kernels) -> None:
        self.sharding, self.options, self.kernels = sharding, options, kernels
        self.mesh = sharding.mesh
        self.machine = calibrate(self.mesh)
        if self.mesh.hardware.is_asynchronous:
            _connect_neighbours(self.mesh)
        self.budget = options.budget or min(
            self.mesh.control.share(_OCCASION, free_memory(sharding))
        )
        self.first: Plan | None = None

    def has_room_to_accumulate(self, plan: Plan) -> bool:
        """A step holds its own gradients apart, beside any that are still in `.grad`."""
        return search.fits(plan, self.budget - _gradient_bytes(plan.workload.structure, plan))

    def plan(
        self, calls: Sequence[Call], agreed: Structure, microbatches: int, accumulates: bool
    ) -> Plan:
        control, options = self.mesh.control, self.options
        sizes = [sum(tensor.numel() for tensor in call.given) for call in calls]
        call = calls[sizes.index(max(sizes))]
        largest = control.share(_OCCASION, max(sizes))
        leader = largest.index(max(largest))  # The rank with the most work speaks for all.
        fixed = fixed_levels(agreed.segments, options)
        levels = [*options.levels, *fixed.values()]
        if options.saved and not self.first:
            levels += ("none", "cheap", "full")
        estimated = estimates(call.variant, levels, self.machine.device, options.compiling)
        resident = sum(b.tensor.nbytes for b in self.sharding.buffers)
        resident += sum(tensor.nbytes for each in calls for tensor in each.given)
        resident += _gradient_bytes(agreed, self.first) if accumulates else 0
        spoken = [costs_to_data(estimated), resident] if control.index == leader else None
        data, resident = control.share(_OCCASION, spoken)[leader]
        workload = Workload(agreed, costs_from_data(data), resident, fixed)
        request = self._request(agreed, microbatches)
        plan = self._choose(workload, request)
        measured: dict[tuple[str, Task], Sequence[float]] = {}
        for _ in range(_ROUNDS if agreed.training else 0):
            found = self._measure(call, plan, leader % self.mesh.data.size)
            if found.keys() <= measured.keys():
                break
            measured = {**found, **measured}
            plan = self._choose(
                replace(workload, costs=_corrected(workload.costs, measured)), request
            )
        try:
            search.require_fit(plan, self.budget)
        except PlanError as error:
            if not accumulates:
                raise
            raise PlanError(
                f"{error} That counts an earlier step's gradients, which .grad still holds. Call "
                "zero_grad() first, or accumulate within one step(microbatches=[...])."
            ) from None
        self._verify(plan, call.variant)
        return plan

    def _choose(self, workload: Workload, request: search.Request) -> Plan:
        if self.options.saved and not self.first:
            decisions = saved_decisions(self.options.saved, workload, self.machine)
            if decisions[0].microbatches != request.microbatches:
                raise PlanError(
                    f"The saved plan is for {decisions[0].microbatches} micro-batches, not "
                    f"{request.microbatches}. Leave `plan` out to make a new one."
                )
            return search.assemble(workload, self.machine, *decisions)
        # One rank searches. On cores that ranks share, all doing so would take as many times longer.
        control, found = self.mesh.control, None
        with control.together(_OCCASION):
            if not control.index:
                found = search.closest(workload, self.machine, request)
        (data,) = control.fold(_OCCASION, [found.decisions()] if found else [], union)
        return found or search.assemble(
            workload, self.machine, *saved_decisions(data, workload, self.machine), request.owners
        )

    def _request(self, agreed: Structure, microbatches: int) -> search.Request:
        options, first = self.options, self.first
        schedule = options.schedule
        cuts = owners = None
        if first and self.machine.layout.pipeline > 1:
            named = {parameter.name: parameter for parameter in self.sharding.parameters}
            owners = [named[pack.parameters[0]].owners for pack in agreed.packs]
            cuts, schedule = (
                first.choices.cuts,
                schedule if isinstance(schedule, Schedule) else first.schedule.name,
            )
            if schedule not in catalog.NAMES:
                schedule = first.schedule
            if first.workload.structure.segments != agreed.segments:
                cuts, placement = restaging.stages(agreed, owners, self.machine.layout.pipeline)
                if placement != first.schedule.placement:
                    schedule = restaging.in_waves(placement, microbatches)
        elif options.split_points and self.machine.layout.pipeline > 1:
            cuts = self._cuts(agreed.segments)
        if isinstance(schedule, Schedule):
            if microbatches > schedule.microbatches:
                raise PlanError(
                    f"This step has {microbatches} micro-batches, but the schedule only "
                    f"{schedule.microbatches}. Pass fewer, or a schedule's name."
                )
            schedule = schedule.first(microbatches)
        return search.Request(microbatches, schedule, cuts, owners, options.levels, self.budget)

    def _cuts(self, segments: Sequence[str]) -> tuple[int, ...]:
        options, ranks = self.options, self.machine.layout.pipeline
        starts = []
        for point in options.split_points:
            inside = [at for at, name in enumerate(segments) if f"{name}.".startswith(f"{point}.")]
            if not inside:
                raise PlanError(
                    f"The split point {point} reads no parameter in the step. Name one that does."
                )
            starts.append(inside[0])
        allowed = [ranks, 2 * ranks]
        if isinstance(options.schedule, Schedule):
            allowed = [len(options.schedule.placement)]
        elif options.schedule != "auto":
            allowed = [len(catalog.placement(options.schedule, ranks))]
        if len(starts) + 1 not in allowed:
            needed = " or ".join(str(stages - 1) for stages in allowed)
            raise PlanError(f"Got {len(starts)} split points, but this schedule needs {needed}.")
        return 0, *sorted(starts), len(segments)

    def _measure(
        self, call: Call, plan: Plan, data_rank: int
    ) -> dict[tuple[str, Task], Sequence[float]]:
        """Each rank measures what the plan gives it. That holds for all regions of equal work."""
        variant, control = call.variant, self.mesh.control
        levels, rank_of = plan.choices.levels, plan.program.rank_of
        signatures, own = {}, {}
        # All ranks finish compiling first, or a compiler would slow down another rank's timing.
        with control.together("compiling regions"):
            for level in sorted(set(levels)):
                for task, region in regions_of(variant, [level] * len(levels)).items():
                    if not region.nodes and not region.sinks:
                        continue
                    routine = routine_of(variant, region)
                    signature = signatures[level, task] = routine.signature(call.sizes)
                    is_here = rank_of[task.segment] == self.mesh.pipeline_rank
                    if is_here and level == levels[task.segment] and signature not in own:
                        own[signature] = routine.prepare(self.kernels)
        with control.together("timing regions"):
            results = measure(own, call, self.kernels.compiling, self.mesh.hardware)
        rows = [(*key, results[name]) for key, name in signatures.items() if name in results]
        is_witness = abs(self.mesh.data.index - data_rank) < _WITNESSES
        shared = control.share(_OCCASION, rows if is_witness else [])
        slowest: dict[tuple[str, Task], Sequence[float]] = {}  # A step waits for its slowest rank.
        for level, task, figures in (row for rows in shared for row in rows):
            key = level, Task(*task)
            slowest[key] = list(map(max, figures, slowest.get(key, figures)))
        return slowest

    def _verify(self, plan: Plan, variant: CapturedGraph) -> None:
        agreed, program = plan.workload.structure, plan.program
        for pack, users, owners in zip(
            agreed.packs, lowering.users(agreed, program.rank_of), program.owners
        ):
            if not set(users) <= set(owners):
                raise PlanError(
                    f"This step uses {pack.parameters[0]} on pipeline ranks {users}, but the example "
                    f"batch placed it on {owners}. Pass an example that takes the same path."
                )
        checker.check(program, agreed)
        self.mesh.control.agree(
            _OCCASION, {"the plan": [list(map(str, ops)) for ops in program.ranks]}
        )
        for buffer, rank in buffer_writers(
            regions_of(variant, plan.choices.levels), program
        ).items():
            buffer.owner = rank


def _gradient_bytes(structure: Structure, placed: Plan | None) -> int:
    """Of the rank that has the most. `placed` says which stage holds each parameter."""
    owners: dict[str, Sequence[int]] = {}
    if placed:
        for pack, ranks in zip(placed.workload.structure.packs, placed.program.owners):
            owners.update(dict.fromkeys(pack.parameters, ranks))
    by_rank: Counter[int] = Counter()
    for pack in structure.packs:
        by_rank.update(dict.fromkeys(owners.get(pack.parameters[0], [0]), pack.trained_bytes))
    return max(by_rank.values(), default=0)


def _corrected(
    costs: Mapping[str, Mapping[Task, Cost]], measured: Mapping[tuple[str, Task], Sequence[float]]
) -> Costs:
    """Measured costs where there are any; elsewhere estimates, scaled by how far off those were."""
    expected = sum(costs[level][task].seconds for level, task in measured)
    scale = sum(seconds for seconds, _ in measured.values()) / expected if expected else 1.0

    def corrected(level: str, task: Task, cost: Cost) -> Cost:
        seconds, peak = measured.get((level, task), (cost.seconds * scale, cost.peak_bytes))
        return replace(cost, seconds=seconds, peak_bytes=max(int(peak), 3 * cost.wire_bytes))

    return {
        level: {task: corrected(level, task, cost) for task, cost in table.items()}
        for level, table in costs.items()
    }
