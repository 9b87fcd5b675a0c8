"""A checkpoint on disk. docs/checkpoints.md describes the format."""

import json
import math
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardweave.cache import digest
from shardweave.checkpoint import values
from shardweave.errors import CheckpointError

FORMAT = 1
MANIFEST = "manifest.json"
_GENERATION = re.compile(r"data-[0-9a-f]{16}")
_FILE = re.compile(_GENERATION.pattern + r"/rank-\d+\.(bin|json)")
_BLOCK = 2**20


def new_generation(path: Path) -> str:
    """A fresh folder for a save's files, beside those of the checkpoint that it will replace."""
    if path.is_file() or (path.is_dir() and not _is_ours(path)):
        raise CheckpointError(
            f"{path} holds something that is no checkpoint. Save to a new folder."
        )
    generation = f"data-{uuid.uuid4().hex[:16]}"
    try:
        (path / generation).mkdir(parents=True)
    except OSError as error:
        raise CheckpointError(f"Cannot write {path}: {error}.") from error
    return generation


def _is_ours(path: Path) -> bool:
    ours = [bool(_GENERATION.fullmatch(entry.name)) for entry in path.iterdir()]
    return all(ours) or (any(ours) and (path / MANIFEST).exists())


def write(path: Path, blocks: Iterable[bytes | memoryview]) -> dict[str, int]:
    """Returns the file's entry for the manifest, once it is safely on disk."""
    checksum = 0
    with path.open("wb") as file:
        for block in blocks:
            for start in range(0, len(block), _BLOCK):  # Small enough to be read from cache twice.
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


def commit(path: Path, generation: str, content: Mapping[str, Any]) -> None:
    """One rename replaces the old checkpoint with the new. Only then is the old one removed."""
    for name in content["files"]:
        if not (path / name).exists():
            raise CheckpointError(
                f"Rank 0 cannot see {path / name}. Save where all hosts share a file system."
            )
    draft = path / generation / MANIFEST
    write(
        draft,
        [json.dumps({"format": FORMAT, "digest": digest(content), "content": content}).encode()],
    )
    _sync(path / generation)
    _sync(path)
    draft.replace(path / MANIFEST)
    _sync(path)
    _sync(path.resolve().parent)
    for entry in path.iterdir():
        if _GENERATION.fullmatch(entry.name) and entry.name != generation:
            shutil.rmtree(entry, ignore_errors=True)


class Checkpoint:
    """Reads one, in any process, with or without a process group."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)
        file = self.path / MANIFEST
        if not file.is_file():
            raise CheckpointError(f"There is no checkpoint at {self.path}: {MANIFEST} is missing.")
        try:
            manifest = json.loads(file.read_bytes())
            if manifest["format"] != FORMAT:
                raise CheckpointError(
                    f"{file} has format {manifest['format']}, and this shardweave reads {FORMAT}. Upgrade it."
                )
            self.content: dict[str, Any] = manifest["content"]
            intact = manifest["digest"] == digest(self.content)
            intact &= all(_FILE.fullmatch(name) for name in self.content["files"])
        except (OSError, ValueError, KeyError, TypeError):
            intact = False
        if not intact:
            raise self._damage(MANIFEST, "its checksum is wrong")
        self.tensors: dict[str, Any] = self.content["tensors"]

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

    def record(self, rank: int) -> dict[str, Any]:
        """What a rank saved for itself: its random state and `extra`."""
        name = self.content["records"][rank]
        record: dict[str, Any] = values.decode(json.loads((self.path / name).read_bytes()))
        return record

    def model_keys(self) -> Iterator[str]:
        return (key.removeprefix("model/") for key in self.tensors if key.startswith("model/"))

    def read_into(
        self, key: str, chunk: Mapping[str, Any], offsets: Sequence[int], target: Tensor
    ) -> None:
        """Fill `target` from the part of a saved chunk that begins at `offsets` within it."""
        if chunk["file"] not in self.content["files"]:
            raise self._damage(MANIFEST, f"{key} lies in a file that it does not list")
        dtype, sizes = values.dtype_named(self.tensors[key]["dtype"]), list(chunk["sizes"])
        skipped = offsets[0] * math.prod(sizes[1:]) * dtype.itemsize if sizes else 0
        sizes[:1] = target.shape[:1]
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

    def whole(self, key: str) -> Tensor:
        entry = self.tensors[key]
        tensor = torch.empty(entry["shape"], dtype=values.dtype_named(entry["dtype"]), device="cpu")
        for chunk in entry["chunks"]:
            box = tuple(
                slice(start, start + size) for start, size in zip(chunk["offsets"], chunk["sizes"])
            )
            self.read_into(key, chunk, [0] * len(box), tensor[box])
        return tensor
