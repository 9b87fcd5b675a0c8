"""The strategy itself: what each of Lightning's hooks does for a sharded module."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer, plugins
from lightning.pytorch.strategies import StrategyRegistry
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.optim import Optimizer

from shardweave.eager import modules, randomness
from shardweave.eager.dropin import no_sync
from shardweave.errors import UsageError
from shardweave.integrations import batch_norms, patches, settings
from shardweave.integrations.dealing import dealer_of
from shardweave.integrations.lightning import (
    checkpoints,
    loaders,
    logs,
    refusals,
    resuming,
    sharding,
)
from shardweave.integrations.lightning.launching import ConnectedStrategy
from shardweave.integrations.lightning.rounds import Rounds
from shardweave.state.adoption import current_shardings, refresh
from shardweave.state.clipping import clip_grad_norm_
from shardweave.state.sharding import Sharding

T = TypeVar("T")

NAME = "shardweave"
_ONLY_FOR = "for the Trainer of lightning.pytorch, not that of pytorch_lightning"


class Strategy(ConnectedStrategy):
    """Trains on n ranks with batch size b as one process would with batch size n * b.

    The options are the keyword arguments of `shardweave.init` and `shardweave.shard`. The module is
    sharded in place by its first run, and stays so. All else that a run changes is undone at its end.
    """

    strategy_name = NAME
    # These belong to a run, and exist once it has started the ranks.
    _rounds: Rounds
    _resumption: resuming.Resumption

    def __init__(self, **options: Any) -> None:
        for_init, self._options = settings.for_shard(options, "Lightning")
        super().__init__(for_init)
        self._shardings: list[Sharding] = []
        self._undo = contextlib.ExitStack()
        self._has_run_backward = False  # In this training step.
        self._step_weight: Tensor | float = 1.0  # Of the loss that it has returned.

    def __repr__(self) -> str:
        """pytorch_lightning quotes this when it refuses the strategy."""
        return f"<shardweave's Strategy, {_ONLY_FOR}>"

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    # Setting up.

    def setup_environment(self) -> None:
        super().setup_environment()
        refusals.check_trainer(self._module.trainer)
        self._rounds = Rounds(self._module.trainer, self._mesh)
        self._resumption = resuming.Resumption(self._mesh)

    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Lightning would build the whole model on this rank's GPU."""
        place = torch.device("meta") if empty_init else contextlib.nullcontext()
        with place, self.precision_plugin.tensor_init_context():
            yield

    def setup(self, trainer: Trainer) -> None:
        self._shard()
        refusals.check_module(self._module)
        patches.replace(self._undo, self.precision_plugin, "clip_grad_by_norm", self._clip_by_norm)
        if self.world_size > 1:
            logs.Logs(self._module, self._rounds).attach(self._undo)
            self._rounds.attach(self._undo)
        super().setup(trainer)

    def _shard(self) -> None:
        module = self._module
        if self._layer_sync and module.trainer.state.fn == TrainerFn.FITTING:
            sharding.sync_batch_norms(module, self._layer_sync)
        self.precision_plugin.convert_module(module)
        sharding.shard_once(module, self._device_mesh, self._options)
        self._shardings = current_shardings(module)

    def model_to_device(self) -> None:
        self._module.to(self.root_device)  # The shards are there, but not the states of metrics.

    def teardown(self) -> None:
        """Unlike Lightning's own, it leaves the model on its device, where it can be gathered."""
        self._undo.close()
        for part in (self.cluster_environment, self.precision_plugin, self.accelerator):
            assert part is not None
            part.teardown()
        self.checkpoint_io.teardown()

    # Data and steps.

    def process_dataloader(self, dataloader: object) -> object:
        trainer = self._module.trainer
        # On one rank, dealing serves only to resume within an epoch.
        is_useful = self.world_size > 1 or (trainer.training and resuming.can_follow(dataloader))
        if is_useful and trainer._accelerator_connector.use_distributed_sampler:
            dataloader = loaders.for_this_rank(dataloader, self._mesh)
        if trainer.training:
            self._resumption.follow(dataloader)
        return dataloader

    def on_train_start(self) -> None:
        trainer = self._module.trainer
        refusals.check_training_data(trainer)
        self._rounds.begin_pass()
        if self._resumption.continue_epoch(trainer):
            patches.silence(self._undo, "You're resuming from a checkpoint that ended before")

    def on_validation_start(self) -> None:
        batch_norms.take_first_ranks_statistics(self._module, self._mesh)
        self._rounds.begin_pass()

    on_test_start = on_predict_start = on_validation_start

    def batch_to_device(
        self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0
    ) -> Any:
        batch = super().batch_to_device(batch, device, dataloader_idx)
        is_from_loop = getattr(self.lightning_module, "_current_fx_name", None) == "batch_to_device"
        if self.world_size > 1 and is_from_loop:
            self._rounds.begin_batch(batch, dataloader_idx)
        return batch

    @contextlib.contextmanager
    def _as_one_pass(self, batch: object) -> Iterator[None]:
        """A step stands in for `forward`: the root's unit is gathered once, and draws are per rank."""
        rows = randomness.rows_of(batch)
        # Under manual optimization the weights change within a step, so none may stay gathered.
        updates = self._module.trainer.training and not self._module.automatic_optimization
        with contextlib.ExitStack() as stack:
            for each in self._shardings:
                refresh(each)
                engine = modules.engine_of(each)
                if updates:
                    stack.enter_context(engine.streams.drawing(None, True, rows))
                else:
                    stack.enter_context(engine.running("", rows))
            yield

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._has_run_backward = False
        with self._as_one_pass(args):
            output = super().training_step(*args, **kwargs)
        if not self._module.automatic_optimization:
            return output
        if isinstance(output, Mapping) and "loss" in output:
            return {**output, "loss": self._returned(output["loss"])}
        return self._returned(output)

    def _returned(self, loss: T) -> T:
        if isinstance(loss, Tensor):  # By the time of `backward`, Lightning has divided it.
            self._step_weight = self._rounds.weight_of(loss)
        return self._of_round(loss)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._as_one_pass(args):
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._as_one_pass(args):
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._as_one_pass(args):
            return super().predict_step(*args, **kwargs)

    def _of_round(self, loss: T) -> T:
        """`loss` with the value of all ranks' rows, which callbacks and L-BFGS decide by."""
        if self.world_size == 1 or not isinstance(loss, Tensor) or loss.numel() != 1:
            return loss
        deal = self._rounds.deal
        values = logs.of_all_ranks(loss, self._mesh, "averaging the loss")
        shared: Any = loss.clone()  # Its gradient stays that of this rank's rows.
        value = self._rounds.value_of(loss, values)
        if value is None:
            value = logs.combined(values, deal.rows if deal else [1] * len(values))
        shared.detach().copy_(value)
        result: T = shared
        return result

    def backward(
        self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any
    ) -> Tensor:
        self._has_run_backward, weight = True, self._step_weight
        if not self._module.automatic_optimization:
            weight = self._rounds.weight_of(closure_loss)
        if (isinstance(weight, float) and weight == 1) or not closure_loss.requires_grad:
            return super().backward(closure_loss, optimizer, *args, **kwargs)
        weighted = closure_loss.clone()
        weighted.register_hook(lambda gradient: (gradient * weight).to(gradient.dtype))
        return super().backward(weighted, optimizer, *args, **kwargs)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        if self._module.automatic_optimization:
            return super().optimizer_step(optimizer, closure, model, **kwargs)

        def on_all_rows() -> object:
            loss, deal = closure(), self._rounds.deal
            if deal and not deal.is_even and not self._has_run_backward:
                raise UsageError(
                    "The ranks' last batches differ in size, and only self.manual_backward(loss) "
                    "weights them. Call it in place of loss.backward(), or pass drop_last=True."
                )
            return self._of_round(loss)

        return super().optimizer_step(optimizer, on_all_rows, model, **kwargs)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """Unreduced gradients are unsharded, so they are kept only where the weights are too."""
        with no_sync(self._module) if self._mesh.layout.shard == 1 else contextlib.nullcontext():
            yield

    def _clip_by_norm(
        self, clip: Callable[..., None], optimizer: Optimizer, clip_val: float
    ) -> None:
        """One collective serves if the optimizer has all gradients. Torch's function is right too."""
        held = (p for group in optimizer.param_groups for p in group["params"])
        is_stock = getattr(clip, "__func__", None) is plugins.Precision.clip_grad_by_norm
        if is_stock and _with_gradients(held) == _with_gradients(self._module.parameters()):
            clip_grad_norm_(self._module, clip_val)
        else:
            clip(optimizer, clip_val)

    def on_predict_end(self) -> None:
        """`predict` returns the batches of all ranks, in the order of the data."""
        loop = self._module.trainer.predict_loop
        if self.world_size == 1 or not loop.return_predictions:
            return
        assert loop._combined_loader is not None
        for loader, own in zip(loop._combined_loader.flattened, loop._predictions):
            if dealer_of(loader) is not None:
                self.barrier()
                by_rank: list[Any] = [None] * self.world_size
                dist.all_gather_object(by_rank, own)
                rounds = range(len(by_rank[0]))
                own[:] = [part[at] for at in rounds for part in by_rank if at < len(part)]

    # Checkpoints.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return checkpoints.state_with_ties(self._module)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        occasion = "saving a checkpoint"
        self._mesh.control.settle(occasion)
        checkpoint = checkpoints.unsharded(checkpoint, keep=self.is_global_zero)
        if "optimizer_states" in checkpoint:
            checkpoint[resuming.KEY] = self._resumption.state(self._module.trainer)
        self._mesh.require_sound(occasion)
        with self._mesh.control.together(occasion):
            super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_checkpoint(
        self, checkpoint_path: Any, weights_only: bool | None = None
    ) -> dict[str, Any]:
        occasion, control = "loading a checkpoint", self._mesh.control
        control.agree(occasion, {"ckpt_path": os.path.basename(checkpoint_path)})
        is_stock = type(self.checkpoint_io) is plugins.TorchCheckpointIO
        with control.together(occasion):
            if is_stock and checkpoints.can_be_mapped(checkpoint_path):
                checkpoint = checkpoints.mapped(checkpoint_path, weights_only, self._module)
            else:
                checkpoint = super().load_checkpoint(checkpoint_path, weights_only)
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self._shard()  # Lightning loads before `setup`, when a model may be on the meta device.
        super().load_model_state_dict(checkpoint, strict)
        if self._module.trainer.state.fn == TrainerFn.FITTING:
            self._resumption.load(checkpoint)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"]):
            checkpoints.load_optimizer(optimizer, saved)


def _with_gradients(parameters: Iterator[Tensor]) -> set[int]:
    return {id(parameter) for parameter in parameters if parameter.grad is not None}


def _refuse_other_package() -> NoReturn:
    raise UsageError(
        f"shardweave's strategy is {_ONLY_FOR}. Replace each import of pytorch_lightning by one "
        "of lightning.pytorch."
    )


def register() -> None:
    description = "Sharded data parallelism by shardweave"
    StrategyRegistry.register(NAME, Strategy, description, override=True)
    if other := sys.modules.get("pytorch_lightning.strategies"):
        other.StrategyRegistry.register(NAME, _refuse_other_package, description, override=True)
