"""The settings of a Lightning run that cannot give the result of one process."""

import inspect
from typing import Any

from lightning.pytorch import LightningModule, Trainer, plugins
from lightning.pytorch.callbacks import BatchSizeFinder
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn

from shardweave.errors import UsageError
from shardweave.integrations import batch_norms
from shardweave.integrations.dealing import dealer_of
from shardweave.integrations.lightning.loaders import OWN_SPLIT
from shardweave.integrations.lightning.rounds import UNEVEN_TOGETHER

_FOREIGN_PRECISIONS = (
    *(plugins.BitsandbytesPrecision, plugins.DeepSpeedPrecision),
    *(plugins.FSDPPrecision, plugins.TransformerEnginePrecision),
)
_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


def check_trainer(trainer: Any) -> None:
    if isinstance(trainer.precision_plugin, _FOREIGN_PRECISIONS):
        raise UsageError(
            f"{type(trainer.precision_plugin).__name__} does not work on a sharded model. Use "
            "Trainer(precision='bf16-mixed'), or Strategy(precision=shardweave.Precision(...))."
        )
    if trainer.world_size == 1:
        return
    if trainer._val_check_time_interval is not None:
        raise UsageError(
            "val_check_interval is a time, which each rank would read from its own clock. Give "
            "it a number of batches."
        )
    if any(isinstance(each, BatchSizeFinder) for each in trainer.callbacks):
        raise UsageError(
            "BatchSizeFinder lets single ranks run out of memory, which stops all. Set the batch "
            "size yourself."
        )
    if any(getattr(each, "save_on_exception", False) for each in trainer.checkpoint_callbacks):
        raise UsageError(
            "save_on_exception=True needs every rank's shards, but an exception may reach only one. "
            "Save with every_n_train_steps instead."
        )
    if trainer.strategy._layer_sync and trainer.strategy.root_device.type == "cpu":
        raise UsageError("sync_batchnorm=True needs GPUs. Leave it out.")
    if trainer._accelerator_connector.use_distributed_sampler:
        for name in _STEPS:
            step = getattr(trainer.lightning_module, name)
            if "dataloader_iter" in inspect.signature(step).parameters:
                raise UsageError(
                    f"{name} takes a dataloader_iter, so its batches cannot be weighted. Take a "
                    f"batch, or {OWN_SPLIT}."
                )


def check_module(module: LightningModule) -> None:
    trainer = module.trainer
    if trainer.state.fn != TrainerFn.FITTING:
        return
    inside = {each for each in module.modules() if next(each.parameters(), None) is not None}
    for name, value in module.hparams.items():
        if isinstance(value, nn.Module) and value in inside and trainer.checkpoint_callbacks:
            raise UsageError(
                f"The hyperparameter {name!r} is a part of the model, which cannot be pickled once "
                f"it is sharded. Call save_hyperparameters(ignore=[{name!r}])."
            )
    if trainer.world_size > 1:
        batch_norms.warn_of(module, "pass Trainer(sync_batchnorm=True)")


def check_training_data(trainer: Trainer) -> None:
    combined = trainer.fit_loop._combined_loader
    assert combined is not None
    dealers = list(map(dealer_of, combined.flattened))
    uneven = [dealer for dealer in dealers if dealer is not None and dealer.ends_unevenly]
    if not uneven or trainer.world_size == 1:
        return
    ends = {(len(vars(each)["source"].sampler), each.batch_size) for each in uneven}
    if len(uneven) < len(dealers) or len(ends) > 1:
        raise UsageError(UNEVEN_TOGETHER)
    if any(isinstance(each, nn.SyncBatchNorm) for each in trainer.lightning_module.modules()):
        raise UsageError(
            "The last batches do not divide evenly among the ranks, and SyncBatchNorm would count "
            "the rows that fill them up. Give the training loader drop_last=True."
        )
