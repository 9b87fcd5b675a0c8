"""The `Accelerator` for a loop of the user's own, on `shard`."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardweave.api import shard
from shardweave.errors import ShardweaveWarning
from shardweave.integrations import settings
from shardweave.integrations.accelerate.base import plain_optimizer
from shardweave.integrations.accelerate.loaders import Loader, Pass
from shardweave.integrations.accelerate.reading import Reading
from shardweave.integrations.accelerate.saving import Saving
from shardweave.integrations.dealing import Deal, Dealer, dealer_of
from shardweave.integrations.model_losses import ModelLosses
from shardweave.mesh import launch
from shardweave.state.clipping import clip_grad_norm_
from shardweave.state.sharding import shardings_in

_CPU_POSITION = 4  # Of `cpu` among Accelerate's arguments.


class Accelerator(Saving):
    """Accelerate's, but `prepare` shards. `shardweave` holds arguments of `init` and `shard`."""

    def __init__(
        self, *args: Any, shardweave: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        mesh_options, self._options = settings.for_shard(shardweave, "Accelerate")
        # Accelerate joins ranks on CPUs only if it is told to.
        on_cpus = str(mesh_options.get("device")) == "cpu" or not torch.cuda.is_available()
        if launch.world_size() > 1 and on_cpus and len(args) <= _CPU_POSITION:
            kwargs["cpu"] = True
        super().__init__(mesh_options, *args, **kwargs)
        self._reading, self._losses = Reading(), ModelLosses(self.mesh)
        self._ended: Dealer | None = None  # From the end of its pass until the next batch of any.
        self._last_deal: Deal | None = None

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """With `evaluation_mode`, the model stays whole on every rank."""
        has_parameters = next(model.parameters(), None) is not None
        if has_parameters and not evaluation_mode and not shardings_in(model):
            options = dict(self._options)
            if self._models and not any(each.is_meta for each in model.parameters()):
                options.pop("weights", None)  # They are the first model's.
            with self.sharding(model):
                shard(model, self.device_mesh, **options)
            model.register_forward_pre_hook(_noting_forwards(self._reading))
            self._losses.watch(model)
        return super().prepare_model(model, device_placement)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        plain_optimizer(optimizer).register_step_pre_hook(
            lambda *_: self._reading.note_optimizer_step()
        )
        return super().prepare_optimizer(optimizer, device_placement)

    # The loop

    def note_batch(self, source: Pass, deal: Deal, is_first: bool) -> None:
        super().note_batch(source, deal, is_first)
        self._ended, self._last_deal = None, deal
        self._reading.note_batch(source, deal, is_first)

    def note_end(self, source: Pass) -> None:
        self._ended = source.dealer if self._last_deal is source.dealer.last else None
        self._reading.note_end(source)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Each rank's loss counts by its share of the rows, or of a transformers model's labels."""
        active = self.gradient_state.active_dataloader
        dealer = dealer_of(active)
        if dealer is not None and type(active) is not Loader:  # `skip_first_batches` has made it.
            self._reading.note_batch(Pass(dealer), self.deal(), is_first=True)
        deal = self._reading.deal_of_backward() or Deal.even_on(self.mesh)
        weight = self._losses.weight(loss, deal)
        self._losses.forget()
        super().backward((loss * weight).to(loss.dtype), **kwargs)

    def gather(self, tensor: Any) -> Any:
        self._note_if_count(tensor)
        return super().gather(tensor)

    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        self._note_if_count(tensor)
        return super().reduce(tensor, *args, **kwargs)

    def _note_if_count(self, value: object) -> None:
        if isinstance(value, Tensor) and value.numel() <= 1 and not value.is_floating_point():
            self._reading.note_gathered_count()

    def _counted(self, rows: Any) -> Any:
        """After a pass, `rows` may be all that this rank has collected, with the filler's last."""
        dealer = None if self.gradient_state.in_dataloader else self._ended
        if dealer is None or not dealer.last.is_filler:
            return super()._counted(rows)
        if len(rows) == dealer.rows_with_filler and isinstance(rows, Tensor | list):
            return rows[: -dealer.last.rows[0]]
        warnings.warn(
            "This rank ran a filler as its last batch, which gather_for_metrics cannot take out of a "
            "total after the loop. Call it on each batch's results, inside the loop.",
            ShardweaveWarning,
            stacklevel=1,
        )
        return rows

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor] | Tensor, max_norm: float, norm_type: float = 2
    ) -> Tensor:
        tensors = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        self.unscale_gradients()
        for model in self._models:
            # One exchange for the whole model, where torch's would make one for each tensor.
            if norm_type == 2 and _trained(model.parameters()) == _trained(tensors):
                return clip_grad_norm_(model, max_norm)
        return torch.nn.utils.clip_grad_norm_(tensors, max_norm, norm_type)

    @contextlib.contextmanager
    def join_uneven_inputs(self, joinables: object, even_batches: object = None) -> Iterator[None]:
        """There is nothing to join, since a prepared loader is equally long on all ranks."""
        yield


def _noting_forwards(reading: Reading) -> Callable[..., None]:
    def note(*_: object) -> None:
        if not torch.compiler.is_compiling():
            reading.note_forward(torch.is_grad_enabled())

    return note


def _trained(parameters: Iterable[Tensor]) -> set[int]:
    return {id(each) for each in parameters if each.requires_grad}
