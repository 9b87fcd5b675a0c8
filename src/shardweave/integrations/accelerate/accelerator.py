"""The `Accelerator` for a loop of the user's own, on `shard`."""

import contextlib
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_model
from torch import Tensor, nn

from shardweave import _torch
from shardweave.api import shard
from shardweave.checkpoint.loading import load
from shardweave.checkpoint.saving import save
from shardweave.errors import ShardweaveWarning, UsageError
from shardweave.integrations import settings
from shardweave.integrations.accelerate.base import BaseAccelerator, plain_optimizer
from shardweave.mesh import launch
from shardweave.state.clipping import clip_grad_norm_
from shardweave.state.materialize import reload
from shardweave.state.sharding import shardings_in
from shardweave.state.state_dicts import full_state_dict
from shardweave.state.tensors import layout

_FOLDER = "shardweave"  # Within the folder of `save_state`.
_OWN_OPTIMIZER = "optimizer.bin"
_CPU_POSITION = 4  # Of `cpu` among Accelerate's arguments.


class Accelerator(BaseAccelerator):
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
        self._gathers_for_first_rank = False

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
        if shardings_in(model):
            device_placement = False
        # This adds autocast and torch.compile, but not DDP.
        return super().prepare_model(model, device_placement, evaluation_mode=True)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """In an uneven last round, each rank's loss counts by its share of the rows."""
        self.reading.note_backward()
        deal = self.deal()
        super().backward(loss if deal.is_even else loss * deal.weight, **kwargs)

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

    # Saving and loading

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """Unsharded and on the CPU. Call it on every rank."""
        if not shardings_in(model):
            return super().get_state_dict(model, unwrap)
        # Accelerate looks for tied tensors only in an OrderedDict, and writes nothing for None.
        state = OrderedDict(full_state_dict(model, rank0_only=self._gathers_for_first_rank))
        return state or None

    def save(self, obj: object, f: Any, safe_serialization: bool = False) -> None:
        """The first rank alone writes, so any sharded tensors are gathered beforehand."""
        if any(map(layout.home_of, _torch.pytree.tree_leaves(obj))):
            obj = _torch.pytree.tree_map_only(Tensor, _unsharded_on_cpu, obj)
        super().save(obj, f, safe_serialization)

    def save_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        with self._writing("saving the model"):
            super().save_model(model, *args, **kwargs)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """Accelerate's folder, but the optimizers are in a checkpoint that every rank writes."""
        optimizers = list(map(plain_optimizer, self._optimizers))
        with self._writing("saving the state"), self._with_optimizers([]):
            folder = super().save_state(*args, **kwargs)
            if self.is_main_process:  # It tells which Accelerator has saved there last.
                Path(folder, _OWN_OPTIMIZER).unlink(missing_ok=True)
        if self._models:
            extra = {"step": self.step, "ranks": self.num_processes}
            save(Path(folder, _FOLDER), self._all_models(), optimizers, extra)
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        """It takes a folder of any layout, or one of Accelerate's own."""
        optimizers = list(self._optimizers)
        extra: dict[str, int] = {}

        def load_shards(models: list[nn.Module], folder: str) -> None:
            path = Path(folder, _FOLDER)
            if path.exists() and not Path(folder, _OWN_OPTIMIZER).exists():
                extra.update(load(path, self._all_models(), list(map(plain_optimizer, optimizers))))
                models.clear()  # Accelerate loads whatever is left in these.
                optimizers.clear()
            else:
                _load_safetensors(models, Path(folder))

        with self.register_load_state_pre_hook(load_shards), self._with_optimizers(optimizers):
            super().load_state(*args, **kwargs)
        self.step: int = extra.get("step", self.step)
        ranks = extra.get("ranks", self.num_processes)
        if ranks != self.num_processes and self._schedulers and self.step_scheduler_with_optimizer:
            warnings.warn(
                f"A prepared scheduler takes a step for each rank, so it has counted {ranks} for each "
                f"of the optimizer's, and will now count {self.num_processes}. To keep its place, "
                "pass step_scheduler_with_optimizer=False from the start, and step it yourself.",
                ShardweaveWarning,
                stacklevel=2,
            )

    def _all_models(self) -> nn.Module:
        return self._models[0] if len(self._models) == 1 else nn.ModuleList(self._models)

    @contextlib.contextmanager
    def _with_optimizers(self, optimizers: list[Any]) -> Iterator[None]:
        before: list[Any] = self._optimizers
        self._optimizers: list[Any] = optimizers
        try:
            yield
        finally:
            self._optimizers = before

    @contextlib.contextmanager
    def _writing(self, occasion: str) -> Iterator[None]:
        """All ranks leave once the files are complete, or all raise."""
        if self.project_configuration.save_on_each_node:
            raise UsageError(
                "shardweave needs a file system that all hosts share. Leave out save_on_each_node."
            )
        self._gathers_for_first_rank = True
        try:
            with self.mesh.control.together(occasion):
                yield
        finally:
            self._gathers_for_first_rank = False


def _load_safetensors(models: list[nn.Module], folder: Path) -> None:
    """Accelerate's own way with these files asks for the memory of each parameter."""
    if not (folder / "model.safetensors").exists():
        return
    for number, model in enumerate(models):
        file = folder / (f"model_{number}.safetensors" if number else "model.safetensors")
        if shardings := shardings_in(model):
            reload(shardings[0], file)
        else:
            load_model(model, file)
    models.clear()


def _trained(parameters: Iterable[Tensor]) -> set[int]:
    return {id(each) for each in parameters if each.requires_grad}


def _unsharded_on_cpu(tensor: Tensor) -> Tensor:
    return layout.gathered_if_stored(tensor.detach()).cpu()
