"""Captures a step, once it has shown that one trace stands for every call."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.utils.checkpoint import CheckpointError

from shardweave import _torch
from shardweave.capture import audit, memos, stashes
from shardweave.capture.failures import ChangesState, FirstCall
from shardweave.capture.guards import Snapshot, first_change
from shardweave.capture.journal import Journal
from shardweave.capture.tracing import CaptureTarget, Example, Trace, trace
from shardweave.errors import CaptureError


class Captured(NamedTuple):
    trace: Trace
    example: Example  # As it was traced in the end.
    optimizers: list[torch.optim.Optimizer]  # Those that the step reads.
    stashes: list[stashes.Stash]


def capture(subject: CaptureTarget, example: Example) -> Captured:
    with _undone(subject) as (journal, before):
        try:
            first = trace(subject, example, journal)
        except CheckpointError:
            # A nested backward recomputes out of our sight, and so with the masks that were dropped.
            journal.undo()
            example = example._replace(ones=None)
            first = trace(subject, example, journal)
        if journal.has_drawn:
            raise subject.refusal(CaptureError, "it draws from Python's or NumPy's random numbers")
        after = subject.snapshot()
        buffers = map(_torch.buffer_slots, subject.sharding.model.modules())
        stashed = stashes.found_in(journal.changed_places(buffers), first.depends_on_the_step)
        if after.facts != before.facts or not after.same_tensors(before):
            _refuse_lasting_effects(subject, example, journal, first, before, after)
    return Captured(first, example, journal.optimizers_read, stashed)


def retrace(subject: CaptureTarget, example: Example) -> Trace:
    with _undone(subject) as (journal, _):
        return trace(subject, example, journal)


@contextlib.contextmanager
def _undone(subject: CaptureTarget) -> Iterator[tuple[Journal, Snapshot]]:
    journal = Journal()
    before = subject.snapshot(journal)
    try:
        yield journal, before
    except CaptureError as error:
        if type(error) is CaptureError and _has_counted(before, subject.snapshot()):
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
    subject: CaptureTarget,
    example: Example,
    journal: Journal,
    first: Trace,
    before: Snapshot,
    after: Snapshot,
) -> None:
    """Tell a cache or a stash, which are harmless, from state that one call leaves the next."""
    is_named = before.facts != after.facts
    changed = first_change(before.facts, after.facts) if is_named else "a tensor"
    again = trace(subject, example, journal)
    last = subject.snapshot()
    if last.facts != after.facts or (again.leftovers and not last.same_tensors(after)):
        raise subject.refusal(ChangesState, f"each call changes Python state ({changed})")
    is_alike = not any(map(first.depends_on_the_step, again.leftovers))
    if is_alike and audit.varying_part(first.graph) != audit.varying_part(again.graph):
        # A cached mask is no longer seen to be causal, so compare with attention as it is written.
        as_written = example._replace(ones=None)
        later = trace(subject, as_written, journal)
        journal.undo()
        earlier = trace(subject, as_written, journal)
        is_alike = audit.varying_part(earlier.graph) == audit.varying_part(later.graph)
    if not is_alike:
        raise subject.refusal(FirstCall, f"this call leaves state that later ones use ({changed})")
