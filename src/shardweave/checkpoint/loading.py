"""`load`: check everything on every rank, and only then touch the model."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from os import PathLike
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.optim import Optimizer

from shardweave import _torch
from shardweave.checkpoint import values
from shardweave.checkpoint.files import Checkpoint
from shardweave.checkpoint.manifest import TensorEntry
from shardweave.checkpoint.randomness import restore_random_state
from shardweave.checkpoint.saving import finish_saves
from shardweave.checkpoint.state import Optimizers, State, control_of, keyed_parameters
from shardweave.errors import CheckpointError, listing
from shardweave.state.tensors import layout

_OCCASION = "loading a checkpoint"
# These say how an update is computed, not what it computes, so the loading run's values stay.
_IMPLEMENTATION_OPTIONS = ("fused", "foreach", "capturable")


class _OptimizerLoad(NamedTuple):
    """A state dict for `optimizer`, whose tensors hold nothing until `targets` have been read."""

    optimizer: Optimizer
    state: dict[int, dict[str, object]]
    param_groups: list[dict[str, object]]
    targets: dict[str, Tensor]  # By their keys in the checkpoint.

    def apply(self) -> None:
        if not keyed_parameters(self.optimizer):
            self.optimizer.load_state_dict({"state": self.state, "param_groups": self.param_groups})
            return
        for group, saved in zip(self.optimizer.param_groups, self.param_groups):
            group.update({key: value for key, value in saved.items() if key != "params"})
        # A fused TorchRec optimizer passes its learning rate on to its tables in zero_grad().
        self.optimizer.zero_grad()


def load(path: str | PathLike[str], model: nn.Module, optimizer: Optimizers = None) -> Any:
    """Restore model, optimizer and random state from a checkpoint of any layout. Returns `extra`."""
    return load_without((), path, model, optimizer)


def load_without(
    keys: Container[str], path: str | PathLike[str], model: nn.Module, optimizer: Optimizers
) -> Any:
    """`load` of what `save_without` has written."""
    finish_saves()
    control = control_of(model)
    ranks = len(control.ranks)
    with control.together(_OCCASION):
        checkpoint, state = Checkpoint(path), State(model, optimizer, keys)
        _check_model(checkpoint, state)
        targets = {f"model/{name}": t for name, t in state.tensors.items() if state.is_here(t)}
        optimizer_loads = [_prepare(checkpoint, state, each) for each in state.optimizers]
        for each in optimizer_loads:
            targets.update(each.targets)
        checkpoint.verify(control.index, ranks)
    control.agree(_OCCASION, {"the checkpoint": checkpoint.content["records"][0]})
    # DCP works out its offsets in tensors on the default device.
    with control.together(_OCCASION), torch.no_grad(), torch.device("cpu"):
        saved_ranks = len(checkpoint.content["records"])
        record = checkpoint.record(control.index if ranks == saved_ranks else 0)
        with _torch.without_torch_function():
            _read(checkpoint, targets)
        for each in optimizer_loads:
            each.apply()
        for key, value in values.decode(checkpoint.content["objects"]).items():
            if key.endswith("_extra_state"):
                model.get_submodule(key.rpartition(".")[0]).set_extra_state(value)
        restore_random_state(record["random"])
    return record["extra"]


def _check_model(checkpoint: Checkpoint, state: State) -> None:
    """Raise unless the model has the checkpoint's names, ties, dtypes and shapes."""
    aliases, remedy = checkpoint.content["aliases"], "Build the model as it was when saved."
    saved, wanted = {*checkpoint.model_keys(), *aliases}, {*state.tensors, *state.aliases}
    if missing := sorted(wanted - saved):
        raise CheckpointError(f"{checkpoint.path} lacks {listing(missing)}. {remedy}")
    if unknown := sorted(saved - wanted):
        raise CheckpointError(
            f"{checkpoint.path} has {listing(unknown)}, which the model lacks. {remedy}"
        )
    for name, first in {**aliases, **state.aliases}.items():
        if aliases.get(name) != state.aliases.get(name):
            raise CheckpointError(
                f"{name} is tied to {first} in only one of the model and {checkpoint.path}. {remedy}"
            )
    for name, tensor in state.tensors.items():
        entry = checkpoint.tensors[f"model/{name}"]
        found = f"{entry['dtype']} {tuple(entry['shape'])}"
        expected = f"{values.dtype_name(tensor.dtype)} {tuple(tensor.shape)}"
        if found != expected:
            raise CheckpointError(
                f"{name} is {found} in {checkpoint.path}, but {expected} in the model. {remedy}"
            )
        if type(tensor) is nn.Parameter and tensor.is_meta and state.is_here(tensor):
            raise CheckpointError(
                f"{name} is on the meta device. Shard the model or call to_empty() first."
            )


