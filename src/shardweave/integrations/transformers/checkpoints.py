"""A Trainer's checkpoints: transformers' own folder, and in it one that any layout resumes from."""

import shutil
import warnings
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from shardweave.checkpoint import values
from shardweave.checkpoint.loading import load_without
from shardweave.checkpoint.randomness import RandomState, random_state, restore_random_state
from shardweave.checkpoint.saving import save_without
from shardweave.errors import CheckpointError, ShardweaveWarning
from shardweave.integrations.accelerate.base import plain_optimizer
from shardweave.integrations.dealing import dealer_of
from shardweave.integrations.transformers.base import BaseTrainer
from shardweave.state import state_dicts
from shardweave.state.adoption import current_shardings
from shardweave.state.materialize import reload

_FOLDER = "shardweave"
_LOADING = "loading a checkpoint"


class _Extra(TypedDict):
    layout: dict[str, int]
    rows_per_step: int
    order: torch.Tensor | None  # The random state from which this epoch's order was drawn.


class Checkpointing(BaseTrainer):
    """The part of shardweave's Trainer that saves and loads. Every method is for all ranks."""

    _resumed_random_state: RandomState | None = None
    _resumed_order: torch.Tensor | None = None

    # Saving

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if "weights" in self._settings.model or any(p.is_meta for p in self.model.parameters()):
            self._shard_model()
        state = state_dicts.collected(self.model, rank0_only=True, without=_frozen_base(self.model))
        with self.mesh.control.together("saving the model"), state_dicts.holding(self.model, state):
            super()._save(output_dir, state if state_dict is None else state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        dealer = dealer_of(self.callback_handler.train_dataloader)
        extra = _Extra(
            order=None if dealer is None else dealer.state_at_start,
            layout=self.mesh.layout.sizes(),
            rows_per_step=self.get_total_train_batch_size(self.args),
        )
        optimizer = plain_optimizer(self.optimizer)
        path = Path(output_dir, _FOLDER)
        save_without(_frozen_base(self.model), path, self.model, optimizer, extra)
        assert self.lr_scheduler is not None
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _save_rng_state(self, output_dir: str) -> None:
        """It is saved with the optimizer."""

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if self.args.should_save:  # What an earlier run left there would be taken for this one's.
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            (folder / OPTIMIZER_NAME).unlink(missing_ok=True)
            if self.args.save_only_model:
                shutil.rmtree(folder / _FOLDER, ignore_errors=True)
        super()._save_checkpoint(model, trial)
        self.mesh.control.settle("saving a checkpoint")  # No rank reads a folder that is half done.

    # Loading

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The weights are loaded later, with the optimizer, once the model is sharded."""
        if not Path(resume_from_checkpoint, TRAINER_STATE_NAME).is_file():
            raise CheckpointError(
                f"{resume_from_checkpoint} has no {TRAINER_STATE_NAME}, so it is no complete "
                "checkpoint of a Trainer. Resume from an earlier one."
            )

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self._resumed_random_state = self._resumed_order = None
        if checkpoint is None:
            return
        if _has_shards(checkpoint):
            self._resume(checkpoint)
            return
        if self.mesh.layout.pipeline > 1 and Path(checkpoint, OPTIMIZER_NAME).exists():
            raise CheckpointError(
                f"{checkpoint} is from transformers' own Trainer, whose optimizer state cannot be "
                "divided among stages. Resume it with pipeline=1 until the next checkpoint."
            )
        self._load_model_files(checkpoint)
        with self.mesh.control.together(_LOADING):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _resume(self, checkpoint: str) -> None:
        with self.mesh.control.together(_LOADING):
            schedule = torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True)
        extra: _Extra = self._load_shards(checkpoint, plain_optimizer(self.optimizer))
        assert self.lr_scheduler is not None
        self.lr_scheduler.load_state_dict(schedule)
        state = random_state()
        if extra["layout"] != self.mesh.layout.sizes():  # The stages of a pipeline must draw alike.
            own = values.encode(state, "the random state")
            state = values.decode(self.mesh.control.fold(_LOADING, own, lambda first, _: first))
        self._resumed_random_state, self._resumed_order = state, extra["order"]
        before, now = extra["rows_per_step"], self.get_total_train_batch_size(self.args)
        if before != now:
            warnings.warn(
                f"A step had {before} rows when {checkpoint} was saved, and now has {now}, so the run "
                "goes on at another place in the data. To resume exactly, keep the product of the "
                "batch size, gradient_accumulation_steps and the number of data ranks.",
                ShardweaveWarning,
                stacklevel=1,
            )

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """A sampler such as `group_by_length` would otherwise draw another order for the rest."""
        dealer = dealer_of(dataloader)
        if dealer is not None and self._resumed_order is not None:
            dealer.repeat_order(self._resumed_order)
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._resumed_random_state is None:
            super()._load_rng_state(checkpoint)
        else:
            restore_random_state(self._resumed_random_state)

    def _load_best_model(self) -> None:
        best, state = self.state.best_model_checkpoint, random_state()
        assert best is not None
        if _has_shards(best):
            self._load_shards(best, optimizer=None)
        else:
            self._load_model_files(best)
        restore_random_state(state)
        self.mesh.control.settle(_LOADING)  # The first rank is about to delete checkpoints.

    def _load_shards(self, checkpoint: str, optimizer: Any) -> Any:
        path = Path(checkpoint, _FOLDER)
        return load_without(_frozen_base(self.model), path, self.model, optimizer)

    def _load_model_files(self, checkpoint: str) -> None:
        """For a checkpoint of `save_only_model`, or of transformers' own Trainer."""
        (sharding, *_) = current_shardings(self.model)
        if _adapter_names(self.model):
            with self.mesh.control.together(_LOADING), sharding.complete():
                super()._load_from_checkpoint(checkpoint)
        else:
            reload(sharding, checkpoint)


def _has_shards(checkpoint: str) -> bool:
    """transformers' own Trainer may have saved over the folder since."""
    return Path(checkpoint, _FOLDER).exists() and not Path(checkpoint, OPTIMIZER_NAME).exists()


def _adapter_names(model: Any) -> set[str]:
    return set(getattr(model, "peft_config", ()))


def _frozen_base(model: Any) -> set[str]:
    """The keys of the matrices that a PEFT model never saves, and which are most of its size."""
    adapters = _adapter_names(model)
    if not adapters:
        return set()
    # PEFT saves the embeddings if they were resized.
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    inside_ends = {module for end in ends if end is not None for module in end.modules()}
    return {
        name
        for sharding in current_shardings(model)
        for parameter in sharding.parameters
        if not parameter.is_trained and (len(parameter.shape) > 1 or parameter.encoding)
        if inside_ends.isdisjoint(slot.module for slot in parameter.slots)
        for name in parameter.names
        if adapters.isdisjoint(name.split("."))
    }
