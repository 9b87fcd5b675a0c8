"""The files of a Hugging Face checkpoint: which tensors they hold, and a mapping of each."""

import contextlib
import json
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardweave.errors import UsageError, require


class Format(NamedTuple):
    """What transformers calls the files of one format."""

    single: str
    index_file: str
    pattern: str


FORMATS = (  # The preferred one first.
    Format("model.safetensors", "model.safetensors.index.json", "*.safetensors"),
    Format("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model*.bin"),
)
SUFFIXES = (".safetensors", ".bin")
# Mapping a .bin file parses all of its index, so one mapping serves until this much is read.
_BYTES_PER_MAPPING = 2**24


class NotStreamable(UsageError):
    """Files that `from_pretrained` may load, but that cannot be read into shards."""


class _Entry(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: torch.dtype


def has_weights(folder: Path) -> bool:
    return any(any(folder.glob(kind.pattern)) for kind in FORMATS)


def listed_files(index: Path) -> list[Path]:
    """The files that an index names. They are beside it, whatever it says."""
    with _reading(index):
        names = json.loads(index.read_bytes())["weight_map"].values()
        return [index.parent / Path(name).name for name in sorted(set(names))]


def _files_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    for kind in FORMATS:
        single, index = path / kind.single, path / kind.index_file
        if index.exists():
            listed = listed_files(index)
            # `save_pretrained` leaves the index behind when it replaces shards with one file.
            if all(file.exists() for file in listed) or not single.exists():
                return listed
        if files := list(path.glob(kind.pattern)):
            # Later files win, and others beside the standard one are variants of it.
            return sorted(files, key=lambda file: (file == single, file))
    raise UsageError(
        f"{path} holds no .safetensors file, and no pytorch_model.bin. Pass such a file, or its "
        "folder."
    )


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # Each parser has its own kinds.
        raise UsageError(f"Cannot read {file}: {error}. Download or export it again.") from error


def _is_pickle(file: Path) -> bool:
    return file.suffix == ".bin" and not _starts_like_safetensors(file)


def _starts_like_safetensors(file: Path) -> bool:
    """Those have the length of their JSON header in eight bytes, and then the header."""
    with file.open("rb") as opened:
        return opened.read(9)[8:] == b"{"


def _map_pickle(file: Path) -> dict[str, Tensor]:
    remedy = "Load it with from_pretrained if you trust it, and save it again as safetensors."
    if not zipfile.is_zipfile(file):
        raise NotStreamable(
            f"{file} is damaged, or in the format from before torch 1.6, which can only be read "
            f"whole. {remedy}"
        )
    try:
        state = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"{file} holds more than tensors, so reading it could run code. {remedy}"
        ) from error
    return {key: value.detach() for key, value in state.items() if isinstance(value, Tensor)}


class WeightFiles:
    """An index of the tensors in one file or a folder of them. Reading them runs no code.

    Tensors are mapped and not copied, so only the pages that are touched take memory, and only for
    as long as the tensor lives.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: dict[str, _Entry] = {}
        self._pickles: set[Path] = set()
        self._mapping: dict[str, Tensor] = {}  # Of the .bin file that was read last.
        self._mapped_bytes = 0
        for file in _files_at(path):
            with _reading(file):
                if _is_pickle(file):
                    self._pickles.add(file)
                    self._index_pickle(file)
                else:
                    self._index_safetensors(file)

    def _index_pickle(self, file: Path) -> None:
        for key, tensor in _map_pickle(file).items():
            self.entries[key] = _Entry(file, tuple(tensor.shape), tensor.dtype)

    def _index_safetensors(self, file: Path) -> None:
        dtypes: dict[str, torch.dtype] = {}  # The header has safetensors' own names for them.
        with require("safetensors", "weights").safe_open(file, "pt") as opened:
            for key in opened.keys():  # noqa: SIM118
                header = opened.get_slice(key)
                if header.get_dtype() not in dtypes:
                    dtypes[header.get_dtype()] = opened.get_tensor(key).dtype
                shape = tuple(header.get_shape())
                self.entries[key] = _Entry(file, shape, dtypes[header.get_dtype()])

    def settings(self, name: str) -> Mapping[str, Any]:
        """The content of a JSON file beside the weights. It is empty if there is none."""
        file = (self.path if self.path.is_dir() else self.path.parent) / name
        with _reading(file):
            return dict(json.loads(file.read_bytes())) if file.exists() else {}

    def on_meta(self, key: str) -> Tensor:
        entry = self.entries[key]
        return torch.empty(entry.shape, dtype=entry.dtype, device="meta")

    def mapped(self, key: str) -> Tensor:
        """The tensor, contiguous and on the CPU."""
        file = self.entries[key].file
        with _reading(file):
            if file in self._pickles:
                return self._mapped_from_pickle(file, key).contiguous()
            # Opened for each tensor, so that the pages of earlier ones are given back.
            with require("safetensors", "weights").safe_open(file, "pt") as opened:
                tensor: Tensor = opened.get_tensor(key)
            return tensor

    def _mapped_from_pickle(self, file: Path, key: str) -> Tensor:
        if key not in self._mapping or self._mapped_bytes > _BYTES_PER_MAPPING:
            tensors = _map_pickle(file).items()
            self._mapping = {k: tensor for k, tensor in tensors if self.entries[k].file == file}
            self._mapped_bytes = 0
        self._mapped_bytes += self._mapping[key].nbytes
        return self._mapping[key]
