"""`load`: check everything on every rank, and only then touch the model."""

from collections import defaultdict
from collections.abc import Mapping
from os import PathLike
from typing import Any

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
from shardweave.checkpoint.saving import finish_saves
from shardweave.checkpoint.state import State, control_of, keyed_parameters, restore_random_state
from shardweave.errors import CheckpointError, listing
from shardweave.state.tensors import layout

_OCCASION = "loading a checkpoint"


def load(path: str | PathLike[str], model: nn.Module, optimizer: Any = None) -> Any:
    """Restore model, optimizer and random state from a checkpoint of any layout. Returns `extra`."""
    finish_saves()
    control = control_of(model)
    ranks = len(control.ranks)
    with control.together(_OCCASION):
        checkpoint, state = Checkpoint(path), State(model, optimizer)
        targets = _model_targets(checkpoint, state)
        restored = [
            (each, _optimizer_state(checkpoint, state, each, targets)) for each in state.optimizers
        ]
        checkpoint.verify(control.index, ranks)
    control.agree(_OCCASION, {"the checkpoint": checkpoint.content["records"][0]})
    # DCP works out its offsets in tensors on the default device.
    with control.together(_OCCASION), torch.no_grad(), torch.device("cpu"):
        saved_ranks = len(checkpoint.content["records"])
        record = checkpoint.record(control.index if ranks == saved_ranks else 0)
        with _torch.plainly():
            _read(checkpoint, targets)
        for each, state_dict in restored:
            if keyed_parameters(each):
                for group, saved in zip(each.param_groups, state_dict["param_groups"]):
                    group.update({key: value for key, value in saved.items() if key != "params"})
                each.zero_grad()  # Which is when a fused optimizer passes on its learning rate.
            else:
                each.load_state_dict(state_dict)
        for key, value in values.decode(checkpoint.content["objects"]).items():
            if key.endswith("_extra_state"):
                model.get_submodule(key.rpartition(".")[0]).set_extra_state(value)
        restore_random_state(record["random"])
    return record["extra"]


def _model_targets(checkpoint: Checkpoint, state: State) -> dict[str, Tensor]:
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
        if found != (expected := f"{values.dtype_name(tensor.dtype)} {tuple(tensor.shape)}"):
            raise CheckpointError(
                f"{name} is {found} in {checkpoint.path}, but {expected} in the model. {remedy}"
            )
        if type(tensor) is nn.Parameter and tensor.is_meta and state.is_here(tensor):
            raise CheckpointError(
                f"{name} is on the meta device. Shard the model or call to_empty() first."
            )
    return {
        f"model/{name}": tensor for name, tensor in state.tensors.items() if state.is_here(tensor)
    }


def _optimizer_state(
    checkpoint: Checkpoint, state: State, optimizer: Optimizer, targets: dict[str, Tensor]
) -> dict[str, Any]:
    """A state dict for `optimizer`. Its tensors are still empty, and are added to `targets`."""
    content, kind = checkpoint.content, type(optimizer).__name__
    if not content["groups"]:
        raise CheckpointError(
            f"{checkpoint.path} was saved without an optimizer. Load it without one."
        )
    group_of = {
        name: at for at, group in enumerate(content["groups"]) for name in group["parameters"]
    }
    keys_of = defaultdict(list)
    for key in (*checkpoint.tensors, *content["scalars"]):
        if key.startswith("optimizer/"):
            keys_of[key.removeprefix("optimizer/").rpartition("/")[0]].append(key)
    states: list[dict[str, Any]] = []
    groups = []
    for group in optimizer.param_groups:
        names = [state.name(parameter, optimizer) for parameter in group["params"]]
        sources = [content["groups"][at] for at in {group_of[n] for n in names if n in group_of}]
        if len(sources) > 1 or any(source["class"] != kind for source in sources):
            raise CheckpointError(
                f"{checkpoint.path} trained {listing(names, 2)} in {len(sources)} group(s) of "
                f"{sources[0]['class']}, not in one of {kind}. Build the optimizer as it was when saved."
            )
        options = values.decode(sources[0]["options"]) if sources else {}
        # How the update is computed is this run's choice; what it computes is the checkpoint's.
        own = {key: group[key] for key in ("fused", "foreach", "capturable") if key in group}
        groups.append(
            {
                **group,
                **options,
                **own,
                "params": list(range(len(states), len(states) + len(names))),
            }
        )
        for name, parameter in zip(names, group["params"]):
            states.append({})
            for key in keys_of[name] if state.is_here(parameter) else ():
                field = key.rpartition("/")[2]
                if key in content["scalars"]:
                    states[-1][field] = values.decode(content["scalars"][key])
                elif keyed_parameters(optimizer):
                    targets[key] = optimizer.state[parameter][field]
                else:
                    targets[key] = states[-1][field] = _empty_state(
                        checkpoint.tensors[key], parameter, field
                    )
    return {"state": {at: each for at, each in enumerate(states) if each}, "param_groups": groups}


def _empty_state(entry: Mapping[str, Any], parameter: Tensor, field: str) -> Tensor:
    shape, dtype = tuple(entry["shape"]), values.dtype_named(entry["dtype"])
    if not shape and (parameter.dim() or field == "step"):
        return torch.empty((), dtype=dtype, device="cpu")
    local = _torch.local_tensor(parameter)
    if shape == parameter.shape:
        return layout.stored_like(torch.empty_like(local, dtype=dtype), parameter)
    return parameter.new_empty(shape, dtype=dtype)


def _read(checkpoint: Checkpoint, targets: Mapping[str, Tensor]) -> None:
    """DCP's planner works out which saved chunks overlap this rank's shards."""
    stored: dict[str, Any] = {}
    for key in targets:
        entry = checkpoint.tensors[key]
        boxes = [
            ChunkStorageMetadata(torch.Size(c["offsets"]), torch.Size(c["sizes"]))
            for c in entry["chunks"]
        ]
        properties = TensorProperties(values.dtype_named(entry["dtype"]))
        stored[key] = TensorStorageMetadata(properties, torch.Size(entry["shape"]), boxes)
    planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner(dict(targets), Metadata(stored))
    for item in planner.create_local_plan().items:
        key, number = item.storage_index.fqn, item.storage_index.index
        assert number is not None
        if (target := planner.resolve_tensor(item).detach()).numel():
            checkpoint.read_into(
                key, checkpoint.tensors[key]["chunks"][number], item.storage_offsets, target
            )
