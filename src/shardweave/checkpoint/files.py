"""A checkpoint on disk. docs/checkpoints.md describes the format.

Each save writes a new generation: a folder of data files. The manifest names one generation, and is
replaced by a rename, so a crash at any moment leaves either the old checkpoint or the new.
"""

import json
import math
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import TypedDict

import torch
from torch import Tensor

from shardweave.cache import digest
from shardweave.checkpoint import values
from shardweave.checkpoint.manifest import ChunkEntry, Content, FileEntry
from shardweave.checkpoint.randomness import RandomState
from shardweave.errors import CheckpointError

FORMAT = 1
MANIFEST = "manifest.json"
_GENERATION = re.compile(r"data-[0-9a-f]{16}")
_FILE = re.compile(_GENERATION.pattern + r"/rank-\d+\.(bin|json)")
_BLOCK = 2**20  # Small enough to be still in the CPU's cache for the write, after the checksum.


class Record(TypedDict):
    """What a rank saved for itself."""

    extra: object
    random: RandomState


def new_generation(path: Path) -> str:
    """A fresh folder for a save's files, beside those of the checkpoint that it will replace."""
    if path.is_file() or (path.is_dir() and not _may_save_into(path)):
        raise CheckpointError(
            f"{path} holds something that is no checkpoint. Save to a new folder."
        )
    generation = f"data-{uuid.uuid4().hex[:16]}"
    try:
        (path / generation).mkdir(parents=True)
    except OSError as error:
        raise CheckpointError(f"Cannot write {path}: {error}.") from error
    return generation


def _may_save_into(folder: Path) -> bool:
    """Whether it is empty, holds only unfinished saves, or holds a checkpoint."""
    is_generation = [bool(_GENERATION.fullmatch(entry.name)) for entry in folder.iterdir()]
    return all(is_generation) or (any(is_generation) and (folder / MANIFEST).exists())


def write(path: Path, blocks: Iterable[bytes | memoryview]) -> FileEntry:
    """Returns the file's entry for the manifest, once it is safely on disk."""
    checksum = 0
    with path.open("wb") as file:
        for block in blocks:
            for start in range(0, len(block), _BLOCK):
                checksum = zlib.crc32(block[start : start + _BLOCK], checksum)
                file.write(block[start : start + _BLOCK])
        file.flush()
        os.fsync(file.fileno())
        return {"bytes": file.tell(), "crc32": checksum}


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def commit(path: Path, generation: str, content: Content) -> None:
    """One rename replaces the old checkpoint with the new. Only then is the old one removed."""
    for name in content["files"]:
        if not (path / name).exists():
            raise CheckpointError(
                f"Rank 0 cannot see {path / name}. Save where all hosts share a file system."
            )
    draft = path / generation / MANIFEST
    manifest = {"format": FORMAT, "digest": digest(content), "content": content}
    write(draft, [json.dumps(manifest).encode()])
    _sync(path / generation)
    _sync(path)
    draft.replace(path / MANIFEST)
    _sync(path)
    _sync(path.resolve().parent)
    for entry in path.iterdir():
        if _GENERATION.fullmatch(entry.name) and entry.name != generation:
            shutil.rmtree(entry, ignore_errors=True)


class Checkpoint:
    """Reads a checkpoint, in any process, with or without a process group.

    Opening one checks its manifest. Only `verify` checks the data files.
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)
        file = self.path / MANIFEST
        if not file.is_file():
            raise CheckpointError(f"There is no checkpoint at {self.path}: {MANIFEST} is missing.")
        try:
            manifest = json.loads(file.read_bytes())
            if manifest["format"] != FORMAT:
                raise CheckpointError(
                    f"{file} has format {manifest['format']}, and this shardweave reads {FORMAT}. "
                    "Upgrade it."
                )
            self.content: Content = manifest["content"]
            intact = manifest["digest"] == digest(self.content)
            intact &= all(_FILE.fullmatch(name) for name in self.content["files"])
        except (OSError, ValueError, KeyError, TypeError):
            intact = False
        if not intact:
            raise self._damage(MANIFEST, "its checksum is wrong")
        self.tensors = self.content["tensors"]

    def _damage(self, name: str, how: str) -> CheckpointError:
        return CheckpointError(
            f"{self.path / name} is damaged: {how}. Use an earlier checkpoint or a backup."
        )

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Check this rank's share of the files."""
        buffer = memoryview(bytearray(_BLOCK))
        for name, entry in self.content["files"].items():
            if int(Path(name).stem.removeprefix("rank-")) % ranks != rank:
                continue
            checksum = 0
            try:
                if (found := (self.path / name).stat().st_size) != entry["bytes"]:
                    raise self._damage(name, f"it has {found} bytes, not {entry['bytes']}")
                with (self.path / name).open("rb", buffering=0) as file:
                    while count := file.readinto(buffer):
                        checksum = zlib.crc32(buffer[:count], checksum)
            except OSError as error:
                raise self._damage(name, str(error.strerror)) from error
            if checksum != entry["crc32"]:
                raise self._damage(name, "its checksum is wrong")

    def record(self, rank: int) -> Record:
        name = self.content["records"][rank]
        record: Record = values.decode(json.loads((self.path / name).read_bytes()))
        return record

    def model_keys(self) -> Iterator[str]:
        return (key.removeprefix("model/") for key in self.tensors if key.startswith("model/"))

    def read_into(
        self, key: str, chunk: ChunkEntry, offsets: Sequence[int], target: Tensor
    ) -> None:
        """Fill `target` from the part of a saved chunk that begins at `offsets` within it."""
        if chunk["file"] not in self.content["files"]:
            raise self._damage(MANIFEST, f"{key} lies in a file that it does not list")
        dtype = values.dtype_named(self.tensors[key]["dtype"])
        # The rows that `target` needs are read at their full width, and narrowed afterwards.
        row_shape = chunk["sizes"][1:]
        sizes = [*target.shape[:1], *row_shape]
        first_row = offsets[0] if chunk["sizes"] else 0
        skipped = first_row * math.prod(row_shape) * dtype.itemsize
        in_place = (
            sizes == list(target.shape)
            and target.is_cpu
            and target.is_contiguous()
            and target.dtype == dtype
        )
        rows = target if in_place else torch.empty(sizes, dtype=dtype, device="cpu")
        with (self.path / chunk["file"]).open("rb") as file:
            file.seek(chunk["start"] + skipped)
            if file.readinto(values.raw(rows)) != rows.nbytes:
                raise self._damage(chunk["file"], f"it ends inside {key}")
        if not in_place:
            for dim in range(1, len(sizes)):
                rows = rows.narrow(dim, offsets[dim], target.shape[dim])
            target.copy_(rows)

    def read_unsharded(self, key: str) -> Tensor:
        entry = self.tensors[key]
        tensor = torch.empty(entry["shape"], dtype=values.dtype_named(entry["dtype"]), device="cpu")
        for chunk in entry["chunks"]:
            box = tuple(
                slice(start, start + size) for start, size in zip(chunk["offsets"], chunk["sizes"])
            )
            self.read_into(key, chunk, [0] * len(box), tensor[box])
        return tensor
