"""A run's folder: what the run is, its tokens, its metrics and its checkpoints."""

import fcntl
import hashlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from shardweave.cache import digest
from shardweave.cli.settings import Arithmetic
from shardweave.errors import UsageError


def write_whole(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.description = folder / "run.json"
        self.tokens = folder / "tokens.bin"
        self.tokenizer = folder / "tokenizer"
        self.metrics = folder / "metrics.jsonl"
        self.model = folder / "model"

    def _described(self) -> Any:
        return json.loads(self.description.read_text(encoding="utf-8"))

    def refuse_if_other(self, identity: Mapping[str, Any]) -> None:
        remedy = "Choose another --output"
        if not self.description.is_file():
            if self.folder.exists() and (self.folder.is_file() or any(self.folder.glob("[!.]*"))):
                raise UsageError(
                    f"{self.folder} holds files that are not a shardweave run. {remedy}."
                )
            return
        try:
            saved = self._described()
        except ValueError as error:
            raise UsageError(f"{self.description} is damaged. {remedy}.") from error
        for key, value in identity.items():
            if saved.get(key) != value:
                was = (
                    "other data"
                    if key == "data"
                    else f"--{key.replace('_', '-')} {saved.get(key)}, not {value}"
                )
                raise UsageError(
                    f"{self.folder} holds a different run, with {was}. {remedy}, or match it to resume."
                )

    def arithmetic(self) -> Arithmetic | None:
        """What the run began with, or None if it is yet to begin. With no record, that was fp32."""
        recorded = self._described().get("arithmetic", {})
        return None if recorded is None else Arithmetic(**recorded)

    def begin_with(self, arithmetic: Arithmetic) -> None:
        saved = self._described()
        write_whole(
            self.description, json.dumps(saved | {"arithmetic": arithmetic._asdict()}, indent=2)
        )

    def signature(self) -> str:
        """What a checkpoint of this run records of it. The model's folder is free to move."""
        saved = self._described()
        return digest({k: v for k, v in saved.items() if k not in ("arithmetic", "model")})

    def tokens_checksum(self) -> str:
        with self.tokens.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def began_with_tokens(self, checksum: str) -> bool:
        """A run that records no checksum is taken on trust."""
        saved = self._described()
        return bool(saved.get("tokens", checksum) == checksum)

    def lock(self) -> IO[bytes]:
        """Held for as long as the result stays open."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            file = (self.folder / ".lock").open("wb")
        except OSError as error:
            raise UsageError(
                f"Cannot write to {self.folder}: {error.strerror}. Choose another --output."
            ) from error
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise UsageError(
                f"Another process is training in {self.folder}. Stop it, or choose another --output."
            ) from None
        except OSError:
            pass  # Some cluster file systems have no locks.
        return file

    def checkpoint(self, step: int) -> Path:
        return self.folder / "checkpoints" / f"step-{step:07}"

    def checkpoints(self) -> list[tuple[int, Path]]:
        """Those whose save was completed, the newest first."""
        return [(step, path) for step, path in self._begun() if (path / "manifest.json").exists()]

    def resumable(self) -> list[tuple[int, Path]]:
        """All that may hold a whole checkpoint, also if its manifest is lost. The newest first."""
        complete = self.checkpoints()
        return [
            each for each in self._begun() if each in complete or not self._saving(each[0]).exists()
        ]

    def _saving(self, step: int) -> Path:
        return self.folder / f".saving-{step}"

    def note_save(self, step: int) -> None:
        """Until `note_saves_finished`, a checkpoint without a manifest is one that was cut short."""
        self._saving(step).touch()

    def note_saves_finished(self) -> None:
        for step, _ in self.checkpoints():
            self._saving(step).unlink(missing_ok=True)

    def _begun(self) -> list[tuple[int, Path]]:
        found = (
            re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("checkpoints/*")
        )
        return sorted(
            ((int(m[1]), self.folder / "checkpoints" / m[0]) for m in found if m), reverse=True
        )

    def set_aside(self, step: int) -> Path:
        """Move a checkpoint to where no save replaces it and no pruning finds it."""
        path = self.checkpoint(step)
        names = (path.with_name(f"{path.name}.unloadable-{n}") for n in itertools.count(1))
        return path.rename(next(name for name in names if not name.exists()))

    def prune(self, newest: int, keep: int) -> None:
        kept = [step for step, _ in self.checkpoints() if step <= newest][:keep]
        for step, path in self._begun():
            if step < newest and step not in kept:
                (path / "manifest.json").unlink(
                    missing_ok=True
                )  # First, so half of one is never seen.
                shutil.rmtree(path)
                self._saving(step).unlink(missing_ok=True)

    def rewind_metrics(self, step: int) -> None:
        """Drop the lines of steps that are about to be run again."""
        lines = (
            self.metrics.read_text(encoding="utf-8").splitlines(keepends=True)
            if self.metrics.exists()
            else []
        )
        write_whole(self.metrics, "".join(line for line in lines[:step] if line.endswith("\n")))

    def log(self, row: Mapping[str, Any], durably: bool) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
            if durably:
                file.flush()
                os.fsync(file.fileno())
