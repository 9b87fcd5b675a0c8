"""Takes a run back to an earlier checkpoint, to go on from there at another rate."""

import itertools
import shutil
from pathlib import Path

from shardweave.checkpoint.files import Checkpoint
from shardweave.cli.runs import Metrics, Run
from shardweave.cli.settings import ADJUSTABLE, Settings
from shardweave.errors import CheckpointError, UsageError, listing

_MOST_GROWTH = 2  # A loss of over so many times the first step's has blown up.


def sound_steps(run: Run) -> list[int]:
    """The checkpoints whose weights went on to give a reasonable loss, the newest first."""
    losses = {row["step"]: row["loss"] for row in run.logged() if not row["skipped"]}
    limit = _MOST_GROWTH * next(filter(None, losses.values()), 0.0)
    following = {step: losses.get(step + 1) for step, _ in run.checkpoints()}
    return [step for step, loss in following.items() if loss is not None and loss <= limit]


def _damage(run: Run, step: int) -> CheckpointError | None:
    try:
        Checkpoint(run.checkpoint(step)).verify()
    except CheckpointError as error:
        return error
    return None


def _is_not_finite(row: Metrics) -> bool:
    return row["skipped"] or row.get("held_out_loss", 0) is None


def _adjusted(settings: Settings) -> dict[str, object]:
    return {key: getattr(settings, key) for key in ADJUSTABLE}


def target(run: Run, settings: Settings) -> int | None:
    """The step that this command takes the run back to, or None if it resumes as usual."""
    step, adjusted = settings.from_step, _adjusted(settings)
    if not run.description.is_file():
        if step is not None:
            raise UsageError(
                f"{run.folder} holds no run for --from-step. Check --output, or leave the flag out."
            )
        return None
    if step is None:
        is_changed = any(run.identity().get(key) != value for key, value in adjusted.items())
        has_diverged = is_changed and any(map(_is_not_finite, run.logged()[-1:]))
        if not has_diverged:
            return None
        return next((step for step in sound_steps(run) if not _damage(run, step)), 0)
    # The same command may be run again, as after a failure, and must then keep its progress.
    if run.rewinds()[-1:] == [{"step": step, "settings": adjusted}]:
        return None
    known = sorted({0, *(saved.step for saved in run.checkpoints())})
    if step not in known:
        raise UsageError(
            f"{run.folder} has no checkpoint of step {step}. Pass --from-step with one of: "
            f"{listing(map(str, known), 20)}."
        )
    if step and (damage := _damage(run, step)):
        raise CheckpointError(f"{damage} Nothing has changed. Pass another --from-step.")
    return step


def rewind(run: Run, step: int, settings: Settings) -> Path:
    """Move all that came after `step` to a folder of its own, which is returned."""
    folders = (run.folder / f"abandoned-{number}" for number in itertools.count(1))
    abandoned = Run(next(folder for folder in folders if not folder.exists()))
    later = [saved.path for saved in run.begun_saves() if saved.step > step]
    abandoned.folder.mkdir()
    if run.metrics.exists():
        shutil.copyfile(run.metrics, abandoned.metrics)
    for path in (*later, run.model, run.merged):
        if path.exists():
            moved = abandoned.folder / path.relative_to(run.folder)
            moved.parent.mkdir(exist_ok=True)
            path.rename(moved)
    run.record_rewind({"step": step, "settings": _adjusted(settings)})
    return abandoned.folder
