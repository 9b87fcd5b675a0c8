"""All that one process checks and makes before any rank trains."""

from __future__ import annotations

import shutil
import signal
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING

from shardweave.cache import digest
from shardweave.cli import architectures, language, rewinding
from shardweave.cli.data import files, packing, summary, templates, tokenising
from shardweave.cli.data.datasets import Dataset
from shardweave.cli.data.formats import Choice
from shardweave.cli.data.sequences import Sequences
from shardweave.cli.data.sources import Source
from shardweave.cli.data.stored import Conversations, highest_token, read_tokens
from shardweave.cli.display import Display
from shardweave.cli.runs import Run, write_atomically
from shardweave.cli.settings import ADJUSTABLE, Settings
from shardweave.errors import UsageError
from shardweave.runtime.options import checked_schedule

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Changing one of these makes it another run. Layout, precision and length may change on resuming.
_IDENTITY = ("global_batch", *ADJUSTABLE, "weight_decay", "seed", "lora_rank")
_TEXT_SEQ_LEN, _CHAT_SEQ_LEN = 128, 1024


def prepare(settings: Settings, ranks: int) -> IO[bytes]:
    """Check the flags, and make the run's folder or check it. Returns the lock on it."""
    # These two are called for their errors, which should come before any slow work.
    settings.layout(ranks)
    checked_schedule(settings.schedule, settings.pipeline, settings.microbatch_count)
    # By default SIGTERM would end the process at once, and leave gigabytes of tokens in TMPDIR.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return _Preparation(settings).run_all()
    finally:
        signal.signal(signal.SIGTERM, previous)


def _sources(settings: Settings, run: Run) -> list[Source]:
    """The data to train on, and that to evaluate on if there is any."""
    prefers_text = run.description.is_file() and not run.is_chat()
    choice = Choice(settings.column, settings.format, prefers_text)
    sources = [Source(settings.data, choice, settings.subset, settings.split)]
    if settings.eval_data or settings.eval_split:
        location = settings.eval_data or settings.data
        subset = settings.subset if location == settings.data else None
        sources.append(Source(location, choice, subset, settings.eval_split))
    if not sources[0].is_on_hub and (settings.subset or settings.split):
        raise UsageError(
            "--subset and --split are for --data from the hub. Choose files with a glob."
        )
    if settings.eval_split and not sources[-1].is_on_hub:
        raise UsageError("--eval-split is for data from the hub. Name files with --eval-data.")
    return sources


def _check_pair(trained: Dataset, held_out: Dataset) -> None:
    if trained.is_chat != held_out.is_chat:
        raise UsageError(
            "One of --data and --eval-data holds conversations, and the other text. Pass the same "
            "kind to both."
        )
    own, other = (
        {Path(part.name).resolve() for part in each.parts} for each in (trained, held_out)
    )
    if own != other and (shared := own & other):  # The very same data can only be on purpose.
        raise UsageError(
            f"{min(shared)} is in both --data and --eval-data. Choose the files with globs in "
            "quotes, so that they do not overlap."
        )


def _chat_template(given: str) -> str:
    """The text of the template that --chat-template gives."""
    if "{{" in given:
        return given
    if given == "plain":
        return templates.PLAIN
    if Path(given).is_file():
        return "".join(files.lines(Path(given)))
    try:
        return language.tokenizer(given, ()).get_chat_template()
    except ValueError as error:
        raise UsageError(
            f"--chat-template {given} is not 'plain', nor a file, nor a model with a chat template."
        ) from error


class _Preparation:
    """Nothing in the run's folder changes until every check has passed."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.run = settings, Run(Path(settings.output))
        self.display = Display(is_shown=True)
        self.datasets = [Dataset(source) for source in _sources(settings, self.run)]
        self.is_chat = self.datasets[0].is_chat
        _check_pair(self.datasets[0], self.datasets[-1])
        if settings.chat_template and not self.is_chat:
            raise UsageError(
                f"--chat-template is for conversations, but the data is text: "
                f"{' '.join(summary.origin(self.datasets[0]))}"
            )
        self.template = _chat_template(settings.chat_template) if settings.chat_template else None
        self.config = language.configuration(settings.model)
        self.seq_len = self._seq_len()

    def run_all(self) -> IO[bytes]:
        run, settings = self.run, self.settings
        identity = self._identity()
        start = rewinding.target(run, settings)
        if start is not None:
            identity = {key: value for key, value in identity.items() if key not in ADJUSTABLE}
        run.refuse_if_other(identity)
        self._check_weights()
        lock = run.lock() if self._has_tokens() else self._write_run(identity)
        if run.summary.exists():
            self.display.say(run.summary.read_text(encoding="utf-8"))
        if start is not None:
            abandoned = rewinding.rewind(run, start, settings)
            self.display.say(f"Going back to step {start}. What came later is kept in {abandoned}.")
        return lock

    def _seq_len(self) -> int:
        given = self.settings.seq_len
        longest = architectures.longest_sequence(self.config)
        if given is None:
            default = _CHAT_SEQ_LEN if self.is_chat else _TEXT_SEQ_LEN
            return min(default, longest or default)
        if longest is not None and given > longest:
            raise UsageError(
                f"--seq-len {given} is more than the model's {longest} positions. Lower it."
            )
        return given

    def _identity(self) -> dict[str, object]:
        """What run.json records, and what a command must match to resume the run.

        A key that an earlier release did not record must be None for all that it could run.
        """
        model = self.settings.model
        if model and Path(model).exists():
            model = str(Path(model).resolve())
        fingerprints = []
        for dataset in self.datasets:
            with self.display.working("Reading", total=None) as advance:
                fingerprints.append(dataset.fingerprint(advance))
        return {
            "model": model,
            "data": fingerprints[0],
            "eval_data": fingerprints[1] if len(fingerprints) > 1 else None,
            "chat": self.is_chat or None,
            "chat_template": self.template and digest(self.template),
            "seq_len": self.seq_len,
            **{key: getattr(self.settings, key) for key in _IDENTITY},
        }

    def _check_weights(self) -> None:
        """This also downloads them, so that the ranks find them in the cache."""
        name = self.settings.model
        if language.weights_folder(name) is None and name:
            if self.settings.lora_rank:
                raise UsageError(f"{name} has no weights for --lora-rank to adapt.")
            self.display.say(f"{name} has no weights, so it is trained from scratch.")

    def _token_files(self, run: Run) -> list[Path]:
        """One for each data set."""
        return [run.tokens, run.held_out][: len(self.datasets)]

    def _has_tokens(self) -> bool:
        expected = self._token_files(self.run)
        for file in expected:
            if file.exists() and not self.run.began_with(file):
                raise UsageError(
                    f"{file} is damaged. Delete it, and it is made again from the data."
                )
        return all(file.exists() for file in expected)

    def _tokenizer(self) -> PreTrainedTokenizerBase:
        name = self.settings.model
        tokenizer = language.tokenizer(name, tokenising.learnable_texts(self.datasets[0]))
        if self.template or (self.is_chat and name is None):
            tokenizer.chat_template = self.template or templates.PLAIN
        if self.is_chat and not tokenizer.chat_template:
            raise UsageError(
                f"The data holds conversations, but {name} has no chat template. Pass "
                "--chat-template with 'plain', a Jinja file, or a model whose template it should use."
            )
        return tokenizer

    def _tokenise(self, tokenizer: PreTrainedTokenizerBase, draft: Run) -> list[str]:
        """Returns the lines that say what was read."""
        lines = []
        titles = ("Training data", "Held-out data")
        for title, dataset, file in zip(titles, self.datasets, self._token_files(draft)):
            with self.display.working("Tokenising", dataset.records) as advance:
                counts = tokenising.tokenise(dataset, tokenizer, self.seq_len, file, advance)
            first, *rest = *summary.origin(dataset), *summary.amounts(dataset, counts, self.seq_len)
            described = [f"{title}: {first}", *(f"  {line}" for line in rest)]
            if self.is_chat and not counts["conversations"]:
                remedy = "Raise --seq-len." if counts["too long"] else "Add the assistant's turns."
                raise UsageError("\n".join([*described, f"That leaves nothing to score. {remedy}"]))
            self._check_tokens(file, tokenizer)
            lines += described
        lines += self._held_out(draft)
        if self.is_chat and templates.Template(tokenizer).end_of_turn is None:
            lines.append(
                "No special token ends an answer in this chat template, so the model will not stop "
                "by itself. To have one, pass --chat-template plain."
            )
        if self.is_chat and getattr(self.config.get_text_config(), "output_router_logits", False):
            lines.append(
                "The router's balancing loss is not added, since it would count the padding."
            )
        return [*lines, *summary.example(self.datasets[0], draft.tokens, tokenizer)]

    def _check_tokens(self, file: Path, tokenizer: PreTrainedTokenizerBase) -> None:
        config, name = self.config.get_text_config(), self.settings.model
        stored = Conversations(file) if self.is_chat else None
        if len(tokenizer) > config.vocab_size:
            highest = highest_token(read_tokens(file) if stored is None else stored.tokens)
            if highest >= config.vocab_size:
                raise UsageError(
                    f"The data has the token {tokenizer.convert_ids_to_tokens(highest)!r}, number "
                    f"{highest}, but {name} has embeddings for only {config.vocab_size}. Call its "
                    "resize_token_embeddings, and save it again."
                )
        limit = architectures.short_rope_limit(config)
        if stored and limit and stored.lengths.min() <= limit < self.seq_len:
            raise UsageError(
                f"{name} encodes positions in another way in rows of over {limit} tokens, so shorter "
                f"conversations would not be trained as they are served. Pass --seq-len {limit}, or "
                "only conversations that are longer."
            )

    def _held_out(self, draft: Run) -> list[str]:
        """Says which training data is held out, if any is. It raises if there is too little."""
        held_out = draft.held_out if len(self.datasets) > 1 else None
        if self.is_chat:
            if held_out:
                return []
            count = packing.held_out_count(len(Conversations(draft.tokens)))
            return [f"Held-out data: the last {count:,} of those conversations."]
        batch, seed = self.settings.global_batch, self.settings.seed
        count = Sequences(draft.tokens, held_out, self.seq_len, batch, seed).held_out_tokens
        return [] if held_out else [f"Held-out data: {count:,} tokens from its end."]

    def _write_run(self, identity: Mapping[str, object]) -> IO[bytes]:
        """Tokenise the data into the run's folder. Returns the lock on it."""
        tokenizer = self._tokenizer()
        try:
            with tempfile.TemporaryDirectory() as scratch:  # So a refusal leaves no folder behind.
                draft = Run(Path(scratch))
                lines = self._tokenise(tokenizer, draft)
                lock = self.run.lock()
                self.run.refuse_if_other(identity)
                self.run.begin(identity, self._token_files(draft))
                tokenizer.save_pretrained(self.run.tokenizer)
                write_atomically(self.run.summary, "\n".join(lines))
                for file in self._token_files(draft):
                    # A move between file systems is a copy, so only the rename after it is atomic.
                    moved = shutil.move(file, self.run.folder / ".tokens.draft")
                    Path(moved).replace(self.run.folder / file.name)
        except OSError as error:
            raise UsageError(
                f"Cannot write the tokens: {error.strerror or error}. They go to "
                f"{tempfile.gettempdir()} first, and then to {self.run.folder}. Make room, set "
                "TMPDIR, or choose another --output."
            ) from error
        return lock
