"""What a checkpoint holds, as seen from one rank, under names that no layout changes."""

from collections.abc import Container, Iterator, Mapping, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from shardweave.comm.control import Control
from shardweave.errors import CheckpointError
from shardweave.state.adoption import current_shardings
from shardweave.state.optimizers import follow_successors
from shardweave.state.sharding import shardings_in
from shardweave.state.state_dicts import named_state
from shardweave.state.tensors import layout

Optimizers = Optimizer | Sequence[Optimizer] | None


def control_of(model: nn.Module) -> Control:
    """How the ranks that share `model` talk. An unsharded model is this process's alone."""
    if not isinstance(model, nn.Module):
        raise CheckpointError(f"Expected the model after the path, not {type(model).__name__}.")
    shardings = current_shardings(model)
    return shardings[0].mesh.control if shardings else Control([0])


class State:
    """The model's and the optimizers' live tensors, and which of them this rank stores and writes.

    Names are those of the unsharded model's state dict, and are the same on every rank.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizers, without: Container[str] = ()
    ) -> None:
        shardings = shardings_in(model)
        self._mesh = shardings[0].mesh if shardings else None
        self._parameters = {id(p.tensor): p for each in shardings for p in each.parameters}
        self._buffers = {id(b.tensor): b for each in shardings for b in each.buffers}
        self.tensors: dict[str, Tensor] = {}  # Each once, under its first name.
        self.aliases: dict[str, str] = {}  # From a tied tensor's other names to its first.
        self.objects: dict[str, object] = {}  # What modules give through get_extra_state.
        self._names: dict[int, str] = {}
        for key, value in named_state(model, without).items():
            if key.endswith("_extra_state") or not isinstance(value, Tensor):
                self.objects[key] = value
            elif (first := self._names.setdefault(id(value), key)) == key:
                self.tensors[key] = value
            else:
                self.aliases[key] = first
        self.optimizers = list(_plain_optimizers(optimizer))
        for each in self.optimizers:
            follow_successors(each)

    def name(self, parameter: Tensor, optimizer: Optimizer) -> str:
        """The name under which a parameter's optimizer state is saved."""
        if id(parameter) in self._names:
            return self._names[id(parameter)]
        for name, tensor in keyed_parameters(optimizer).items():
            if tensor is parameter:
                return name
        raise CheckpointError(
            f"The optimizer has a parameter of shape {tuple(parameter.shape)} that is not in the "
            "model. Pass a module that contains all that is trained."
        )

    def is_here(self, tensor: Tensor) -> bool:
        """False for the parameters of other pipeline stages."""
        parameter = self._parameters.get(id(tensor))
        if parameter is None or self._mesh is None:
            return True
        return self._mesh.pipeline_rank in parameter.owners

    def writes(self, model_tensor: Tensor, value: object) -> bool:
        """Whether this rank saves its part of `value`: `model_tensor`, or optimizer state of it.

        Of the ranks that have the same part, exactly one does.
        """
        # TorchRec's sharded tensors have `local_shards`, and no two ranks have the same.
        if self._mesh is None or hasattr(value, "local_shards"):
            return True
        split_axes = layout.placement_of(value).axes if isinstance(value, Tensor) else ()
        return self._mesh.is_first_copy(self._owning_pipeline_rank(model_tensor), split_axes)

    def _owning_pipeline_rank(self, model_tensor: Tensor) -> int:
        """The first, if several store it."""
        if id(model_tensor) in self._parameters:
            return self._parameters[id(model_tensor)].owners[0]
        if id(model_tensor) in self._buffers:
            return self._buffers[id(model_tensor)].owner
        return 0


def _plain_optimizers(optimizer: object) -> Iterator[Optimizer]:
    """Opens lists, and TorchRec's combined and wrapped optimizers."""
    if isinstance(optimizer, list | tuple):
        for each in optimizer:
            yield from _plain_optimizers(each)
    elif hasattr(optimizer, "optimizers"):
        yield from _plain_optimizers([each for _, each in optimizer.optimizers])
    elif isinstance(wrapped := getattr(optimizer, "_optimizer", None), Optimizer):
        yield from _plain_optimizers(wrapped)
    elif isinstance(optimizer, Optimizer):
        yield optimizer
    elif optimizer is not None:
        raise CheckpointError(
            f"Expected an optimizer or a list of them, not {type(optimizer).__name__}."
        )


def keyed_parameters(optimizer: Optimizer) -> Mapping[str, Tensor]:
    """A fused TorchRec optimizer's parameters by name; empty for any other optimizer.

    Its state lives in its embedding tables, and is loaded in place.
    """
    return getattr(optimizer, "params", {})
