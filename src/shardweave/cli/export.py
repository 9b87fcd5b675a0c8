"""`shardweave export`: picks the checkpoint, and finds the tokenizer that goes with it."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from shardweave.checkpoint import exporting
from shardweave.checkpoint.description import Description, describe
from shardweave.checkpoint.files import Checkpoint
from shardweave.cli.runs import Run
from shardweave.errors import UsageError, require

if TYPE_CHECKING:  # A checkpoint of a plain model is exported without transformers.
    from transformers import PreTrainedTokenizerBase


def export(
    path: Path, folder: Path, file_bytes: int, tokenizer: str | None, merge_lora: bool
) -> list[str]:
    """Export a checkpoint, or the newest of a run. Returns the lines to show."""
    saves = Run(path).checkpoints()
    checkpoint = Checkpoint(saves[0].path if saves else path)
    run = Run(checkpoint.path.resolve().parent.parent)  # It keeps its checkpoints two folders down.
    description = description_of(checkpoint, run, merge_lora)
    saved = description["transformers"] if description else None
    origin = saved["origin"] if saved else None
    lines = [f"Wrote {folder} from {checkpoint.path}."]
    # Before the weights, which may take minutes.
    chosen = _tokenizer(tokenizer) if tokenizer else None

    def add_tokenizer(draft: Path) -> None:
        if chosen is not None:
            chosen.save_pretrained(draft)
        elif run.tokenizer.is_dir():
            shutil.copytree(run.tokenizer, draft, dirs_exist_ok=True)
            if run.description.exists() and run.is_chat():
                require("transformers", "train")
                from shardweave.cli import language

                language.stop_at_end_of_turn(run.tokenizer, draft)
        elif origin:
            try:
                _tokenizer(origin).save_pretrained(draft)
            except UsageError:
                lines.append(f"No tokenizer was found at {origin}. To add one, pass --tokenizer.")
        elif checkpoint.content["config"]:
            lines.append("The checkpoint names no tokenizer. To add one, pass --tokenizer.")

    exporting.export(
        checkpoint.path,
        folder,
        file_bytes,
        add_tokenizer,
        merge_lora=merge_lora,
        description=description,
    )
    return lines


def _tokenizer(name: str) -> "PreTrainedTokenizerBase":
    require("transformers", "train")
    from shardweave.cli import language

    return language.tokenizer(name, ())


def description_of(checkpoint: Checkpoint, run: Run, merge_lora: bool) -> Description | None:
    """Earlier releases saved none, but `train` always adapts a model in the same way."""
    saved = checkpoint.content.get("description")
    if saved is not None or not (merge_lora and run.description.exists() and run.lora_rank()):
        return saved
    require("transformers", "train")
    from shardweave.cli import language

    base = language.on_meta(language.parsed_configuration(checkpoint.content["config"] or {}))
    model = language.with_adapters(base, None, run.lora_rank())
    return describe(model, model.state_dict())
