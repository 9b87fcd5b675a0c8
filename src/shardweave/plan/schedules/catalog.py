"""The named schedules: where each puts its stages, its memory limit, and how it is made."""

import math

from shardweave.errors import PlanError, suggest
from shardweave.plan.schedules import classic
from shardweave.plan.schedules.model import Costs, Schedule, StageCosts, per_stage
from shardweave.plan.schedules.search import Problem, search

NAMES = ("gpipe", "1f1b", "interleaved", "zb1p", "zb2p", "zbv", "v-half", "v-min")
_V_SHAPED = ("zbv", "v-half", "v-min")
_FULL_EFFORT = 2_000_000  # Placed actions: see `search`.


def placement(name: str, ranks: int) -> tuple[int, ...]:
    """The rank of each stage under the named schedule."""
    if name not in NAMES:
        raise PlanError(f"There is no schedule {name!r}. {suggest(name, [*NAMES, 'auto'])}")
    line = tuple(range(ranks))
    if name in _V_SHAPED:
        return line + line[::-1]
    return line + line if name == "interleaved" else line


def _default_limit(name: str, ranks: int) -> float:
    """The activations that a rank may hold, in units of one stage's F."""
    return {
        "zb1p": ranks,
        "zb2p": 2 * ranks,
        "zbv": 2 * ranks,
        "v-half": 2 * math.ceil((ranks + 1) / 2),
        "v-min": 2 * math.ceil((ranks + 2) / 3),
    }.get(name, math.inf)


def _problem(
    name: str, ranks: int, microbatches: int, costs: StageCosts, limit: float | None
) -> Problem:
    if ranks < 1 or microbatches < 1:
        raise PlanError(f"ranks={ranks}, microbatches={microbatches}: both must be at least 1.")
    stages = placement(name, ranks)
    limit = _default_limit(name, ranks) if limit is None else limit
    if not limit >= len(stages) // ranks:  # NaN is refused too.
        raise PlanError(
            f"activation_limit={limit} cannot hold one micro-batch. "
            f"{name} needs at least {len(stages) // ranks}."
        )
    return Problem(stages, microbatches, per_stage(costs, len(stages)), limit)


def make(
    name: str,
    ranks: int,
    microbatches: int,
    costs: StageCosts,
    limit: float | None = None,
    *,
    effort: int = _FULL_EFFORT,
    by_finish: bool = False,
) -> Schedule:
    """The named schedule. `effort` and `by_finish` are those of `search`, if it is searched."""
    problem = _problem(name, ranks, microbatches, costs, limit)
    if seeds := _seeds(name, problem):
        return Schedule(search(problem, seeds, effort=effort, by_finish=by_finish), name)
    order = _fixed_order(name, ranks, microbatches)
    schedule = Schedule(classic.with_immediate_weights(order), name)
    if (peak := schedule.peak_activations(costs)) > problem.limit:
        raise PlanError(
            f"{name} holds {peak:g} activations, over activation_limit={limit}. "
            "Raise the limit, or use a searched schedule such as zb1p or zbv."
        )
    return schedule


def _seeds(name: str, problem: Problem) -> list[classic.Order]:
    """The orders that the search starts from. There are none if the schedule is not searched."""
    if name in _V_SHAPED:
        return [classic.v_shape(problem.ranks, problem.microbatches)]
    if name not in ("zb1p", "zb2p"):
        return []
    seeds = []
    for factor in (1, 2):  # The warm-up of 1F1B, and one twice as long.
        warmups = [int(min(factor * n, problem.limit - 1)) for n in _later_ranks(problem.ranks)]
        seeds.append(classic.one_forward_one_backward(warmups, problem.microbatches))
    return seeds


def _fixed_order(name: str, ranks: int, microbatches: int) -> classic.Order:
    if name == "interleaved":
        return classic.interleaved(ranks, microbatches)
    warmups = [microbatches] * ranks if name == "gpipe" else _later_ranks(ranks)
    return classic.one_forward_one_backward(warmups, microbatches)


def _later_ranks(ranks: int) -> list[int]:
    """How many ranks follow each one, which is its number of warm-up forwards under 1F1B."""
    return [ranks - 1 - rank for rank in range(ranks)]


def build(
    name: str,
    *,
    ranks: int,
    microbatches: int,
    costs: StageCosts = None,
    activation_limit: float | None = None,
) -> Schedule:
    """A schedule as data. `costs` is one `Costs` for all stages, or one for each."""
    if name != "auto":
        return make(name, ranks, microbatches, costs, activation_limit)
    if costs is not None and not isinstance(costs, Costs):
        raise PlanError("'auto' chooses the number of stages, so pass one Costs for a whole rank.")
    # Costs and limit describe one stage per rank; a V cuts each of those in two.
    full = costs or Costs(1, 1, 1)
    forward, backward_input, backward_weight = (full.time(kind) / 2 for kind in "FBW")
    half = Costs(forward, backward_input, backward_weight, full.send, full.kept)
    limit = ranks if activation_limit is None else activation_limit
    straight = make("zb1p", ranks, microbatches, full, limit)
    v_shaped = make("zbv", ranks, microbatches, half, 2 * limit)
    return v_shaped if v_shaped.span(half) < straight.span(full) else straight


def lower_bound(
    name: str,
    *,
    ranks: int,
    microbatches: int,
    costs: StageCosts = None,
    activation_limit: float | None = None,
) -> float:
    """A span that no schedule with the same stages and memory limit can beat."""
    return _problem(name, ranks, microbatches, costs, activation_limit).lower_bound()
