"""All that one process checks and makes before any rank trains."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import IO, Any

from shardweave.cli import corpus, language
from shardweave.cli.runs import Run, write_whole
from shardweave.cli.settings import Settings
from shardweave.errors import UsageError
from shardweave.runtime.options import checked_schedule

# Changing one of these makes it another run. Layout, precision and length may change on resuming.
_IDENTITY = ("seq_len", "global_batch", "lr", "warmup", "weight_decay", "clip", "seed", "lora_rank")


def prepare(settings: Settings, ranks: int) -> IO[bytes]:
    """Returns the lock on the run's folder."""
    settings.layout(ranks)
    checked_schedule(settings.schedule, settings.pipeline, settings.parts)
    run, name = Run(Path(settings.output)), settings.model
    identity = {
        "model": str(Path(name).resolve()) if name and Path(name).exists() else name,
        "data": corpus.fingerprint(settings.data, settings.column),
        **{key: getattr(settings, key) for key in _IDENTITY},
    }
    run.refuse_if_other(identity)
    config = language.configuration(name)
    if settings.seq_len > (longest := getattr(config, "max_position_embeddings", settings.seq_len)):
        raise UsageError(
            f"--seq-len {settings.seq_len} is more than the model's {longest} positions. Lower it."
        )
    if not language.folder(name) and name:
        if settings.lora_rank:
            raise UsageError(f"{name} has no weights for --lora-rank to adapt.")
        print(f"{name} has no weights, so it is trained from scratch.")
    if run.tokens.exists():
        if not run.began_with_tokens(run.tokens_checksum()):
            raise UsageError(
                f"{run.tokens} is damaged. Delete it, and it is made again from the data."
            )
        return run.lock()
    try:
        return _write_run(run, settings, identity)
    except OSError as error:
        raise UsageError(
            f"Cannot write the tokens: {error.strerror or error}. They go to {tempfile.gettempdir()} "
            f"first, and then to {run.folder}. Make room, set TMPDIR, or choose another --output."
        ) from error


def _write_run(run: Run, settings: Settings, identity: dict[str, Any]) -> IO[bytes]:
    with tempfile.TemporaryDirectory() as scratch:  # So that a refusal leaves no folder behind.
        draft = Run(Path(scratch))
        texts = (record["text"] for record in corpus.records(settings.data, settings.column))
        tokenizer = language.tokenizer(settings.model, texts)
        corpus.tokenise(settings.data, settings.column, tokenizer, draft.tokens)
        corpus.Sequences(draft.tokens, settings.seq_len, settings.global_batch, settings.seed)
        lock = run.lock()
        run.refuse_if_other(identity)
        checksum = draft.tokens_checksum()
        if not run.description.exists():
            # The ranks know the device, so they choose the arithmetic.
            description = identity | {"tokens": checksum, "arithmetic": None}
            write_whole(run.description, json.dumps(description, indent=2))
        if not run.began_with_tokens(checksum):
            raise UsageError(
                f"The data now gives other tokens than {run.folder} was trained on. Restore its "
                f"{run.tokens.name}, or choose another --output."
            )
        tokenizer.save_pretrained(run.tokenizer)
        Path(shutil.move(draft.tokens, run.folder / ".tokens.draft")).replace(run.tokens)
    return lock
