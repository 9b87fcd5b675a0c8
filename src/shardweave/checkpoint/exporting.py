"""A checkpoint as `save_pretrained` would write it, with one output file in memory at a time."""

import json
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from shardweave.checkpoint.description import Description
from shardweave.checkpoint.files import Checkpoint
from shardweave.checkpoint.model_tensors import ModelTensors
from shardweave.errors import ShardweaveWarning, UsageError, require
from shardweave.state import conversions
from shardweave.state.conversions import Conversion, SavedFormat


def export(
    source: Path,
    target: Path,
    file_bytes: int,
    add: Callable[[Path], object] = lambda _: None,
    *,
    merge_lora: bool = False,
    description: Description | None = None,
) -> None:
    """Write the model of the checkpoint at `source` to a folder, which appears only once complete.

    `add` is given the folder just before that, to put more files in it. `description` serves for a
    checkpoint that has none of its own.
    """
    require("safetensors.torch", "weights")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{target} is not empty. Export to a new folder.")
    checkpoint = Checkpoint(source)
    description = checkpoint.content.get("description") or description
    tensors = ModelTensors(checkpoint, description, merge_lora)
    checkpoint.verify()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".export-") as scratch:
        draft = Path(scratch, "model")
        draft.mkdir()
        _write_weights(
            tensors, _prepare(checkpoint, description, tensors, draft), draft, file_bytes
        )
        add(draft)
        if target.exists():
            target.rmdir()
        shutil.move(draft, target)


def _prepare(
    checkpoint: Checkpoint, description: Description | None, tensors: ModelTensors, folder: Path
) -> list[Conversion]:
    """Write the model's settings to `folder`, and work out the tensors that go with them."""
    saved = description["transformers"] if description and not tensors.has_adapters else None
    if config := checkpoint.content["config"]:
        config = {**config, "dtype": tensors.dtype_name()}
        if saved:
            config["architectures"] = [saved["architecture"]]
        if tensors.has_lost_its_ties() and config.get("tie_word_embeddings", True):
            config["tie_word_embeddings"] = False
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        if description is None:
            saved = _default_format(folder)
    if saved is None:
        names = [group[0] for group in tensors.tied_names()]
        return conversions.for_saving([], folder, {name: tensors.on_meta(name) for name in names})
    if saved["generation"]:
        (folder / "generation_config.json").write_text(json.dumps(saved["generation"], indent=2))
    kept = {name: tensors.on_meta(name) for name in _kept_names(tensors, saved)}
    return conversions.for_saving(_transforms(saved, folder), folder, kept)


def _default_format(folder: Path) -> SavedFormat | None:
    """That of a new model with the folder's configuration, if transformers has its class."""
    require("transformers", "train")
    try:
        model = conversions.empty_model(folder)
    except Exception as error:  # A constructor may raise anything, or need another library.
        _warn_of_own_names(f"transformers cannot build the checkpoint's model ({error})")
        return None
    return conversions.saved_format(model) if model else None


def _transforms(saved: SavedFormat, folder: Path) -> list[conversions.Transform]:
    found = conversions.find_transforms(saved)
    if found is None and (default := _default_format(folder)):
        found = conversions.find_transforms(default)
    if found is None:
        _warn_of_own_names(f"transformers lacks conversions that {saved['architecture']} had")
    return found or []


def _warn_of_own_names(cause: str) -> None:
    warnings.warn(
        f"{cause}, so the tensors keep the model's own names. If the hub's differ, export with the "
        "libraries that trained it.",
        ShardweaveWarning,
        stacklevel=1,
    )


def _kept_names(tensors: ModelTensors, saved: SavedFormat) -> Iterator[str]:
    """A tied tensor is written under the name from which transformers ties the others."""
    for group in tensors.tied_names():
        names = sorted(name for name in group if name not in saved["ignored"])
        sources = [n for n in names if not any(re.search(tied, n) for tied in saved["tied"])]
        yield from sources or names[-1:]


def _write_weights(
    tensors: ModelTensors, steps: Sequence[Conversion], folder: Path, file_bytes: int
) -> None:
    from safetensors.torch import save_file

    sizes = {name: size for step in steps for name, size in _sizes(step, tensors).items()}
    files = _assign_to_files(sizes, file_bytes)
    results = _results(steps, tensors)
    for file, members in files.items():
        content = dict(next(results) for _ in members)
        assert list(content) == members
        save_file(content, folder / file, {"format": "pt"})
        del content  # Or two files' worth would be in memory while the next is read.
    if len(files) > 1:
        weight_map = {name: file for file, members in files.items() for name in members}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _sizes(step: Conversion, tensors: ModelTensors) -> dict[str, int]:
    try:
        results = step.apply(tensors.on_meta)
    except UsageError:  # It needs real values, or else it fails on those too.
        results = step.apply(tensors.read)
    return {name: result.nbytes for name, result in results.items()}


def _results(steps: Sequence[Conversion], tensors: ModelTensors) -> Iterator[tuple[str, Tensor]]:
    for step in steps:
        results = step.apply(tensors.read)
        for name in list(results):
            yield name, _compact(results.pop(name))


def _compact(tensor: Tensor) -> Tensor:
    """A view would keep all the other experts in memory with it."""
    if tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _assign_to_files(sizes: Mapping[str, int], file_bytes: int) -> dict[str, list[str]]:
    """The tensors in each file, by its name. One of over `file_bytes` gets a file to itself."""
    groups: list[list[str]] = [[]]
    filled = 0
    for name, nbytes in sizes.items():
        if filled and filled + nbytes > file_bytes:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += nbytes
    if len(groups) == 1:
        return {"model.safetensors": groups[0]}
    return {
        f"model-{number:05}-of-{len(groups):05}.safetensors": group
        for number, group in enumerate(groups, start=1)
    }
