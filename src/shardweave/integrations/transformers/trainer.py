"""The Trainer: when it shards, and how its batches become steps."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from accelerate.utils import TorchDynamoPlugin
from torch import Tensor, nn
from transformers.trainer_pt_utils import LengthGroupedSampler

from shardweave.api import parallelize, shard
from shardweave.capture import batches
from shardweave.capture.loss import Result
from shardweave.capture.on_use import WatchedOnUse
from shardweave.checkpoint.randomness import random_state, restore_random_state
from shardweave.eager.dropin import unsharded
from shardweave.errors import ShardweaveWarning, UsageError
from shardweave.integrations import dealing, settings
from shardweave.integrations.transformers import refusals, weighting
from shardweave.integrations.transformers.accelerator import TrainerAccelerator
from shardweave.integrations.transformers.checkpoints import Checkpointing
from shardweave.integrations.transformers.weighting import Share
from shardweave.mesh import launch
from shardweave.runtime.step import Step
from shardweave.state.clipping import clip_grad_norm_
from shardweave.state.sharding import shardings_in


class _Microbatch(NamedTuple):
    inputs: Any
    share: Share
    items: Tensor | None  # Its `num_items_in_batch`.
    scale: Tensor  # The factor on its loss, apart from its share.


class Trainer(WatchedOnUse, Checkpointing):
    """transformers' Trainer. `shardweave` holds arguments of `init` and `parallelize`.

    On n data ranks it gives the result of one process with batches n times as large. The model is
    sharded at its first use, since subclasses and `train` still change it after `__init__`.
    """

    shardweave: Mapping[str, Any] | None = None
    step: Step | None = None  # Once there is one.
    _sharded: nn.Module | None = None
    is_captured: ClassVar[bool] = True  # False for a class whose loss can only run eagerly.
    watched_from_the_start: ClassVar[tuple[str, ...]] = (
        *("args", "model", "accelerator", "label_smoother", "compute_loss_func", "label_names"),
        *("model_accepts_loss_kwargs", "can_return_loss", "is_deepspeed_enabled"),
        "_loss_shifts_labels",
    )

    def __init__(
        self, *args: Any, shardweave: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        given = self.shardweave if shardweave is None else shardweave
        self.shardweave = given
        if self.is_captured:
            self._settings = settings.for_parallelize(given)
        else:
            self._settings = settings.for_shard(given, type(self).__name__)
        self._shares: list[Share] = []  # Of the step's batches that have yet to come.
        self._queued: list[list[_Microbatch]] = []  # For each of those that have come.
        super().__init__(*args, **kwargs)

    # Starting

    def create_accelerator_and_postprocess(self) -> None:
        if self.args.world_size < launch.world_size() and self.args.device.type == "cpu":
            self.args.use_cpu = True  # Only then does transformers join ranks on CPUs.
            del self.args._setup_devices  # It is a cached property, which the next line runs again.
            _ = self.args.device
        refusals.refuse_unfit(self.args, self.model)
        super().create_accelerator_and_postprocess()
        mesh_options = {"timeout": self.args.ddp_timeout, **self._settings.mesh}
        self.accelerator = TrainerAccelerator(mesh_options, **self._accelerator_options)
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        self.mesh = self.accelerator.mesh
        if self.mesh.layout.pipeline > 1 and getattr(self.args, "predict_with_generate", False):
            raise UsageError(
                "predict_with_generate cannot be used in a pipeline. Use pipeline=1, or generate "
                "with the saved model."
            )

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        self._accelerator_options = super()._build_accelerator_args(**kwargs)
        if self.is_captured:  # The step compiles its own regions.
            self._accelerator_options["dynamo_plugin"] = TorchDynamoPlugin(backend="no")
        return self._accelerator_options

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Only its shards will move, so it may be too large for the device, or on the meta one."""

    def shard_model(self, loader: Any = None) -> None:
        """`loader` gives the example batch. If it is None, the training data does."""
        if binding := shardings_in(self.model):
            if self._sharded is not self.model:
                raise UsageError(
                    f"The {type(binding[0].model).__name__} is sharded already, but the Trainer "
                    "shards it itself. Build a new model for each Trainer, and pass the settings "
                    "as shardweave={...}."
                )
            return
        model, options = self.model, dict(self._settings.model)
        self.step = None
        with self.accelerator.sharding(model):
            if self.is_captured and (self.train_dataset is not None or self._is_split):
                self.accelerator.prepare_model(model, device_placement=False)
                self.step = self._parallelized(loader, options)
            else:
                shard(model, self.accelerator.device_mesh, **settings.those_of_shard(options))
        self._sharded = model

    @property
    def _is_split(self) -> bool:
        """Whether several ranks work on each batch, so that the model runs only through a `Step`."""
        return bool(self.mesh.data.size < self.args.world_size)

    def _parallelized(self, loader: Any, options: dict[str, Any]) -> Step:
        trains = self.train_dataset is not None
        loader = self.get_train_dataloader() if loader is None else loader
        inputs = self._prepare_inputs(_first_batch(loader))
        self.current_gradient_accumulation_steps = rounds = self.args.gradient_accumulation_steps
        one = torch.ones((), device=self.mesh.device)
        share = Share(one.double(), one.bool())
        items = self._get_num_items_in_batch([inputs], self.mesh.device)
        example = batches.Parts(self._microbatches(inputs, share, items) * rounds)
        if trains and len(example) < self.mesh.layout.pipeline:
            warnings.warn(
                f"A step has {len(example)} micro-batch(es), so the pipeline's "
                f"{self.mesh.layout.pipeline} stages mostly wait for each other. Raise "
                "gradient_accumulation_steps, and lower the batch size to match.",
                ShardweaveWarning,
                stacklevel=1,
            )
        options["microbatches"] = len(example)
        if self.args.torch_compile:
            options.setdefault("compile", True)
        loss_fn = self._microbatch_loss if trains else _sum_of_outputs
        was_training = self.model.training
        try:
            with self._with_local_counts():
                model = self.model.train(trains)
                return parallelize(model, loss_fn, example, self.accelerator.device_mesh, **options)
        finally:
            self.model.train(was_training)

    # Data

    def get_total_train_batch_size(self, args: Any) -> int:
        return int(self._train_batch_size * args.gradient_accumulation_steps * self.mesh.data.size)

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        return self._for_all_ranks(super()._get_train_sampler(train_dataset))

    def _get_eval_sampler(self, eval_dataset: Any) -> Any:
        return self._for_all_ranks(super()._get_eval_sampler(eval_dataset))

    def _for_all_ranks(self, sampler: Any) -> Any:
        if isinstance(sampler, LengthGroupedSampler):
            sampler.batch_size *= self.mesh.data.size
        return sampler

    def num_examples(self, dataloader: Any) -> int:
        dealer = dealing.dealer_of(dataloader)
        loader = dealer.source if isinstance(dealer, dealing.DealtStream) else dataloader
        return super().num_examples(loader)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Tensor | int | None]:
        drawn, deals = [], []
        for _, inputs in zip(range(num_batches), epoch_iterator):
            drawn.append(inputs)
            deals.append(self.accelerator.deal())
        counts = [weighting.scored(inputs, self._loss_shifts_labels) for inputs in drawn]
        self._shares, self._queued = weighting.shares(counts, deals, self.mesh), []
        counted = [
            weighting.without_labels(inputs) if deal.is_filler else inputs
            for inputs, deal in zip(drawn, deals)
        ]
        return drawn, self._get_num_items_in_batch(counted, device)

    # Training

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, *args: Any) -> Any:
        self.shard_model(train_dataloader)
        return super()._prepare_for_training(max_steps, train_dataloader, *args)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        with self._around("training_step", self._weighted_training_step):
            super()._run_epoch(*args, **kwargs)

    def _weighted_training_step(
        self, training_step: Callable[..., Tensor], model: nn.Module, inputs: Any, items: Any
    ) -> Tensor:
        """It runs around any override, which may not call `super()`, and gives this rank's loss."""
        self._share = share = self._shares.pop(0)
        self._items, self._is_deferred = items, False
        with self.accelerator.running(share), self._with_local_counts():
            loss = training_step(model, inputs, share.items(items))
        if self._is_deferred:
            return loss
        # The Trainer logs the mean over ranks, but each rank by itself drops a loss that is NaN.
        return self._sum_over_data_ranks(share.of(loss))

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        """A batch waits for the last of its step, whose call runs them all as micro-batches."""
        if self.step is None or self.accelerator.share is None:
            return super().training_step(model, inputs, num_items_in_batch)
        self._is_deferred = True
        inputs = self._prepare_inputs(inputs)
        self._queued.append(self._microbatches(inputs, self._share, self._items))
        if self._shares:
            return torch.zeros((), device=self.args.device)
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        rounds, self._queued = self._queued, []
        loss = self.step(microbatches=[each for parts in rounds for each in parts])
        self._pass_on(self.step.outputs, list(map(len, rounds)))
        return (loss / self._loss_scale()).float()

    def _microbatches(self, inputs: Any, share: Share, items: Any) -> list[_Microbatch]:
        # A step takes the mean over its rounds. A loss that is a part of the step's must be summed.
        is_part = self.loss_is_scaled_for_ga
        if is_part is None:
            takes_items = self.model_accepts_loss_kwargs and items is not None
            is_part = takes_items or self.compute_loss_func is not None
        scale = self._loss_scale() * (self.current_gradient_accumulation_steps if is_part else 1)
        count = self._settings.model.get("microbatches", 1)
        parts = weighting.split(dict(inputs), share, count, self._loss_shifts_labels)
        return [_Microbatch(part, own, own.items(items), scale) for part, own in parts]

    def _loss_scale(self) -> Tensor:
        """That of `fp16`."""
        one = torch.ones((), device=self.mesh.device)
        return self.accelerator.scaler.scale(one) if self.accelerator.scaler else one

    def _microbatch_loss(self, model: nn.Module, batch: _Microbatch) -> Result:
        def compute() -> Any:
            with self.compute_loss_context_manager():  # It may take the labels out of the inputs.
                return self.compute_loss(model, dict(batch.inputs), num_items_in_batch=batch.items)

        share = batch.share
        loss, report = self.accelerator.reported(share, compute)
        return Result(share.of(loss) * batch.scale, weight=share.of_round, outputs=report)

    def _pass_on(self, reports: Tensor | None, counts: list[int]) -> None:
        """`counts` are the numbers of micro-batches in each round."""
        if reports is not None:
            rounds = torch.stack([part.sum(0) for part in reports.split(counts)])
            self.note_reports(self.mesh.data.all_reduce([rounds], "the loss's reports").wait()[0])

    def note_reports(self, rounds: Tensor) -> None:
        """For a subclass whose loss reports. Each round has a row, summed over the data ranks."""

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        self.accelerator.unscale_gradients()
        return clip_grad_norm_(self.model, self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        if grad_norm is not None:
            return grad_norm
        self.accelerator.unscale_gradients()
        return clip_grad_norm_(self.model, torch.inf)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        with self.accelerator.running(self._share):
            super()._track_num_input_tokens(inputs)

    # Evaluating and predicting

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        self.shard_model(dataloader if self.train_dataset is None else None)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._around("prediction_step", self._weighted_prediction_step))
            if getattr(self.args, "predict_with_generate", False):
                stack.enter_context(unsharded(self.model))  # Ranks generate to different lengths.
            return super().evaluation_loop(dataloader, *args, **kwargs)

    def _weighted_prediction_step(
        self,
        prediction_step: Callable[..., Any],
        model: nn.Module,
        inputs: Any,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Any, Any, Any]:
        """Its loss is that of the whole round."""
        count = weighting.scored(inputs, self._loss_shifts_labels)
        (share,) = weighting.shares([count], [self.accelerator.deal()], self.mesh)

        def predicted(model: nn.Module, batch: tuple[Any, Share]) -> Any:
            compute = functools.partial(prediction_step, model, dict(batch[0]), *args, **kwargs)
            return self.accelerator.reported(batch[1], compute)

        with self.accelerator.running(share), self._with_local_counts():
            if self.step is not None and self._is_split:
                (loss, logits, labels), report = self.step.predict(
                    predicted, microbatches=[(dict(inputs), share)]
                )
                self._pass_on(report, [1])
            else:
                loss, logits, labels = prediction_step(model, inputs, *args, **kwargs)
        if loss is not None:
            loss = self._sum_over_data_ranks(share.of(loss.reshape(())))
        return loss, logits, labels

    def _sum_over_data_ranks(self, loss: Tensor) -> Tensor:
        (total,) = self.mesh.data.all_reduce([loss.detach().float().view(1)], "the loss").wait()
        return total[0]

    @contextlib.contextmanager
    def _with_local_counts(self) -> Iterator[None]:
        """The shares see to the other ranks, so a loss must not scale itself by their number."""
        before, self.args.average_tokens_across_devices = (
            self.args.average_tokens_across_devices,
            False,
        )
        try:
            yield
        finally:
            self.args.average_tokens_across_devices = before

    @contextlib.contextmanager
    def _around(self, name: str, wrapper: Callable[..., object]) -> Iterator[None]:
        """In here a method is called through `wrapper`, whichever subclass has defined it."""
        own = vars(self).get(name)
        vars(self)[name] = functools.partial(wrapper, getattr(self, name))
        try:
            yield
        finally:
            del vars(self)[name]
            if own is not None:
                vars(self)[name] = own


def _first_batch(loader: Any) -> Any:
    """Looking at it changes neither the order of the data nor the random generators."""
    dealer, state = dealing.dealer_of(loader), random_state()
    batch = next(iter(loader), None) if dealer is None else dealer.peek(loader)
    restore_random_state(state)
    if batch is None:
        raise UsageError("The data has no batch. Use more data, or leave out dataloader_drop_last.")
    return batch


def _sum_of_outputs(model: nn.Module, batch: _Microbatch) -> Tensor:
    """Stands in for a loss where there is no training data, so that a pipeline can be cut."""
    outputs = batches.tensors_in(model(**batch.inputs))
    return torch.stack([each.float().sum() for each in outputs if each.requires_grad]).sum()