def _prepare(checkpoint: Checkpoint, state: State, optimizer: Optimizer) -> _OptimizerLoad:
    """Check `optimizer` against the checkpoint, and allocate its state. It is not changed."""
    scalars = checkpoint.content["scalars"]
    if not checkpoint.content["groups"]:
        raise CheckpointError(
            f"{checkpoint.path} was saved without an optimizer. Load it without one."
        )
    keys_of, group_of = _state_keys(checkpoint), _group_numbers(checkpoint)
    prepared = _OptimizerLoad(optimizer, state={}, param_groups=[], targets={})
    first = 0  # A state dict numbers the parameters through all groups.
    for group in optimizer.param_groups:
        names = [state.name(parameter, optimizer) for parameter in group["params"]]
        numbers = list(range(first, first + len(names)))
        first += len(names)
        saved = _saved_options(checkpoint, group_of, names, type(optimizer).__name__)
        kept = {key: group[key] for key in _IMPLEMENTATION_OPTIONS if key in group}
        prepared.param_groups.append({**group, **saved, **kept, "params": numbers})
        for number, name, parameter in zip(numbers, names, group["params"]):
            if not state.is_here(parameter):
                continue
            fields: dict[str, object] = {}
            for key in keys_of.get(name, ()):
                field = key.rpartition("/")[2]
                if key in scalars:
                    fields[field] = values.decode(scalars[key])
                elif keyed_parameters(optimizer):
                    prepared.targets[key] = optimizer.state[parameter][field]
                else:
                    empty = _empty_state(checkpoint.tensors[key], parameter, field)
                    prepared.targets[key] = fields[field] = empty
            if fields:
                prepared.state[number] = fields
    return prepared


def _state_keys(checkpoint: Checkpoint) -> dict[str, list[str]]:
    """The keys of each parameter's saved optimizer state, by the parameter's name."""
    keys = defaultdict(list)
    for key in (*checkpoint.tensors, *checkpoint.content["scalars"]):
        if key.startswith("optimizer/"):
            name = key.removeprefix("optimizer/").rpartition("/")[0]
            keys[name].append(key)
    return keys


def _group_numbers(checkpoint: Checkpoint) -> dict[str, int]:
    """The saved group of each parameter, by the parameter's name."""
    groups = checkpoint.content["groups"]
    return {name: number for number, group in enumerate(groups) for name in group["parameters"]}


def _saved_options(
    checkpoint: Checkpoint, group_of: Mapping[str, int], names: Sequence[str], kind: str
) -> dict[str, object]:
    """The options of the one saved group that trained `names`. Empty if no group did."""
    numbers = {group_of[name] for name in names if name in group_of}
    groups = [checkpoint.content["groups"][number] for number in numbers]
    if not groups:
        return {}
    if len(groups) > 1 or groups[0]["class"] != kind:
        raise CheckpointError(
            f"{checkpoint.path} trained {listing(names, 2)} in {len(groups)} group(s) of "
            f"{groups[0]['class']}, not in one of {kind}. Build the optimizer as it was when saved."
        )
    options: dict[str, object] = values.decode(groups[0]["options"])
    return options


def _empty_state(entry: TensorEntry, parameter: Tensor, field: str) -> Tensor:
    """Room for a tensor of optimizer state. One of its parameter's shape is sharded alike."""
    shape, dtype = tuple(entry["shape"]), values.dtype_named(entry["dtype"])
    # A scalar parameter's moments are scalars too, but they belong on its device.
    is_counter = not shape and (parameter.dim() > 0 or field == "step")
    if is_counter:
        return torch.empty((), dtype=dtype, device="cpu")
    local = _torch.local_tensor(parameter)
    if shape == parameter.shape:
        return layout.stored_like(torch.empty_like(local, dtype=dtype), parameter)
    return parameter.new_empty(shape, dtype=dtype)


def _dcp_metadata(entry: TensorEntry) -> TensorStorageMetadata:
    boxes = [
        ChunkStorageMetadata(torch.Size(chunk["offsets"]), torch.Size(chunk["sizes"]))
        for chunk in entry["chunks"]
    ]
    properties = TensorProperties(values.dtype_named(entry["dtype"]))
    return TensorStorageMetadata(properties, torch.Size(entry["shape"]), boxes)


def _read(checkpoint: Checkpoint, targets: Mapping[str, Tensor]) -> None:
    """Fill `targets`. DCP's planner works out which saved chunks overlap this rank's shards."""
    metadata = Metadata({key: _dcp_metadata(checkpoint.tensors[key]) for key in targets})
    planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner(dict(targets), metadata)
    for item in planner.create_local_plan().items:
        key, number = item.storage_index.fqn, item.storage_index.index
        assert number is not None
        target = planner.resolve_tensor(item).detach()
        if target.numel():
            chunk = checkpoint.tensors[key]["chunks"][number]
            checkpoint.read_into(key, chunk, item.storage_offsets, target)
