"""An Accelerator's saving and loading: unsharded weights, and beside them a sharded checkpoint."""

import contextlib
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load_model
from torch import Tensor, nn

from shardweave import _torch
from shardweave.checkpoint.loading import load
from shardweave.checkpoint.saving import save
from shardweave.errors import ShardweaveWarning, UsageError
from shardweave.integrations import patches
from shardweave.integrations.accelerate.base import BaseAccelerator, plain_optimizer
from shardweave.integrations.dealing import dealer_of
from shardweave.state.materialize import reload
from shardweave.state.sharding import shardings_in
from shardweave.state.state_dicts import full_state_dict
from shardweave.state.tensors import layout

_FOLDER = "shardweave"  # Within the folder of `save_state`.
_OWN_OPTIMIZER = "optimizer.bin"


class Saving(BaseAccelerator):
    """Every method is for all ranks."""

    _gathers_for_first_rank = False

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """Unsharded and on the CPU. Call it on every rank."""
        if not shardings_in(model):
            return super().get_state_dict(model, unwrap)
        # Accelerate looks for tied tensors only in an OrderedDict, and writes nothing for None.
        state = OrderedDict(full_state_dict(model, rank0_only=self._gathers_for_first_rank))
        return state or None

    def save(self, obj: object, f: Any, safe_serialization: bool = False) -> None:
        """The first rank alone writes, so any sharded tensors are gathered beforehand."""
        super().save(_unsharded(obj), f, safe_serialization)

    def save_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        with self._writing("saving the model"):
            super().save_model(model, *args, **kwargs)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """Accelerate's folder, but the optimizers are in a checkpoint that every rank writes."""
        optimizers = list(map(plain_optimizer, self._optimizers))
        objects = [_Gathered(_unsharded(each.state_dict())) for each in self._custom_objects]
        with (
            self._writing("saving the state"),
            patches.setting(self, _optimizers=[], _custom_objects=objects),
        ):
            folder = super().save_state(*args, **kwargs)
            if self.is_main_process:  # It tells which Accelerator has saved there last.
                Path(folder, _OWN_OPTIMIZER).unlink(missing_ok=True)
        if self._models:
            extra = {"step": self.step, "ranks": self.num_processes, "orders": self._orders()}
            save(Path(folder, _FOLDER), self._all_models(), optimizers, extra)
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        """It takes a folder of any layout, or one of Accelerate's own."""
        optimizers = list(self._optimizers)
        extra: dict[str, Any] = {}

        def load_shards(models: list[nn.Module], folder: str) -> None:
            path = Path(folder, _FOLDER)
            if path.exists() and not Path(folder, _OWN_OPTIMIZER).exists():
                extra.update(load(path, self._all_models(), list(map(plain_optimizer, optimizers))))
                models.clear()  # Accelerate loads whatever is left in these.
                optimizers.clear()
            else:
                _load_safetensors(models, Path(folder))

        with (
            self.register_load_state_pre_hook(load_shards),
            patches.setting(self, _optimizers=optimizers),
        ):
            super().load_state(*args, **kwargs)
        self.step: int = extra.get("step", self.step)
        for loader, order in zip(self._dataloaders, extra.get("orders", ())):
            if order is not None and (dealer := dealer_of(loader)) is not None:
                dealer.repeat_order(order)
        ranks = extra.get("ranks", self.num_processes)
        if ranks != self.num_processes and self._schedulers and self.step_scheduler_with_optimizer:
            warnings.warn(
                f"A prepared scheduler takes a step for each rank, so it has counted {ranks} for each "
                f"of the optimizer's, and will now count {self.num_processes}. To keep its place, "
                "pass step_scheduler_with_optimizer=False from the start, and step it yourself.",
                ShardweaveWarning,
                stacklevel=2,
            )

    def _orders(self) -> list[Tensor | None]:
        """For each loader that is within a pass, the random state from which it drew its order."""
        running = self.gradient_state.dataloader_references
        within = [
            dealer_of(each) for each in running if each is not None and not each.end_of_dataloader
        ]
        dealers = map(dealer_of, self._dataloaders)
        return [
            each.state_at_start if each is not None and each in within else None for each in dealers
        ]

    def _all_models(self) -> nn.Module:
        return self._models[0] if len(self._models) == 1 else nn.ModuleList(self._models)

    @contextlib.contextmanager
    def _writing(self, occasion: str) -> Iterator[None]:
        """All ranks leave once the files are complete, or all raise."""
        if self.project_configuration.save_on_each_node:
            raise UsageError(
                "shardweave needs a file system that all hosts share. Leave out save_on_each_node."
            )
        gathering = patches.setting(self, _gathers_for_first_rank=True)
        with gathering, self.mesh.control.together(occasion):
            yield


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


class _Gathered(NamedTuple):
    """Stands in for a registered object, such as an average of the weights, on the rank that writes."""

    state: object

    def state_dict(self) -> object:
        return self.state


def _unsharded(state: object) -> object:
    def gathered(tensor: Tensor) -> Tensor:
        return layout.gathered_if_stored(tensor.detach()).cpu()

    if not any(map(layout.home_of, _torch.pytree.tree_leaves(state))):
        return state
    return _torch.pytree.tree_map_only(Tensor, gathered, state)
