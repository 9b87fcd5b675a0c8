"""Finds the files that a path or a Hugging Face hub name stands for."""

import re
from os import PathLike
from pathlib import Path

from shardweave.errors import UsageError, require
from shardweave.state.weight_files import FORMATS, SUFFIXES, listed_files

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SETTINGS = ["config.json", "generation_config.json"]


def locate(weights: str | PathLike[str]) -> Path:
    """The path itself if it exists, and otherwise the cached folder of the model of that name."""
    if not isinstance(weights, str | PathLike):
        raise UsageError(f"weights= takes a path or a hub name, not {type(weights).__name__}.")
    path = Path(weights)
    if path.exists():
        return path
    if not isinstance(weights, str) or not HUB_NAME.fullmatch(weights) or path.suffix in SUFFIXES:
        raise UsageError(
            f"{weights} does not exist. Pass a .safetensors file, its folder, or a hub name."
        )
    try:
        return _download(weights)
    except Exception as error:  # The hub, the network and the cache each have their own kinds.
        reason = " ".join(str(error).split())
        raise UsageError(
            f"{weights} does not exist here, and cannot be fetched as a hub name. Check its "
            f"spelling, and your access to the hub. {type(error).__name__}: {reason}"
        ) from error


def _download(name: str) -> Path:
    """Only one set of weights is fetched, though many repositories hold several."""
    hub = require("huggingface_hub", "weights")

    def fetch(*patterns: str) -> Path:
        wanted = [*_SETTINGS, *patterns]
        return Path(hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"]))

    for kind in FORMATS:
        folder = fetch(kind.single, kind.index_file)
        if (folder / kind.single).exists() and not (folder / kind.index_file).exists():
            return folder
        if (folder / kind.index_file).exists():
            return fetch(*(file.name for file in listed_files(folder / kind.index_file)))
        if any(fetch(kind.pattern).glob(kind.pattern)):
            break
    return folder
