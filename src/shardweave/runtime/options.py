"""The options of `parallelize`, checked, in the planner's terms."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from shardweave.errors import PlanError, UsageError, suggest
from shardweave.plan.machine import parse_bytes
from shardweave.plan.plan import Plan
from shardweave.plan.schedules import Action, Schedule, catalog
from shardweave.plan.workload import LEVELS
from shardweave.runtime.kernels import wants_compiling
from shardweave.state.sharding import Sharding
from shardweave.wrap import names, policies

# With this many blocks for each pipeline rank, cuts between whole blocks balance well.
_EVEN_ENOUGH = 8

SavedPlan = Plan | str | os.PathLike[str]  # A plan, its JSON, or a file that holds that.


@dataclass(frozen=True)
class Options:
    """Every rank has the same, or `parallelize` refuses to start."""

    microbatches: int
    schedule: str | Schedule
    levels: tuple[str, ...]  # Of recomputation: those the planner may choose from.
    fixed_levels: dict[str, str]  # By module, where the user has chosen.
    budget: int | None
    compiling: bool
    split_points: tuple[str, ...]
    saved: dict[str, Any] | None

    @classmethod
    def check(
        cls,
        sharding: Sharding,
        *,
        microbatches: int = 1,
        schedule: object = "auto",
        recompute: object = "auto",
        memory_budget: int | str | None = None,
        compile: bool | str = "auto",
        split_points: Sequence[str] = (),
        plan: SavedPlan | None = None,
    ) -> "Options":
        if type(microbatches) is not int or microbatches < 1:
            raise UsageError(f"microbatches={microbatches!r}: give a whole number from 1 up.")
        compiling = wants_compiling(compile, sharding.mesh.hardware)
        fixed: dict[str, str] = {}
        if isinstance(recompute, bool):
            raise UsageError(f"recompute={recompute}: use 'auto', 'none', 'cheap' or 'full'.")
        if not isinstance(recompute, str):
            fixed, recompute = dict.fromkeys(_modules_within(recompute, sharding), "full"), "none"
        fixed |= {name: s.recompute for name, s in sharding.settings.items() if s.recompute}
        levels = _levels(recompute, compiling)
        return cls(
            microbatches,
            checked_schedule(schedule, sharding.mesh.layout.pipeline, microbatches),
            levels,
            fixed,
            None if memory_budget is None else parse_bytes(memory_budget),
            compiling,
            tuple(_one_module(sharding.model, point) for point in split_points),
            None if plan is None else _saved(plan),
        )

    def boundaries(self, sharding: Sharding) -> list[str]:
        """The modules at which the graph may be cut."""
        model, fixed = sharding.model, self.fixed_levels
        blocks = list(policies.repeated_blocks(model))
        units = [name for unit in sharding.units for name in unit.modules]
        changes = [n for n in fixed if n and fixed.get(names.ancestors(n)[1]) != fixed[n]]
        found = [*blocks, *policies.outside(model, blocks), *units, *changes, *self.split_points]
        ranks = sharding.mesh.layout.pipeline
        if ranks > 1 and not self.split_points and len(blocks) < _EVEN_ENOUGH * ranks:
            found += policies.halves(model, blocks)
        # A module with several names is cut once, under the first.
        return list({model.get_submodule(name): name for name in reversed(found) if name}.values())


def _levels(recompute: str, compiling: bool) -> tuple[str, ...]:
    if recompute in LEVELS:
        return (recompute,)
    if recompute != "auto":
        raise UsageError(
            f"There is no recompute={recompute!r}. {suggest(recompute, ('auto', *LEVELS))}"
        )
    # Fused into its readers, a cheap operator costs less to run again than to save.
    return ("cheap", "full") if compiling else LEVELS


def _modules_within(policy: object, sharding: Sharding) -> list[str]:
    """Those that a wrap policy picks, and all that are inside them."""
    picked = [name for group in policies.policy(policy).groups(sharding.model) for name in group]
    return [name for name in sharding.settings if any(names.is_within(name, top) for top in picked)]


def _one_module(model: nn.Module, pattern: str) -> str:
    first, *others = policies.select(model, pattern)
    if others:
        raise UsageError(
            f"The split point {pattern!r} matches {first} and {others[0]}. Name one module."
        )
    return first


def _read(path: str | os.PathLike[str]) -> str:
    try:
        data = Path(path).read_bytes()
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Cannot read {path}: {error}.") from error


def checked_schedule(schedule: object, ranks: int, microbatches: int) -> str | Schedule:
    if isinstance(schedule, os.PathLike) or (
        isinstance(schedule, str) and schedule.endswith(".csv")
    ):
        schedule = Schedule.from_csv(_read(schedule))
    elif isinstance(schedule, str) and "," in schedule:
        schedule = Schedule.from_csv(schedule)
    elif isinstance(schedule, list | tuple):
        schedule = Schedule([[Action(*action) for action in row] for row in schedule])
    if isinstance(schedule, str):
        if schedule != "auto":
            catalog.placement(schedule, ranks)
        return schedule if ranks > 1 else "auto"
    if not isinstance(schedule, Schedule):
        raise UsageError(f"schedule={schedule!r}: give a name, a Schedule or a CSV file.")
    schedule.check()
    if (len(schedule.ranks), schedule.microbatches) != (ranks, microbatches):
        raise PlanError(
            f"The schedule is for {len(schedule.ranks)} ranks and {schedule.microbatches} "
            f"micro-batches, but pipeline={ranks} and microbatches={microbatches}. Make them match."
        )
    return schedule if ranks > 1 else "auto"


def _saved(plan: SavedPlan) -> dict[str, Any]:
    if not isinstance(plan, Plan | str | os.PathLike):
        raise UsageError(
            f"plan is a {type(plan).__name__}: give the text of plan.to_json(), or a file of it."
        )
    text = plan.to_json() if isinstance(plan, Plan) else plan
    if not (isinstance(text, str) and text.lstrip().startswith("{")):
        text = _read(text)
    try:
        data: dict[str, Any] = json.loads(text)
    except json.JSONDecodeError as error:
        raise PlanError(
            f"The saved plan is damaged ({error}). Leave `plan` out to make a new one."
        ) from error
    return data


def free_memory(sharding: Sharding) -> int:
    """What this rank may use if no budget is given."""
    mesh = sharding.mesh
    # The model's own tensors count in a plan. Whatever else the user holds does not.
    own = [*(p.local for p in sharding.parameters), *(b.tensor for b in sharding.buffers)]
    held = sum(tensor.nbytes for tensor in own if tensor.device == mesh.device)
    return int(0.9 * (mesh.hardware.free_bytes(mesh.ranks_on_host) + held))
