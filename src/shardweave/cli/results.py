"""Writes what a finished run gives: the model, or LoRA's adapters and the merged model."""

import contextlib
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from shardweave.checkpoint.exporting import export
from shardweave.checkpoint.files import Checkpoint
from shardweave.cli import language
from shardweave.cli.export import description_of
from shardweave.cli.runs import Run

_FILE_BYTES = 2 * 10**9


@contextlib.contextmanager
def _replacing(target: Path, run: Run) -> Iterator[Path]:
    """A folder that gets the run's tokenizer, and replaces `target` once it is complete."""
    draft = target.with_name(f".{target.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    yield draft
    shutil.copytree(run.tokenizer, draft, dirs_exist_ok=True)
    shutil.rmtree(target, ignore_errors=True)
    draft.replace(target)


def write_adapters(run: Run, model: Any, state: Mapping[str, Tensor]) -> None:
    with _replacing(run.model, run) as draft:
        model.save_pretrained(str(draft), state_dict=state, save_embedding_layers=False)
    shutil.rmtree(run.merged, ignore_errors=True)  # It would be that of earlier adapters.


def write_model(run: Run, step: int, origin: str | None, target: Path) -> None:
    """Export the checkpoint of `step`, with its adapters merged if it has any."""
    path, merges = run.checkpoint(step), bool(run.lora_rank())
    description = description_of(Checkpoint(path), run, merges)
    with _replacing(target, run) as draft:
        export(path, draft, _FILE_BYTES, merge_lora=merges, description=description)
        language.copy_generation_config(origin, draft)
        if run.is_chat():
            language.stop_at_end_of_turn(run.tokenizer, draft)
