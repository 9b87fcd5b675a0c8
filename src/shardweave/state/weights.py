"""Reads just one rank's rows from Hugging Face safetensors files."""

import json
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from shardweave.errors import UsageError, require
from shardweave.state.placement import Placement

_INDEX = "model.safetensors.index.json"


def adapters(model: nn.Module) -> set[str]:
    """The names of the tensors that PEFT has added, which a base model's files cannot have."""
    return {
        key
        for name, layer in model.named_modules()
        for attribute in getattr(layer, "adapter_layer_names", ())
        if isinstance(added := getattr(layer, attribute, None), nn.Module)
        for key in added.state_dict(prefix=f"{name}.{attribute}.")
    }


class _Entry(NamedTuple):
    file: Path
    shape: tuple[int, ...]


class WeightFiles:
    """An index of the tensors in one safetensors file or a folder of them. It keeps no file open."""

    def __init__(self, path: str | PathLike[str], prefix: str = "") -> None:
        """`prefix` is the name under which a model with a head keeps its base model."""
        self._safetensors = require("safetensors", "weights")
        self.path, self._prefix = Path(path), prefix
        files = sorted(self.path.glob("*.safetensors")) if self.path.is_dir() else [self.path]
        if not files or not files[0].exists():
            raise UsageError(
                f"{self.path} holds no .safetensors file. Pass such a file, or its folder."
            )
        self._entries: dict[str, _Entry] = {}
        file = self.path / _INDEX
        try:
            if file.exists():
                listed = json.loads(file.read_text())["weight_map"].values()
                files = [self.path / Path(name).name for name in sorted(set(listed))]
            for file in files:
                with self._safetensors.safe_open(file, "pt") as opened:
                    for key in opened.keys():  # noqa: SIM118
                        self._entries[key] = _Entry(file, tuple(opened.get_slice(key).get_shape()))
        except (self._safetensors.SafetensorError, OSError, ValueError, KeyError) as error:
            raise UsageError(
                f"Cannot read {file}: {error}. Download or export it again."
            ) from error

    def _spellings(self, name: str) -> Iterator[str]:
        yield name
        name = name.removeprefix("base_model.model.").replace(".base_layer.", ".")  # Under PEFT.
        for spelling in (name, name.removeprefix(f"{self._prefix}."), f"{self._prefix}.{name}"):
            yield spelling
            yield spelling.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    def key(self, names: Iterable[str]) -> str | None:
        """The key under which the files hold a tensor that goes by any of these names."""
        return next(
            (key for name in names for key in self._spellings(name) if key in self._entries), None
        )

    def read(self, key: str, placement: Placement, coordinate: Mapping[str, int]) -> Tensor:
        """The part of a tensor that the rank at `coordinate` stores."""
        file, found = self._entries[key]
        if found != placement.shape:
            raise UsageError(
                f"{key} has shape {found} in {file}, but {placement.shape} in the model. "
                "Build the model from the configuration that belongs to these weights."
            )
        # Opened for each tensor, so that the mapped pages of earlier ones are given back.
        with self._safetensors.safe_open(file, "pt") as opened:
            return placement.part(opened.get_tensor(key), coordinate).clone()
