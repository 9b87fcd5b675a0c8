"""A checkpoint as Hugging Face safetensors, one output file in memory at a time."""

import json
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from shardweave.checkpoint.files import Checkpoint
from shardweave.checkpoint.manifest import tensor_bytes
from shardweave.errors import UsageError, require


def export(
    source: Path, target: Path, file_bytes: int, add: Callable[[Path], object] = lambda _: None
) -> None:
    """Write the model of the checkpoint at `source` to a folder, which appears only once complete.

    `add` is given the folder just before that, to put more files in it.
    """
    require("safetensors.torch", "weights")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{target} is not empty. Export to a new folder.")
    checkpoint = Checkpoint(source)
    checkpoint.verify()
    names = list(checkpoint.model_keys())
    if any(".lora_" in name for name in names):
        raise UsageError(
            f"{source} holds LoRA adapters. Load it into the PEFT model, and save that."
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".export-") as scratch:
        draft = Path(scratch, "model")
        draft.mkdir()
        _write_weights(checkpoint, names, draft, file_bytes)
        if config := checkpoint.content["config"]:
            dtype = checkpoint.tensors[f"model/{names[0]}"]["dtype"]
            (draft / "config.json").write_text(json.dumps({**config, "dtype": dtype}, indent=2))
        add(draft)
        if target.exists():
            target.rmdir()
        shutil.move(draft, target)


def _write_weights(
    checkpoint: Checkpoint, names: Sequence[str], folder: Path, file_bytes: int
) -> None:
    from safetensors.torch import save_file

    sizes = {name: tensor_bytes(checkpoint.tensors[f"model/{name}"]) for name in names}
    files = _assign_to_files(sizes, file_bytes)
    for file, members in files.items():
        tensors = {name: checkpoint.read_unsharded(f"model/{name}") for name in members}
        save_file(tensors, folder / file, {"format": "pt"})
        del tensors  # Or two files' worth would be in memory while the next is read.
    if len(files) > 1:
        weight_map = {name: file for file, members in files.items() for name in members}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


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
