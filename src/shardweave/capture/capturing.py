"""Captures a step, once it has shown that one trace stands for every call."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.utils.checkpoint import CheckpointError

from shardweave import _torch
from shardweave.capture import audit, discovery, memos, stashes
from shardweave.capture.eager_regions.effects import Attributes
from shardweave.capture.example import CaptureTarget, Example
from shardweave.capture.failures import ChangesState, FirstCall
from shardweave.capture.guards import Snapshot, first_change
from shardweave.capture.journal import Journal
from shardweave.capture.objects import Child
from shardweave.capture.obstacles import Obstructed
from shardweave.capture.tracing import Trace, trace
from shardweave.errors import CaptureError


class Captured(NamedTuple):
    """A trace that has been shown to stand for later calls, and what must be watched for that."""

    trace: Trace
    example: Example  # As it was traced in the end.
    optimizers: list[torch.optim.Optimizer]  # Those that the step reads.
    stashes: list[stashes.Stash]


def capture(target: CaptureTarget, example: Example) -> Captured:
    with _undone(target) as (journal, before):
        attributes = Attributes(target.sharding.model)
        try:
            first, example = discovery.trace(target, example, journal)
        except CheckpointError:
            # A nested backward recomputes out of our sight, and so with the masks that were dropped.
            journal.undo()
            first, example = discovery.trace(target, replace(example, ones=None), journal)
        if journal.has_drawn:
            raise target.refusal(CaptureError, "it draws from Python's or NumPy's random numbers")
        after = target.snapshot()
        buffers = map(_torch.buffer_slots, target.sharding.model.modules())
        stashed = stashes.found_in(journal.changed_places(buffers), first.depends_on_the_step)
        changed = attributes.changed()
        try:
            if after.facts != before.facts or not after.same_tensors(before):
                _refuse_lasting_effects(target, example, journal, first, before, after)
            return Captured(first, example, journal.optimizers_read, stashed)
        except FirstCall:
            findings = discovery.with_stateful_modules(first, changed, target, example.findings)
            if findings is None:
                raise
    return capture(target, replace(example, findings=findings))


def retrace(target: CaptureTarget, example: Example) -> Trace:
    """For an audit. The user's Python state is left as it was."""
    with _undone(target) as (journal, _):
        return trace(target, example, journal)


@contextlib.contextmanager
def _undone(target: CaptureTarget) -> Iterator[tuple[Journal, Snapshot]]:
    journal = Journal()
    before = target.snapshot(journal)
    try:
        yield journal, before
    except CaptureError as error:
        if type(error) is CaptureError and _has_counted(before, target.snapshot()):
            raise ChangesState(*error.args) from error.__cause__
        raise
    finally:
        journal.undo()
        memos.clear_those_with_fakes()


def _has_counted(before: Snapshot, after: Snapshot) -> bool:
    """Whether a number has changed, and not just what holds a tensor."""
    pairs = zip(before.facts, after.facts)
    return len(before.facts) == len(after.facts) and any(
        type(old) is type(new) and old != new for old, new in pairs
    )


def _refuse_lasting_effects(
    target: CaptureTarget,
    example: Example,
    journal: Journal,
    first: Trace,
    before: Snapshot,
    after: Snapshot,
) -> None:
    """Tell a cache or a stash, which are harmless, from state that one call leaves the next."""
    is_named = before.facts != after.facts
    changed = first_change(before.facts, after.facts) if is_named else "a tensor"
    first_call = target.refusal(
        FirstCall, f"this call leaves state that later ones use ({changed})"
    )
    try:
        again = trace(target, example, journal)
    except Obstructed:
        raise first_call from None
    last = target.snapshot()
    if last.facts != after.facts or (again.leftovers and not last.same_tensors(after)):
        raise target.refusal(ChangesState, f"each call changes Python state ({changed})")
    is_alike = not any(map(first.depends_on_the_step, again.leftovers))
    if is_alike and audit.varying_part(first.graph) != audit.varying_part(again.graph):
        # A cached mask is no longer seen to be causal, so compare with attention as it is written.
        as_written = replace(example, ones=None)
        later = trace(target, as_written, journal)
        journal.undo()
        earlier = trace(target, as_written, journal)
        is_alike = audit.varying_part(earlier.graph) == audit.varying_part(later.graph)
    if not is_alike or (first.values.guards and _has_stored_values(target, journal)):
        raise first_call


class _WithoutHooks(Snapshot):
    def _attributes_of_module(self, module: torch.nn.Module) -> list[Child]:
        found = super()._attributes_of_module(module)
        return [(name, value) for name, value in found if name not in _torch.HOOK_TABLES]


def _has_stored_values(target: CaptureTarget, journal: Journal) -> bool:
    """Whether a trace may have kept what it read of its batch. The journal is undone afterwards.

    Libraries install hooks in their first call, and note that in a new flag. Those are harmless.
    """

    def settings() -> Counter[tuple[object, object]]:
        roots = {"model": target.sharding.model, "loss_fn": target.loss_fn}
        return Counter(_WithoutHooks(roots, target.authors, target.sharding).settings())

    after = settings()
    journal.undo()
    before = settings()
    return bool(before - after) or any(fact != repr(True) for _, fact in after - before)
