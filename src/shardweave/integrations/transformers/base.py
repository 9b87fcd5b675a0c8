"""What the parts of shardweave's Trainer share: the mesh, the accelerator and the sizes of the data."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
import transformers
from accelerate.utils import TorchDynamoPlugin
from torch import Tensor, nn
from transformers.trainer_pt_utils import LengthGroupedSampler

from shardweave.errors import UsageError
from shardweave.integrations import dealing
from shardweave.integrations.settings import Settings
from shardweave.integrations.transformers import refusals
from shardweave.integrations.transformers.accelerator import TrainerAccelerator
from shardweave.mesh import launch
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.runtime.step import Step


class BaseTrainer(transformers.Trainer):
    """It starts the mesh, and counts data ranks wherever transformers would count processes."""

    model: nn.Module
    optimizer: Any
    step: Step | None = None  # Once the model is sharded, unless it runs on `shard`.
    mesh: ParallelMesh
    _settings: Settings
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

    # Around a subclass's steps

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
        own, method = vars(self).get(name), getattr(self, name)
        vars(self)[name] = functools.wraps(method)(functools.partial(wrapper, method))
        try:
            yield
        finally:
            del vars(self)[name]
            if own is not None:
                vars(self)[name] = own
