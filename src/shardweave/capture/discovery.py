"""Traces a step until no obstacle is left, deciding after each try how to get past the one it met."""

import math
import re
from collections.abc import Set
from dataclasses import replace

from torch import nn

from shardweave.capture import tracing
from shardweave.capture.assertions import Trial
from shardweave.capture.eager_regions.effects import Attribute
from shardweave.capture.example import CaptureTarget, Example
from shardweave.capture.journal import Journal
from shardweave.capture.obstacles import (
    Assertion,
    CannotRunAlone,
    Findings,
    FixesSize,
    Obstructed,
    ReadsActivation,
    ReadsChangingState,
    Site,
)
from shardweave.capture.tracing import Trace
from shardweave.errors import CaptureError
from shardweave.ir import printing
from shardweave.wrap import names

# An eager region is gathered all at once. Above this, a step that gathers unit by unit is safer.
_MOST_BYTES_OF_SEVERAL_UNITS = 2**28
_FILLERS = (0, 2**30)
_UP_TO_FILE_NAME = re.compile(r"^The step cannot be captured at (?:[^`]*?/(?=[^/`]+:\d))?")


def trace(target: CaptureTarget, example: Example, journal: Journal) -> tuple[Trace, Example]:
    """The trace, and the example with the findings that it took."""
    while True:
        try:
            return tracing.trace(target, example, journal), example
        except Obstructed as error:
            findings = _past(error, target, example, journal)
        journal.undo()
        example = replace(example, findings=findings)


def _past(error: Obstructed, target: CaptureTarget, example: Example, journal: Journal) -> Findings:
    """Raises if there is no way past. The journal is then as the failed trace left it."""
    obstacle, findings = error.obstacle, example.findings
    if isinstance(obstacle, ReadsChangingState) and obstacle.variables - findings.changing:
        return replace(findings, changing=findings.changing | obstacle.variables)
    if isinstance(obstacle, CannotRunAlone):
        return findings.without_eager({obstacle.module: obstacle.reason})
    site = obstacle.site if isinstance(obstacle, ReadsActivation) else None
    if site and (assertion := _assertion_at(site, target, example, journal)):
        return replace(findings, assertions={**findings.assertions, site: assertion})
    enclosing = []
    if isinstance(obstacle, FixesSize):
        module = obstacle.module or ""  # Only a part of one segment is worth giving up for this.
        is_cut = any(each != module and names.is_within(each, module) for each in target.boundaries)
        enclosing = [] if is_cut else [module]
    # A step that runs eagerly lets all ranks share one draw, as one process would have.
    elif isinstance(obstacle, ReadsActivation) and (target.needs_graph or not obstacle.is_chance):
        enclosing = names.ancestors(obstacle.module or "")
    for name in enclosing:
        if (
            name not in findings.eager
            and name not in findings.unfit
            and _may_be_eager(target, name)
        ):
            reason = _UP_TO_FILE_NAME.sub("", str(error)).removesuffix(".")
            return findings.with_eager(dict.fromkeys(_alike(target.sharding.model, name), reason))
    unfit = next((name for name in enclosing if name in findings.unfit), None)
    why = f" {unfit} cannot run eagerly by itself: {findings.unfit[unfit]}." if unfit else ""
    raise CaptureError(f"{error}{why}") from None


def with_stateful_modules(
    first: Trace, changed: Set[Attribute], target: CaptureTarget, findings: Findings
) -> Findings | None:
    """Make eager the modules that have read values and then set their attributes, if any have.

    Such a module keeps a table or a limit that follows the batches, so it must see each of them.
    """
    model, setting = target.sharding.model, {attribute.module for attribute in changed}
    reasons = {
        name: f"{printing.place_of(origin._replace(module=None))}: its state follows the batches"
        for origin in (guard.node.origin for guard in first.values.guards)
        if (name := origin.module) and model.get_submodule(name) in setting
        if name not in findings.unfit and _may_be_eager(target, name)
    }
    return findings.with_stateful(reasons) if reasons else None


def _assertion_at(
    site: Site, target: CaptureTarget, example: Example, journal: Journal
) -> Assertion | None:
    for truth in (False, True):
        for filler in _FILLERS:  # It must raise whatever numbers it goes on to read.
            journal.undo()
            trial = Trial(site, truth, filler)
            error = tracing.error_of(target, replace(example, trial=trial), journal)
            assertion = trial.verdict(error) if error else None
            if not assertion or not trial.has_filled:
                break
        if assertion:
            return assertion
    return None


def _may_be_eager(target: CaptureTarget, name: str) -> bool:
    sharding = target.sharding
    if not name or type(sharding.model.get_submodule(name)).forward is nn.Module.forward:
        return False
    inside = [p for p in sharding.parameters if any(names.is_within(n, name) for n in p.names)]
    if len(inside) == len(sharding.parameters):  # Nothing would be left to plan.
        return False
    units = {sharding.places[parameter].unit for parameter in inside}
    nbytes = sum(math.prod(p.shape) * p.compute_dtype.itemsize for p in inside)
    return target.needs_graph or len(units) < 2 or nbytes <= _MOST_BYTES_OF_SEVERAL_UNITS


def _alike(model: nn.Module, name: str) -> list[str]:
    """The same module in every block, which spares a trace for each."""

    def kind(name: str, module: nn.Module) -> tuple[str, set[str]]:
        return re.sub(r"\b\d+\b", "*", name), {type(m).__qualname__ for m in module.modules()}

    wanted = kind(name, model.get_submodule(name))
    return [each for each, module in model.named_modules() if kind(each, module) == wanted]
