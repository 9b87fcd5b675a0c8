"""The part of a checkpoint that one rank writes, and the manifest that all the parts make."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

from torch import Tensor, nn
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.checkpoint.planner import TensorWriteData
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardweave import _torch
from shardweave.checkpoint import files, values
from shardweave.checkpoint.description import describe_if_possible
from shardweave.checkpoint.manifest import Content, FileEntry, GroupEntry, TensorEntry
from shardweave.checkpoint.randomness import random_state
from shardweave.checkpoint.state import State
from shardweave.checkpoint.values import Json
from shardweave.errors import CheckpointError


class Written(TypedDict):
    """One rank's entries for the manifest, which it sends to rank 0 as JSON."""

    tensors: dict[str, TensorEntry]
    groups: list[GroupEntry]
    scalars: dict[str, Json]
    files: dict[str, FileEntry]
    record: str


class _Chunk(NamedTuple):
    key: str
    location: TensorWriteData  # Where it lies in the unsharded tensor.
    data: Tensor


class Part:
    """What one rank writes. All ranks must make theirs together, since that may gather state.

    With `copy`, it shares no memory with the model or the optimizer, so training may go on.
    """

    def __init__(self, model: nn.Module, state: State, extra: object, copy: bool) -> None:
        self._groups: list[GroupEntry] = []
        self._scalars: dict[str, Json] = {}
        tensors = {f"model/{k}": t for k, t in state.tensors.items() if state.writes(t, t)}
        for optimizer in state.optimizers:
            self._add_optimizer(state, optimizer, tensors)
        for key, tensor in tensors.items():
            if type(tensor) is nn.Parameter and tensor.is_meta:
                raise CheckpointError(f"{key} is on the meta device, so there is nothing to save.")
        self._aliases = state.aliases
        self._objects = values.encode(state.objects, "the model's state")
        self._record: Json = {
            "dict": [
                ["extra", values.encode(extra, "extra")],
                ["random", values.encode(random_state(), "")],
            ]
        }
        self._chunks = list(_local_chunks(tensors, copy))
        self._config = _hugging_face_config(model)
        self._description = describe_if_possible(model, {*state.tensors, *state.aliases})

    def _add_optimizer(
        self, state: State, optimizer: Optimizer, tensors: dict[str, Tensor]
    ) -> None:
        """Keep its groups and scalars, and add its tensors to `tensors`."""
        kind = type(optimizer).__name__
        for group in optimizer.param_groups:
            names = [state.name(parameter, optimizer) for parameter in group["params"]]
            options = {k: v for k, v in group.items() if k not in ("params", "param_names")}
            self._groups.append(
                {"class": kind, "options": values.encode(options, kind), "parameters": names}
            )
            for name, parameter in zip(names, group["params"]):
                placements = getattr(parameter, "placements", ())
                for field, value in optimizer.state.get(parameter, {}).items():
                    if isinstance(value, DTensor) and value.placements != placements:
                        value = value.full_tensor()
                    if not state.writes(parameter, value):
                        continue
                    key = f"optimizer/{name}/{field}"
                    if isinstance(value, Tensor):
                        tensors[key] = value
                    else:
                        self._scalars[key] = values.encode(value, f"the {field} of {name}")

    def write(self, folder: Path, stem: str) -> Written:
        """Write `stem`.bin and `stem`.json, and let go of the tensors."""
        data_file, record_file = f"{stem}.bin", f"{stem}.json"
        tensors = _tensor_entries(self._chunks, data_file)
        # A generator, so that only one chunk at a time is copied from a device.
        blocks = (values.raw(chunk.data) for chunk in self._chunks if chunk.data.numel())
        written = {
            data_file: files.write(folder / data_file, blocks),
            record_file: files.write(folder / record_file, [json.dumps(self._record).encode()]),
        }
        self._chunks = []
        return Written(
            tensors=tensors,
            groups=self._groups,
            scalars=self._scalars,
            files=written,
            record=record_file,
        )

    def manifest_content(self, parts: Sequence[Written]) -> Content:
        """From what every rank wrote, in order, and from this rank what is the same on all."""
        return Content(
            tensors=_merged_tensors(parts),
            groups=_merged_groups(parts),
            scalars={key: value for part in parts for key, value in part["scalars"].items()},
            files={name: entry for part in parts for name, entry in part["files"].items()},
            records=[part["record"] for part in parts],
            aliases=self._aliases,
            objects=self._objects,
            config=self._config,
            description=self._description,
        )


def _local_chunks(tensors: Mapping[str, Tensor], copy: bool) -> Iterator[_Chunk]:
    """DCP's planner works out which box of each tensor this rank has."""
    planner = DefaultSavePlanner(flatten_state_dict=False)
    planner.set_up_planner(dict(tensors))
    for item in planner.create_local_plan().items:
        data = planner.resolve_data(item)
        assert isinstance(data, Tensor) and item.tensor_data is not None
        data = _torch.plain_alias(data)
        if copy:
            data = data.detach().to("cpu", copy=True)
        yield _Chunk(item.index.fqn, item.tensor_data, data)


def _hugging_face_config(model: nn.Module) -> dict[str, Json] | None:
    to_json = getattr(getattr(model, "config", None), "to_json_string", None)
    if to_json is None:
        return None
    return {**json.loads(to_json()), "architectures": [type(model).__name__]}


def _tensor_entries(chunks: Sequence[_Chunk], file: str) -> dict[str, TensorEntry]:
    """The manifest's entries for `chunks`, once they lie end to end in `file`."""
    entries: dict[str, TensorEntry] = {}
    start = 0
    for key, location, data in chunks:
        if key not in entries:
            dtype = values.dtype_name(data.dtype)
            entries[key] = TensorEntry(dtype=dtype, shape=list(location.size), chunks=[])
        if data.numel():
            offsets, sizes = list(location.chunk.offsets), list(location.chunk.sizes)
            entries[key]["chunks"].append(
                {"file": file, "start": start, "offsets": offsets, "sizes": sizes}
            )
            start += data.nbytes
    return entries


def _merged_tensors(parts: Sequence[Written]) -> dict[str, TensorEntry]:
    merged: dict[str, TensorEntry] = {}
    for part in parts:
        for key, entry in part["tensors"].items():
            if key not in merged:
                merged[key] = {**entry, "chunks": []}
            merged[key]["chunks"] += entry["chunks"]
    return merged


def _merged_groups(parts: Sequence[Written]) -> list[GroupEntry]:
    """Groups with the same class and options are one, though each stage lists only its own."""
    merged: dict[str, GroupEntry] = {}
    for part in parts:
        for group in part["groups"]:
            key = json.dumps([group["class"], group["options"]])
            if key not in merged:
                merged[key] = {**group, "parameters": []}
            names = merged[key]["parameters"] + group["parameters"]
            merged[key]["parameters"] = list(dict.fromkeys(names))
    return list(merged.values())
