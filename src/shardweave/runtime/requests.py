"""From the user's options, and from where parameters already lie, to what the search is asked."""

from collections.abc import Sequence
from dataclasses import replace

from shardweave.errors import PlanError
from shardweave.plan import restaging
from shardweave.plan.plan import Plan
from shardweave.plan.schedules import Schedule, catalog
from shardweave.plan.search import Request
from shardweave.plan.workload import Structure
from shardweave.runtime.options import Options
from shardweave.state.sharding import Sharding


def request_for(
    structure: Structure,
    microbatches: int,
    budget: int,
    options: Options,
    sharding: Sharding,
    first: Plan | None,
) -> Request:
    """`first` is the plan that placed the parameters, once there is one."""
    request = Request(microbatches, options.schedule, levels=options.levels, budget=budget)
    ranks = sharding.mesh.layout.pipeline
    if ranks > 1 and first:
        request = _in_place(request, structure, sharding, first)
    elif ranks > 1 and options.split_points:
        request = replace(request, cuts=_cuts(structure.segments, options, ranks))
    if not isinstance(request.schedule, Schedule):
        return request
    if microbatches > request.schedule.microbatches:
        raise PlanError(
            f"This step has {microbatches} micro-batches, but the schedule only "
            f"{request.schedule.microbatches}. Pass fewer, or a schedule's name."
        )
    return replace(request, schedule=request.schedule.first(microbatches))


def _in_place(request: Request, structure: Structure, sharding: Sharding, first: Plan) -> Request:
    """Keep every parameter on the ranks that store it."""
    named = {parameter.name: parameter for parameter in sharding.parameters}
    owners = [named[group.parameters[0]].owners for group in structure.groups]
    cuts, name = first.choices.cuts, first.schedule.name
    is_named = name in catalog.NAMES and not isinstance(request.schedule, Schedule)
    schedule: str | Schedule = name if is_named else first.schedule
    if first.workload.structure.segments != structure.segments:
        cuts, placement = restaging.stages(structure, owners, sharding.mesh.layout.pipeline)
        if placement != first.schedule.placement:
            schedule = restaging.in_waves(placement, request.microbatches)
    return replace(request, schedule=schedule, cuts=cuts, owners=owners)


def _cuts(segments: Sequence[str], options: Options, ranks: int) -> tuple[int, ...]:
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
