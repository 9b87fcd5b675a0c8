"""All that one process checks and makes before any rank trains."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from shardweave.cli import corpus, language
from shardweave.cli.runs import Run
from shardweave.cli.settings import Settings
from shardweave.errors import UsageError
from shardweave.runtime.options import checked_schedule

# Changing one of these makes it another run. Layout, precision and length may change on resuming.
_IDENTITY = ("seq_len", "global_batch", "lr", "warmup", "weight_decay", "clip", "seed", "lora_rank")


def prepare(settings: Settings, ranks: int) -> IO[bytes]:
    """Check the flags, and make the run's folder or check it. Returns the lock on it."""
    # These two are called for their errors, which should come before any slow work.
    settings.layout(ranks)
    checked_schedule(settings.schedule, settings.pipeline, settings.microbatch_count)
    run, identity = Run(Path(settings.output)), _identity(settings)
    run.refuse_if_other(identity)
    _check_model(settings)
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


def _identity(settings: Settings) -> dict[str, object]:
    """What run.json records, and what a command must match to resume the run."""
    model = settings.model
    if model and Path(model).exists():
        model = str(Path(model).resolve())
    return {
        "model": model,
        "data": corpus.fingerprint(settings.data, settings.column),
        **{key: getattr(settings, key) for key in _IDENTITY},
    }


def _check_model(settings: Settings) -> None:
    """This also downloads the weights, so that the ranks find them in the cache."""
    name = settings.model
    longest = getattr(language.configuration(name), "max_position_embeddings", settings.seq_len)
    if settings.seq_len > longest:
        raise UsageError(
            f"--seq-len {settings.seq_len} is more than the model's {longest} positions. Lower it."
        )
    if language.weights_folder(name) is None and name:
        if settings.lora_rank:
            raise UsageError(f"{name} has no weights for --lora-rank to adapt.")
        print(f"{name} has no weights, so it is trained from scratch.")


def _write_run(run: Run, settings: Settings, identity: Mapping[str, object]) -> IO[bytes]:
    """Tokenise the data into the run's folder. Returns the lock on it."""
    with tempfile.TemporaryDirectory() as scratch:  # So that a refusal leaves no folder behind.
        draft = Run(Path(scratch))
        texts = (record["text"] for record in corpus.records(settings.data, settings.column))
        tokenizer = language.tokenizer(settings.model, texts)
        corpus.tokenise(settings.data, settings.column, tokenizer, draft.tokens)
        # This raises if there are too few tokens.
        corpus.Sequences(draft.tokens, settings.seq_len, settings.global_batch, settings.seed)
        lock = run.lock()
        run.refuse_if_other(identity)
        checksum = draft.tokens_checksum()
        if not run.description.exists():
            # The ranks know the device, so they choose the arithmetic.
            run.write_description({**identity, "tokens": checksum, "arithmetic": None})
        if not run.began_with_tokens(checksum):
            raise UsageError(
                f"The data now gives other tokens than {run.folder} was trained on. Restore its "
                f"{run.tokens.name}, or choose another --output."
            )
        tokenizer.save_pretrained(run.tokenizer)
        # A move between file systems is a copy, so only the rename after it is atomic.
        moved = run.folder / ".tokens.draft"
        shutil.move(draft.tokens, moved)
        moved.replace(run.tokens)
    return lock
