"""Shards a LightningModule at its first run, and checks that later runs ask for nothing else."""

import weakref
from typing import Any

from lightning.pytorch.plugins import LayerSync
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardweave.api import shard
from shardweave.errors import UsageError, listing
from shardweave.integrations import batch_norms
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.state.sharding import shardings_in

_sharded_with: weakref.WeakKeyDictionary[nn.Module, dict[str, Any]] = weakref.WeakKeyDictionary()


def shard_once(module: nn.Module, device_mesh: DeviceMesh, options: dict[str, Any]) -> None:
    """`options` are those of `shard`. The user may have called that already."""
    shardings = shardings_in(module)
    if not shardings:
        shard(module, device_mesh, **options)
        _sharded_with[module] = options
        return
    mesh, before = ParallelMesh.of(device_mesh), _sharded_with.get(module, {})
    changed = [name for name in options if name not in before or before[name] != options[name]]
    if any(each.mesh is not mesh for each in shardings):
        changed.insert(0, f"the layout {mesh.layout}")
    if changed:
        raise UsageError(
            f"The model is sharded already, so {listing(changed)} cannot be applied. Keep the "
            "earlier settings, or build a new model and load a checkpoint into it."
        )
    known = {id(parameter.tensor) for each in shardings for parameter in each.parameters}
    new = {name: tensor for name, tensor in module.named_parameters() if id(tensor) not in known}
    if new and shardings[0].model is not module:
        raise UsageError(
            f"A part of the model is sharded already, but not {listing(new)}. Remove the call of "
            "shard(): the strategy shards the whole LightningModule."
        )
    if "weights" in before and any(tensor.is_meta for tensor in new.values()):
        raise UsageError(
            "The model has been built anew on the meta device, but weights= is read only once. "
            "Let configure_model return at once if it has run before."
        )


def sync_batch_norms(module: nn.Module, converter: LayerSync) -> None:
    if not shardings_in(module):
        converter.apply(module)
    elif batch_norms.names_in(module):
        raise UsageError(
            "sync_batchnorm=True comes too late, as the model is sharded already. Call "
            "torch.nn.SyncBatchNorm.convert_sync_batchnorm on it before its first run."
        )
