"""What the parts of shardweave's Trainer share: the mesh, the accelerator and the sizes of the data."""

import contextlib
import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import transformers
from accelerate.utils import TorchDynamoPlugin
from torch import Tensor, nn
from transformers.trainer_pt_utils import LengthGroupedSampler

from shardweave.capture.authorship import package_of
from shardweave.errors import ShardweaveWarning, UsageError
from shardweave.integrations import dealing, patches, same_data
from shardweave.integrations.dealing import Deal
from shardweave.integrations.model_losses import Count, Reduction, scored
from shardweave.integrations.settings import Settings
from shardweave.integrations.transformers import refusals, weighting
from shardweave.integrations.transformers.accelerator import TrainerAccelerator
from shardweave.integrations.transformers.weighting import Share
from shardweave.mesh import launch
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.runtime.step import Step

_REQUESTS = (
    "should_log",
    "should_evaluate",
    "should_save",
    "should_epoch_stop",
    "should_training_stop",
)


def _is_librarys(method: object) -> bool:
    return package_of(getattr(method, "__module__", None)) in (
        "shardweave",
        "transformers",
        "trl",
        "peft",
    )


class BaseTrainer(transformers.Trainer):
    """It starts the mesh, and counts data ranks wherever transformers would count processes."""

    model: nn.Module
    optimizer: Any
    step: Step | None = None  # Once the model is sharded, unless it runs on `shard`.
    mesh: ParallelMesh
    _settings: Settings
    _reduction: Reduction  # Once the model is sharded.
    _is_planned: ClassVar[bool] = True  # False for a class whose loss can only run eagerly.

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
        if self._is_planned:  # The step compiles its own regions.
            self._accelerator_options["dynamo_plugin"] = TorchDynamoPlugin(backend="no")
        return self._accelerator_options

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Only its shards will move, so it may be too large for the device, or on the meta one."""

    def _shard_model(self, training_loader: Any = None, other_loader: Any = None) -> None:
        """Unless it is sharded. The training data gives the example batch, if there is any."""
        raise NotImplementedError

    @property
    def _is_split(self) -> bool:
        """Whether several ranks work on each batch, so that the model runs only through a `Step`."""
        return bool(self.mesh.data.size < self.args.world_size)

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

    def _require_split(self, inputs: object) -> None:
        """For a loader that is not dealt. `inputs` is its first batch."""
        checksums = self.mesh.control.share("comparing batches", same_data.checksum(inputs))
        if self.mesh.data.size > 1 and len(set(checksums)) == 1:
            raise UsageError(
                f"A data loader of {type(self).__name__} gives every rank the same batches. Return "
                "self.accelerator.prepare(loader), which deals them to the ranks."
            )

    # Weights

    def loss_weight(self, inputs: Any) -> Count:
        """How many items the loss of a batch is a mean over, or None for its rows.

        Override it if that is not the number of scored labels.
        """
        return scored(inputs, self._reduction)

    def _shares(self, drawn: Sequence[Any], deals: Sequence[Deal]) -> list[Share]:
        is_sum = self._reduction is Reduction.SUM
        return weighting.shares(list(map(self.loss_weight, drawn)), deals, self.mesh, is_sum)

    def _warn_if_weights_are_a_guess(self, deal: Deal, share: Share) -> None:
        """Of a user's loss, nothing says whether it is a mean over labels or over rows."""
        is_own = not _is_librarys(self.compute_loss) or not _is_librarys(type(self.model).forward)
        if is_own and _is_librarys(self.loss_weight) and self.compute_loss_func is None:
            by_rows = deal.fractions[deal.rank]
            if not math.isclose(share.of_round, by_rows):
                warnings.warn(
                    "The ranks' batches have different numbers of labels, and your loss is taken "
                    "for a mean over those. To confirm that, or to say what else it is a mean over, "
                    "override the Trainer's loss_weight(inputs).",
                    ShardweaveWarning,
                    stacklevel=1,
                )

    # Callbacks

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        has_callbacks_to_run = any(self._agree_on_control())
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if has_callbacks_to_run:
            self._agree_on_control()

    def _agree_on_control(self) -> list[bool]:
        """What a callback asks for on one rank happens on all. A rank that has died is named here."""
        own = [bool(getattr(self.control, name)) for name in _REQUESTS]
        asked: list[bool] = self.mesh.control.fold(
            "ending a step of the Trainer", own, lambda *both: list(map(any, zip(*both)))
        )
        for name, is_asked in zip(_REQUESTS, asked):
            setattr(self.control, name, is_asked)
        return asked

    # Around a subclass's steps

    def _defers(self) -> bool:
        """A `training_step` of the user's may expect each call to leave its gradients."""
        return _is_librarys(self.training_step)

    def _pass_on(self, reports: Tensor | None, counts: list[int]) -> None:
        """`counts` are the numbers of micro-batches in each round."""
        if reports is not None:
            rounds = torch.stack([part.sum(0) for part in reports.split(counts)])
            self._note_reports(self.mesh.data.all_reduce([rounds], "the loss's reports").wait()[0])

    def _note_reports(self, rounds: Tensor) -> None:
        """For a subclass whose loss reports. Each round has a row, summed over the data ranks."""

    def _sum_over_data_ranks(self, loss: Tensor) -> Tensor:
        (total,) = self.mesh.data.all_reduce([loss.detach().float().view(1)], "the loss").wait()
        return total[0]

    def _with_local_counts(self) -> contextlib.AbstractContextManager[None]:
        """The shares see to the other ranks, so a loss must not scale itself by their number."""
        return patches.setting(self.args, average_tokens_across_devices=False)
