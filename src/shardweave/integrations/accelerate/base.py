"""What a user's own Accelerate loop and a Trainer share: the mesh, dealt data and gathering."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import accelerate
import torch
from accelerate.data_loader import SeedableRandomSampler
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, RandomSampler
from torch.utils.weak import WeakIdKeyDictionary

from shardweave import _torch
from shardweave.capture import batches
from shardweave.eager.dropin import no_sync
from shardweave.errors import UsageError
from shardweave.integrations import batch_norms, dealing, gathering
from shardweave.integrations.accelerate.loaders import Loader, Pass
from shardweave.integrations.dealing import Deal, Dealer
from shardweave.mesh import init, launch
from shardweave.mesh.parallel_mesh import ParallelMesh
from shardweave.state.sharding import shardings_in


class BaseAccelerator(accelerate.Accelerator):  # type: ignore[misc]
    """It deals data and gathers results by data rank, and never wraps a model in DDP."""

    def __init__(self, mesh_options: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._refuse_other_parallelism()
        self._refuse_other_dealing()
        timeout = getattr(self.init_handler, "timeout", None)
        defaults = {"device": self.device, "timeout": timeout and timeout.total_seconds()}
        self.device_mesh = init(**{**defaults, **mesh_options})
        self.mesh = ParallelMesh.of(self.device_mesh)
        if self.mesh.device.type != self.device.type:
            raise UsageError(
                f"shardweave's device is {self.mesh.device}, but the framework's is {self.device}. "
                "Leave shardweave's out."
            )
        # For each parameter that sharding has replaced, its shard, or None on another stage.
        self._shards: Any = WeakIdKeyDictionary()

    def _refuse_other_parallelism(self) -> None:
        others = {
            "DeepSpeed": getattr(self.state, "deepspeed_plugin", None),
            "FSDP": getattr(self.state, "fsdp_plugin", None),
            "Megatron-LM": getattr(self.state, "megatron_lm_plugin", None),
            "parallelism_config": self.parallelism_config,
            "mixed_precision='fp8'": self.mixed_precision == "fp8",
        }
        for name, is_set in others.items():
            if is_set:
                raise UsageError(
                    f"{name} cannot be used with shardweave, which shards the model itself. Remove "
                    "it from the arguments and from the configuration of `accelerate launch`."
                )
        if self.num_processes != launch.world_size():
            raise UsageError(
                f"There are {launch.world_size()} ranks, but Accelerate was set up for "
                f"{self.num_processes}. On CPUs, pass cpu=True to any PartialState or Accelerator "
                "that you make before this one."
            )

    def _refuse_other_dealing(self) -> None:
        remedies = {
            "split_batches": "Divide the batch size by the number of data ranks instead.",
            "dispatch_batches": "Leave it out: every rank then reads the data itself.",
            "use_stateful_dataloader": "Resume with skip_first_batches instead.",
        }
        for name, remedy in remedies.items():
            if getattr(self.dataloader_config, name):
                raise UsageError(f"shardweave deals batches itself, without {name}=True. {remedy}")

    # Models and optimizers

    @contextlib.contextmanager
    def sharding(self, model: nn.Module) -> Iterator[None]:
        """Shard `model` in here, so that optimizers that were built before can follow."""
        if self.mesh.data.size > 1:
            batch_norms.warn_of(
                model, "convert the model with SyncBatchNorm.convert_sync_batchnorm"
            )
        # Weakly, so that each unsharded parameter is freed as soon as it has been replaced.
        names = WeakIdKeyDictionary({each: name for name, each in model.named_parameters()})
        yield
        now = dict(model.named_parameters(remove_duplicate=False))
        for old, name in names.items():
            self._shards[old] = now.get(name)
        for optimizer in self._optimizers:
            self._follow_shards(optimizer)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """It adds autocast and torch.compile, but not DDP. Shards are on their device already."""
        is_placed = False if shardings_in(model) else device_placement
        return super().prepare_model(model, is_placed, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        self._follow_shards(optimizer)
        return super().prepare_optimizer(optimizer, device_placement=False)

    def _follow_shards(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            kept = []
            for position, old in enumerate(group["params"]):
                new = self._shards.get(old, old)
                state = optimizer.state.pop(old, None)
                if new is not None:
                    group["params"][position] = new
                    kept.append(position)
                    if state is not None:
                        optimizer.state[new] = state
            for key in group.keys() & {"params", "param_names"}:
                group[key][:] = [group[key][position] for position in kept]

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        can_defer = self.mesh.layout.pipeline == 1 and shardings_in(model)
        with no_sync(model) if can_defer else contextlib.nullcontext():
            yield

    # Data

    def prepare_data_loader(
        self,
        data_loader: DataLoader[Any],
        device_placement: bool | None = None,
        slice_fn_for_dispatch: object = None,
    ) -> DataLoader[Any]:
        if dealing.dealer_of(data_loader) is None:
            is_placed = self.device_placement if device_placement is None else device_placement
            device = self.device if is_placed else None
            build = functools.partial(Loader, self, device=device, _non_blocking=self.non_blocking)
            data_loader = dealing.dealt(data_loader, self.mesh, build)
            self._seed_by_epoch(dealing.dealer_of(data_loader))
        if data_loader not in self._dataloaders:
            self._dataloaders.append(data_loader)
        return data_loader

    def _seed_by_epoch(self, dealer: Any) -> None:
        """With the sampler that Accelerate would give one process, the order is the same."""
        sampler = getattr(dealer, "sampler", None)
        if self.use_seedable_sampler and isinstance(sampler, RandomSampler):
            seed = self.dataloader_config.data_seed
            if seed is None:
                seed = self.mesh.control.share("preparing a data loader", torch.initial_seed())[0]
            dealer.source = copy.copy(dealer.source)
            dealer.source.sampler = SeedableRandomSampler(
                data_source=sampler.data_source,
                replacement=sampler.replacement,
                num_samples=sampler.num_samples,
                generator=sampler.generator,
                data_seed=seed,
            )

    def note_batch(self, source: Pass, deal: Deal, is_first: bool) -> None:
        for model in self._models if is_first else ():
            batch_norms.take_first_ranks_statistics(model, self.mesh)

    def note_end(self, source: Pass) -> None:
        """A pass over a prepared loader has ended, or has been left."""

    def deal(self) -> Deal:
        """That of the batch that was drawn last."""
        dealer = self._dealer_at_end()
        return Deal.even_on(self.mesh) if dealer is None else dealer.last

    def _dealer_at_end(self) -> Dealer | None:
        """That of the loader in use, if this is its last batch."""
        state = self.gradient_state
        return dealing.dealer_of(state.active_dataloader) if state.end_of_dataloader else None

    # Gathering

    def wait_for_everyone(self) -> None:
        """Unlike torch's barrier, it says what the other ranks are doing if they do not come."""
        self.mesh.require_sound("calling wait_for_everyone")

    def gather(self, tensor: Any) -> Any:
        """As Accelerate's, but the ranks' numbers of rows may differ."""
        return batches.with_tensors(tensor, gathering.joined(batches.tensors_in(tensor), self.mesh))

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """The results for each row of the data, once."""
        leaves = _torch.pytree.tree_leaves(batches.map_tensors(lambda _: Tensor, input_data))
        if use_gather_object or any(leaf is not Tensor for leaf in leaves):
            own = self._counted(input_data) if self.mesh.is_first_reader else []
            return gather_object(own) if self.num_processes > 1 else own
        return self.gather(self._counted_rows(input_data))

    def _counted_rows(self, tensors: Any) -> Any:
        return batches.map_tensors(lambda each: self._counted(torch.atleast_1d(each)), tensors)

    def _counted(self, rows: Any) -> Any:
        """None of a filler's rows count, nor those that pad a short batch's to the batch size."""
        dealer = self._dealer_at_end()
        if dealer is None:
            return rows
        if dealer.last.is_filler:
            return rows[:0] if isinstance(rows, Tensor) else []
        is_padded = len(rows) == dealer.batch_size and isinstance(rows, Tensor | list)
        return rows[: dealer.last.rows[dealer.last.rank]] if is_padded else rows


def plain_optimizer(optimizer: Any) -> Any:
    return optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer
